"""Attention on any pattern as a pair of operators, forward and backward.

A call starts with q, k and v, and has the fields `deterministic` and `backend` and the method
`heads_first`. It may have a `bias` and `slopes`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.calls import unpack
from sparse_attn.core.fill import plan_fill
from sparse_attn.runtime.autograd import Gradient, no_backward, no_gradient
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.recording import empty
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.bad_rows import Guard
from sparse_attn.tiled.hopper.support import wants_fixed_bits
from sparse_attn.tiled.plan import Backward, plan_backward, plan_forward


def _unguarded(call: Any, results: Sequence[Tensor], is_backward: bool) -> Guard:
    return Guard(call, [], [])


def allocate_results(call: Any) -> tuple[Tensor, Tensor]:
    q, _, v = unpack(*call[:3])
    return empty(q, (*q.shape[:-1], v.shape[-1])), empty(q, q.shape[:-1], torch.float32)


def _allocate_gradients(back: Any) -> tuple[Tensor, ...]:
    """For q, k and v as they were packed, and for the bias in fp32. An unused one is empty."""
    grads = [empty(back.q, (0,) if x is None else x.shape) for x in (back.q, back.k, back.v)]
    return *grads, empty(back.q, back.bias.shape if back.with_bias else (0,), torch.float32)


def with_wide_rows(back: Any) -> Any:
    """After `out.sum()`, dO's channels have the stride 0, and would load one number at a time."""
    is_narrow = back.grad_out.stride(-1) != 1
    return back._replace(grad_out=back.grad_out.contiguous()) if is_narrow else back


def backward_type(call_type: Any) -> Any:
    """A backward operator's call: the results and their gradients, and then the forward call."""
    saved = dict.fromkeys(("out", "lse", "grad_out", "grad_lse"), Tensor)
    fields = saved | {"with_bias": bool} | call_type.__annotations__
    return NamedTuple("BackwardCall", list(fields.items()))  # type: ignore[operator]


def attention_operators(
    name: str, call_type: Any, attention_of: Callable[[Any], Attention],
    guard: Callable[[Any, Sequence[Tensor], bool], Guard] = _unguarded, **options: Any,
) -> tuple[Operator, Operator]:  # fmt: skip
    """The operator that gives (out, lse), which takes the `options`, and that of its gradient."""

    def forward_launches(call: Any, results: Sequence[Tensor], device: Device) -> list[Launch]:
        if not results[0].numel():
            return []
        call, before, after = guard(call, results, False)
        attention, (out, lse) = attention_of(call), map(call.heads_first, results)
        own = plan_forward(attention, out, lse, device, call.backend) if len(out) else []
        return before + own + after

    def backward_launches(back: Any, grads: Sequence[Tensor], device: Device) -> list[Launch]:
        if not back.out.numel():
            return [plan_fill(grad) for grad in grads]
        call = call_type._make(back[5:])
        targets = unpack(*(None if x is None else grad for x, grad in zip(call[:3], grads)))  # type: ignore[arg-type]
        call, before, after = guard(call, targets, True)
        attention, views = attention_of(call), map(call.heads_first, (*back[:4], *targets))
        grad_bias = grads[3].expand_as(attention.bias) if back.with_bias else None  # type: ignore[arg-type]
        tensors, mode = Backward._make([*views, grad_bias]), (call.backend, call.deterministic)
        own = plan_backward(attention, tensors, device, *mode) if len(attention.q) else []
        return [*before, plan_fill(grads[3]), *own, *after]

    backward = Operator(
        f"{name}_backward", backward_type(call_type), allocate=_allocate_gradients, results=4,
        plan=backward_launches, prepare=with_wide_rows, gradient=no_gradient(f"{name}'s gradient"),
    )  # fmt: skip
    forward = Operator(
        name, call_type, allocate=allocate_results, results=2, plan=forward_launches,
        gradient=Gradient(remember, functools.partial(_differentiate, call_type, backward)),
        **options,
    )  # fmt: skip
    return forward, backward


def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *[x if isinstance(x, Tensor) else None for x in inputs])
    ctx.options = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.is_wanted = [isinstance(x, Tensor) and x.requires_grad for x in inputs]


def recall(call_type: Any, ctx: Any) -> tuple[Tensor, Tensor, Any, dict[str, Tensor]]:
    """The output, the lse, the call as its backward pass runs, and the inputs to differentiate."""
    out, lse, *tensors = ctx.saved_tensors
    call = call_type._make(option if x is None else x for x, option in zip(tensors, ctx.options))
    wanted = {name: x for name, x, is_wanted in zip(call._fields, call, ctx.is_wanted) if is_wanted}
    call = call._replace(deterministic=wants_fixed_bits(call.backend, call.deterministic))
    return out, lse, call, wanted


def _differentiate(
    call_type: Any, backward: Operator, ctx: Any, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Any, ...]:
    out, lse, call, wanted = recall(call_type, ctx)
    bias, slopes = wanted.get("bias"), wanted.get("slopes")
    varies_by_key = bias is not None and bias.ndim > 0 and bias.shape[-1] != 1
    found = backward(backward.call_type(out, lse, grad_out, grad_lse, varies_by_key, *call))

    grads = {name: grad for name, grad in zip("qkv", found) if getattr(call, name) is not None}
    if bias is not None and varies_by_key:
        grads["bias"] = found[3].to(bias.dtype)
    elif bias is not None:  # it moves a whole row of logits, so it moves the lse and nothing else
        moved = call.heads_first(grad_lse.masked_fill(lse == -math.inf, 0.0))
        grads["bias"] = moved[..., None].sum_to_size(bias.shape).to(bias.dtype)
    if slopes is not None:
        grads["slopes"] = no_backward(grad_out, "alibi_slopes").to(slopes).expand_as(slopes)
    return tuple(map(grads.get, call._fields))
