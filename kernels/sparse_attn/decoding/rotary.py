"""The rotary embedding: pairs of channels turn by an angle that depends on the position."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.tensors import (
    entry,
    load_clamped,
    padded,
    row_starts,
    store_rows,
    table,
    view,
)
from sparse_attn.reference.common import nan_where, result_dtypes, working_dtype
from sparse_attn.runtime import launch
from sparse_attn.runtime.autograd import refuse_backward
from sparse_attn.runtime.backends import chosen
from sparse_attn.runtime.launch import do_not_specialize

ROWS = 16  # heads of tokens, for one program


class Rotary(NamedTuple):
    cos: Any  # a [position, pair] Table
    sin: Any
    last: int  # the tables' last position


def rotary_of(cos: Tensor | None, sin: Tensor | None) -> tuple[Rotary | None, int]:
    """The kernels' argument `rotary`, and how many pairs of channels turn."""
    if cos is None or not cos.numel():
        return None, 0
    return Rotary(table(cos), table(sin), *do_not_specialize(len(cos) - 1)), cos.shape[1]


@triton.jit
def load_rotated(
    x, batch, heads, tokens, valid, rotary, positions,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Rows of x in fp32, with their first 2 * PAIRS channels turned."""
    starts, channels = row_starts(x, batch, heads, tokens)[:, None], tl.arange(0, padded(SIZE))
    channels = channels[None, :].to(tl.int64)
    rows = tl.load(starts + channels * x.strides[3], valid[:, None] & (channels < SIZE), 0.0)
    rows = rows.to(tl.float32)
    if rotary is not None:
        leads = channels % 2 == 0 if INTERLEAVED else channels < PAIRS
        pair = channels // 2 if INTERLEAVED else channels % PAIRS
        partner = channels + tl.where(leads, 1, -1) * (1 if INTERLEAVED else PAIRS)
        turns = valid[:, None] & (channels < 2 * PAIRS)
        others = tl.load(starts + partner * x.strides[3], turns, 0.0).to(tl.float32)
        index = (tl.minimum(positions, rotary.last)[:, None], pair)
        cos = tl.load(entry(rotary.cos, index), turns, 1.0).to(tl.float32)
        sin = tl.load(entry(rotary.sin, index), turns, 0.0).to(tl.float32)
        rows = rows * cos + tl.where(leads, -others, others) * sin
        rows = tl.where(positions[:, None] > rotary.last, float("nan"), rows)
    return rows


@triton.jit(do_not_specialize=["heads", "members", "pace"])
def rotate_rows(
    x, out, lengths, rotary, heads, members, pace,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Turn token t of batch row b to the position lengths[b] + pace * t."""
    tiles = tl.cdiv(members, ROWS)
    batch, member = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    head, token, valid = member % heads, member // heads, member < members
    positions = load_clamped(lengths, batch, 0, 2**30) + pace * token
    rows = load_rotated(x, batch, head, token, valid, rotary, positions, SIZE, PAIRS, INTERLEAVED)
    store_rows(out, batch, head, token, valid, rows, SIZE)


def plan_rotation(
    x: Tensor, out: Tensor, lengths: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, pace: int
) -> launch.Launch:
    (batch, tokens, heads, size), (rotary, pairs) = x.shape, rotary_of(cos, sin)
    args = view(x.transpose(1, 2)), view(out.transpose(1, 2)), table(lengths), rotary
    sizes = heads, tokens * heads, pace, size, pairs, interleaved, ROWS
    programs = batch * triton.cdiv(tokens * heads, ROWS)
    return launch.Launch(rotate_rows, programs, (*args, *sizes), {})


def rotate(
    x: Tensor, lengths: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, pace: int = 1
) -> Tensor:
    """[B, T, H, D] with token t turned to the position `lengths + pace * t`."""
    if chosen.name != "torch":
        return _rotate(x, lengths, cos, sin, interleaved, pace)
    if not cos.numel():
        return x
    positions = lengths.clamp(min=0)[:, None] + pace * torch.arange(x.shape[1], device=x.device)
    dtype, end, x = working_dtype(x), 2 * cos.shape[1], nan_where(positions >= len(cos), x)
    cos, sin = (each[positions.clamp(max=len(each) - 1), None].to(dtype) for each in (cos, sin))
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x[..., :end].to(dtype).unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned, x[..., end:]], -1).to(result_dtypes(x)[0])


@torch.library.custom_op("sparse_attn::rotate", mutates_args=())
def _rotate(
    x: Tensor, lengths: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, pace: int
) -> Tensor:
    out = x.new_empty(x.shape)
    launch.run([plan_rotation(x, out, lengths, cos, sin, interleaved, pace)], x.device)
    return out


_rotate.register_fake(lambda x, *_: x.new_empty(x.shape))
refuse_backward(_rotate, "the rotary embedding")
