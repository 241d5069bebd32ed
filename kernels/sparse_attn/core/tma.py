"""Describing a [batch, head, token, channel] tensor to the copy engine (TMA).

A descriptor has at most five axes, and a video needs four: frame, row, column and channel. So
batch and head share the fifth, whose stride is the greatest common divisor of theirs.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.tensors import padded
from sparse_attn.runtime.checks import Triple
from sparse_attn.runtime.launch import do_not_specialize

ALIGNMENT = 16  # bytes, for the base and for every stride but the last
MAX_STRIDE = 2**40  # bytes


class Box(NamedTuple):
    """The token axis as some axes of a descriptor, and what one copy takes of each.

    Whatever a copy has outside `sizes` arrives as zeros.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in tokens
    block: tuple[int, ...]


def line(tokens: int, block: int) -> Box:
    return Box((tokens,), (1,), (block,))


def video(canvas: Triple, block: Triple) -> Box:
    return Box(canvas, (canvas[1] * canvas[2], canvas[2], 1), block)


def line_from_origin(tokens: int, block: int) -> Box:
    """Copies from origin + offset, with zeros for the tokens before the origin.

    The two are axes with one stride, and a negative offset is out of bounds. Their sum is not
    checked: the caller keeps each copy's end inside the tensor.
    """
    return Box((tokens, tokens), (1, 1), (1, block))


class BatchHead(NamedTuple):
    """The axis that batch and head share."""

    size: int
    stride: int
    steps: tuple[int, ...]  # along it, from one batch row to the next and from one head to the next


def batch_head_axis(x: Tensor) -> BatchHead:
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape[:2], x.stride())]
    stride = math.gcd(*strides) or ALIGNMENT
    steps = [each // stride for each in strides]
    size = 1 + sum((size - 1) * step for size, step in zip(x.shape, steps))
    return BatchHead(size, stride, do_not_specialize(*steps))


@triton.jit
def corner(steps, batch, head, coords) -> tuple[tl.tensor, ...]:
    """Where a copy starts on each of a descriptor's axes."""
    return (batch * steps[0] + head * steps[1],) + coords + (tl.cast(0, tl.int32),)


def is_addressable(x: Tensor) -> bool:
    """Whether a descriptor can describe x."""
    shared, size = batch_head_axis(x), x.element_size()
    offsets = x.data_ptr(), shared.stride * size, x.stride(2) * size
    in_range = 0 < x.stride(2) * x.shape[2] * size < MAX_STRIDE and shared.size < 2**29
    return x.stride(3) == 1 and in_range and all(n % ALIGNMENT == 0 for n in offsets)


def axes(x: Tensor, box: Box) -> tuple[list[int], list[int], list[int]]:
    """A descriptor's sizes, its strides and its block."""
    shared = batch_head_axis(x)
    strides = [shared.stride, *(x.stride(2) * each for each in box.strides), 1]
    return [shared.size, *box.sizes, x.shape[3]], strides, [1, *box.block, padded(x.shape[3])]
