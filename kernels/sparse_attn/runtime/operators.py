"""An operator: one checked call, on the reference or the kernels, as PyTorch needs to see it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.runtime import checks
from sparse_attn.runtime.autograd import Gradient
from sparse_attn.runtime.backends import chosen, require_kernels
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.plans import has_transforms, plan_for
from sparse_attn.runtime.recording import current
from sparse_attn.runtime.signatures import TENSORS, signature_of


class Operator:
    """Runs calls of one type, a named tuple whose first field is a tensor.

    - `allocate(call)` gives the results: None, a buffer, or a tuple of buffers.
    - `plan(call, results, device)` gives the launches that fill them.
    - `reference(call)` gives the same results from plain PyTorch.
    - `check_values(call)` reads the tensors, under SPARSE_ATTN_CHECK=1.
    - `prepare(call)` may replace tensors that the kernels cannot take as they are.
    - `mutates` names the fields that are changed in place.
    """

    def __init__(
        self, name: str, call_type: Any, *, plan: Callable[..., list[Launch]],
        allocate: Callable[[Any], Any] | None = None, results: int = 0,
        reference: Callable[[Any], Any] | None = None,
        check_values: Callable[[Any], None] = lambda call: None,
        prepare: Callable[[Any], Any] = lambda call: call, mutates: Sequence[str] = (),
        gradient: Gradient | None = None,
    ) -> None:  # fmt: skip
        self.call_type, self.first, self.mutates = call_type, call_type._fields[0], mutates
        self.allocate, self.plan, self.reference = allocate or (lambda call: None), plan, reference
        self.check_values, self.prepare = check_values, prepare
        self.op = torch.library.custom_op(
            f"sparse_attn::{name}", self._launch, mutates_args=mutates,
            schema=_schema(call_type, results, mutates),
        )  # fmt: skip
        self.op.register_fake(lambda *fields: self.allocate(call_type(*fields)))
        self.transformed = self.op
        if gradient is not None:
            self.op.register_autograd(gradient.backward, setup_context=gradient.setup_context)
            self.transformed = _for_transforms(self.op, gradient)

    def __call__(self, call: Any) -> Any:
        """The results, from the chosen back end."""
        if chosen.name == "torch" and self.reference is not None:
            return self.reference(self._ready(call))
        if current.recording is not None:
            return self._record(*self.prepare(call))
        require_kernels(self.first, *call)
        if not torch.compiler.is_compiling() and has_transforms():
            return self.transformed(*call)
        return self.op(*call)

    def _ready(self, call: Any) -> Any:
        if checks.values_wanted(call[0]):
            self.check_values(call)
        return self.prepare(call)

    def _record(self, *fields: Any) -> Any:
        call, recording = self.call_type(*fields), current.recording
        assert recording is not None
        results = self.allocate(call)
        recording.launches.extend(self.plan(call, results, recording.device))
        recording.written.extend(
            x for name in self.mutates if (x := getattr(call, name)) is not None
        )
        return results

    def _launch(self, *fields: Any) -> Any:
        """What PyTorch's operator runs."""
        call = self._ready(self.call_type(*fields))
        found = signature_of([x.as_subclass(Tensor) if _is_subclass(x) else x for x in call])
        plan = found and plan_for(self._record, "", found[0])
        assert found and plan, "an operator's plan may only allocate, take views and launch"
        return plan.run(*found[1:])


def _is_subclass(x: Any) -> bool:
    return isinstance(x, Tensor) and type(x) not in TENSORS


def _schema(call_type: Any, results: int, mutates: Sequence[str]) -> str:
    """The operator takes the call's fields, in order and with no defaults."""

    def prototype() -> None: ...

    fields = inspect.signature(call_type).parameters.values()
    prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [x.replace(default=x.empty) for x in fields],
        return_annotation=[None, Tensor][results] if results < 2 else tuple[results * (Tensor,)],  # type: ignore[misc,operator]
    )
    return torch.library.infer_schema(prototype, mutates_args=mutates)


def _for_transforms(op: Any, gradient: Gradient) -> Any:
    """`torch.func` cannot use the gradient that an operator has registered."""

    class Function(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *fields: op(*fields))
        setup_context = staticmethod(gradient.setup_context)
        backward = staticmethod(gradient.backward)

    return Function.apply
