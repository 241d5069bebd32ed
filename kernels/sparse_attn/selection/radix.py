"""The threshold of a row that is too long for one program, by radix select.

A launch settles one digit of the threshold, from the highest down. In each, every program counts
the digits in its own part of the row. The next launch adds up those counts, and so finds the digit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparse_attn.runtime.launch import DoNotSpecialize, Launch
from sparse_attn.runtime.recording import empty
from sparse_attn.selection.ranks import Scores, TopConfig, ranks, start_part

DIGIT_BITS, DIGITS = tl.constexpr(8), tl.constexpr(256)
MOST_PARTS = tl.constexpr(16)  # each program reads the counts of all


class Round(NamedTuple):
    """What a launch leaves to the next, for each of its programs."""

    counts: Any  # [programs, DIGITS], among the ranks that begin with the digits found so far
    progress: Any  # [programs, 3]: those digits, `room` and `above`, as in `next_digit`


@triton.jit
def next_digit(last, part, parts):
    """Add up a round's counts.

    Gives the threshold's digits so far, and the room that is left for ranks that begin with them.
    Of the ranks in earlier parts, it also gives how many are above those, and how many tie.
    """
    own = last.progress + tl.program_id(0).to(tl.int64) * 3
    prefix, room, above = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    others, digits = tl.arange(0, MOST_PARTS)[:, None], tl.arange(0, DIGITS)
    addresses = last.counts + (part.row * parts + others) * DIGITS + digits[None, :]
    counts = tl.load(addresses, mask=others < parts, other=0)
    total, earlier = tl.sum(counts, 0), tl.sum(tl.where(others < part.index, counts, 0), 0)
    digit = tl.sum((tl.cumsum(total, 0, reverse=True) >= room).to(tl.int32), 0) - 1
    room -= tl.sum(tl.where(digits > digit, total, 0), 0)
    above += tl.sum(tl.where(digits > digit, earlier, 0), 0)
    tied = tl.sum(tl.where(digits == digit, earlier, 0), 0)
    return (prefix << DIGIT_BITS | digit).to(tl.uint32, bitcast=True), room, above, tied


@triton.jit
def count_digits(scores, last, result, shift, CONFIG: tl.constexpr):
    """Count the digits that begin at bit `shift`. In the first round, `last` is None."""
    row, part, room, _ = start_part(scores, True, CONFIG)
    prefix, above = tl.cast(0, tl.uint32), 0
    if last is not None:
        prefix, room, above, _tied = next_digit(last, part, scores.parts)

    counts = tl.zeros([DIGITS], tl.int32)
    for first in range(part.first, part.end, CONFIG.tile):
        leading = ranks(row, first, CONFIG.tile) >> shift.to(tl.uint32)
        digits = (leading % DIGITS).to(tl.int32)
        counts += tl.histogram(digits, DIGITS, mask=leading >> DIGIT_BITS == prefix)

    program = tl.program_id(0).to(tl.int64)
    tl.store(result.counts + program * DIGITS + tl.arange(0, DIGITS), counts)
    tl.store(result.progress + program * 3, prefix.to(tl.int32, bitcast=True))
    tl.store(result.progress + program * 3 + 1, room)
    tl.store(result.progress + program * 3 + 2, above)


def plan_rounds(
    scores: Scores, programs: int, config: TopConfig, options: dict[str, Any]
) -> tuple[list[Launch], Round | None]:
    """The launches, and what the last of them leaves."""
    launches, last = [], None
    for shift in reversed(range(0, 32, DIGIT_BITS.value)):
        result = Round(*(empty(scores.data, (programs, n), torch.int32) for n in (DIGITS.value, 3)))
        args = scores, last, result, DoNotSpecialize(shift), config
        launches.append(Launch(count_digits, programs, args, options))
        last = result
    return launches, last
