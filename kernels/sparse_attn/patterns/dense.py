"""Dense attention as a pattern. A causal mask is a sliding window with one side open.

Row x sees the columns from x - before to x + after. Read from the keys' side that is the same
window with `before` and `after` exchanged, so the transpose differs only in its `tile`. The blocks
that every row sees whole are segment 0, and those on either side of them are masked.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import is_index
from sparse_attn.patterns.sequences import find_tile, swizzle_group
from sparse_attn.tiled.pattern import Pattern, everywhere, past

MASKED = tl.constexpr(1)


class Range(NamedTuple):
    first: tl.tensor
    end: tl.tensor


class Rows(NamedTuple):
    base: tl.tensor  # where the sequence's row 0 is stored
    first: tl.tensor  # of this tile
    valid: Range
    count: tl.tensor  # in the sequence


class Columns(NamedTuple):
    base: tl.tensor
    before: tl.tensor
    after: tl.tensor
    seen: Range  # by some row of the tile
    origin: tl.tensor  # the first column of block 0
    blocks: Range  # that cover `seen`
    full: Range  # of those


class Work(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    sequence: Any
    rows: Rows
    columns: Columns


@triton.jit
def columns_seen(rows, before, after, valid):
    """The valid columns that some of the rows see."""
    first, end = (
        tl.maximum(rows.first - before, valid.first),
        tl.minimum(rows.end + after, valid.end),
    )
    is_empty = (rows.end <= rows.first) | (end <= first)
    return Range(tl.where(is_empty, 0, first), tl.where(is_empty, 0, end))


@triton.jit
def find_columns(base, rows, before, after, valid, CONFIG: tl.constexpr):
    """Sort the blocks that the rows meet into full ones and masked ones."""
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    seen = columns_seen(rows, before, after, valid)
    # TMA cannot mask its reads, so there the last block ends with the columns. Padding may be NaN.
    origin = seen.end - tl.cdiv(seen.end, BLOCK_N) * BLOCK_N if CONFIG.is_hopper else 0
    blocks = Range((seen.first - origin) // BLOCK_N, tl.cdiv(seen.end - origin, BLOCK_N))
    all_first = tl.maximum(rows.end - 1 - before, seen.first)  # what every row sees
    all_end = tl.maximum(tl.minimum(rows.first + after + 1, seen.end), 0)
    full_first = tl.minimum(tl.cdiv(all_first - origin, BLOCK_N), blocks.end)
    full = Range(full_first, tl.maximum((all_end - origin) // BLOCK_N, full_first))
    return Columns(base, before, after, seen, origin, blocks, full)


@triton.jit
def query_tile(problem, index, member, CONFIG: tl.constexpr):
    s, head, first = find_tile(problem, index, CONFIG.BLOCK_M, True)
    own, keys = (
        Range(first, tl.minimum(first + CONFIG.BLOCK_M, s.queries)),
        Range(s.valid_first, s.valid_end),
    )
    columns = find_columns(s.k_base, own, s.before, s.after, keys, CONFIG)
    return Work(s.batch, head, s, Rows(s.q_base, first, Range(0, s.queries), s.queries), columns)


@triton.jit
def key_tile(problem, index, member, CONFIG: tl.constexpr):
    s, head, first = find_tile(problem, index, CONFIG.BLOCK_M, False)
    queries = Range(0, s.queries)
    valid = columns_seen(queries, s.before, s.after, Range(s.valid_first, s.valid_end))
    own = Range(tl.maximum(first, valid.first), tl.minimum(first + CONFIG.BLOCK_M, valid.end))
    columns = find_columns(s.q_base, own, s.after, s.before, queries, CONFIG)
    return Work(s.batch, head, s, Rows(s.k_base, first, valid, s.keys), columns)


@triton.jit
def leader(problem, index, work, CONFIG: tl.constexpr):
    """The tile of keys before this one. With no left window, all steps start at the last query."""
    sequences, heads, tiles, group = problem.grid
    batch_heads = sequences * heads if problem.q_offsets is None else heads
    _, width = swizzle_group(index, batch_heads, tiles, group)
    return tl.where(work.rows.first > 0, index - width, -1)


@triton.jit
def rows(work, lanes, CONFIG: tl.constexpr):
    own, valid = work.rows.first + lanes, work.rows.valid
    return work.rows.base + own, (own >= valid.first) & (own < valid.end), own < work.rows.count


@triton.jit
def block_before(work, block, SEGMENT: tl.constexpr):
    """Steps run backwards, and the masked ones pass over the full blocks."""
    full = work.columns.full
    return (tl.where(block == full.end, full.first, block) if SEGMENT == MASKED else block) - 1


@triton.jit
def begin(work, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    """The cursor is a block's number."""
    blocks, full = work.columns.blocks, work.columns.full
    if SEGMENT == MASKED:
        steps = blocks.end - blocks.first - (full.end - full.first)
        return steps, block_before(work, blocks.end, SEGMENT)
    else:
        return full.end - full.first, full.end - 1


@triton.jit
def advance(work, block, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return block_before(work, block, SEGMENT)


@triton.jit
def columns(work, block, lanes, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    first, seen = work.columns.origin + block * CONFIG.BLOCK_N, work.columns.seen
    own, start = first + lanes, work.columns.base + first
    valid = (own >= seen.first) & (own < seen.end) if SEGMENT == MASKED else everywhere(lanes)
    # Widened before the lanes are added, a thread's tokens share one address, and spare registers.
    return (start if CONFIG.is_hopper else start.to(tl.int64)) + lanes, valid


@triton.jit
def mask(work, block, rows, columns, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    if SEGMENT == MASKED:
        own, seen = work.rows.first + rows, work.columns.seen
        first = tl.maximum(own - work.columns.before, seen.first)
        count = tl.maximum(tl.minimum(own + work.columns.after + 1, seen.end) - first, 0)
        return is_index(past(columns, first - work.columns.origin - block * CONFIG.BLOCK_N), count)
    else:
        return everywhere(columns)


@triton.jit
def is_full(work, block, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return SEGMENT != MASKED


@triton.jit
def coords(work, block, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    """In `tma.line_from_origin`, which gives zeros before the first column that is seen."""
    first = work.columns.seen.first
    return work.columns.base + first, work.columns.origin + block * CONFIG.BLOCK_N - first


_SHARED = dict(rows=rows, begin=begin, advance=advance, columns=columns, mask=mask, is_full=is_full)
DENSE = Pattern(tile=query_tile, coords=coords, **_SHARED)
DENSE_TRANSPOSE = Pattern(tile=key_tile, coords=coords, leader=leader, **_SHARED)
