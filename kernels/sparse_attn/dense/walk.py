"""Which tile a program owns, and which tiles of the other side it walks.

Causal masks and windows are both a *band*: query i sees key j when i - before <= j <= i + after.
Read from the keys' side it is the same band with `before` and `after` exchanged, so the forward
pass and both backward kernels find their loops with one function.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import load_clamped


class Config(NamedTuple):
    """What a dense kernel is compiled for."""

    head_dim: int
    head_dim_v: int
    group: int  # query heads that share a key head
    own: int  # tokens in the tile that a program owns
    step: int  # tokens of the other side in one step
    precise: bool  # which tanh a softcap uses


class Problem(NamedTuple):
    """The sizes of a call."""

    grid: tuple[int, ...]  # sequences, heads, tiles in a plane, planes in a section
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
    live_first: tl.tensor  # its keys that are not padding
    live_end: tl.tensor
    shift: tl.tensor  # query i stands at key i + shift
    before: tl.tensor
    after: tl.tensor


class Walk(NamedTuple):
    """The tokens that a tile meets, and the steps that cover them."""

    first: tl.tensor
    end: tl.tensor
    first_step: tl.tensor
    clean_first: tl.tensor  # in these steps the whole tile meets every token, and needs no mask
    clean_end: tl.tensor
    masked_steps: tl.tensor


@triton.jit
def schedule(program, planes, tiles, section, LAST_FIRST: tl.constexpr):
    """This program's plane and tile. Under a causal mask, the longest tiles come first.

    Planes are taken a section at a time: as many as keep their keys in the L2 cache together.
    """
    first = program // tiles // section * section
    width = tl.minimum(section, planes - first)
    within = program - first * tiles
    tile = tiles - 1 - within // width if LAST_FIRST else within // width
    return first + within % width, tile


@triton.jit
def find_packed(offsets, sequences, tokens, slot, TILE: tl.constexpr):
    """The sequence and tile for a slot, by bisection.

    Sequence b's slots begin at offsets[b] // TILE + b, which leaves each one enough.
    """
    low, high = 0 * sequences, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = load_clamped(offsets, middle, 0, tokens) // TILE + middle <= slot
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low, slot - load_clamped(offsets, low, 0, tokens) // TILE - low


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
    live_first, live_end = 0, keys
    if problem.lengths is not None:
        live_end = load_clamped(problem.lengths, batch, 0, keys)
    if problem.starts is not None:
        live_first = load_clamped(problem.starts, batch, 0, live_end)
    shift = live_end - queries  # the last query stands at the last key
    before, after = problem.window[0] - shift, problem.window[1] + shift
    return Sequence(
        batch, q_base, k_base, queries, keys, live_first, live_end, shift, before, after
    )


@triton.jit
def find_tile(problem, program, TILE: tl.constexpr, OF_QUERIES: tl.constexpr):
    """This program's sequence and head, and the first token of its tile of queries or of keys."""
    sequences, heads, tiles, section = [n for n in problem.grid]
    if problem.q_offsets is None:
        plane, tile = schedule(program, sequences * heads, tiles, section, OF_QUERIES)
        batch, head = plane // heads, plane % heads
    else:
        head, slot = schedule(program, heads, tiles, section, OF_QUERIES)
        offsets = problem.q_offsets if OF_QUERIES else problem.k_offsets
        tokens = problem.tokens[0 if OF_QUERIES else 1]
        batch, tile = find_packed(offsets, sequences, tokens, slot, TILE)
        tile = tl.where(tile < 0, tokens // TILE + 1, tile)  # before the first sequence: no tokens
    return find_sequence(problem, batch), head, tile * TILE


@triton.jit
def band_walk(own_first, own_end, before, after, low, high, STEP: tl.constexpr):
    """The walk of the tokens own_first <= x < own_end, over those from `low` to `high`.

    Token x meets x - before to x + after. Some token of the tile meets each of `first` to `end`;
    all of them meet each of `all_first` to `all_end`.
    """
    first = tl.maximum(own_first - before, low)
    end = tl.minimum(own_end + after, high)
    is_empty = (own_end <= own_first) | (end <= first)
    first, end = tl.where(is_empty, 0, first), tl.where(is_empty, 0, end)
    all_first = tl.maximum(own_end - 1 - before, first)
    all_end = tl.maximum(tl.minimum(own_first + after + 1, end), 0)

    first_step, end_step = first // STEP, (end + STEP - 1) // STEP
    clean_first = tl.minimum((all_first + STEP - 1) // STEP, end_step)
    clean_end = tl.maximum(all_end // STEP, clean_first)
    masked_steps = end_step - first_step - (clean_end - clean_first)
    return Walk(first, end, first_step, clean_first, clean_end, masked_steps)


@triton.jit
def keys_seen(sequence, first_query, QUERIES: tl.constexpr, STEP: tl.constexpr):
    """The walk of some consecutive queries over the live keys."""
    s, end_query = sequence, tl.minimum(first_query + QUERIES, sequence.queries)
    return band_walk(first_query, end_query, s.before, s.after, s.live_first, s.live_end, STEP)


@triton.jit
def queries_seeing(sequence, first_key, KEYS: tl.constexpr, STEP: tl.constexpr):
    """The walk of the live ones among some consecutive keys, over the queries."""
    first = tl.maximum(first_key, sequence.live_first)
    end = tl.minimum(first_key + KEYS, sequence.live_end)
    return band_walk(first, end, sequence.after, sequence.before, 0, sequence.queries, STEP)


@triton.jit
def step_tokens(walk, count, MASKED: tl.constexpr, STEP: tl.constexpr):
    """The tokens of the count-th masked or clean step: the first, all, and which are met."""
    if MASKED:  # these lie on both sides of the clean steps
        step = walk.first_step + count
        first = (
            tl.where(step < walk.clean_first, step, step + walk.clean_end - walk.clean_first) * STEP
        )
        tokens = first + tl.arange(0, STEP)
        return first, tokens, (tokens >= walk.first) & (tokens < walk.end)
    else:
        first = (walk.clean_first + count) * STEP
        return first, first + tl.arange(0, STEP), tl.full([STEP], True, tl.int1)


@triton.jit
def in_band(sequence, queries, keys):
    """Whether these queries see these keys, padding aside."""
    return (keys >= queries - sequence.before) & (keys <= queries + sequence.after)
