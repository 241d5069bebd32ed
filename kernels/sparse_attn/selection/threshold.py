"""The threshold of a row that one program can hold in its registers."""

import triton
import triton.language as tl

BIN_BITS, BINS = tl.constexpr(5), tl.constexpr(32)  # a bin for each thread of a warp


@triton.jit
def tally(block_ranks, low, shift):
    """How many ranks lie in each of BINS bins of 2**shift from `low`. The end bins are open."""
    bins = tl.minimum((tl.maximum(block_ranks, low) - low) >> shift, BINS - 1)
    return tl.histogram(bins.to(tl.int32), BINS)


@triton.jit
def rank_range(held):
    """The least rank, and how many bits above it the search must cover.

    Ranks wrap around, which leaves missing blocks out of the minimum and forced ones out of the
    maximum.
    """
    low, high = tl.min(held - 1, 0) + 1, tl.max(held + 1, 0)
    exponent = (tl.maximum(high, low) - low).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return low, tl.minimum(tl.maximum(exponent - 126, 1), 32)


@triton.jit
def find_threshold(wanted, held):
    """The least rank that is kept, and how many blocks of just that rank there is room for.

    Each round counts the blocks that reach each of BINS evenly spaced ranks, and goes on inside
    the last bin that enough reach.
    """
    low, bits = rank_range(held)
    room = wanted
    while bits > 0:
        shift = tl.maximum(bits - BIN_BITS, 0).to(tl.uint32)
        counts = tally(held, low, shift)
        reached = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts
        low += (tl.sum((reached >= wanted).to(tl.int32), 0) - 1).to(tl.uint32) << shift
        room = tl.minimum(room, tl.min(tl.where(reached < wanted, wanted - reached, wanted), 0))
        is_exact = tl.min(tl.abs(reached - wanted), 0) == 0  # all that reach `low` are kept
        bits, room = tl.where(is_exact, 0, shift.to(tl.int32)), tl.where(is_exact, wanted, room)
    return low, room
