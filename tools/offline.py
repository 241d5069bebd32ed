"""Compiling kernels for a GPU that this machine does not have."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from sparse_attn.runtime.device import INTERPRETED
from sparse_attn.runtime.launch import Launch

INSTRUCTION_BYTES = 16


class Resources(NamedTuple):
    shared_memory: int
    registers: int
    spilled: int  # bytes of stack for each thread


class _Driver(NamedTuple):
    """As much of a Triton driver as compiling needs."""

    target: GPUTarget

    def get_current_device(self) -> GPUTarget:
        return self.target  # Triton keeps a cache for each device

    def get_current_stream(self, device: GPUTarget) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target


def compile_for(target: GPUTarget, launch: Launch) -> Any:
    """Compile a launch whose tensors may be on the CPU. This process can run no kernel after."""
    if INTERPRETED:
        raise RuntimeError("unset TRITON_INTERPRET to compile kernels")
    triton.runtime.driver.set_active(_Driver(target))
    compiled = launch.compile()
    # Triton 3.6 writes a launcher only at the first launch, and it can refuse a kernel's arguments.
    if target.backend == "cuda" and hasattr(driver, "make_launcher"):
        descriptors = getattr(compiled.metadata, "tensordesc_meta", None)
        driver.make_launcher({}, compiled.src.signature, descriptors)
    return compiled


def machine_code(compiled: Any) -> list[str]:
    """Every instruction. Triton's own listing stops after the first 4,096."""
    listing = _cuobjdump("-sass", compiled.asm["cubin"])
    return re.findall(r"^\s*/\*[0-9a-f]{4,}\*/\s*(.*?)\s*;", listing, re.MULTILINE)


def product_loops(compiled: Any) -> list[tuple[list[str], list[str]]]:
    """Each loop of the machine code that uses Hopper's tensor cores, and the lines before it."""
    if "wgmma" not in compiled.asm.get("ptx", ""):
        return []
    lines, loops = machine_code(compiled), []
    for number, line in enumerate(lines):
        jump = re.search(r"@\S+ BRA (?:\S+, )?0x(\w+)", line)
        if jump and (first := int(jump[1], 16) // INSTRUCTION_BYTES) <= number:
            loops.append((lines[first:number], lines[:first]))
    return [(body, before) for body, before in loops if any("HGMMA" in x for x in body)]


def spills_in_a_step(compiled: Any) -> bool:
    """Whether a loop over keys or queries, as against one over jobs or heads, uses the stack."""
    loops = [(len(lead), len(lead + body), body) for body, lead in product_loops(compiled)]
    return any(
        re.search(r"\b(STL|LDL)\b", "\n".join(body))
        for first, end, body in loops
        if not any(first <= inner[0] and inner[1] < end for inner in loops)
    )


def loses_an_operand(compiled: Any) -> bool:
    """Whether ptxas wrote over a left operand that is loaded once and used in each step.

    The one in Triton 3.6 can give its registers to the weights, and the result is silently wrong.
    """
    for body, before in product_loops(compiled):
        loaded = _loaded(before)
        operands = set(re.findall(r"HGMMA\S* R\d+, (R\d+), gdesc\[\w+\], RZ", "\n".join(body)))
        reloaded = set(re.findall(r"LDSM\S* (R\d+)", "\n".join(body)))
        if operands & loaded - _loaded(before + body) - reloaded:
            return True
    return False


def _loaded(lines: list[str]) -> set[str]:
    """The registers that a load from shared memory wrote, and no rounding has written since."""
    writers = re.findall(r"(LDSM|F2FP)\S* (R\d+)", "\n".join(lines))
    last = {register: instruction for instruction, register in writers}
    return {register for register, instruction in last.items() if instruction == "LDSM"}


def widens_a_constant(compiled: Any) -> bool:
    """Whether ptxas converts a constant from fp8, where Triton 3.6's takes the wrong constant."""
    return "f16x2.e4m3x2" in compiled.asm.get("ptx", "") and bool(
        re.search(r"E4M3\.UNPACK_B R\d+, [-+\d]", "\n".join(machine_code(compiled)))
    )


def resources(compiled: Any) -> Resources:
    if "amdgcn" in compiled.asm:
        names = r"\.vgpr_count: +", r"\.private_segment_fixed_size: +"
        report = compiled.asm["amdgcn"]
    else:
        names, report = ("REG:", "STACK:"), _cuobjdump("-res-usage", compiled.asm["cubin"])
    registers, stack = (int(re.findall(rf"{name}(\d+)", report)[0]) for name in names)
    return Resources(compiled.metadata.shared, registers, stack)


@functools.lru_cache(maxsize=2)
def _cuobjdump(option: str, cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, option, str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
