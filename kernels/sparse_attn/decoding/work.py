"""What a decoding program is given, and what its share of the work is.

Think of a row's listed blocks as laid end to end. A step takes the next BLOCK_N keys of that line,
whatever the block size, and a split is a range of steps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.paging import is_bad_row, valid_tokens
from sparse_attn.core.tensors import is_outside, load_clamped


class Config(NamedTuple):
    """What the kernel is compiled for."""

    head_dim: int
    head_dim_v: int
    group: int  # query heads that share a key head
    BLOCK_M: int  # queries in one program's tile
    BLOCK_N: int  # keys in one step
    block_size: int
    page_size: int
    piece: int  # consecutive keys of a step that never leave their block
    run: int  # consecutive keys of a piece that never leave their page
    has_window: bool  # some query does not see every valid key
    precise: bool  # for the softcap's tanh
    uses_pdl: bool


class Cache(NamedTuple):
    """The KV cache, and where its tokens are."""

    k: Any  # a View, whose first axis is the batch row or the page
    v: Any
    lengths: Any  # a [batch] Table
    starts: Any  # the same, or None
    pages: Any  # or None
    k_scale: Any  # for fp8
    v_scale: Any
    capacity: int


class Grid(NamedTuple):
    """What the programs divide among themselves."""

    key_heads: int
    splits: int
    tokens: int  # query tokens in a batch row
    before: int  # a query at position p sees the keys from p - before to p + after
    after: int
    scheduler: Any  # which shares splits among rows of different lengths; or None


class Tile(NamedTuple):
    """A program's queries: some of one group's heads, for one or more tokens."""

    batch: tl.tensor
    key_head: tl.tensor
    heads: tl.tensor  # [BLOCK_M]
    tokens: tl.tensor  # [BLOCK_M], counted from the first query token
    valid: tl.tensor  # [BLOCK_M]


class Row(NamedTuple):
    """One batch row of the cache."""

    start: tl.tensor  # the first valid token; the others here are counted from it
    length: tl.tensor
    first_query: tl.tensor  # its position
    oldest: tl.tensor  # no query sees a key before this one


class Work(NamedTuple):
    """All that one program needs to know."""

    tile: Tile
    row: Row
    window: tuple[tl.tensor, tl.tensor]  # before and after
    key_heads: tl.tensor
    split: tl.tensor
    first: tl.tensor  # its first step
    end: tl.tensor
    listed: tl.tensor  # entries in each of the row's lists
    is_bad: tl.tensor  # the row's length, start or count is out of range
    place: tuple[tl.tensor, ...]  # of its result: batch row, queries and split


@triton.jit
def locate(grid, CONFIG: tl.constexpr):
    """This program's queries, and its split."""
    members = CONFIG.group * grid.tokens
    tiles = tl.cdiv(members, CONFIG.BLOCK_M)
    tile, program = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    key_head, program = program % grid.key_heads, program // grid.key_heads
    member = tile * CONFIG.BLOCK_M + tl.arange(0, CONFIG.BLOCK_M)
    heads, tokens = key_head * CONFIG.group + member % CONFIG.group, member // CONFIG.group
    batch, split = program // grid.splits, program % grid.splits
    return Tile(batch, key_head, heads, tokens, member < members), split


@triton.jit
def find_row(grid, cache, batch, CONFIG: tl.constexpr):
    """The queries are the row's last tokens."""
    start, length = valid_tokens(cache.lengths, cache.starts, batch, cache.capacity)
    first_query = length - grid.tokens
    oldest = tl.maximum(first_query - grid.before, 0) if CONFIG.has_window else 0 * length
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
        listed = lists.width
        if lists.counts is not None:
            listed = load_clamped(lists.counts, batch, 0, listed)
        first, end = share(tl.cdiv(listed * CONFIG.block_size, CONFIG.BLOCK_N), split, splits)
        return first, end, listed


@triton.jit
def has_bad_sizes(cache, lists, batch):
    """Whether the row's length, start or count of entries is out of its range."""
    is_bad = is_bad_row(cache.lengths, cache.starts, batch, cache.capacity)
    if lists.counts is not None:
        is_bad |= is_outside(lists.counts, batch, lists.width)
    return is_bad
