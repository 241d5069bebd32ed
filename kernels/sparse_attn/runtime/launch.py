"""A kernel launch as a value, so that one description can be run or only compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

MAX_PROGRAMS = 2**31 - 1  # grids have one axis, because the others end at 65,535
ALWAYS = {"enable_fp_fusion": True}  # the softmax counts on it, whatever Triton's default is


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self) -> Any:
        """The compiled kernel for the active Triton target. Nothing runs."""
        options = self.options | ALWAYS
        return self.kernel.run(*self.args, grid=(self.programs,), warmup=True, **options)


def run(launches: Sequence[Launch], device: torch.device) -> None:
    """Run the launches in order, on the current stream of `device`; or refuse, and run none."""
    if (most := max(launch.programs for launch in launches)) > MAX_PROGRAMS:
        raise ValueError(
            f"this call needs {most} programs, and a launch holds {MAX_PROGRAMS}: split the batch"
        )
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if device.type == "cuda":  # a new thread has no CUDA context, which a TMA descriptor needs
            torch.cuda.set_device(device)
        for kernel, programs, args, options in launches:
            if programs:
                kernel[(programs,)](*args, **options, **ALWAYS)
