"""From a program's index to its sequence, head and tile, for padded and for packed batches."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import load_clamped


class DenseProblem(NamedTuple):
    """The sizes of a call."""

    grid: tuple[int, ...]  # sequences, heads, tiles of a head, heads in an L2 swizzle group
    tokens: tuple[int, ...]  # the sizes of q's and k's token axes
    window: tuple[int, ...]  # left and right; an open side is as wide as the tensors
    q_offsets: Any  # a Table of where each packed sequence begins, or None
    k_offsets: Any
    starts: Any  # a Table, or None
    lengths: Any


class Sequence(NamedTuple):
    """One sequence. Queries and keys are numbered from its own beginning."""

    batch: tl.tensor
    q_base: tl.tensor  # where its query 0 is stored
    k_base: tl.tensor
    queries: tl.tensor  # how many it has
    keys: tl.tensor
    valid_first: tl.tensor  # its keys that are not padding
    valid_end: tl.tensor
    shift: tl.tensor  # query i stands at key i + shift
    before: tl.tensor  # and sees the keys from i - before to i + after
    after: tl.tensor


@triton.jit
def swizzle_group(index, batch_heads, tiles, group):
    """The first head of this program's group, and how many it has."""
    first = index // tiles // group * group
    return first, tl.minimum(group, batch_heads - first)


@triton.jit
def swizzle(index, batch_heads, tiles, group, LAST_FIRST: tl.constexpr):
    """This program's batch-head index and tile. Under a causal mask, the longest tiles come first.

    Heads are taken a `group` at a time: as many as keep their keys in the L2 cache together.
    """
    first, width = swizzle_group(index, batch_heads, tiles, group)
    within = index - first * tiles
    tile = tiles - 1 - within // width if LAST_FIRST else within // width
    return first + within % width, tile


@triton.jit
def find_packed(offsets, sequences, tokens, index, TILE: tl.constexpr):
    """The sequence and its tile, for a tile's index among all, by bisection.

    Sequence b's indices begin at offsets[b] // TILE + b, which leaves each one enough.
    """
    low, high = 0 * sequences, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = load_clamped(offsets, middle, 0, tokens) // TILE + middle <= index
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low, index - load_clamped(offsets, low, 0, tokens) // TILE - low


@triton.jit
def extent(offsets, batch, tokens):
    """Where a sequence's tokens are stored, and how many there are."""
    if offsets is None:
        return 0, tokens
    else:
        base = load_clamped(offsets, batch, 0, tokens)
        return base, load_clamped(offsets, batch + 1, base, tokens) - base


@triton.jit
def find_sequence(problem, batch):
    """Layouts, packing and padding all end here, as a few numbers."""
    q_base, queries = extent(problem.q_offsets, batch, problem.tokens[0])
    k_base, keys = extent(problem.k_offsets, batch, problem.tokens[1])
    valid_first, valid_end = 0, keys
    if problem.lengths is not None:
        valid_end = load_clamped(problem.lengths, batch, 0, keys)
    if problem.starts is not None:
        valid_first = load_clamped(problem.starts, batch, 0, valid_end)
    shift = valid_end - queries  # the last query stands at the last key
    before, after = problem.window[0] - shift, problem.window[1] + shift
    return Sequence(
        batch, q_base, k_base, queries, keys, valid_first, valid_end, shift, before, after
    )


@triton.jit
def find_tile(problem, index, TILE: tl.constexpr, OF_QUERIES: tl.constexpr):
    """This program's sequence and head, and the first token of its tile of queries or of keys."""
    sequences, heads, tiles, group = problem.grid
    if problem.q_offsets is None:
        batch_head, tile = swizzle(index, sequences * heads, tiles, group, OF_QUERIES)
        batch, head = batch_head // heads, batch_head % heads
    else:
        head, among_all = swizzle(index, heads, tiles, group, OF_QUERIES)
        offsets = problem.q_offsets if OF_QUERIES else problem.k_offsets
        tokens = problem.tokens[0 if OF_QUERIES else 1]
        batch, tile = find_packed(offsets, sequences, tokens, among_all, TILE)
        tile = tl.where(tile < 0, tokens // TILE + 1, tile)  # before the first sequence: no tokens
    return find_sequence(problem, batch), head, tile * TILE
