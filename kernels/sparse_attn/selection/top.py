"""The kernel that lists a key head's best blocks. It does not sort: it finds a threshold.

Where rows are few, several programs share each. All find the same threshold, and each lists the
kept blocks of its own part.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import TopCall
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.core.pdl import pdl_options
from sparse_attn.core.tensors import table
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.selection.budget import Budget
from sparse_attn.selection.radix import MOST_PARTS, next_digit, plan_rounds
from sparse_attn.selection.ranks import NAN_RANK, Scores, TopConfig, ranks, start_part
from sparse_attn.selection.threshold import find_threshold

LEAST_HELD, MOST_HELD = 512, 8192  # scores in one program's registers
SMALL = 1024  # scores: so few are for four warps, and for one step of a loop over a part


@triton.jit
def marks_of(block_ranks, threshold):
    """1 for a rank above the threshold and 2**16 for a tie, so that one sum counts both."""
    return (block_ranks > threshold).to(tl.int32) + ((block_ranks == threshold).to(tl.int32) << 16)


@triton.jit
def search(row, part, wanted, CONFIG: tl.constexpr):
    """The threshold and the room for ties; and in earlier parts, the ranks above it and tied."""
    held = ranks(row, 0, CONFIG.held)
    threshold, room = find_threshold(wanted, held)
    earlier = 0
    if part.first > 0:
        is_earlier = tl.arange(0, CONFIG.held) < part.first
        earlier = tl.sum(tl.where(is_earlier, marks_of(held, threshold), 0), 0)
    return threshold, room, earlier & 0xFFFF, earlier >> 16


@triton.jit(do_not_specialize=["width"])
def keep_best(scores, last_round, lists, counts, width, CONFIG: tl.constexpr):
    """List the kept blocks in rising order, and then -1. Of equal scores, the lower number wins."""
    # No early signal: attention's programs would land unevenly among ours, and stay so.
    row, part, wanted, is_bad = start_part(scores, False, CONFIG)
    if last_round is None:
        threshold, room, above, tied = search(row, part, wanted, CONFIG)
    else:
        threshold, room, above, tied = next_digit(last_round, part, scores.parts)

    own_list, lanes = lists + part.row * width, tl.arange(0, CONFIG.tile)
    for first in range(part.first, part.end, CONFIG.tile):
        tile = ranks(row, first, CONFIG.tile)
        marks = marks_of(tile, threshold)
        before = tl.cumsum(marks, 0) - marks
        ties = tied + (before >> 16)
        is_kept = (tile > threshold) | ((tile == threshold) & (ties < room))
        indices = above + (before & 0xFFFF) + tl.minimum(ties, room)
        tl.store(own_list + indices, tl.where(tile == NAN_RANK, NO_CHOICE, first + lanes), is_kept)
        if first + CONFIG.tile < part.end:
            totals = tl.sum(marks, 0)
            above, tied = above + (totals & 0xFFFF), tied + (totals >> 16)

    for first in range(wanted + part.index * CONFIG.tile, width, scores.parts * CONFIG.tile):
        tl.store(own_list + first + lanes, tl.where(is_bad, NO_CHOICE, -1), first + lanes < width)
    is_first = tl.program_id(0) == part.batch * scores.key_heads * scores.parts
    tl.store(counts + part.batch, tl.where(is_bad, -1, wanted), mask=is_first)


def plan_top(call: TopCall, results: Sequence[Tensor], device: Device) -> list[Launch]:
    """The launches that fill the lists and their counts, from contiguous scores."""
    (batch, key_heads, blocks), (lists, counts) = call.scores.shape, results
    rows, is_long = batch * key_heads, blocks > MOST_HELD
    held = 0 if is_long else max(LEAST_HELD, triton.next_power_of_2(blocks))
    tile, warps = (LEAST_HELD, 8) if held > SMALL else (held or SMALL, 4)
    config = TopConfig(call.block_size, held, tile, device.has_pdl)
    tiles = max(1, triton.cdiv(blocks, tile))
    tiles_each = triton.cdiv(tiles, min(max(1, device.sm_count // max(1, rows)), MOST_PARTS.value))
    parts = triton.cdiv(tiles, tiles_each)
    scores = Scores(
        call.scores, table(call.lengths), table(call.starts),
        Budget(*do_not_specialize(*call.budget)),
        *do_not_specialize(key_heads, blocks, parts, tiles_each * tile),
    )  # fmt: skip
    options = {"num_warps": warps} | pdl_options(device.has_pdl)
    if held == 4096 and device.capability:
        options["maxnreg"] = 168  # ptxas would stop at 128, and two programs could share an SM
    rounds, last = plan_rounds(scores, rows * parts, config, options) if is_long else ([], None)
    args = scores, last, lists, counts, lists.shape[2], config
    return [*rounds, Launch(keep_best, rows * parts, args, options)]
