"""TMA descriptors, and copies through them into a ring's slots."""

from collections.abc import Sequence

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparse_attn.core.tma import axes
from sparse_attn.tiled.hopper import releases


def descriptor(x: torch.Tensor, canvas: Sequence[int], box: Sequence[int]) -> TensorDescriptor:
    """Copies boxes from the tokens of x seen as `canvas`. What overhangs it arrives as zeros."""
    return _describe(x, *axes(x, canvas), box)


def descriptor_from_origin(x: torch.Tensor, tokens: int) -> TensorDescriptor:
    """Copies `tokens` tokens from origin + offset. Those before the origin arrive as zeros.

    Origin and offset are two axes with one stride, and a negative offset is out of bounds. Their
    sum is not checked: the caller keeps each box's end inside x.
    """
    sizes, strides = axes(x, [x.shape[2]])
    return _describe(x, sizes[:2] + sizes[1:], strides[:2] + strides[1:], [1, tokens])


def _describe(
    x: torch.Tensor, sizes: list[int], strides: list[int], box: Sequence[int]
) -> TensorDescriptor:
    block = [1, *box, x.shape[3]]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(block))
    return TensorDescriptor(x, sizes, strides, block, layout)


@gluon.jit
def copy_box(source, corner, slot, barrier):
    """Start copying one box into a [rows, channels] slot. `barrier` completes when it lands."""
    box = releases.reinterpret(slot, source.dtype, source.block_shape, source.layout)
    releases.async_load(source, corner, barrier, box)
