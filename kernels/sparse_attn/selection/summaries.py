"""The kernel that summarises a block's keys: by their minimum and maximum, or by their mean."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.caches import capacity_of, live_tokens, page_numbers, pages_of, within_page
from sparse_attn.core.configs import size_class
from sparse_attn.core.device import Device
from sparse_attn.core.fp8 import cache_view, head_scale, scale_of, widen
from sparse_attn.core.launch import Launch, ceil_div, early_start, power_of_two, take_turn
from sparse_attn.core.numerics import column_sums
from sparse_attn.core.views import load_rows, padded, store_rows, table, view

PARTS = {"minmax": 2, "pooled": 1}  # vectors in a block's summary


class Summaries(NamedTuple):
    """What :func:`summarize_blocks` keeps of a cache's keys."""

    data: Tensor
    """``[B, Hk, m, 2, D]``: each block's least and greatest key, channel by channel. For
    ``"pooled"`` it is ``[B, Hk, m, 1, D]``: the mean key."""
    block_size: int
    """Tokens in a block."""

    @property
    def is_pooled(self) -> bool:
        return self.data.shape[3] == PARTS["pooled"]


class Shape(NamedTuple):
    size: int
    block_size: int
    page_size: int
    keys_per_step: int
    early: bool


@triton.jit(do_not_specialize=["capacity", "key_heads", "touched", "blocks"])
def summarize(
    k, lows, highs, lengths, starts, pages, k_scale, capacity, key_heads, touched, blocks,
    SHAPE: tl.constexpr,
):  # fmt: skip
    """One program for each of a row's last `touched` blocks. With no `highs`, `lows` gets means."""
    key_head, program = tl.program_id(0) % key_heads, tl.program_id(0) // key_heads
    batch = program // touched
    take_turn(SHAPE.early)
    start, length = live_tokens(lengths, starts, batch, capacity)
    block = tl.cdiv(length, SHAPE.block_size) - 1 - program % touched
    if (block >= 0) & (block < blocks):
        first = block * SHAPE.block_size
        count = tl.minimum(length - first, SHAPE.block_size)
        low = tl.full([1, padded(SHAPE.size)], float("inf"), tl.float32)
        high, total, seen = -low, tl.zeros_like(low), 0
        for offset in range(0, SHAPE.block_size, SHAPE.keys_per_step):
            inside = offset + tl.arange(0, SHAPE.keys_per_step)
            tokens, live = start + first + inside, inside < count
            page = page_numbers(pages, batch, tokens, live, SHAPE.page_size)
            slot, live = within_page(pages, page, tokens, live, SHAPE.page_size)
            keys = widen(load_rows(k, page, key_head, slot, live, SHAPE.size), tl.float32)
            if k_scale.factor is not None:
                keys *= head_scale(k_scale, key_head)
            low = tl.minimum(low, tl.min(tl.where(live[:, None], keys, float("inf")), 0)[None])
            high = tl.maximum(high, tl.max(tl.where(live[:, None], keys, -float("inf")), 0)[None])
            # Dead keys load as 0, but ptxas 12.8 widens an fp8 0 that it can foresee into junk.
            total += column_sums(tl.where(live[:, None], keys, 0.0))[None]
            seen += tl.sum(live.to(tl.int32), 0)

        where, real = block + tl.arange(0, 1), tl.full([1], True, tl.int1)
        if highs is None:
            store_rows(lows, batch, key_head, where, real, total / tl.maximum(seen, 1), SHAPE.size)
        else:  # a block has no key if its pages do not exist
            low, high = tl.where(low > high, 0.0, low), tl.where(low > high, 0.0, high)
            store_rows(lows, batch, key_head, where, real, low, SHAPE.size)
            store_rows(highs, batch, key_head, where, real, high, SHAPE.size)


def blocks_touched(tokens: int, block_size: int) -> int:
    """The most blocks that so many consecutive tokens lie in."""
    return ceil_div(tokens - 1, block_size) + 1 if tokens else 0


def plan_summaries(
    summaries: Summaries, k: Tensor, lengths: Tensor, starts: Tensor | None,
    page_table: Tensor | None, k_factor: float, k_scales: Tensor | None, new_tokens: int,
    device: Device,
) -> Launch:  # fmt: skip
    data, capacity = summaries.data, capacity_of(k, page_table)
    # A block that is larger than the cache holds no more tokens, and would take more steps.
    block_size = min(summaries.block_size, power_of_two(capacity))
    batch, key_heads, blocks, _, size = data.shape
    touched = min(blocks, blocks_touched(new_tokens, block_size))
    pages, page_size = pages_of(k, page_table)
    keys_per_step = min(power_of_two(block_size), 8192 // size_class(size))
    shape = Shape(size, block_size, page_size, keys_per_step, device.has_dependent_launch)
    args = (
        cache_view(k, device), view(data[:, :, :, 0]),
        None if summaries.is_pooled else view(data[:, :, :, 1]), table(lengths), table(starts),
        pages, scale_of(k, k_factor, k_scales), capacity, key_heads, touched, blocks,
    )  # fmt: skip
    return Launch(summarize, batch * touched * key_heads, (*args, shape), early_start(shape.early))
