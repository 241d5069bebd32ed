"""A kernel launch as a value, so that one description can be run, cached or only compiled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sparse_attn.runtime.device import INTERPRETED

MAX_PROGRAMS = 2**31 - 1  # grids have one axis, because the others end at 65,535
ALWAYS = {"enable_fp_fusion": True}  # the softmax counts on it, whatever Triton's default is


class DoNotSpecialize(int):
    """An integer argument whose value must not decide which kernel is compiled.

    Triton compiles a kernel anew for each integer that is 1 or a multiple of 16, and its own
    `do_not_specialize` does not reach inside a tuple. So a `Launch` compiles with an odd number in
    this one's place, and then passes the real one.
    """


def do_not_specialize(*numbers: int) -> tuple[int, ...]:
    return tuple(map(DoNotSpecialize, numbers))


def map_leaves(change: Callable[[Any], Any], x: Any) -> Any:
    """The same nested tuples, named or not, with `change` applied to all that is in them."""
    if not isinstance(x, tuple):
        return change(x)
    leaves = [map_leaves(change, each) for each in x]
    return type(x)(*leaves) if hasattr(x, "_fields") else tuple(leaves)


def _odd(x: Any) -> Any:
    if not isinstance(x, DoNotSpecialize):
        return x
    return 3 if -(2**31) <= x < 2**31 else 2**31 + 3  # an int32, or an int64


def plain_int(x: Any) -> Any:
    return int(x) if isinstance(x, DoNotSpecialize) else x


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self) -> Any:
        """The compiled kernel for the active Triton target. Nothing runs."""
        args = map_leaves(_odd, self.args)
        return self.kernel.run(*args, grid=(self.programs,), warmup=True, **self.options, **ALWAYS)


def check_grids(launches: Sequence[Launch]) -> None:
    if (most := max((x.programs for x in launches), default=0)) > MAX_PROGRAMS:
        raise ValueError(
            f"this call needs {most} programs, and a launch holds {MAX_PROGRAMS}: split the batch"
        )


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if device.type == "cuda":  # a new thread has no CUDA context, which a TMA descriptor needs
            torch.cuda.set_device(device)
        yield


def run(launches: Sequence[Launch], device: torch.device) -> None:
    """Run the launches in order, on the current stream of `device`; or refuse, and run none."""
    check_grids(launches)
    with on_device(device):
        for each in launches:
            if each.programs:
                kernel = each.kernel if INTERPRETED else each.compile()
                kernel[each.programs, 1, 1](*map_leaves(plain_int, each.args))
