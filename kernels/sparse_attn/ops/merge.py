"""`merge_states`: the combine kernel as a differentiable operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.calls import MergeCall
from sparse_attn.decoding.combine import plan_combine
from sparse_attn.reference.common import softmax
from sparse_attn.reference.decode import merge_reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autograd import Gradient
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.plans import planned
from sparse_attn.runtime.recording import empty


def merge_states(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Merge attention over disjoint sets of keys into attention over all of them.

    Gradients flow to both arguments from both results. A part whose lse is ``-inf``, or
    ``+inf`` as from flash-attn, is empty: its output is ignored, even if it holds NaN.

    Args:
        outs: ``[n, ..., D]``, or a list of ``n`` outputs, which is stacked.
        lses: ``[n, ...]``, or a list of ``n``: the natural log-sum-exp of each part.

    Returns:
        ``(out, lse)``, with the output in the dtype of ``outs`` and the lse in fp32. If every
        part is empty they are 0 and ``-inf``.
    """
    return _merge_states(_stacked("outs", outs), _stacked("lses", lses))


@planned
def _merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    if outs.ndim < 2 or outs.shape[-1] == 0:
        raise ValueError(f"outs must have shape [n, ..., D] with D >= 1, got {list(outs.shape)}")
    if lses.shape != outs.shape[:-1]:
        raise ValueError(
            f"lses must have the shape of outs without its last axis, {list(outs.shape[:-1])}, "
            f"got {list(lses.shape)}"
        )
    checks.tensor("lses", lses, checks.floats(), device=outs.device)
    return MERGE(MergeCall(outs, lses))


def _stacked(name: str, parts: Any) -> Tensor:
    if not isinstance(parts, (list, tuple)):
        checks.tensor(name, parts, checks.floats())
        return parts
    if not parts:
        raise ValueError(f"{name} must hold at least one tensor, got an empty list")
    checks.tensor(f"{name}[0]", parts[0], checks.floats())
    axes: dict[str, int | None] = {f"axis {i}": n for i, n in enumerate(parts[0].shape)}
    for i, part in enumerate(parts):
        checks.tensor(f"{name}[{i}]", part, [parts[0].dtype], axes, parts[0].device)
    return torch.stack(parts)


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, Tensor]:
    outs, lses = ctx.saved_tensors
    is_empty = lses.isinf()
    weights = softmax(lses.masked_fill(is_empty, -math.inf).movedim(0, -1))[0].movedim(-1, 0)
    parts = outs.float().masked_fill(is_empty[..., None], 0.0)
    grad_weights = (parts * grad_out).sum(-1)
    grad_lses = weights * (grad_weights - (weights * grad_weights).sum(0) + grad_lse)
    return (weights[..., None] * grad_out).to(outs.dtype), grad_lses.to(lses.dtype)


def _check_values(call: MergeCall) -> None:
    checks.values("lses", call.lses, call.lses.isnan(), "a number or an infinity")


def _allocate(call: MergeCall) -> tuple[Tensor, Tensor]:
    outs, lses = call
    return empty(outs, outs.shape[1:]), empty(lses, lses.shape[1:], torch.float32)


MERGE = Operator(
    "merge_states", MergeCall, allocate=_allocate, results=2,
    plan=lambda call, found, device: [plan_combine(*call, *found, False)],  # type: ignore[call-arg]
    reference=lambda call: merge_reference(*call), check_values=_check_values,
    gradient=Gradient(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _backward),
)  # fmt: skip
