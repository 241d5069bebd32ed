"""The rotary embedding: pairs of channels turn by an angle that depends on the position."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import RotateCall
from sparse_attn.core.tensors import (
    entry,
    load_clamped,
    padded,
    row_starts,
    store_rows,
    table,
    view,
)
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize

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


def plan_rotation(call: RotateCall, out: Tensor, device: Device) -> list[Launch]:
    (batch, tokens, heads, size), (rotary, pairs) = call.q.shape, rotary_of(call.cos, call.sin)
    args = view(call.q.transpose(1, 2)), view(out.transpose(1, 2)), table(call.lengths), rotary
    sizes = heads, tokens * heads, call.pace, size, pairs, call.interleaved, ROWS
    return [Launch(rotate_rows, batch * triton.cdiv(tokens * heads, ROWS), (*args, *sizes), {})]
