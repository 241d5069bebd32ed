"""Products and casts that give the same result on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

from sparse_attn.runtime import device

INTERPRETED = tl.constexpr(device.INTERPRETED)


@triton.jit
def dot(a, b, acc=None):
    """acc + a @ b, summed in fp32. Products of fp32 numbers are true fp32, not tf32."""
    if INTERPRETED:
        # Its bf16 arithmetic is wrong. And in fp32, on some CPUs, q·k and k·q differ in their last
        # bits, where the backward pass needs the same logits from both.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        product = tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
        return product if acc is None else acc + product
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def row_products(a, b):
    """a @ b.T. In fp32 it is summed 16 channels at a time, because one long chain would drift."""
    if a.dtype == tl.float32 and a.shape[1] > 16 and not INTERPRETED:
        PIECES: tl.constexpr = a.shape[1] // 16
        a = a.reshape(a.shape[0], PIECES, 16).permute(1, 0, 2)
        return tl.sum(dot(a, b.reshape(b.shape[0], PIECES, 16).permute(1, 2, 0)), 0)
    else:
        return dot(a, b.T)


@triton.jit
def column_sums(x):
    """A GPU adds rows as a tree. The interpreter adds them in one chain, which drifts in fp32."""
    return tl.sum(x.to(tl.float64) if INTERPRETED else x, 0).to(tl.float32)


@triton.jit
def round_to(x, dtype: tl.constexpr):
    """Round fp32 numbers to the nearest of `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:  # its own cast rounds another way
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def add_product(total, a, b):
    """total + a @ b, for an fp32 `a`, which is first rounded to b's dtype."""
    if b.dtype == tl.float32:  # sum a step apart: one long chain of additions would drift
        return tl.fma(dot(a, b), 1.0, total)  # Triton would move a plain + into the product
    else:
        return dot(round_to(a, b.dtype), b, total)


@triton.jit
def at_most(x, ceiling):
    """The minimum, or NaN for NaN. A GPU's plain minimum would give the ceiling."""
    return tl.minimum(x, ceiling, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_least(x, floor):
    return tl.maximum(x, floor, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def any_of(conditions):
    return tl.max(conditions.to(tl.int32)) > 0


@triton.jit
def as_mask(condition):
    """Triton 3.9's interpreter spreads a scalar comparison in its operands' dtype, not as bools."""
    return tl.where(condition, True, False) if INTERPRETED else condition
