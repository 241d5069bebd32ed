"""The split-KV kernel: one program attends to one share of one key head's blocks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.fp8 import fit_to_fp16, head_scale
from sparse_attn.core.numerics import any_of, row_products
from sparse_attn.core.score_mod import ScoreMod, apply_score_mod
from sparse_attn.core.softmax import LOG2_E, NEG_INF, State, empty_state, finish, softmax_update
from sparse_attn.core.tensors import entry, load_rows, padded, store_rows
from sparse_attn.decoding.gather import advance, begin, load_kv
from sparse_attn.decoding.start import schedule


class DecodeScoreMod(NamedTuple):
    """All that changes a logit. Each option that is None is compiled away."""

    common: ScoreMod  # scale, softcap and ALiBi
    bias: Any  # a [batch, head, block] Table
    bias_width: int
    sinks: Any  # a [head] Table


@triton.jit
def decode_kernel(q, cache, lists, score_mod, out, grid, CONFIG: tl.constexpr):
    """Attend from one key head's queries to one split of its keys. The combine merges splits."""
    work = schedule(grid, cache, lists, CONFIG)
    queries, gain = load_queries(q, cache, work, CONFIG)
    entries, cursor = begin(cache, lists, work, CONFIG)
    state = first_state(score_mod, work, CONFIG)
    for step in range(work.first, work.end):  # no branch in here, so Triton can load steps ahead
        tokens, cursor = advance(cursor, entries, cache, lists, work, step, CONFIG)
        keys, values = load_kv(cache, work, tokens, queries.dtype, CONFIG)
        logits = step_logits(row_products(queries, keys) * gain, score_mod, work, tokens, CONFIG)
        state = softmax_update(state, logits, score_mod.common.outer, values)
    store(out, state, cache, work, cursor, CONFIG)


@triton.jit
def load_queries(q, cache, work, CONFIG: tl.constexpr):
    """The tile's queries, and a factor on their products with stored keys: 1, except for fp8."""
    tile = work.tile
    queries = load_rows(q, tile.batch, tile.heads, tile.tokens, tile.valid, CONFIG.head_dim)
    if cache.k_scale.factor is None:
        return queries, 1.0
    else:
        fitted, divisor = fit_to_fp16(queries)
        return fitted, divisor * head_scale(cache.k_scale, tile.key_head)


@triton.jit
def first_state(score_mod, work, CONFIG: tl.constexpr):
    """A sink is a key with no value. Only the first split has it, so that it counts once."""
    state = empty_state(CONFIG.BLOCK_M, padded(CONFIG.head_dim_v))
    if score_mod.sinks is not None:
        logits = tl.load(entry(score_mod.sinks, (work.tile.heads,))).to(tl.float32) * LOG2_E
        state = State(tl.where(work.split == 0, logits, NEG_INF), state.row_sum + 1.0, state.acc)
    return state


@triton.jit
def block_biases(score_mod, tile, firsts, CONFIG: tl.constexpr):
    """[BLOCK_M, BLOCK_N] base-2 biases, read once for each run and spread over its keys."""
    numbers = (firsts // CONFIG.block_size)[None, :]
    addresses = entry(score_mod.bias, (tile.batch, tile.heads[:, None], numbers))
    runs = tl.load(addresses, tile.valid[:, None] & (numbers < score_mod.bias_width), other=0.0)
    runs = runs.to(tl.float32)[:, :, None] * LOG2_E
    keys = tl.broadcast_to(runs, [CONFIG.BLOCK_M, CONFIG.BLOCK_N // CONFIG.run, CONFIG.run])
    return tl.reshape(keys, [CONFIG.BLOCK_M, CONFIG.BLOCK_N])


@triton.jit
def step_logits(scores, score_mod, work, tokens, CONFIG: tl.constexpr):
    """From q·k to logits: scale, softcap, ALiBi and bias, and last the mask."""
    tile, heads = work.tile, work.tile.heads[:, None]
    distance = (work.row.first_query + tile.tokens)[:, None] - tokens.positions[None, :]
    logits, _ = apply_score_mod(
        scores, score_mod.common, tile.batch, heads, distance, CONFIG.precise
    )
    if score_mod.bias is not None:
        logits += block_biases(score_mod, tile, tokens.firsts, CONFIG)
    visible = tokens.valid[None, :]
    if CONFIG.has_window:
        visible &= (distance <= work.window[0]) & (distance >= -work.window[1])
    return tl.where(visible, logits, NEG_INF)


@triton.jit
def store(out, state, cache, work, cursor, CONFIG: tl.constexpr):
    """Write this split's output and its lse. A bad value makes both NaN."""
    outs, lses = out
    row_sum = tl.where(work.is_bad | any_of(cursor.is_bad), float("nan"), state.row_sum)
    result, log_sum = finish(State(state.row_max, row_sum, state.acc))
    if cache.v_scale.factor is not None:
        result *= head_scale(cache.v_scale, work.tile.key_head)
    batch, queries, split = work.place
    store_rows(outs, batch, queries, split, work.tile.valid, result, CONFIG.head_dim_v)
    tl.store(entry(lses, work.place), log_sum, mask=work.tile.valid)
