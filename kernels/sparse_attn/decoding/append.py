"""Writing new tokens at the end of each row of a cache.

A row that loses a token gets the end -1, for which attention gives NaN.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.numerics import at_least, at_most
from sparse_attn.core.paging import capacity_of, page_numbers, pages_holding, pages_of, within_page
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
from sparse_attn.decoding.rotary import load_rotated, rotary_of, rotate
from sparse_attn.reference.common import bad_rows
from sparse_attn.runtime import launch
from sparse_attn.runtime.backends import chosen
from sparse_attn.runtime.device import Device, describe
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.overlap import may_overlap


class Append(NamedTuple):
    """The checked arguments, in the order that the operator takes them."""

    k: Tensor  # the cache
    v: Tensor
    lengths: Tensor  # advanced in place
    ends: Tensor  # [B], gets the new lengths; -1 for a row that has lost a token, now or before
    overflowed: Tensor | None  # [B], set for a row that loses one now
    new_k: Tensor  # [B, T, Hk, D]
    new_v: Tensor
    counts: Tensor | None = None  # [B], how many of the T are real
    starts: Tensor | None = None
    page_table: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    extremes: Tensor | None = None  # min/max summaries, which take in a single new token
    block_size: int = 1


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


@triton.jit(do_not_specialize=["capacity", "key_heads", "tokens"])
def append_tokens(
    new_k, new_v, k, v, before, after, ends, overflowed, counts, pages, users, rotary, extremes,
    capacity, key_heads, tokens, CONFIG: tl.constexpr,
):  # fmt: skip
    """Store the new tokens from `before[batch]` on, and the new length in `after[batch]`."""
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
    is_lost, was_lost = is_bad | (kept < count), tl.load(entry(ends, (batch,))) < 0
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
    tl.store(entry(after, (batch,)), length + kept, mask=tile == 0)
    tl.store(entry(ends, (batch,)), tl.where(is_lost | was_lost, -1, length + kept), mask=tile == 0)
    if overflowed is not None:
        tl.store(entry(overflowed, (batch,)), 1, mask=(tile == 0) & is_lost)


def plan_append(call: Append, device: Device) -> list[Launch]:
    batch, tokens, key_heads, head_dim = call.new_k.shape
    pages, page_size = pages_of(call.k, call.page_table)
    rotary, pairs = rotary_of(call.cos, call.sin)
    BLOCK_M, uses_pdl = 8 if tokens * key_heads <= 8 else 32, device.has_pdl
    tiles = max(1, triton.cdiv(tokens * key_heads, BLOCK_M))
    before = call.lengths if tiles == 1 else call.lengths.clone()  # a row's other programs read it
    users, launches = None, []
    if call.page_table is not None:
        users, counting = plan_users(call.k, call.page_table, call.lengths, call.starts, tokens)
        launches.append(counting)
    config = AppendConfig(
        head_dim,
        call.v.shape[3],
        BLOCK_M,
        page_size,
        pairs,
        call.interleaved,
        call.block_size,
        uses_pdl,
    )
    args = (
        *(view(x.transpose(1, 2)) for x in (call.new_k, call.new_v, call.k, call.v)),
        *map(table, (before, call.lengths, call.ends, call.overflowed, call.counts)),
        pages, users, rotary,
        None if call.extremes is None else tuple(map(view, call.extremes.unbind(3))),
        capacity_of(call.k, call.page_table), key_heads, tokens, config,
    )  # fmt: skip
    return [*launches, Launch(append_tokens, batch * tiles, args, pdl_options(uses_pdl))]


def append(call: Append) -> None:
    """Run the append on the chosen back end. No gradient passes through it."""
    with torch.no_grad():
        if chosen.name == "torch":
            _append_reference(_apart(call))
        else:
            _append(*call)


def _apart(call: Append) -> Append:
    """The call with new tokens that it cannot write over. Overlapping caches are refused."""
    k, v, new_k, new_v = call.k, call.v, call.new_k, call.new_v
    if may_overlap(k, v):  # harmless if the values are some of the keys' channels, new and old
        offset = v.data_ptr() - k.data_ptr()
        is_same = (offset, new_k.stride()) == (new_v.data_ptr() - new_k.data_ptr(), new_v.stride())
        if not is_same or call.cos is not None:
            raise ValueError("k_cache and v_cache must not share memory when tokens are appended")
    new_k, new_v = [
        x.clone() if may_overlap(k, x) or may_overlap(v, x) else x for x in (new_k, new_v)
    ]
    return call._replace(new_k=new_k, new_v=new_v)


def _lacks_pages(call: Append, page_table: Tensor, lengths: Tensor) -> Tensor:
    """[B]: whether a page for the new tokens is missing, or has another user."""
    ends = lengths + call.new_k.shape[1]
    starts = 0 * lengths if call.starts is None else call.starts.clamp(min=0).minimum(lengths)
    exists = (page_table >= 0) & (page_table < len(call.k))
    used = page_table[pages_holding(call.k, page_table, starts, ends) & exists]
    users = used.bincount(minlength=len(call.k) + 1)[page_table.where(exists, len(call.k))]
    return (pages_holding(call.k, page_table, lengths, ends) & (users != 1)).any(1)


def _append_reference(call: Append) -> None:
    capacity, device = capacity_of(call.k, call.page_table), call.k.device
    keys, lengths = call.new_k, call.lengths.clamp(0, capacity)
    if call.cos is not None and call.sin is not None:
        keys = rotate(keys, lengths, call.cos, call.sin, call.interleaved)
    is_bad = bad_rows(capacity, call.lengths)
    if call.counts is not None:
        is_bad |= bad_rows(keys.shape[1], call.counts)
    if call.page_table is not None:
        is_bad |= _lacks_pages(call, call.page_table, lengths)
    offsets = torch.arange(keys.shape[1], device=device).expand(len(keys), -1)
    valid = offsets >= 0 if call.counts is None else offsets < call.counts[:, None]
    fits = valid & (lengths[:, None] + offsets < capacity) & ~is_bad[:, None]
    row, token = fits.nonzero().unbind(1)
    page, offset = row, lengths[row] + token
    if call.page_table is not None:
        page, offset = call.page_table[row, offset // call.k.shape[1]], offset % call.k.shape[1]
    for cache, new in ((call.k, keys), (call.v, call.new_v)):
        cache[page, offset] = new[row, token].to(cache.dtype)
    is_lost = is_bad | (valid & ~fits).any(1)
    call.lengths.copy_(lengths + fits.sum(1))
    call.ends.copy_(call.lengths.masked_fill(is_lost | (call.ends < 0), -1))
    if call.overflowed is not None:
        call.overflowed.logical_or_(is_lost)


@torch.library.custom_op(
    "sparse_attn::append", mutates_args=("k", "v", "lengths", "ends", "overflowed", "extremes")
)
def _append(
    k: Tensor, v: Tensor, lengths: Tensor, ends: Tensor, overflowed: Tensor | None, new_k: Tensor,
    new_v: Tensor, counts: Tensor | None, starts: Tensor | None, page_table: Tensor | None,
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, extremes: Tensor | None,
    block_size: int,
) -> None:  # fmt: skip
    call = Append(
        k, v, lengths, ends, overflowed, new_k, new_v, counts, starts, page_table, cos, sin,
        interleaved, extremes, block_size,
    )  # fmt: skip
    launch.run(plan_append(_apart(call), describe(k.device)), k.device)
