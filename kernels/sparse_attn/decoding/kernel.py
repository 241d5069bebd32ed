"""The split-KV kernel: one program attends to one share of one key head's blocks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparse_attn.core.caches import live_tokens
from sparse_attn.core.fp8 import fit_to_fp16, head_scale, widen
from sparse_attn.core.modifiers import modify
from sparse_attn.core.numerics import any_of, row_products
from sparse_attn.core.softmax import HIDDEN, LOG2_E, State, absorb, empty_state, finish
from sparse_attn.core.views import entry, load_rows, padded, reveal, store_rows
from sparse_attn.decoding.dealing import find_share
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
def load_queries(q, k_scale, tile, SHAPE: tl.constexpr):
    """The tile's queries, and what their products with stored keys must be multiplied by."""
    queries = load_rows(q, tile.batch, tile.heads, tile.tokens, tile.real, SHAPE.key_size)
    if k_scale.factor is None:
        return queries, 1.0
    else:
        fitted, divisor = fit_to_fp16(queries)
        return fitted, divisor * head_scale(k_scale, tile.key_head)


@triton.jit
def first_state(sinks, tile, split, SHAPE: tl.constexpr):
    """A sink is a key with no value. Only the first split has it, so that it counts once."""
    state = empty_state(SHAPE.rows, padded(SHAPE.value_size))
    if sinks is not None:
        logits = tl.load(entry(sinks, (tile.heads,))).to(tl.float32) * LOG2_E
        state = State(tl.where(split == 0, logits, HIDDEN), state.row_sum + 1.0, state.weighted)
    return state


@triton.jit
def block_biases(bias, tile, firsts, SHAPE: tl.constexpr):
    """[rows, keys_per_step] base-2 biases, read once for each run and spread over its keys."""
    numbers = (firsts // SHAPE.block_size)[None, :]
    addresses = entry(bias.table, (tile.batch, tile.heads[:, None], numbers))
    runs = tl.load(addresses, mask=tile.real[:, None] & (numbers < reveal(bias.width)), other=0.0)
    runs = runs.to(tl.float32)[:, :, None] * LOG2_E
    keys = tl.broadcast_to(runs, [SHAPE.rows, SHAPE.keys_per_step // SHAPE.run, SHAPE.run])
    return tl.reshape(keys, [SHAPE.rows, SHAPE.keys_per_step])


@triton.jit
def step_logits(scores, mods, bias, band, tile, row, firsts, tokens, live, SHAPE: tl.constexpr):
    """From q·k to logits: scale, softcap, ALiBi and bias, and last the mask."""
    distance = (row.first_query + tile.tokens)[:, None] - tokens[None, :]
    logits, _ = modify(scores, mods, tile.batch, tile.heads[:, None], distance, SHAPE.precise)
    if bias is not None:
        logits += block_biases(bias, tile, firsts, SHAPE)
    visible = live[None, :]
    if band is not None:
        visible &= (distance <= reveal(band.before)) & (distance >= -reveal(band.after))
    return tl.where(visible, logits, HIDDEN)


@triton.jit(do_not_specialize=["capacity", "key_heads", "splits"])
def attend_splits(
    q, k, v, out, lse, lengths, starts, lists, pages, k_scale, v_scale, mods, bias, band, sinks,
    pool, capacity, key_heads, splits, SHAPE: tl.constexpr,
):  # fmt: skip
    """Write each split's output to out[batch, query, split] and its lse beside it."""
    tile, split = locate(key_heads, splits, band, SHAPE)
    place = tile.batch, tile.tokens * key_heads * SHAPE.group + tile.heads, split  # of its result
    if SHAPE.overlaps:
        prefetch_list(lists, tile, split, splits, SHAPE)
        part, parts = split * key_heads + tile.key_head, splits * key_heads
        prefetch_pages(pages, capacity // SHAPE.page_size, tile.batch, part, parts)
        gdc_wait()  # the kernel before this one may still be writing q or the lists
        if splits > 1:  # only for the combine: a large kernel would crowd the emptiest SMs
            gdc_launch_dependents()
    if pool is not None:  # it may work for a longer row than its own
        cache = lengths, starts, capacity
        tile, split, splits = find_share(pool, cache, lists, band, tile, split, splits, SHAPE)
    start, length = live_tokens(lengths, starts, tile.batch, capacity)
    is_bad_row = has_bad_sizes(lengths, starts, lists, tile.batch, capacity)
    row = place_queries(start, length, band)
    first, end, listed = own_steps(lists, tile.batch, row, split, splits, SHAPE)
    queries, gain = load_queries(q, k_scale, tile, SHAPE)
    entries = own_entries(lists, listed, tile, key_heads, first, end, SHAPE)
    numbers = block_numbers(lists, entries, first, SHAPE)
    upcoming = block_numbers(lists, entries, first + 1, SHAPE)
    next_firsts, next_page = find_runs(numbers, pages, tile, row, first, SHAPE)
    is_bad = tl.full(next_firsts.shape, False, tl.int1)

    state = first_state(sinks, tile, split, SHAPE)
    for step in range(first, end):  # no branch in here, so Triton can load steps ahead
        firsts, page = next_firsts, next_page
        next_firsts, next_page = find_runs(upcoming, pages, tile, row, step + 1, SHAPE)
        upcoming = block_numbers(lists, entries, step + 2, SHAPE)
        is_bad |= bad_runs(firsts, page, pages, row, SHAPE)
        tokens, live, plane, slot = gather_tokens(firsts, page, pages, row, band, SHAPE)
        keys = load_runs(k, plane, tile.key_head, slot, live, SHAPE.key_size, SHAPE)
        values = load_runs(v, plane, tile.key_head, slot, live, SHAPE.value_size, SHAPE)
        scores = row_products(queries, widen(keys, queries.dtype)) * gain
        logits = step_logits(scores, mods, bias, band, tile, row, firsts, tokens, live, SHAPE)
        state = absorb(state, logits, mods.outer, widen(values, queries.dtype))

    row_sum = tl.where(
        is_bad_row | any_of(is_bad), float("nan"), state.row_sum
    )  # which spreads to both
    result, log_sum = finish(State(state.row_max, row_sum, state.weighted))
    if v_scale.factor is not None:
        result *= head_scale(v_scale, tile.key_head)
    store_rows(out, place[0], place[1], place[2], tile.real, result, SHAPE.value_size)
    tl.store(entry(lse, place), log_sum, mask=tile.real)
