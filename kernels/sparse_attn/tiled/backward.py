"""The two portable backward kernels, for any pattern. The arithmetic is in `gradients`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.numerics import as_mask, row_products
from sparse_attn.core.tensors import load_rows, padded, store_rows
from sparse_attn.tiled.gradients import (
    finish_queries,
    key_step,
    load_prepared,
    prepare_queries,
    query_step,
)
from sparse_attn.tiled.steps import (
    load_step,
    own_rows,
    pair_addresses,
    step_columns,
    step_dropout,
    step_logits,
)


class BiasGradient(NamedTuple):
    sums: Any  # a [batch, head, query, key] View, in fp32
    sums_queries: Any  # a constexpr: one row of bias serves every query
    only_batch: int  # the launch serves this batch row and key head; -1 is all. See `plan.turns`
    only_head: int


@triton.jit
def dq_kernel(saved, k_desc, v_desc, results, problem, score_mod, CONFIG: tl.constexpr):
    """One program sums dQ for a tile of queries, in the forward pass's steps. This runs first."""
    forward, grad_q, scale = results
    work = CONFIG.pattern.tile(problem, tl.program_id(0), 0, CONFIG)
    batch, head, key_head = work.batch, work.head, work.head // CONFIG.group
    rows, is_written = own_rows(work, CONFIG)
    queries = prepare_queries(saved, forward, batch, head, rows.tokens, rows.valid, CONFIG)

    total = tl.full([CONFIG.BLOCK_M, padded(CONFIG.head_dim)], 0.0, tl.float32)
    row_sum = tl.full([CONFIG.BLOCK_M], 0.0, tl.float32)
    for SEGMENT in tl.static_range(tl.constexpr(CONFIG.segments)):
        steps, cursor = CONFIG.pattern.begin(work, SEGMENT, CONFIG)
        for _step in range(steps):
            keys, values = load_step(
                saved.k, saved.v, (k_desc, v_desc), key_head, work, cursor, SEGMENT, CONFIG
            )
            scores = row_products(queries.rows, keys)
            logits, derivative = step_logits(
                scores, score_mod, head, work, cursor, False, SEGMENT, CONFIG
            )
            keep = None
            if score_mod.dropout is not None:
                keep = step_dropout(score_mod.dropout, head, work, cursor, False, SEGMENT, CONFIG)
            total, row_sum = query_step(
                total,
                row_sum,
                queries,
                keys,
                values,
                logits,
                score_mod.common.outer,
                derivative,
                keep,
            )
            cursor = CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)

    total = finish_queries(saved, total, row_sum, batch, head, rows.tokens, rows.valid)
    store_rows(grad_q, batch, head, rows.tokens, is_written, total * scale, CONFIG.head_dim)


@triton.jit
def dkv_kernel(saved, q_desc, do_desc, results, problem, score_mod, CONFIG: tl.constexpr):
    """One program sums dK and dV for a tile of keys, over the query heads of its group."""
    grad_k, grad_v, grad_bias, scale = results
    work = CONFIG.pattern.tile(problem, tl.program_id(0), 0, CONFIG)
    batch, key_head = work.batch, work.head
    rows, is_written = own_rows(work, CONFIG)
    keys = load_rows(saved.k, batch, key_head, rows.tokens, rows.valid, CONFIG.head_dim)
    values = load_rows(saved.v, batch, key_head, rows.tokens, rows.valid, CONFIG.head_dim_v)
    is_served = has_turn(grad_bias, batch, key_head)  # an early return would stop the pipelining

    sums = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for member in range(0, CONFIG.group, CONFIG.together):
        if CONFIG.together < CONFIG.group:
            work = CONFIG.pattern.tile(problem, tl.program_id(0), member, CONFIG)
        for SEGMENT in tl.static_range(tl.constexpr(CONFIG.segments)):
            steps, cursor = CONFIG.pattern.begin(work, SEGMENT, CONFIG)
            # One flat loop over steps and heads, so that loads run ahead from head to head.
            for count in range(tl.where(is_served, steps * CONFIG.together, 0)):
                head = key_head * CONFIG.group + member + count % CONFIG.together
                sums = add_queries(
                    sums, keys, values, saved, (q_desc, do_desc), grad_bias, score_mod, head, work,
                    cursor, SEGMENT, CONFIG,
                )  # fmt: skip
                if count % CONFIG.together == CONFIG.together - 1:
                    cursor = CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)

    # Keys that no query sees were zeros, and drew a gradient that is not theirs.
    dk, dv = [tl.where(rows.valid[:, None], x, 0.0) for x in (sums[0] * scale, sums[1])]
    is_written &= as_mask(is_served)
    store_rows(grad_k, batch, key_head, rows.tokens, is_written, dk, CONFIG.head_dim)
    store_rows(grad_v, batch, key_head, rows.tokens, is_written, dv, CONFIG.head_dim_v)


@triton.jit
def add_queries(
    sums, keys, values, saved, descriptors, grad_bias, score_mod, head, work, cursor,
    SEGMENT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """dK and dV with one more step of one head's queries in them."""
    columns = step_columns(work, cursor, SEGMENT, CONFIG)
    loaded = load_step(saved.q, saved.grad_out, descriptors, head, work, cursor, SEGMENT, CONFIG)
    queries = load_prepared(saved, loaded, work.batch, head, columns.tokens, columns.valid)
    scores = row_products(keys, queries.rows)
    logits, derivative = step_logits(scores, score_mod, head, work, cursor, True, SEGMENT, CONFIG)
    keep = None
    if score_mod.dropout is not None:
        keep = step_dropout(score_mod.dropout, head, work, cursor, True, SEGMENT, CONFIG)
    grad_k, grad_v, grad_logits = key_step(
        sums[0], sums[1], queries, values, logits, score_mod.common.outer, derivative, keep
    )
    if grad_bias is not None:
        add_bias_gradient(grad_bias, grad_logits, head, work, own_rows(work, CONFIG)[0], columns)
    return grad_k, grad_v


@triton.jit
def has_turn(grad_bias, batch, key_head):
    if grad_bias is None:
        return True
    else:
        has_row = (grad_bias.only_batch < 0) | (batch == grad_bias.only_batch)
        return has_row & ((grad_bias.only_head < 0) | (key_head == grad_bias.only_head))


@triton.jit
def add_bias_gradient(grad_bias, grad_logits, head, work, keys, queries):
    """Add a [keys, queries] tile. Other programs add to the same place if the bias is shared."""
    if grad_bias.sums_queries:
        row = pair_addresses(grad_bias.sums, work, head, work.sequence.q_base, keys.tokens)
        tl.atomic_add(row, tl.sum(grad_logits, 1), mask=keys.valid, sem="relaxed")
    else:
        tokens = queries.tokens[None, :], keys.tokens[:, None]
        addresses = pair_addresses(grad_bias.sums, work, head, tokens[0], tokens[1])
        exists = keys.valid[:, None] & queries.valid[None, :]
        tl.atomic_add(addresses, grad_logits, mask=exists, sem="relaxed")
