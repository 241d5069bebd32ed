"""Clearing and copying as launches, so that a plan needs no PyTorch operation."""

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.tensors import entry, table
from sparse_attn.runtime.launch import Launch

CHUNK = tl.constexpr(2048)  # numbers for one program


@triton.jit(do_not_specialize=["size"])
def fill_kernel(target, source, size):
    index = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    if source is None:
        tl.store(target + index, 0.0, mask=index < size)
    else:
        tl.store(target + index, tl.load(entry(source, (index,)), index < size), index < size)


def plan_fill(target: Tensor, source: Tensor | None = None) -> Launch:
    """Fill a contiguous tensor with zeros, or with a vector's numbers."""
    size = target.numel()
    return Launch(fill_kernel, triton.cdiv(size, CHUNK.value), (target, table(source), size), {})
