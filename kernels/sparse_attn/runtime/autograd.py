"""A derivative that a kernel lacks raises when it is asked for, and is never dropped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad


# An operator, so that a compiled graph raises when its backward runs and not when it is traced.
@torch.library.custom_op("sparse_attn::no_backward", mutates_args=())
def no_backward(grad: torch.Tensor, name: str) -> torch.Tensor:
    raise NotImplementedError(f"{name} has no backward pass")


@no_backward.register_fake
def _(grad: torch.Tensor, name: str) -> torch.Tensor:
    return grad.new_empty(())


def refuse_tangents(*args: Any) -> None:
    """Raise on forward-mode differentiation, whose tangents a custom operator would drop."""
    for x in args:
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                "the kernels have no forward-mode derivative. The reference has one: "
                '`with sparse_attn.backend("torch"):`'
            )


class Gradient(NamedTuple):
    """An operator's backward pass, as `torch.autograd.Function` takes one."""

    setup_context: Callable[..., None]
    backward: Callable[..., tuple[Any, ...]]


def no_gradient(name: str) -> Gradient:
    """Makes `.backward()` raise an error that says `name`."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [
            (x.shape, x.dtype) if isinstance(x, torch.Tensor) and x.requires_grad else None
            for x in inputs
        ]

    def backward(ctx: Any, grad: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
        never = no_backward(grad, f'{name}, except under sparse_attn.backend("torch"),')
        return tuple(x and never.to(x[1]).expand(x[0]) for x in ctx.inputs)

    return Gradient(remember, backward)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.inputs = name, [(x.shape, x.dtype) for x in (result, *inputs)]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        never = no_backward(grad, ctx.call)
        return None, *[never.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


def tied(name: str, result: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
    """A result that depends on `inputs` through memory written in place. Its backward raises."""
    tracked = [x for x in inputs if x is not None and x.requires_grad]
    return _Tied.apply(name, result, *tracked) if tracked and torch.is_grad_enabled() else result
