"""Dense attention as PyTorch operators, so that autograd and torch.compile can use it."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_attn.dense.arguments import check_values
from sparse_attn.dense.call import Call, unpack
from sparse_attn.dense.plan import plan_attention, plan_gradients
from sparse_attn.runtime import launch
from sparse_attn.runtime.autograd import no_backward
from sparse_attn.runtime.device import describe
from sparse_attn.tiled.gradients import wide_rows
from sparse_attn.tiled.hopper.support import backward_backend

CALL_SCHEMA = (  # the fields of Call
    "Tensor[] inputs, Tensor? bias, Tensor? slopes, Tensor? q_offsets, Tensor? k_offsets, "
    "Tensor? starts, Tensor? lengths, Tensor? seed, str layout, SymInt left, SymInt right, "
    "float? scale, float? softcap, float dropout_p, SymInt longest_q, SymInt longest_k, "
    "bool deterministic"
)
OPTIONAL_TENSORS = 7  # after `inputs`


def allocate(call: Call) -> tuple[Tensor, Tensor]:
    """Room for the output and the lse."""
    q, _, v = unpack(call.inputs)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def allocate_gradients(call: Call, with_bias: bool) -> list[Tensor]:
    """Room for a gradient of each input, packed as it is, and then for the bias's in fp32."""
    grads = [x.new_empty(x.shape) for x in call.inputs]
    if with_bias and call.bias is not None:
        grads.append(call.bias.new_zeros(call.bias.shape, dtype=torch.float32))
    return grads


@torch.library.custom_op(
    "sparse_attn::attention",
    mutates_args=(),
    schema=f"(str backend, {CALL_SCHEMA}) -> (Tensor, Tensor)",
)
def forward(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    check_values(call)
    out, lse = allocate(call)
    if out.numel():
        launch.run(plan_attention(call, out, lse, describe(out.device), backend), out.device)
    return out, lse


@torch.library.custom_op(
    "sparse_attn::attention_backward",
    mutates_args=(),
    schema="(str backend, Tensor[] results, Tensor[] upstream, bool with_bias, "
    f"{CALL_SCHEMA}) -> Tensor[]",
)
def backward(backend: str, results: Any, upstream: Any, with_bias: bool, *fields: Any) -> Any:
    call, device = Call(*fields), results[0].device
    grads = allocate_gradients(call, with_bias)
    if not results[0].numel():
        return [grad.zero_() for grad in grads]
    upstream = wide_rows(upstream)
    own, grad_bias = grads[: len(call.inputs)], grads[-1] if with_bias else None
    launches = plan_gradients(call, results, upstream, own, grad_bias, describe(device), backend)
    launch.run(launches, device)
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, call = inputs[0], Call(*inputs[1:])
    ctx.save_for_backward(*output, *call[1 : 1 + OPTIONAL_TENSORS], *call.inputs)
    ctx.options = call[1 + OPTIONAL_TENSORS :]
    ctx.wanted = [x is not None and x.requires_grad for x in (call.bias, call.slopes)]


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    call = Call._make([saved[OPTIONAL_TENSORS:], *saved[:OPTIONAL_TENSORS], *ctx.options])
    backend = backward_backend(ctx.backend, call.deterministic)
    if torch.are_deterministic_algorithms_enabled():
        call = call._replace(deterministic=True)
    bias = call.bias if ctx.wanted[0] else None
    varies_by_key = bias is not None and bias.ndim > 0 and bias.shape[-1] != 1
    grads = backward(backend, [out, lse], [grad_out, grad_lse], varies_by_key, *call)

    grad_bias = grad_slopes = None
    if bias is not None and varies_by_key:
        grad_bias = grads.pop().to(bias.dtype)
    elif bias is not None:  # it moves a whole row of logits, so it moves the lse and nothing else
        moved = call.planes(grad_lse.masked_fill(lse == -math.inf, 0.0))
        grad_bias = moved[..., None].sum_to_size(bias.shape).to(bias.dtype)
    if call.slopes is not None and ctx.wanted[1]:
        grad_slopes = no_backward(grad_out, "alibi_slopes").to(call.slopes).expand_as(call.slopes)
    return None, grads, grad_bias, grad_slopes, *[None] * (len(call) - 3)


forward.register_fake(lambda backend, *fields: allocate(Call(*fields)))
backward.register_fake(lambda *args: allocate_gradients(Call(*args[4:]), args[3]))
forward.register_autograd(_differentiate, setup_context=_remember)
