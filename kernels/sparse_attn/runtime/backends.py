"""Which implementation takes a call."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import triton

from sparse_attn.runtime.autograd import refuse_tangents
from sparse_attn.runtime.device import INTERPRETED, release
from sparse_attn.runtime.recording import current

NAMES = ("hopper", "triton", "torch")


class _Choice(threading.local):
    # A thread-local object, because torch.compile can trace one and cannot trace a ContextVar.
    def __init__(self) -> None:
        self.name = "fastest"
        self.precision: torch.dtype | None = None  # set by the accuracy rule, for the references


chosen = _Choice()


@contextlib.contextmanager
def choose(name: str, precision: torch.dtype | None = None) -> Iterator[None]:
    """Set this thread's back end, and the dtype that the references compute in and return."""
    before = chosen.name, chosen.precision
    chosen.name, chosen.precision = name, precision
    try:
        yield
    finally:
        chosen.name, chosen.precision = before


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Force a back end for this thread's calls inside a ``with`` block.

    Outside such a block, each call takes the fastest kernel that fits it. A forced back end that
    cannot take a call raises ``ValueError``. Decoding and merging have no Hopper kernel, and run
    their Triton kernels under ``"hopper"``, as does a backward pass that the fused kernel does not
    take. A backward pass follows its forward call. Activation checkpointing repeats a call later,
    outside the block, so put the ``with`` inside the checkpointed function.

    Args:
        name: ``"hopper"`` (the Gluon pipeline), ``"triton"`` (the portable kernels) or
            ``"torch"`` (the reference: slow, differentiable, on any device, float64 too).
    """
    if name not in NAMES:
        raise ValueError(f"backend name must be one of {NAMES}, got {name!r}")
    return choose(name)


def _interpreter_can_loop() -> bool:
    import numpy  # the interpreter needs it, and the library does not

    return release(triton.__version__) > (3, 6) or release(numpy.__version__) < (2, 4)


_BROKEN_INTERPRETER = INTERPRETED and not _interpreter_can_loop()


def has_kernels(device: torch.device) -> bool:
    if INTERPRETED:
        return device.type in ("cuda", "cpu") and not _BROKEN_INTERPRETER
    return device.type == "cuda"


def require_kernels(name: str, x: torch.Tensor, *others: Any) -> None:
    """Raise unless the chosen back end can take `x`, which is called `name`, and other inputs."""
    if chosen.name == "torch" or current.recording is not None:
        return
    refuse_tangents(x, *others)
    if _BROKEN_INTERPRETER:
        raise RuntimeError(
            "Triton 3.6's interpreter cannot run a loop with numpy 2.4 or newer: "
            "install 'numpy<2.4'"
        )
    if not has_kernels(x.device):
        raise ValueError(
            f"{name} is on {x.device}, and the kernels need a GPU. On a CPU, either set "
            "TRITON_INTERPRET=1 before Triton is imported, or make the call inside "
            '`with sparse_attn.backend("torch"):`'
        )
