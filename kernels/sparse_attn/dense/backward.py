"""Dense attention's two backward kernels. The arithmetic is in `core.gradients`."""

import triton
import triton.language as tl

from sparse_attn.core.dropout import keep_factors
from sparse_attn.core.gradients import (
    finish_queries,
    key_step,
    load_queries,
    prepare_queries,
    query_step,
)
from sparse_attn.core.numerics import as_mask, row_products
from sparse_attn.core.views import load_rows, padded, store_rows
from sparse_attn.dense.forward import pair_addresses, tile_logits, visit_keys
from sparse_attn.dense.walk import find_tile, keys_seen, queries_seeing, step_tokens


@triton.jit
def query_gradients(saved, results, grad_q, scale, problem, mods, bias, drop, SHAPE: tl.constexpr):
    """One program sums dQ for a tile of queries, on the forward pass's walk. This runs first."""
    sequence, head, first = find_tile(problem, tl.program_id(0), SHAPE.own, True)
    batch, rows = sequence.batch, first + tl.arange(0, SHAPE.own)
    tokens, real = sequence.q_base + rows, rows < sequence.queries
    queries = prepare_queries(saved, results, batch, head, tokens, real, SHAPE)
    walk = keys_seen(sequence, first, SHAPE.own, SHAPE.step)

    total = tl.full([SHAPE.own, padded(SHAPE.key_size)], 0.0, tl.float32)
    row_sum = tl.full([SHAPE.own], 0.0, tl.float32)
    for MASKED in tl.static_range(2):
        for count in range(walk.masked_steps if MASKED else walk.clean_end - walk.clean_first):
            first_key, columns, live = step_tokens(walk, count, MASKED, SHAPE.step)
            keys, values, logits, derivative = visit_keys(
                queries.rows, saved.k, saved.v, mods, bias, sequence, head, rows, columns, live,
                MASKED, SHAPE,
            )  # fmt: skip
            keep = None
            if drop is not None:
                keep = keep_factors(drop, batch, head, rows, first_key, SHAPE.step)
            total, row_sum = query_step(
                total, row_sum, queries, keys, values, logits, mods.outer, derivative, keep
            )
    total = finish_queries(saved, total, row_sum, batch, head, tokens, real)
    store_rows(grad_q, batch, head, tokens, real, total * scale, SHAPE.key_size)


@triton.jit
def add_bias_gradient(
    grad_bias, batch, head, rows, columns, real, seen, grad_logits, SUM: tl.constexpr
):
    """Add a [keys, queries] tile. Other programs add to the same place if the bias is shared."""
    if SUM:  # one row of bias serves every query
        addresses = pair_addresses(grad_bias, batch, head, 0, columns)
        tl.atomic_add(addresses, tl.sum(grad_logits, 1), mask=seen, sem="relaxed")
    else:
        addresses = pair_addresses(grad_bias, batch, head, rows[None, :], columns[:, None])
        tl.atomic_add(addresses, grad_logits, mask=seen[:, None] & real[None, :], sem="relaxed")


@triton.jit(do_not_specialize=["only_batch", "only_head"])
def key_gradients(
    saved, grads, scale, only_batch, only_head, problem, mods, bias, drop,
    SUM_QUERIES: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """One program sums dK and dV for a tile of keys, over the query heads of its group."""
    sequence, key_head, first = find_tile(problem, tl.program_id(0), SHAPE.own, False)
    batch, columns = sequence.batch, first + tl.arange(0, SHAPE.own)
    # See `plan.turns`. After an early return, Triton would not pipeline a packed batch's loads.
    has_turn = (only_batch < 0) | (batch == only_batch)
    has_turn &= (only_head < 0) | (key_head == only_head)
    everyone = keys_seen(sequence, 0, 2**30, SHAPE.step)
    tokens, seen = sequence.k_base + columns, (columns >= everyone.first) & (columns < everyone.end)
    seen &= as_mask(has_turn)
    keys = load_rows(saved.k, batch, key_head, tokens, seen, SHAPE.key_size)
    values = load_rows(saved.v, batch, key_head, tokens, seen, SHAPE.value_size)
    walk = queries_seeing(sequence, first, SHAPE.own, SHAPE.step)

    grad_k = tl.full([SHAPE.own, padded(SHAPE.key_size)], 0.0, tl.float32)
    grad_v = tl.full([SHAPE.own, padded(SHAPE.value_size)], 0.0, tl.float32)
    for MASKED in tl.static_range(2):
        steps = walk.masked_steps if MASKED else walk.clean_end - walk.clean_first
        for count in range(tl.where(has_turn, steps * SHAPE.group, 0)):  # flat, so loads run ahead
            head = key_head * SHAPE.group + count % SHAPE.group
            _, rows, real = step_tokens(walk, count // SHAPE.group, MASKED, SHAPE.step)
            queries = load_queries(saved, batch, head, sequence.q_base + rows, real, SHAPE)
            logits, derivative = tile_logits(
                row_products(keys, queries.rows), mods, bias, sequence, head, rows[None, :],
                columns[:, None], seen[:, None] & real[None, :], MASKED, SHAPE,
            )  # fmt: skip
            keep = None
            if drop is not None:
                keep = keep_factors(drop, batch, head, rows, first, SHAPE.own).T
            grad_k, grad_v, grad_logits = key_step(
                grad_k, grad_v, queries, values, logits, mods.outer, derivative, keep
            )
            if len(grads) > 2:
                add_bias_gradient(
                    grads[2], batch, head, rows, columns, real, seen, grad_logits, SUM_QUERIES
                )

    # Padding keys were zeros in the clean steps, and drew a gradient that is not theirs.
    grad_k, grad_v = [tl.where(seen[:, None], grad, 0.0) for grad in (grad_k * scale, grad_v)]
    written = as_mask(has_turn) & (columns < sequence.keys)
    store_rows(grads[0], batch, key_head, tokens, written, grad_k, SHAPE.key_size)
    store_rows(grads[1], batch, key_head, tokens, written, grad_v, SHAPE.value_size)
