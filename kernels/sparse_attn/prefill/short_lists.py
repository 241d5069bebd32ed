"""`sort_lists` for short lists, in one launch. An entry counts those that belong before it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import SortCall
from sparse_attn.core.tensors import entry, table
from sparse_attn.prefill import lists
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize

SHORT_LIST = 128  # entries at most: the work grows with their square
PADDING = tl.constexpr(lists.PADDING)


@triton.jit
def sort_short_lists(blocks, results, sizes, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rising, order, counts = results
    total, heads, query_blocks, width = sizes
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    indices = tl.arange(0, WIDTH)[None, :]
    exists = (rows < total) & (indices < width)
    at = rows // query_blocks // heads, rows // query_blocks % heads, rows % query_blocks, indices
    numbers = tl.load(entry(blocks, at), mask=exists, other=-1).to(tl.int64)
    numbers = tl.where(numbers < 0, PADDING, tl.minimum(numbers, PADDING)).to(tl.int32)

    is_earlier = indices[:, None, :] < indices[:, :, None]  # [1, an entry, another]
    is_repeated = (numbers[:, None, :] == numbers[:, :, None]) & is_earlier
    numbers = tl.where(tl.max(is_repeated.to(tl.int32), 2) > 0, PADDING, numbers)
    own, other = numbers[:, :, None], numbers[:, None, :]
    places = tl.sum(((other < own) | ((other == own) & is_earlier)).to(tl.int32), 2)
    tl.store(rising + rows * width + places, numbers, mask=exists)
    tl.store(order + rows * width + places, indices, mask=exists)
    listed = tl.sum((numbers < PADDING).to(tl.int32), 1, keep_dims=True)
    tl.store(counts + rows, listed, mask=rows < total)


def plan_sort(call: SortCall, results: Sequence[Tensor], device: Device) -> list[Launch]:
    """The launch that fills the lists, their entries' order and their counts."""
    total, width = results[2].numel(), max(16, triton.next_power_of_2(call.blocks.shape[3]))
    pairs = 2**18 if device.is_interpreter else 2**12  # for one program
    rows, sizes = max(1, pairs // width**2), do_not_specialize(total, *call.blocks.shape[1:])
    args = table(call.blocks), tuple(results), sizes, rows, width
    options = {"num_warps": 8 if width == SHORT_LIST else 4}
    return [Launch(sort_short_lists, triton.cdiv(total, rows), args, options)]
