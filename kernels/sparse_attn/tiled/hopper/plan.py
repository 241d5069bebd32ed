"""The launches of the Hopper kernels. Importing this module imports Gluon."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.core.fill import plan_fill
from sparse_attn.core.tensors import View, view
from sparse_attn.core.tma import Box, batch_head_axis
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import DoNotSpecialize, Launch
from sparse_attn.runtime.recording import empty
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.gradients import Saved
from sparse_attn.tiled.hopper.backward import backward_hopper
from sparse_attn.tiled.hopper.copies import descriptor
from sparse_attn.tiled.hopper.dq_accum import ACCUM_ROWS, Sizes, postprocess, preprocess
from sparse_attn.tiled.hopper.forward import forward_hopper
from sparse_attn.tiled.hopper.groups import count_parts, make_parts, plan_sum
from sparse_attn.tiled.hopper.products import BLOCK_N
from sparse_attn.tiled.hopper.scheduler import TileScheduler
from sparse_attn.tiled.hopper.support import ROWS
from sparse_attn.tiled.pattern import Blocks

CONSUMERS_PER_SM = 2  # one multiplies while the other does its softmax, in one program or in two
# By a program's consumers. An SM has 512 registers for each thread of a warpgroup. Three
# warpgroups or four start with equal shares, and a producer gives most of its share away.
OPTIONS = {2: {"num_warps": 4, "maxnreg": 168}, 1: {"num_warps": 4, "maxnreg": 128}}


def _descriptors(x: Tensor, boxes: Sequence[Box]) -> list[Any]:
    """For segment 0, and for segment 1 or None."""
    return [*(descriptor(x, box) for box in boxes), None][:2]


def plan_hopper_forward(attention: Attention, results: Any, device: Device) -> list[Launch]:
    (q, k, v), warpgroups = attention[:3], attention.warpgroups
    tiling, config = attention.lay_out(Blocks(warpgroups * ROWS, warpgroups * ROWS, False, True))
    scheduler = TileScheduler(empty(q, (1,), torch.int32), DoNotSpecialize(tiling.tiles))
    args = (
        *_descriptors(q, tiling.row_boxes), *_descriptors(k, tiling.column_boxes),
        *_descriptors(v, tiling.column_boxes), tuple(batch_head_axis(x).steps for x in (q, k, v)),
        results, scheduler, tiling.problem, attention.score_mod().common, config,
    )  # fmt: skip
    programs = min(tiling.tiles, device.sm_count * CONSUMERS_PER_SM // warpgroups)
    launch = Launch(forward_hopper, programs, args, OPTIONS[warpgroups])
    return [plan_fill(scheduler.counter), launch]


def plan_hopper_backward(
    attention: Attention, saved: Saved, forward: Any, grads: Sequence[View], is_ordered: bool
) -> list[Launch]:
    """forward: the output, the lse and its gradient. grads: of q, k and v."""
    (batch, heads, tokens, size), factor = attention.q.shape, attention.factor
    rows = (1 if attention.is_packed else batch) * heads
    dq_accum = empty(attention.q, (rows * saved.log_sums.data.shape[2], size), torch.float32)
    programs = attention.programs_over(attention.q, ACCUM_ROWS.value)
    rest = dq_accum, heads, tokens

    keys = attention.warpgroups * ROWS
    tiling, config = attention.lay_out(Blocks(keys, BLOCK_N.value, True, True, is_ordered))
    config, targets, sums = config._replace(parts=count_parts(attention)), grads[1:], []
    if config.parts > 1:
        parts = make_parts(attention), make_parts(attention)
        sums = [plan_sum(attention, *pair) for pair in zip(parts, targets)]
        targets = [view(x) for x in parts]
    progress = empty(attention.q, (tiling.tiles,), torch.int32) if is_ordered else None
    results = dq_accum, *targets, attention.score_mod().common.outer, factor
    args = (
        *_descriptors(attention.q, tiling.column_boxes),
        *_descriptors(saved.grad_out.data, tiling.column_boxes),
        saved, results, tiling.problem, progress, config,
    )  # fmt: skip
    return [
        *([] if progress is None else [plan_fill(progress)]),
        Launch(preprocess, programs, (saved, forward, *rest, Sizes(size, size)), {}),
        Launch(backward_hopper, tiling.tiles * config.parts, args, OPTIONS[attention.warpgroups]),
        Launch(postprocess, programs, (saved, grads[0], factor, *rest, size), {}),
        *sums,
    ]
