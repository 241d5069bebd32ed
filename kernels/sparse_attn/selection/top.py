"""The kernel that lists a key head's best blocks. It does not sort: it finds a threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import TopCall
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.core.pdl import pdl_options, pdl_wait
from sparse_attn.core.tensors import table
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.selection.scores import valid_blocks
from sparse_attn.selection.summaries import blocks_touched

WHOLE = tl.constexpr(1_000_000)  # a share is held in millionths, so that a tenth of 30 is 3
LEAST_HELD, MOST_HELD = 512, 8192  # scores in one program's registers
BIN_BITS, BINS = tl.constexpr(5), tl.constexpr(32)  # a bin for each thread of a warp
NAN_RANK = tl.constexpr(2**32 - 2)  # above every score's, so that the block is not passed over


class Budget(NamedTuple):
    """How many blocks a row keeps, and which it must."""

    millionths: int  # of its valid blocks, rounded up
    least: int
    first: int  # forced
    recent: int  # forced, counted back from the first query's own
    new_tokens: int

    def width(self, blocks: int, block_size: int) -> int:
        """The most that a row of `blocks` blocks can keep."""
        own = blocks_touched(self.new_tokens, block_size)
        forced = self.first + (self.recent + own - 1 if self.recent else 0)
        return min(
            blocks, max(triton.cdiv(blocks * self.millionths, WHOLE.value), self.least, forced)
        )


class Row(NamedTuple):
    scores: tl.tensor  # their address
    valid: tl.tensor  # how many blocks there are
    free_first: tl.tensor  # the blocks before this one are forced
    free_end: tl.tensor  # and so are those from this one on


@triton.jit
def allowance(budget, valid, length, BLOCK_SIZE: tl.constexpr):
    """How many blocks to keep, and the range of those that are not forced."""
    free_first, recent = tl.minimum(budget.first, valid), budget.recent
    own = tl.maximum(length - budget.new_tokens, 0) // BLOCK_SIZE
    free_end = tl.maximum(tl.where(recent > 0, own + 1 - recent, valid), free_first)
    share = tl.cdiv(valid.to(tl.int64) * budget.millionths, WHOLE).to(tl.int32)
    wanted = tl.maximum(tl.maximum(share, budget.least), valid - (free_end - free_first))
    return tl.minimum(wanted, valid), free_first, free_end


@triton.jit
def ranks(row, first, HELD: tl.constexpr):
    """Unsigned integers in the scores' order: the top if forced, and 0 past the row's end."""
    numbers = first + tl.arange(0, HELD)
    scores = tl.load(row.scores + numbers, mask=numbers < row.valid, other=0.0).to(tl.float32)
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # adding 0 turns -0 into 0
    ordered = bits ^ (bits >> 31 | -(2**31))  # flip the sign; of a negative number, every bit
    ordered = tl.where(scores == scores, ordered, NAN_RANK - 2**32)
    is_free = (numbers >= row.free_first) & (numbers < row.free_end)
    ordered = tl.where(numbers < row.valid, tl.where(is_free, ordered, -1), 0)
    return ordered.to(tl.uint32, bitcast=True)


@triton.jit
def tally(block_ranks, low, shift):
    """How many ranks lie in each of BINS bins of 2**shift from `low`. The end bins are open."""
    bins = tl.minimum((tl.maximum(block_ranks, low) - low) >> shift, BINS - 1)
    return tl.histogram(bins.to(tl.int32), BINS)


@triton.jit
def rank_range(held, row, HELD: tl.constexpr):
    """The least rank, and how many bits above it the search must cover."""
    forced = tl.cast(-1, tl.uint32)
    low = tl.min(tl.where(held == 0, forced, held), 0)
    high = tl.max(tl.where(held == forced, 0, held), 0) + 1
    if row.valid > HELD:
        low, high = tl.cast(1, tl.uint32), forced
    exponent = (tl.maximum(high, low) - low).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return low, tl.minimum(tl.maximum(exponent - 126, 1), 32)


@triton.jit
def find_threshold(wanted, held, row, HELD: tl.constexpr):
    """The least rank that is kept, and how many blocks of just that rank there is room for.

    Each round counts the blocks that reach each of BINS evenly spaced ranks, and goes on inside
    the last bin that enough reach. Blocks past the first HELD are read again each time.
    """
    low, bits = rank_range(held, row, HELD)
    room = wanted
    while bits > 0:
        shift = tl.maximum(bits - BIN_BITS, 0).to(tl.uint32)
        counts = tally(held, low, shift)
        for first in range(HELD, row.valid, HELD):
            counts += tally(ranks(row, first, HELD), low, shift)
        reached = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts
        low += (tl.sum((reached >= wanted).to(tl.int32), 0) - 1).to(tl.uint32) << shift
        room = tl.minimum(room, tl.min(tl.where(reached < wanted, wanted - reached, wanted), 0))
        is_exact = tl.min(tl.abs(reached - wanted), 0) == 0  # all that reach `low` are kept
        bits, room = tl.where(is_exact, 0, shift.to(tl.int32)), tl.where(is_exact, wanted, room)
    return low, room


@triton.jit(do_not_specialize=["key_heads", "blocks", "width"])
def keep_best(
    scores, lists, counts, lengths, starts, budget, key_heads, blocks, width,
    BLOCK_SIZE: tl.constexpr, HELD: tl.constexpr, USES_PDL: tl.constexpr,
):  # fmt: skip
    """List the kept blocks in rising order, and then -1. Of equal scores, the lower number wins."""
    batch, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    own_list = lists + tl.program_id(0).to(tl.int64) * width
    pdl_wait(USES_PDL)
    valid, _, length, is_bad = valid_blocks(lengths, starts, batch, blocks, BLOCK_SIZE)
    wanted, free_first, free_end = allowance(budget, valid, length, BLOCK_SIZE)
    row = Row(scores + tl.program_id(0).to(tl.int64) * blocks, valid, free_first, free_end)
    held = ranks(row, 0, HELD)
    threshold, room = find_threshold(wanted, held, row, HELD)

    listed = 0
    for first in range(0, valid, HELD):
        if first > 0:
            held = ranks(row, first, HELD)
        marks = (held > threshold).to(tl.int32) + ((held == threshold).to(tl.int32) << 16)
        before = tl.cumsum(marks, 0) - marks  # two running counts in one integer
        indices = listed + (before & 0xFFFF) + tl.minimum(before >> 16, room)
        is_kept = (held > threshold) | ((held == threshold) & (before >> 16 < room))
        numbers = tl.where(held == NAN_RANK, NO_CHOICE, first + tl.arange(0, HELD))
        tl.store(own_list + indices, numbers, mask=is_kept)
        if first + HELD < valid:
            totals = tl.sum(marks, 0)
            ties = tl.minimum(totals >> 16, room)
            listed, room = listed + (totals & 0xFFFF) + ties, room - ties
    for first in range(wanted, width, HELD):
        indices = first + tl.arange(0, HELD)
        tl.store(own_list + indices, tl.where(is_bad, NO_CHOICE, -1), mask=indices < width)
    tl.store(counts + batch, tl.where(is_bad, -1, wanted), mask=key_head == 0)


def plan_top(call: TopCall, results: Sequence[Tensor], device: Device) -> list[Launch]:
    """The launch that fills the lists and their counts, from contiguous scores."""
    (batch, key_heads, blocks), (lists, counts) = call.scores.shape, results
    held = min(max(LEAST_HELD, triton.next_power_of_2(blocks)), MOST_HELD)
    args = (
        call.scores, lists, counts, table(call.lengths), table(call.starts),
        Budget(*do_not_specialize(*call.budget)), key_heads, blocks, lists.shape[2],
        call.block_size, held, device.has_pdl,
    )  # fmt: skip
    options = {"num_warps": 4 if held <= 1024 else 8} | pdl_options(device.has_pdl)
    if device.capability and (held == 4096 or (held < 4096 and device.capability in (80, 100))):
        options["maxnreg"] = 168  # ptxas would stop lower, and spill
    return [Launch(keep_best, batch * key_heads, args, options)]
