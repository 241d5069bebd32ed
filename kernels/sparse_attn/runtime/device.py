"""The facts about a device that launch settings depend on."""

import functools
from dataclasses import dataclass

import torch
import triton
from packaging.version import Version

INTERPRETED: bool = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Device:
    """A GPU, or Triton's interpreter."""

    capability: int  # 90 for sm_90; 0 for anything that is not an NVIDIA GPU
    sm_count: int  # streaming multiprocessors
    shared_memory: int  # bytes that one program may use
    warp_size: int = 32
    is_interpreter: bool = False

    @property
    def has_large_memory(self) -> bool:
        return self.shared_memory >= 227 * 1024

    @property
    def has_least_memory(self) -> bool:
        return self.shared_memory < 99 * 1024

    @property
    def is_cramped(self) -> bool:
        """Whether only small tiles fit its registers: a T4 or a Radeon, but not an Instinct."""
        return self.has_least_memory and self.warp_size == 32

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def half_dtype(self) -> torch.dtype:
        """The 16-bit dtype that models run in. A T4 has no bf16 arithmetic."""
        return torch.float16 if 0 < self.capability < 80 else torch.bfloat16

    @property
    def has_fp8(self) -> bool:
        """Whether Triton converts e4m3 numbers with an instruction."""
        return self.capability >= 89

    @property
    def uses_tma(self) -> bool:
        """Whether to copy boxes with it. An sm_120 could, but its kernels would then spill."""
        return 90 <= self.capability < 120

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start before the one that it reads from has ended."""
        return self.capability >= 90


# The interpreter runs programs one by one. A few SMs make it split as a GPU would.
INTERPRETER = Device(0, sm_count=4, shared_memory=227 * 1024, is_interpreter=True)


@functools.cache
def describe(device: torch.device) -> Device:
    """The facts about the device that holds a tensor."""
    return inspect(device)


def half_dtype(device: torch.device | str) -> torch.dtype:
    return describe(torch.empty(0, device=device).device).half_dtype


def inspect(device: torch.device) -> Device:
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER
    found = torch.cuda.get_device_properties(device)
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    capability = 0 if torch.version.hip else 10 * found.major + found.minor
    return Device(
        capability, found.multi_processor_count, limits["max_shared_mem"], limits["warpSize"]
    )


def release(version: str) -> tuple[int, ...]:
    """The major and minor number of a version string."""
    return Version(version).release[:2]
