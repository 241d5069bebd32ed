"""Writing new tokens at the end of each row of a cache.

A row that loses a token gets the end -1, for which attention gives NaN.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import AppendCall
from sparse_attn.core.fill import plan_fill
from sparse_attn.core.numerics import at_least, at_most
from sparse_attn.core.paging import capacity_of, page_numbers, pages_of, within_page
from sparse_attn.core.pdl import pdl_options, pdl_wait
from sparse_attn.core.tensors import (
    entry,
    is_outside,
    load_clamped,
    load_rows,
    store_rows,
    table,
    view,
)
from sparse_attn.decoding.page_owners import owns_pages, plan_users
from sparse_attn.decoding.rotary import load_rotated, rotary_of
from sparse_attn.runtime import checks
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.runtime.recording import empty


class AppendConfig(NamedTuple):
    head_dim: int
    head_dim_v: int
    BLOCK_M: int  # heads of tokens, for one program
    page_size: int
    pairs: int  # of channels, that the rotary embedding turns
    interleaved: bool
    block_size: int
    uses_pdl: bool


@triton.jit
def stretch_extremes(extremes, batch, head, positions, fits, keys, CONFIG: tl.constexpr):
    """Move a block's least and greatest key to include one more, which may be its first."""
    lows, highs = extremes
    block, is_begun = positions // CONFIG.block_size, positions % CONFIG.block_size > 0
    low = at_most(keys, load_rows(lows, batch, head, block, fits, CONFIG.head_dim).to(tl.float32))
    high = at_least(
        keys, load_rows(highs, batch, head, block, fits, CONFIG.head_dim).to(tl.float32)
    )
    low, high = tl.where(is_begun[:, None], low, keys), tl.where(is_begun[:, None], high, keys)
    store_rows(lows, batch, head, block, fits, low, CONFIG.head_dim)
    store_rows(highs, batch, head, block, fits, high, CONFIG.head_dim)


@triton.jit
def append_tokens(
    new_k, new_v, k, v, before, after, ends, overflowed, counts, pages, users, rotary, extremes,
    capacity, key_heads, tokens, CONFIG: tl.constexpr,
):  # fmt: skip
    """Store the new tokens from `before[batch]` on, and the new length in `ends` and `after`."""
    tiles = tl.maximum(tl.cdiv(tokens * key_heads, CONFIG.BLOCK_M), 1)
    batch, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    member = tile * CONFIG.BLOCK_M + tl.arange(0, CONFIG.BLOCK_M)
    head, token = member % key_heads, member // key_heads
    pdl_wait(CONFIG.uses_pdl)
    length = load_clamped(before, batch, 0, capacity)
    count = tokens if counts is None else load_clamped(counts, batch, 0, tokens)
    kept, positions = tl.minimum(count, capacity - length), length + token
    is_bad = is_outside(before, batch, capacity)
    if counts is not None:
        is_bad |= is_outside(counts, batch, tokens)
    if pages is not None:
        is_bad |= not owns_pages(users, pages, batch, length, length + kept, CONFIG.page_size)
    kept = tl.where(is_bad, 0, kept)
    is_lost = is_bad | (kept < count)
    has_no_end = is_lost
    if after is not None:
        has_no_end |= tl.load(entry(ends, (batch,))) < 0
    keys = load_rotated(
        new_k, batch, head, token, token < count, rotary, positions,
        CONFIG.head_dim, CONFIG.pairs, CONFIG.interleaved,
    )  # fmt: skip
    values = load_rows(new_v, batch, head, token, token < count, CONFIG.head_dim_v).to(tl.float32)

    page = page_numbers(pages, batch, positions, token < kept, CONFIG.page_size)
    offset, fits = within_page(pages, page, positions, token < kept, CONFIG.page_size)
    store_rows(k, page, head, offset, fits, keys, CONFIG.head_dim)
    store_rows(v, page, head, offset, fits, values, CONFIG.head_dim_v)
    if extremes is not None:
        stretch_extremes(extremes, batch, head, positions, fits, keys, CONFIG)
    tl.debug_barrier()  # `after` may be `before`, which every warp must have read by now
    tl.store(entry(ends, (batch,)), tl.where(has_no_end, -1, length + kept), mask=tile == 0)
    if after is not None:
        tl.store(entry(after, (batch,)), length + kept, mask=tile == 0)
        tl.store(entry(overflowed, (batch,)), 1, mask=(tile == 0) & is_lost)


def keys_and_values(call: AppendCall) -> list[Tensor]:
    """The new ones and the cache's. fp8 is copied as bytes, which every GPU can load and store."""
    tensors = [call.new_k, call.new_v, call.k, call.v]
    return [x.view(torch.uint8) for x in tensors] if call.new_k.dtype == checks.FP8 else tensors


def plan_append(call: AppendCall, results: None, device: Device) -> list[Launch]:
    batch, tokens, key_heads, head_dim = call.new_k.shape
    pages, page_size = pages_of(call.k, call.page_table)
    rotary, pairs = rotary_of(call.cos, call.sin)
    rows = 8 if tokens * key_heads <= 8 else 32
    tiles = max(1, triton.cdiv(tokens * key_heads, rows))
    before, users, launches = call.before, None, []
    if call.lengths is not None and tiles > 1:  # a row's other programs read it
        before = empty(before, before.shape)
        launches.append(plan_fill(before, call.lengths))
    if call.page_table is not None:
        users, counting = plan_users(call.k, call.page_table, before, call.starts, tokens)
        launches += counting
    config = AppendConfig(
        head_dim, call.v.shape[3], rows, page_size, pairs, call.interleaved, call.block_size,
        device.has_pdl,
    )  # fmt: skip
    args = (
        *(view(x.transpose(1, 2)) for x in keys_and_values(call)),
        *map(table, (before, call.lengths, call.ends, call.overflowed, call.counts)),
        pages, users, rotary,
        None if call.extremes is None else tuple(map(view, call.extremes.unbind(3))),
        *do_not_specialize(capacity_of(call.k, call.page_table), key_heads, tokens), config,
    )  # fmt: skip
    return [*launches, Launch(append_tokens, batch * tiles, args, pdl_options(device.has_pdl))]
