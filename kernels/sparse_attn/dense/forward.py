"""The portable dense kernel: any GPU, dtype, head size, layout and option."""

import triton
import triton.language as tl

from sparse_attn.core.dropout import keep_factors
from sparse_attn.core.numerics import row_products
from sparse_attn.core.score_mod import apply_score_mod
from sparse_attn.core.softmax import LOG2_E, NEG_INF, empty_state, finish, softmax_update
from sparse_attn.core.tensors import entry, load_rows, padded, row_starts, store_rows
from sparse_attn.dense.walk import find_tile, in_band, keys_seen, step_tokens


@triton.jit
def pair_addresses(x, batch, head, queries, keys):
    """The addresses of x[batch, head, queries, keys], for a View of a bias."""
    return row_starts(x, batch, head, queries) + keys.to(tl.int64) * x.strides[3]


@triton.jit
def tile_logits(
    scores, score_mod, bias, sequence, head, queries, keys, exists,
    MASKED: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """From q·k to logits, for index tiles that broadcast against `scores`, either way round."""
    distance = queries + sequence.shift - keys
    logits, derivative = apply_score_mod(
        scores, score_mod, sequence.batch, head, distance, CONFIG.precise
    )
    if bias is not None:
        addresses = pair_addresses(bias, sequence.batch, head, queries, sequence.k_base + keys)
        logits += tl.load(addresses, mask=exists, other=0.0).to(tl.float32) * LOG2_E
    if MASKED:
        logits = tl.where(exists & in_band(sequence, queries, keys), logits, NEG_INF)
    return logits, derivative


@triton.jit
def visit_keys(
    queries, k, v, score_mod, bias, sequence, head, rows, columns, live,
    MASKED: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """One step for a tile of queries: its keys, values, logits and the softcap's derivative."""
    batch, key_head = sequence.batch, head // CONFIG.group
    keys = load_rows(k, batch, key_head, sequence.k_base + columns, live, CONFIG.head_dim)
    values = load_rows(v, batch, key_head, sequence.k_base + columns, live, CONFIG.head_dim_v)
    exists = (rows < sequence.queries)[:, None] & live[None, :]
    logits, derivative = tile_logits(
        row_products(queries, keys), score_mod, bias, sequence, head, rows[:, None], columns[None, :],
        exists, MASKED, CONFIG,
    )  # fmt: skip
    return keys, values, logits, derivative


@triton.jit
def attend_dense(q, k, v, out, lse, problem, score_mod, bias, drop, CONFIG: tl.constexpr):
    """One program attends from one tile of queries: first the clean steps, then the masked."""
    sequence, head, first = find_tile(problem, tl.program_id(0), CONFIG.own, True)
    batch, rows = sequence.batch, first + tl.arange(0, CONFIG.own)
    tokens, valid = sequence.q_base + rows, rows < sequence.queries
    queries = load_rows(q, batch, head, tokens, valid, CONFIG.head_dim)
    walk = keys_seen(sequence, first, CONFIG.own, CONFIG.step)

    state = empty_state(CONFIG.own, padded(CONFIG.head_dim_v))
    for MASKED in tl.static_range(2):  # the loop below is compiled twice
        for count in range(walk.masked_steps if MASKED else walk.clean_end - walk.clean_first):
            first_key, columns, live = step_tokens(walk, count, MASKED, CONFIG.step)
            keys, values, logits, derivative = visit_keys(
                queries, k, v, score_mod, bias, sequence, head, rows, columns, live, MASKED, CONFIG
            )
            keep = None
            if drop is not None:
                keep = keep_factors(drop, batch, head, rows, first_key, CONFIG.step)
            state = softmax_update(state, logits, score_mod.outer, values, keep)

    result, log_sum = finish(state)
    store_rows(out, batch, head, tokens, valid, result, CONFIG.head_dim_v)
    tl.store(entry(lse, (batch, head, tokens)), log_sum, mask=valid)
