"""Reading an fp8 (e4m3) cache. Every such number is exact in fp16, so products are made there."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.tensors import View, entry, table, view
from sparse_attn.runtime import checks
from sparse_attn.runtime.device import Device


class Scale(NamedTuple):
    """What a stored number is multiplied by."""

    factor: float | None  # None for a cache that is not fp8
    of_head: Any  # a [key head] Table that multiplies the factor, or None


def scale_of(k: Tensor, factor: float, of_head: Tensor | None) -> Scale:
    return Scale(factor if k.dtype == checks.FP8 else None, table(of_head))


def cache_view(x: Tensor, device: Device) -> View:
    """A [B, S, Hk, D] cache for a kernel: as bytes, on a device that cannot convert its dtype."""
    as_bytes = x.dtype == checks.FP8 and not device.has_fp8
    return view((x.view(torch.uint8) if as_bytes else x).transpose(1, 2))


@triton.jit
def head_scale(scale, key_head):
    if scale.of_head is None:
        return scale.factor
    else:
        return scale.factor * tl.load(entry(scale.of_head, (key_head,))).to(tl.float32)


@triton.jit
def widen(x, dtype: tl.constexpr):
    """Numbers from a cache, in `dtype`. They are exact there."""
    if x.dtype == tl.uint8:  # move e4m3's bits to fp16's places; the exponents' biases differ by 8
        bits = x.to(tl.uint16)
        moved = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        return tl.where(bits & 0x7F == 0x7F, float("nan"), moved * 256.0).to(dtype)
    else:
        return x.to(dtype)


@triton.jit
def fit_to_fp16(queries):
    """bf16 rows as fp16 rows, and the power of two that each was divided by to fit."""
    if queries.dtype == tl.bfloat16:
        wide = queries.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), 1e-30)
        exponent = (largest.to(tl.int32, bitcast=True) >> 23) - 14  # the largest ends near 2**14
        shrink = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        return (wide * shrink).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)
    else:
        return queries, 1.0
