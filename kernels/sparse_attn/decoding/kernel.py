"""The split-KV kernel: one program attends to one share of one key head's blocks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparse_attn.core.fp8 import fit_to_fp16, head_scale, widen
from sparse_attn.core.numerics import any_of, row_products
from sparse_attn.core.paging import live_tokens
from sparse_attn.core.score_mod import apply_score_mod
from sparse_attn.core.softmax import LOG2_E, NEG_INF, State, empty_state, finish, softmax_update
from sparse_attn.core.tensors import entry, load_rows, padded, reveal, store_rows
from sparse_attn.decoding.scheduler import find_share
from sparse_attn.decoding.walk import (
    bad_runs,
    block_numbers,
    find_runs,
    gather_tokens,
    has_bad_sizes,
    load_runs,
    locate,
    own_entries,
    own_steps,
    place_queries,
    prefetch_list,
    prefetch_pages,
)


class Bias(NamedTuple):
    table: Any  # [batch, head, block]
    width: int  # disguised


@triton.jit
def load_queries(q, k_scale, tile, CONFIG: tl.constexpr):
    """The tile's queries, and what their products with stored keys must be multiplied by."""
    queries = load_rows(q, tile.batch, tile.heads, tile.tokens, tile.valid, CONFIG.head_dim)
    if k_scale.factor is None:
        return queries, 1.0
    else:
        fitted, divisor = fit_to_fp16(queries)
        return fitted, divisor * head_scale(k_scale, tile.key_head)


@triton.jit
def first_state(sinks, tile, split, CONFIG: tl.constexpr):
    """A sink is a key with no value. Only the first split has it, so that it counts once."""
    state = empty_state(CONFIG.rows, padded(CONFIG.head_dim_v))
    if sinks is not None:
        logits = tl.load(entry(sinks, (tile.heads,))).to(tl.float32) * LOG2_E
        state = State(tl.where(split == 0, logits, NEG_INF), state.row_sum + 1.0, state.acc)
    return state


@triton.jit
def block_biases(bias, tile, firsts, CONFIG: tl.constexpr):
    """[rows, keys_per_step] base-2 biases, read once for each run and spread over its keys."""
    numbers = (firsts // CONFIG.block_size)[None, :]
    addresses = entry(bias.table, (tile.batch, tile.heads[:, None], numbers))
    runs = tl.load(addresses, mask=tile.valid[:, None] & (numbers < reveal(bias.width)), other=0.0)
    runs = runs.to(tl.float32)[:, :, None] * LOG2_E
    keys = tl.broadcast_to(runs, [CONFIG.rows, CONFIG.BLOCK_N // CONFIG.run, CONFIG.run])
    return tl.reshape(keys, [CONFIG.rows, CONFIG.BLOCK_N])


@triton.jit
def step_logits(
    scores, score_mod, bias, band, tile, row, firsts, tokens, valid, CONFIG: tl.constexpr
):
    """From q·k to logits: scale, softcap, ALiBi and bias, and last the mask."""
    distance = (row.first_query + tile.tokens)[:, None] - tokens[None, :]
    logits, _ = apply_score_mod(
        scores, score_mod, tile.batch, tile.heads[:, None], distance, CONFIG.precise
    )
    if bias is not None:
        logits += block_biases(bias, tile, firsts, CONFIG)
    visible = valid[None, :]
    if band is not None:
        visible &= (distance <= reveal(band.before)) & (distance >= -reveal(band.after))
    return tl.where(visible, logits, NEG_INF)


@triton.jit(do_not_specialize=["capacity", "key_heads", "splits"])
def attend_splits(
    q, k, v, out, lse, lengths, starts, lists, pages, k_scale, v_scale, score_mod, bias, band, sinks,
    pool, capacity, key_heads, splits, CONFIG: tl.constexpr,
):  # fmt: skip
    """Write each split's output to out[batch, query, split] and its lse beside it."""
    tile, split = locate(key_heads, splits, band, CONFIG)
    place = tile.batch, tile.tokens * key_heads * CONFIG.group + tile.heads, split  # of its result
    if CONFIG.uses_pdl:
        prefetch_list(lists, tile, split, splits, CONFIG)
        part, parts = split * key_heads + tile.key_head, splits * key_heads
        prefetch_pages(pages, capacity // CONFIG.page_size, tile.batch, part, parts)
        gdc_wait()  # the kernel before this one may still be writing q or the lists
        if splits > 1:  # only for the combine: a large kernel would crowd the emptiest SMs
            gdc_launch_dependents()
    if pool is not None:  # it may work for a longer row than its own
        cache = lengths, starts, capacity
        tile, split, splits = find_share(pool, cache, lists, band, tile, split, splits, CONFIG)
    start, length = live_tokens(lengths, starts, tile.batch, capacity)
    is_bad_row = has_bad_sizes(lengths, starts, lists, tile.batch, capacity)
    row = place_queries(start, length, band)
    first, end, listed = own_steps(lists, tile.batch, row, split, splits, CONFIG)
    queries, gain = load_queries(q, k_scale, tile, CONFIG)
    entries = own_entries(lists, listed, tile, key_heads, first, end, CONFIG)
    numbers = block_numbers(lists, entries, first, CONFIG)
    upcoming = block_numbers(lists, entries, first + 1, CONFIG)
    next_firsts, next_page = find_runs(numbers, pages, tile, row, first, CONFIG)
    is_bad = tl.full(next_firsts.shape, False, tl.int1)

    state = first_state(sinks, tile, split, CONFIG)
    for step in range(first, end):  # no branch in here, so Triton can load steps ahead
        firsts, page = next_firsts, next_page
        next_firsts, next_page = find_runs(upcoming, pages, tile, row, step + 1, CONFIG)
        upcoming = block_numbers(lists, entries, step + 2, CONFIG)
        is_bad |= bad_runs(firsts, page, pages, row, CONFIG)
        tokens, valid, plane, slot = gather_tokens(firsts, page, pages, row, band, CONFIG)
        keys = load_runs(k, plane, tile.key_head, slot, valid, CONFIG.head_dim, CONFIG)
        values = load_runs(v, plane, tile.key_head, slot, valid, CONFIG.head_dim_v, CONFIG)
        scores = row_products(queries, widen(keys, queries.dtype)) * gain
        logits = step_logits(
            scores, score_mod, bias, band, tile, row, firsts, tokens, valid, CONFIG
        )
        state = softmax_update(state, logits, score_mod.outer, widen(values, queries.dtype))

    row_sum = tl.where(
        is_bad_row | any_of(is_bad), float("nan"), state.row_sum
    )  # which spreads to both
    result, log_sum = finish(State(state.row_max, row_sum, state.acc))
    if v_scale.factor is not None:
        result *= head_scale(v_scale, tile.key_head)
    store_rows(out, place[0], place[1], place[2], tile.valid, result, CONFIG.head_dim_v)
    tl.store(entry(lse, place), log_sum, mask=tile.valid)
