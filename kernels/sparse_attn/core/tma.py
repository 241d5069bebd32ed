"""Describing a [batch, head, token, channel] tensor to the copy engine (TMA).

A descriptor has at most five axes, and a video needs four: frame, row, column and channel. So
batch and head share the fifth, the *plane*, whose stride is the greatest common divisor of theirs.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sparse_attn.runtime.launch import do_not_specialize

ALIGNMENT = 16  # bytes, for the base and for every stride but the last
MAX_STRIDE = 2**40  # bytes


class Planes(NamedTuple):
    extent: int
    stride: int
    steps: tuple[int, ...]  # planes from one batch row to the next, and from one head to the next


def planes_of(x: torch.Tensor) -> Planes:
    return _planes(x.shape[:2], x.stride()[:2])


@functools.lru_cache(maxsize=1024)
def _planes(sizes: tuple[int, ...], given: tuple[int, ...]) -> Planes:
    strides = [stride if size > 1 else 0 for size, stride in zip(sizes, given)]
    stride = math.gcd(*strides) or ALIGNMENT
    steps = [each // stride for each in strides]
    extent = 1 + sum((size - 1) * step for size, step in zip(sizes, steps))
    return Planes(extent, stride, do_not_specialize(*steps))


@triton.jit
def plane_number(steps, batch, head) -> tl.tensor:
    return batch * steps[0] + head * steps[1]


def is_addressable(x: torch.Tensor) -> bool:
    """Whether a descriptor can describe x."""
    planes, size = planes_of(x), x.element_size()
    aligned = all(
        n % ALIGNMENT == 0 for n in (x.data_ptr(), planes.stride * size, x.stride(2) * size)
    )
    in_range = 0 < x.stride(2) * x.shape[2] * size < MAX_STRIDE and planes.extent < 2**29
    return x.stride(3) == 1 and aligned and in_range


def axes(x: torch.Tensor, canvas: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes and strides of x as [plane, *canvas, channel], over its first tokens."""
    planes = planes_of(x)
    strides = [x.stride(2) * math.prod(canvas[axis + 1 :]) for axis in range(len(canvas))]
    return [planes.extent, *canvas, x.shape[3]], [planes.stride, *strides, 1]
