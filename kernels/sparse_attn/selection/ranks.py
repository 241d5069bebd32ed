"""A row of scores as ranks: integers in the same order, among which a search can end exactly."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.pdl import pdl_wait, prefetch
from sparse_attn.core.tensors import entry
from sparse_attn.selection.budget import Budget, allowance
from sparse_attn.selection.scores import valid_blocks

NAN_RANK = tl.constexpr(2**32 - 2)  # above every score's, so that the block is not passed over


class Scores(NamedTuple):
    """What top-k reads. Each row, which is a key head's, is shared among `parts` programs."""

    data: Any  # contiguous [batch, key head, block]
    lengths: Any  # a [batch] Table
    starts: Any  # the same, or None
    budget: Budget
    key_heads: int
    blocks: int
    parts: int
    part_size: int  # in blocks


class TopConfig(NamedTuple):
    block_size: int
    held: int  # scores that one program searches in its registers
    tile: int  # scores in a step of its own part
    uses_pdl: bool


class Row(NamedTuple):
    scores: tl.tensor  # their address
    size: tl.tensor  # how many there are
    valid: tl.tensor  # how many are of blocks that hold a token
    free_first: tl.tensor  # the blocks before this one are forced
    free_end: tl.tensor  # and so are those from this one on


class Part(NamedTuple):
    """One program's share of a row."""

    batch: tl.tensor
    row: tl.tensor  # its number, among all batch rows and key heads
    index: tl.tensor  # among the row's parts
    first: tl.tensor  # of its valid blocks
    end: tl.tensor


@triton.jit
def start_part(scores, SIGNALS: tl.constexpr, CONFIG: tl.constexpr):
    """Wait for the kernel before. Gives the row, the part, how many to keep, and if it is bad."""
    number, index = tl.program_id(0) // scores.parts, tl.program_id(0) % scores.parts
    batch, own = number // scores.key_heads, scores.data + number.to(tl.int64) * scores.blocks
    if CONFIG.uses_pdl:
        prefetch(entry(scores.lengths, (batch,)))  # so that the divisions come before the wait
    pdl_wait(CONFIG.uses_pdl, SIGNALS)
    valid, _, length, is_bad = valid_blocks(
        scores.lengths, scores.starts, batch, scores.blocks, CONFIG.block_size
    )
    wanted, free_first, free_end = allowance(scores.budget, valid, length, CONFIG.block_size)
    first = index * scores.part_size
    end = tl.minimum(first + scores.part_size, valid)
    part = Part(batch, number.to(tl.int64), index, first, end)
    return Row(own, scores.blocks, valid, free_first, free_end), part, wanted, is_bad


@triton.jit
def ranks(row, first, COUNT: tl.constexpr):
    """Unsigned integers in the scores' order: the top if forced, and 0 past the row's end."""
    numbers = first + tl.arange(0, COUNT)
    scores = tl.load(row.scores + numbers, mask=numbers < row.size, other=0.0).to(tl.float32)
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # adding 0 turns -0 into 0
    ordered = bits ^ (bits >> 31 | -(2**31))  # flip the sign; of a negative number, every bit
    ordered = tl.where(scores == scores, ordered, NAN_RANK - 2**32)
    is_free = (numbers >= row.free_first) & (numbers < row.free_end)
    ordered = tl.where(numbers < row.valid, tl.where(is_free, ordered, -1), 0)
    return ordered.to(tl.uint32, bitcast=True)
