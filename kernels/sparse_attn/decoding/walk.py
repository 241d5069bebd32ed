"""Which queries a decoding program has, and which keys each of its steps takes.

Think of a row's listed blocks as laid end to end. A step takes the next `BLOCK_N` keys of
that line, whatever the block size, as a few runs of consecutive tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.core.paging import is_bad_row, page_numbers, within_page
from sparse_attn.core.pdl import prefetch
from sparse_attn.core.tensors import (
    entry,
    is_index,
    is_outside,
    load_clamped,
    padded,
    reveal,
    row_starts,
)
from sparse_attn.decoding.lists import own_list, read_entries
from sparse_attn.runtime.checks import MAX_TOKENS

NOWHERE = tl.constexpr(MAX_TOKENS)  # a token that is past every row's length
UNKNOWN = tl.constexpr(MAX_TOKENS + MAX_TOKENS // 2)  # the same, for an entry of NO_CHOICE


class Config(NamedTuple):
    """What the kernel is compiled for."""

    head_dim: int
    head_dim_v: int
    group: int  # query heads that share a key head
    rows: int  # queries in one program's tile
    block_size: int
    page_size: int
    BLOCK_N: int
    piece: int  # of a step, which never leaves its block
    run: int  # of a piece, which never leaves its page
    precise: bool  # for the softcap's tanh
    uses_pdl: bool  # starts while the kernel before it ends, and lets the combine do the same


class Band(NamedTuple):
    """A query at position p sees the keys from p - before to p + after. All are disguised."""

    tokens: int  # query tokens in a batch row
    before: int
    after: int


class Tile(NamedTuple):
    """A program's queries: some of one group's heads, for one or more tokens."""

    batch: tl.tensor
    key_head: tl.tensor
    heads: tl.tensor  # [rows]
    tokens: tl.tensor  # [rows], counted from the first query token
    valid: tl.tensor  # [rows]


class Row(NamedTuple):
    start: tl.tensor  # the first live token; the others here are counted from it
    length: tl.tensor
    first_query: tl.tensor  # its position
    oldest: tl.tensor  # no query sees a key before this one


@triton.jit
def locate(key_heads, splits, band, CONFIG: tl.constexpr):
    """This program's queries, and its split."""
    members = CONFIG.group * (1 if band is None else reveal(band.tokens))
    tiles = tl.cdiv(members, CONFIG.rows)
    tile, program = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    key_head, program = program % key_heads, program // key_heads
    member = tile * CONFIG.rows + tl.arange(0, CONFIG.rows)
    heads, tokens = key_head * CONFIG.group + member % CONFIG.group, member // CONFIG.group
    return Tile(program // splits, key_head, heads, tokens, member < members), program % splits


@triton.jit
def prefetch_list(lists, tile, split, splits, CONFIG: tl.constexpr):
    """Warm the L2 cache with this split's first entry of a full list, while an earlier kernel runs.

    With no counts, `own_steps` needs this same share, and so finds its division done.
    """
    if lists.blocks is not None:
        width = reveal(lists.width).to(tl.int32)
        first, _ = share(tl.cdiv(width * CONFIG.block_size, CONFIG.BLOCK_N), split, splits)
        slot = tl.minimum(first * CONFIG.BLOCK_N // CONFIG.block_size, width - 1)
        prefetch(entry(lists.blocks, (tile.batch, tile.key_head, tl.maximum(slot, 0))))


@triton.jit
def prefetch_pages(pages, width, batch, part, parts):
    """The same for a row's page table, of which each of the row's programs takes a part."""
    if pages is not None:
        each = tl.cdiv(width, parts)
        for quarter in tl.static_range(4):
            slot = tl.minimum(part * each + quarter * (each // 4), width - 1)
            prefetch(entry(pages.table, (batch, tl.maximum(slot, 0))))


@triton.jit
def place_queries(start, length, band):
    """The queries are the row's last tokens."""
    if band is None:
        return Row(start, length, length - 1, 0 * length)
    else:
        first_query = length - reveal(band.tokens)
        oldest = tl.maximum(first_query - reveal(band.before), 0).to(tl.int32)
        return Row(start, length, first_query, oldest)


@triton.jit
def share(steps, split, splits):
    """The steps that one split takes. Shares differ by at most one step, and may be empty."""
    each, spare = steps // splits, steps % splits
    first = split * each + tl.minimum(split, spare)
    return first, first + each + (split < spare)


@triton.jit
def own_steps(lists, batch, row, split, splits, CONFIG: tl.constexpr):
    """This split's first step and its end, and how many entries the row's lists have."""
    if lists.blocks is None:  # every block, from the first step that a window reaches
        skipped = row.oldest // CONFIG.BLOCK_N
        first, end = share(tl.cdiv(row.length, CONFIG.BLOCK_N) - skipped, split, splits)
        return skipped + first, skipped + end, 0
    else:
        listed = reveal(lists.width).to(tl.int32)
        if lists.counts is not None:
            listed = load_clamped(lists.counts, batch, 0, listed)
        first, end = share(tl.cdiv(listed * CONFIG.block_size, CONFIG.BLOCK_N), split, splits)
        return first, end, listed


@triton.jit
def positions(step, SIZE: tl.constexpr, CONFIG: tl.constexpr):
    """Where each SIZE keys of a step start, on the line of listed blocks."""
    starts = tl.arange(0, CONFIG.BLOCK_N // SIZE) * SIZE
    return (step * CONFIG.BLOCK_N + starts).to(tl.uint32)  # cheaper to divide


@triton.jit
def own_entries(lists, listed, tile, key_heads, first, end, CONFIG: tl.constexpr):
    """The list for the steps from `first` to `end`, with no block in it that came before."""
    if lists.blocks is None:
        return 0  # nothing will read it
    else:
        first_entry = first * CONFIG.BLOCK_N // CONFIG.block_size
        end_entry = tl.minimum(tl.cdiv(end * CONFIG.BLOCK_N, CONFIG.block_size), listed)
        return own_list(lists, tile.batch, tile.key_head, key_heads, first_entry, end_entry)


@triton.jit
def block_numbers(lists, entries, step, CONFIG: tl.constexpr):
    """The list's entry for each piece of a step; -1 past the program's last."""
    slots = (positions(step, CONFIG.piece, CONFIG) // CONFIG.block_size).to(tl.int32)
    if lists.blocks is None:
        return slots
    else:
        return read_entries(entries, slots)


@triton.jit
def spread(x, TIMES: tl.constexpr):
    """Each entry so many times: from pieces to their runs, or from runs to their keys."""
    if TIMES == 1:
        return x
    else:
        return tl.reshape(tl.broadcast_to(x[:, None], [x.shape[0], TIMES]), [x.shape[0] * TIMES])


@triton.jit
def find_runs(numbers, pages, tile, row, step, CONFIG: tl.constexpr):
    """Each run's first token, which is NOWHERE or beyond if it has none, and its page."""
    # Test the number before multiplying it: junk could wrap around to a live token.
    exists = is_index(numbers, tl.cdiv(row.length, CONFIG.block_size))
    offsets = (positions(step, CONFIG.piece, CONFIG) % CONFIG.block_size).to(tl.int32)
    missing = tl.where(numbers == NO_CHOICE, UNKNOWN, NOWHERE)
    pieces = tl.where(exists, numbers.to(tl.int32) * CONFIG.block_size + offsets, missing)
    within = tl.arange(0, CONFIG.BLOCK_N // CONFIG.run) * CONFIG.run % CONFIG.piece
    origins = spread(pieces, CONFIG.piece // CONFIG.run)
    firsts = origins + within
    if CONFIG.run == CONFIG.page_size:  # a piece's pages are side by side in the table: one address
        tokens, ahead = row.start + origins, within // CONFIG.run
    else:
        tokens, ahead = row.start + firsts, 0
    is_live = firsts < row.length
    return firsts, page_numbers(pages, tile.batch, tokens, is_live, CONFIG.page_size, ahead)


@triton.jit
def has_bad_sizes(lengths, starts, lists, batch, capacity):
    """Whether the row's length, start or count of entries is out of its range."""
    is_bad = is_bad_row(lengths, starts, batch, capacity)
    if lists.counts is not None:
        is_bad |= is_outside(lists.counts, batch, reveal(lists.width))
    return is_bad


@triton.jit
def bad_runs(firsts, page, pages, row, CONFIG: tl.constexpr):
    """The runs that a query should see and cannot: not chosen, or on a page past the pool."""
    is_bad = firsts >= UNKNOWN
    if pages is not None:
        is_bad |= (page >= reveal(pages.pool)) & (firsts + CONFIG.run > row.oldest)
    return is_bad


@triton.jit
def gather_tokens(firsts, page, pages, row, band, CONFIG: tl.constexpr):
    """A step's tokens, which of them may be read, and the cache's two indices of their runs."""
    slot, exists = within_page(pages, page, row.start + firsts, True, CONFIG.page_size)
    if pages is not None:
        firsts, page = tl.where(exists, firsts, NOWHERE), spread(page, CONFIG.run)
    tokens = spread(firsts, CONFIG.run) + tl.arange(0, CONFIG.BLOCK_N) % CONFIG.run
    valid = tokens < row.length
    if band is not None:
        valid &= tokens >= row.oldest
    return tokens, valid, page, spread(slot, CONFIG.run)


@triton.jit
def load_runs(x, plane, head, slot, valid, SIZE: tl.constexpr, CONFIG: tl.constexpr):
    """A step's keys or values. The keys of a run share the 64-bit products of its address."""
    within = (tl.arange(0, CONFIG.BLOCK_N) % CONFIG.run)[:, None].to(tl.int64)
    channels = tl.arange(0, padded(SIZE))[None, :].to(tl.int64)
    offsets = within * x.strides[2] + channels * x.strides[3]
    addresses = row_starts(x, plane, head, slot)[:, None] + offsets
    return tl.load(addresses, mask=valid[:, None] & (channels < SIZE), other=0.0)
