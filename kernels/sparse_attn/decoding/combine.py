"""The combine kernel: partial results merge by a softmax whose logits are their lses."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.numerics import as_mask, column_sums, round_to
from sparse_attn.core.pdl import pdl_options, pdl_wait, prefetch
from sparse_attn.core.softmax import LOG2_E, NEG_INF, State, empty_state, finish, softmax_weights
from sparse_attn.core.tensors import Table, view
from sparse_attn.decoding.settings import combine_settings
from sparse_attn.runtime.launch import DoNotSpecialize, Launch, do_not_specialize


class Parts(NamedTuple):
    """Partial results. A row is one query of one head."""

    outs: Any  # a [part, ..., channel] View
    lses: Any  # a [part, ...] Table
    sizes: tuple[int, ...]  # of the middle axes, which number the rows
    number: int  # of parts
    split_offsets: Any  # from the split scheduler, or None


class CombineConfig(NamedTuple):
    head_dim_v: int
    channels: int  # of one row, for one program
    parts: int  # merged in one step
    uses_pdl: bool


@triton.jit
def row_offset(row, sizes, strides):
    """Where row number `row` starts, in a tensor whose middle axes have these sizes."""
    offset = 0 * row
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += row % sizes[axis] * strides[1 + axis]
        row //= sizes[axis]
    return offset + row * strides[1]


@triton.jit
def find_parts(parts, row, channels, CONFIG: tl.constexpr):
    """The addresses of a row's first output and first lse, and its count of parts."""
    outs, lses, count = parts.outs, parts.lses, parts.number
    row_outs = outs.data + row_offset(row, parts.sizes, outs.strides) + channels * outs.strides[-1]
    row_lses = lses.data + row_offset(row, parts.sizes, lses.strides)
    if CONFIG.uses_pdl:
        prefetch(row_lses)  # mostly so that the divisions above come before the wait
    pdl_wait(CONFIG.uses_pdl)
    if parts.split_offsets is not None:
        record = parts.split_offsets + 2 * (row // parts.sizes[1])
        shift, count = tl.load(record).to(tl.int64), tl.load(record + 1)
        row_outs, row_lses = row_outs + shift * outs.strides[0], row_lses + shift * lses.strides[0]
    return row_outs, row_lses, count


@triton.jit
def merge_parts(state, outs, lses):
    """The state of one row with more parts in it. outs: [parts, channels]; lses: [parts]."""
    lses = tl.where(lses == -NEG_INF, NEG_INF, lses)  # flash-attn's empty part
    outs = tl.where(lses[:, None] == NEG_INF, 0.0, outs)  # an empty part may be junk
    row_max, row_sum, acc = state
    weights, alpha, row_max, row_sum = softmax_weights(row_max, row_sum, lses[None, :], 1.0, LOG2_E)
    return State(row_max, row_sum, acc * alpha[:, None] + column_sums(weights.T * outs)[None, :])


@triton.jit
def combine_kernel(parts, out, lse, CONFIG: tl.constexpr):
    """One program merges all the parts of some channels of one row."""
    SIZE: tl.constexpr = CONFIG.head_dim_v
    CHUNKS: tl.constexpr = (SIZE + CONFIG.channels - 1) // CONFIG.channels
    row, chunk = (tl.program_id(0) // CHUNKS).to(tl.int64), tl.program_id(0) % CHUNKS
    channels = chunk * CONFIG.channels + tl.arange(0, CONFIG.channels).to(tl.int64)[None, :]
    row_outs, row_lses, count = find_parts(parts, row, channels, CONFIG)

    state = empty_state(1, CONFIG.channels)
    for first in range(0, count, CONFIG.parts):
        part = first + tl.arange(0, CONFIG.parts).to(tl.int64)
        lses = tl.load(row_lses + part * parts.lses.strides[0], mask=part < count, other=NEG_INF)
        valid = (part[:, None] < count) & (channels < SIZE)
        outs = tl.load(row_outs + part[:, None] * parts.outs.strides[0], mask=valid, other=0.0)
        state = merge_parts(state, outs.to(tl.float32), lses.to(tl.float32))

    result, log_sum = finish(state, LOG2_E)
    tl.store(out + row * SIZE + channels, round_to(result, out.dtype.element_ty), channels < SIZE)
    tl.store(lse + row + tl.arange(0, 1), log_sum, mask=as_mask(chunk == 0))


def plan_combine(
    outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor, uses_pdl: bool,
    split_offsets: Tensor | None = None,
) -> Launch:  # fmt: skip
    """Merge outs [n, ..., D] and lses [n, ...] into contiguous `out` and `lse`.

    With `uses_pdl`, the launch overlaps the kernel before it, which must have signalled.
    """
    if lses.ndim == 1:
        outs, lses = outs[:, None], lses[:, None]
    count, size = outs.shape[0], outs.shape[-1]
    settings = combine_settings(count if split_offsets is None else 2 * count, lse.numel())
    channels = min(settings.channels, triton.next_power_of_2(size))
    sizes, strides = do_not_specialize(*lses.shape[1:]), do_not_specialize(*lses.stride())
    parts = Parts(view(outs), Table(lses, strides), sizes, DoNotSpecialize(count), split_offsets)
    args = parts, out, lse, CombineConfig(size, channels, settings.parts, uses_pdl)
    options = {"num_warps": settings.warps} | pdl_options(uses_pdl)
    return Launch(combine_kernel, lse.numel() * triton.cdiv(size, channels), args, options)
