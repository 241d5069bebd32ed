"""The GPUs that the kernels are compiled for, whether or not this machine has one."""

from typing import NamedTuple

from triton.backends.compiler import GPUTarget

from sparse_attn.runtime.device import Device

KIB = 1024


class Target(NamedTuple):
    example: str
    device: Device
    triton: GPUTarget


def nvidia(example: str, capability: int, multiprocessors: int, shared_memory: int) -> Target:
    device = Device(capability, multiprocessors, shared_memory)
    return Target(example, device, GPUTarget("cuda", capability, 32))


def amd(example: str, name: str, compute_units: int, lanes: int) -> Target:
    return Target(example, Device(0, compute_units, 64 * KIB, lanes), GPUTarget("hip", name, lanes))


TARGETS = {
    "sm_75": nvidia("T4", 75, 40, 64 * KIB),
    "sm_80": nvidia("A100", 80, 108, 163 * KIB),
    "sm_86": nvidia("RTX 3090", 86, 82, 99 * KIB),
    "sm_89": nvidia("RTX 4090", 89, 128, 99 * KIB),
    "sm_90": nvidia("H100", 90, 132, 227 * KIB),
    "sm_100": nvidia("B200", 100, 148, 227 * KIB),
    "sm_120": nvidia("RTX 5090", 120, 170, 99 * KIB),
    "gfx942": amd("MI300X", "gfx942", 304, 64),
    "gfx1100": amd("RX 7900 XTX", "gfx1100", 96, 32),
}
