"""The combine kernel: partial results merge by a softmax whose logits are their lses."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparse_attn.core.numerics import as_mask, column_sums, round_to
from sparse_attn.core.pdl import pdl_options, prefetch
from sparse_attn.core.softmax import NEG_INF, State, empty_state
from sparse_attn.core.tensors import disguise, reveal, view
from sparse_attn.decoding.settings import combine_settings
from sparse_attn.runtime.launch import Launch


@triton.jit
def row_offset(row, sizes, strides):
    """Where row number `row` starts, in a tensor whose middle axes have these sizes."""
    offset = 0 * row
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += row % reveal(sizes[axis]) * strides[1 + axis]
        row //= reveal(sizes[axis])
    return offset + row * strides[1]


@triton.jit
def merge_parts(state, part_outs, part_lses):
    """The state of one row with more parts in it. part_outs: [parts, channels]."""
    row_max = tl.maximum(state.row_max, tl.max(part_lses[None, :], 1))  # natural logs, here
    shift = tl.where(row_max == NEG_INF, 0.0, row_max)
    weights, alpha = tl.exp(part_lses[None, :] - shift[:, None]), tl.exp(state.row_max - shift)
    row_sum = state.row_sum * alpha + tl.sum(weights, 1)
    part_outs = tl.where(part_lses[:, None] == NEG_INF, 0.0, part_outs)  # an empty part may be junk
    added = column_sums(weights.T * part_outs)[None, :]
    return State(row_max, row_sum, state.acc * alpha[:, None] + added)


@triton.jit(do_not_specialize=["count"])
def combine_parts(
    outs, lses, lse_strides, out, lse, sizes, count, hands,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr, USES_PDL: tl.constexpr,
):  # fmt: skip
    """One program merges `count` parts, PARTS at a time, for some channels of one row."""
    PIECES: tl.constexpr = (SIZE + CHANNELS - 1) // CHANNELS
    row, piece = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES
    channels = piece * CHANNELS + tl.arange(0, CHANNELS).to(tl.int64)[None, :]
    lse_strides = [reveal(stride) for stride in lse_strides]
    row_outs = outs.data + row_offset(row, sizes, outs.strides) + channels * outs.strides[-1]
    row_lses = lses + row_offset(row, sizes, lse_strides)
    if USES_PDL:  # this kernel was started early: wait until the parts are written
        prefetch(row_lses)  # mostly so that the divisions above come before the wait
        gdc_wait()
        gdc_launch_dependents()
    if hands is not None:  # the batch rows have traded slots: see `dealing`
        hand = hands + 2 * (row // reveal(sizes[1]))
        shift, count = tl.load(hand).to(tl.int64), tl.load(hand + 1)
        row_outs, row_lses = row_outs + shift * outs.strides[0], row_lses + shift * lse_strides[0]

    state = empty_state(1, CHANNELS)
    for first in range(0, count, PARTS):
        parts = first + tl.arange(0, PARTS).to(tl.int64)
        part_lses = tl.load(row_lses + parts * lse_strides[0], mask=parts < count, other=NEG_INF)
        part_lses = tl.where(part_lses == -NEG_INF, NEG_INF, part_lses)  # flash-attn's empty part
        mask = (parts[:, None] < count) & (channels < SIZE)
        part_outs = tl.load(row_outs + parts[:, None] * outs.strides[0], mask=mask, other=0.0)
        state = merge_parts(state, part_outs.to(tl.float32), part_lses.to(tl.float32))

    row_sum = tl.where(state.row_sum == 0.0, 1.0, state.row_sum)  # every part was empty
    result, log_sum = state.acc / row_sum[:, None], state.row_max + tl.log(row_sum)
    tl.store(out + row * SIZE + channels, round_to(result, out.dtype.element_ty), channels < SIZE)
    tl.store(lse + row + tl.arange(0, 1), log_sum, mask=as_mask(piece == 0))


def plan_combine(
    outs: torch.Tensor, lses: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, uses_pdl: bool,
    hands: torch.Tensor | None = None,
) -> Launch:  # fmt: skip
    """Merge outs [n, ..., D] and lses [n, ...] into contiguous `out` and `lse`.

    With `uses_pdl`, the launch overlaps the kernel before it, which must have signalled.
    """
    if lses.ndim == 1:
        outs, lses = outs[:, None], lses[:, None]
    count, size = outs.shape[0], outs.shape[-1]
    config = combine_settings(count if hands is None else 2 * count)
    channels = min(config.channels, triton.next_power_of_2(size))
    args = (view(outs), lses, disguise(*lses.stride()), out, lse, disguise(*lses.shape[1:]), count)
    options = {"num_warps": config.warps} | pdl_options(uses_pdl)
    programs = lse.numel() * triton.cdiv(size, channels)
    constants = size, channels, config.parts, uses_pdl
    return Launch(combine_parts, programs, (*args, hands, *constants), options)
