"""The operators of `block_sparse_attention`: on the tiled kernels, and on the gathering ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.calls import ListCall, SortCall
from sparse_attn.core.fill import plan_fill
from sparse_attn.gathered.plan import plan_backward, plan_forward
from sparse_attn.ops.tiled import (
    allocate_results,
    attention_operators,
    backward_type,
    recall,
    remember,
    with_wide_rows,
)
from sparse_attn.patterns.block_list_plan import list_attention
from sparse_attn.patterns.dense_plan import guard_dense
from sparse_attn.prefill.short_lists import plan_sort
from sparse_attn.runtime.autograd import Gradient, no_gradient
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.recording import empty
from sparse_attn.tiled.plan import Backward


def _forward_launches(call: ListCall, results: Sequence[Tensor], device: Device) -> list[Launch]:
    if not results[0].numel():
        return []
    call, before, after = guard_dense(call, results, False)
    out, lse = map(call.heads_first, results)
    return before + (plan_forward(call, out, lse, device) if len(out) else []) + after


def _allocate_gradients(back: Any) -> tuple[Tensor, ...]:
    """In fp32. For the bias: two sums over each entry's keys, for each of its queries."""
    shape = [0]
    if back.with_bias:
        shape = [2, *back.entry_bias.shape]
        shape[3] *= back.query_block_size
    shapes = back.q.shape, back.k.shape, back.v.shape, shape
    return tuple(empty(back.q, each, torch.float32) for each in shapes)


def _backward_launches(back: Any, grads: Sequence[Tensor], device: Device) -> list[Launch]:
    zeros = [plan_fill(grad) for grad in grads]
    if not back.out.numel():
        return zeros
    call, before, after = guard_dense(ListCall._make(back[5:]), grads[:3], True)
    views = map(call.heads_first, (*back[:4], *grads[:3]))
    tensors = Backward._make([*views, grads[3] if back.with_bias else None])
    return zeros + before + (plan_backward(call, tensors, device) if call.sequences else []) + after


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    out, lse, call, wanted = recall(ListCall, ctx)
    back = GATHER_BACKWARD.call_type(out, lse, grad_out, grad_lse, "entry_bias" in wanted, *call)
    *found, entry_sums = GATHER_BACKWARD(back)
    grads = {name: grad.to(out.dtype) for name, grad in zip("qkv", found)}
    if back.with_bias and not out.numel():
        grads["entry_bias"] = torch.zeros_like(call.entry_bias)
    elif back.with_bias:
        grads["entry_bias"] = _bias_gradient(call, entry_sums[0], entry_sums[1], grad_lse)
    return tuple(map(grads.get, call._fields))


def _bias_gradient(call: Any, sums: Tensor, masses: Tensor, grad_lse: Tensor) -> Tensor:
    """A query's sums should add up to its lse's gradient. They miss it by the error of `delta`,
    which comes from the rounded output, and which each entry has in proportion to its mass.
    """
    numbers = torch.arange(sums.shape[2], device=sums.device)
    if call.q_offsets is None:
        totals = call.heads_first(grad_lse)[:, :, numbers.clamp(max=call.longest_q - 1)]
    else:
        totals = grad_lse[(call.q_offsets[:-1, None] + numbers).clamp(0, len(grad_lse) - 1)].mT
    excess = (sums.sum(3) - totals)[..., None]
    sums = sums - torch.where(masses > 0, masses * excess, 0.0)
    return sums.unflatten(2, (-1, call.query_block_size)).sum(3).to(call.entry_bias.dtype)


def _allocate_sorted(call: SortCall) -> tuple[Tensor, ...]:
    blocks, shape = call.blocks, call.blocks.shape
    rising, order = empty(blocks, shape, torch.int32), empty(blocks, shape, torch.int64)
    return rising, order, empty(blocks, shape[:3], torch.int32)


SORT = Operator("sort_short_lists", SortCall, allocate=_allocate_sorted, results=3, plan=plan_sort)
ATTEND_LISTS, ATTEND_LISTS_BACKWARD = attention_operators(
    "block_sparse_attention", ListCall, list_attention, guard_dense
)
GATHER_BACKWARD = Operator(
    "gathered_attention_backward", backward_type(ListCall), allocate=_allocate_gradients, results=4,
    plan=_backward_launches, prepare=with_wide_rows,
    gradient=no_gradient("block_sparse_attention's gradient"),
)  # fmt: skip
GATHER = Operator(
    "gathered_attention", ListCall, allocate=allocate_results, results=2, plan=_forward_launches,
    gradient=Gradient(remember, _differentiate),
)  # fmt: skip
