"""NaN for the batch rows and heads whose lengths or windows are out of range.

The attention kernels clamp such a number, which keeps them inside their tensors. This kernel runs
after them and writes over the result, so their loops pay nothing for it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.numerics import round_to
from sparse_attn.core.tensors import entry, table
from sparse_attn.runtime.launch import Launch, do_not_specialize

TOKENS, CHANNELS = tl.constexpr(16), tl.constexpr(64)  # that are filled at once


class Limits(NamedTuple):
    """Numbers on the device, and the least and the most that are right."""

    numbers: Any  # broadcasts to [batch, head]
    least: int
    most: int  # -1 is no limit


class Guard(NamedTuple):
    """A call that is safe to run, and the launches that go before and after its own."""

    call: Any
    before: list[Launch]
    after: list[Launch]


class Target(NamedTuple):
    table: Any  # [batch, head, token, channel]
    sizes: tuple[int, ...]  # heads, tokens and channels


def target(x: Tensor) -> Target:
    """An output, a gradient or an lse, with heads before tokens."""
    x = x if x.ndim == 4 else x[..., None]
    return Target(table(x), do_not_specialize(*x.shape[1:]))


@triton.jit
def fill_tokens(x, batch, head, first, number):
    """Write `number` over one head's tokens from `first` on, if x has that head."""
    heads, tokens, size = x.sizes
    dtype: tl.constexpr = x.table.data.dtype.element_ty
    numbers = round_to(tl.full([TOKENS, CHANNELS], 0.0, tl.float32) + number, dtype)
    for token in range(first, tl.where(head < heads, tokens, 0), TOKENS):
        for channel in range(0, size, CHANNELS):
            rows, channels = token + tl.arange(0, TOKENS)[:, None], channel + tl.arange(0, CHANNELS)
            addresses = entry(x.table, (batch, head, rows, channels[None, :]))
            tl.store(addresses, numbers, mask=(rows < tokens) & (channels[None, :] < size))


@triton.jit(do_not_specialize=["heads"])
def spoil_bad_rows(targets, ranges, heads):
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    wrong = 0
    for i in tl.static_range(len(ranges)):
        number = tl.load(entry(ranges[i].numbers, (batch, head)))
        _, least, most = ranges[i]
        wrong += ((number < least) | ((number > most) & (most >= 0))).to(tl.int32)
    if wrong > 0:
        for i in tl.static_range(len(targets)):
            fill_tokens(targets[i], batch, head, 0, float("nan"))


def plan_bad_rows(results: Sequence[Tensor], ranges: Sequence[Limits]) -> list[Launch]:
    """The launch that follows the one that fills `results`. With no range, there is none."""
    if not ranges:
        return []
    batch, heads = results[0].shape[:2]
    tables = tuple(
        Limits(table(x.expand(batch, heads)), *do_not_specialize(*ends)) for x, *ends in ranges
    )
    return [Launch(spoil_bad_rows, batch * heads, (tuple(map(target, results)), tables, heads), {})]
