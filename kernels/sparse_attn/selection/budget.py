"""How many blocks a row keeps. The host needs the most, and a kernel each row's own count."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.selection.summaries import blocks_touched

WHOLE = tl.constexpr(1_000_000)  # a share is held in millionths, so that a tenth of 30 is 3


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


@triton.jit
def allowance(budget, valid, length, BLOCK_SIZE: tl.constexpr):
    """How many blocks to keep, and the range of those that are not forced."""
    free_first, recent = tl.minimum(budget.first, valid), budget.recent
    own = tl.maximum(length - budget.new_tokens, 0) // BLOCK_SIZE
    free_end = tl.maximum(tl.where(recent > 0, own + 1 - recent, valid), free_first)
    share = tl.cdiv(valid.to(tl.int64) * budget.millionths, WHOLE).to(tl.int32)
    wanted = tl.maximum(tl.maximum(share, budget.least), valid - (free_end - free_first))
    return tl.minimum(wanted, valid), free_first, free_end
