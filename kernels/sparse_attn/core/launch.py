"""A kernel launch as a value, so that one description can be run or only compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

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


def early_start(wanted: bool) -> dict[str, bool]:
    """The option that starts a kernel early. It must call `gdc_wait` before it touches memory."""
    return {"launch_pdl": True} if wanted else {}  # other vendors' compilers refuse the name


@triton.jit
def take_turn(EARLY: tl.constexpr):
    """In a kernel that started early: wait for the one before it, and let the next one start."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(address):
    """Have one thread start this address on its way to the L2 cache. It may precede `gdc_wait`.

    It also keeps the address's arithmetic ahead of that wait, where the compiler would not.
    """
    ASSEMBLY: tl.constexpr = """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first prefetch.global.L2 [$1]; }"""
    tl.inline_asm_elementwise(ASSEMBLY, "=r,l", [address], tl.int32, is_pure=False, pack=1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()
