"""Dense attention's two backward kernels. The arithmetic is in `core.gradients`."""

import triton
import triton.language as tl

from sparse_attn.core.dropout import keep_factors
from sparse_attn.core.numerics import as_mask, row_products
from sparse_attn.core.tensors import load_rows, padded, store_rows
from sparse_attn.dense.forward import pair_addresses, tile_logits, visit_keys
from sparse_attn.dense.walk import find_tile, keys_seen, queries_seeing, step_tokens
from sparse_attn.tiled.gradients import (
    finish_queries,
    key_step,
    load_queries,
    prepare_queries,
    query_step,
)


@triton.jit
def query_gradients(
    saved, results, grad_q, scale, problem, score_mod, bias, drop, CONFIG: tl.constexpr
):
    """One program sums dQ for a tile of queries, on the forward pass's walk. This runs first."""
    sequence, head, first = find_tile(problem, tl.program_id(0), CONFIG.own, True)
    batch, rows = sequence.batch, first + tl.arange(0, CONFIG.own)
    tokens, valid = sequence.q_base + rows, rows < sequence.queries
    queries = prepare_queries(saved, results, batch, head, tokens, valid, CONFIG)
    walk = keys_seen(sequence, first, CONFIG.own, CONFIG.step)

    total = tl.full([CONFIG.own, padded(CONFIG.head_dim)], 0.0, tl.float32)
    row_sum = tl.full([CONFIG.own], 0.0, tl.float32)
    for MASKED in tl.static_range(2):
        for count in range(walk.masked_steps if MASKED else walk.clean_end - walk.clean_first):
            first_key, columns, live = step_tokens(walk, count, MASKED, CONFIG.step)
            keys, values, logits, derivative = visit_keys(
                queries.rows, saved.k, saved.v, score_mod, bias, sequence, head, rows, columns, live,
                MASKED, CONFIG,
            )  # fmt: skip
            keep = None
            if drop is not None:
                keep = keep_factors(drop, batch, head, rows, first_key, CONFIG.step)
            total, row_sum = query_step(
                total, row_sum, queries, keys, values, logits, score_mod.outer, derivative, keep
            )
    total = finish_queries(saved, total, row_sum, batch, head, tokens, valid)
    store_rows(grad_q, batch, head, tokens, valid, total * scale, CONFIG.head_dim)


@triton.jit
def add_bias_gradient(
    grad_bias, batch, head, rows, columns, valid, seen, grad_logits, SUM: tl.constexpr
):
    """Add a [keys, queries] tile. Other programs add to the same place if the bias is shared."""
    if SUM:  # one row of bias serves every query
        addresses = pair_addresses(grad_bias, batch, head, 0, columns)
        tl.atomic_add(addresses, tl.sum(grad_logits, 1), mask=seen, sem="relaxed")
    else:
        addresses = pair_addresses(grad_bias, batch, head, rows[None, :], columns[:, None])
        tl.atomic_add(addresses, grad_logits, mask=seen[:, None] & valid[None, :], sem="relaxed")


@triton.jit(do_not_specialize=["only_batch", "only_head"])
def key_gradients(
    saved, grads, scale, only_batch, only_head, problem, score_mod, bias, drop,
    SUM_QUERIES: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """One program sums dK and dV for a tile of keys, over the query heads of its group."""
    sequence, key_head, first = find_tile(problem, tl.program_id(0), CONFIG.own, False)
    batch, columns = sequence.batch, first + tl.arange(0, CONFIG.own)
    # See `plan.turns`. After an early return, Triton would not pipeline a packed batch's loads.
    has_turn = (only_batch < 0) | (batch == only_batch)
    has_turn &= (only_head < 0) | (key_head == only_head)
    everyone = keys_seen(sequence, 0, 2**30, CONFIG.step)
    tokens, seen = sequence.k_base + columns, (columns >= everyone.first) & (columns < everyone.end)
    seen &= as_mask(has_turn)
    keys = load_rows(saved.k, batch, key_head, tokens, seen, CONFIG.head_dim)
    values = load_rows(saved.v, batch, key_head, tokens, seen, CONFIG.head_dim_v)
    walk = queries_seeing(sequence, first, CONFIG.own, CONFIG.step)

    grad_k = tl.full([CONFIG.own, padded(CONFIG.head_dim)], 0.0, tl.float32)
    grad_v = tl.full([CONFIG.own, padded(CONFIG.head_dim_v)], 0.0, tl.float32)
    for MASKED in tl.static_range(2):
        steps = walk.masked_steps if MASKED else walk.clean_end - walk.clean_first
        for count in range(tl.where(has_turn, steps * CONFIG.group, 0)):  # flat, so loads run ahead
            head = key_head * CONFIG.group + count % CONFIG.group
            _, rows, valid = step_tokens(walk, count // CONFIG.group, MASKED, CONFIG.step)
            queries = load_queries(saved, batch, head, sequence.q_base + rows, valid, CONFIG)
            logits, derivative = tile_logits(
                row_products(keys, queries.rows), score_mod, bias, sequence, head, rows[None, :],
                columns[:, None], seen[:, None] & valid[None, :], MASKED, CONFIG,
            )  # fmt: skip
            keep = None
            if drop is not None:
                keep = keep_factors(drop, batch, head, rows, first, CONFIG.own).T
            grad_k, grad_v, grad_logits = key_step(
                grad_k, grad_v, queries, values, logits, score_mod.outer, derivative, keep
            )
            if len(grads) > 2:
                add_bias_gradient(
                    grads[2], batch, head, rows, columns, valid, seen, grad_logits, SUM_QUERIES
                )

    # Padding keys were zeros in the clean steps, and drew a gradient that is not theirs.
    grad_k, grad_v = [tl.where(seen[:, None], grad, 0.0) for grad in (grad_k * scale, grad_v)]
    written = as_mask(has_turn) & (columns < sequence.keys)
    store_rows(grads[0], batch, key_head, tokens, written, grad_k, CONFIG.head_dim)
    store_rows(grads[1], batch, key_head, tokens, written, grad_v, CONFIG.head_dim_v)
