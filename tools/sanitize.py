"""Run every kernel under compute-sanitizer's memcheck and racecheck. This needs a GPU.

racecheck reports the code that Triton writes around `warp_specialize`, which hands arguments to
the other warps. In the machine code, a barrier that all warps wait at lies between each of those
writes and its reads. So these reports are counted and passed over, and any other fails the run.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each Gluon kernel's file. Its function starts the warps, and touches no shared memory itself.
KERNELS = {
    "forward_hopper": "tiled/hopper/forward.py",
    "backward_hopper": "tiled/hopper/backward.py",
}


def lines_of(file: str, function: str) -> list[str]:
    """Each of a function's lines, as the sanitizer names it."""
    path = ROOT / "kernels/sparse_attn" / file
    (node,) = (x for x in ast.parse(path.read_text()).body if getattr(x, "name", "") == function)
    return [f"{path.name}:{line}" for line in range(node.lineno, (node.end_lineno or 0) + 1)]


def races(report: str) -> tuple[list[str], int]:
    """The races in racecheck's report that matter, and how many others it has."""
    found = re.findall(r"Race reported.*(?:\n=+ +and .*)+", report)
    counted = re.search(r"RACECHECK SUMMARY: (\d+) hazard", report)
    if not counted or int(counted[1]) != len(found):
        raise ValueError(f"cannot read racecheck's report:\n{report}")
    known = {(kernel, line) for kernel, file in KERNELS.items() for line in lines_of(file, kernel)}

    def is_hand_over(race: str) -> bool:
        places = re.findall(r"access at (\w+)\+\w+ in (\S+)", race)
        return sum(place in known for place in places) == len(race.splitlines())

    real = [race for race in found if not is_hand_over(race)]
    return real, len(found) - len(real)


def run(tool: str, *options: str) -> str:
    """The tool's report on a test that launches every kernel, each buffer its own allocation."""
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0", *options]
    command += [sys.executable, "-m", "pytest", "-q", "tests/core/test_every_kernel.py"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    print(f"{tool}, for a minute or two", flush=True)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def main() -> None:
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    run("memcheck", "--error-exitcode", "1")
    real, passed_over = races(run("racecheck"))
    if real:
        sys.exit("\n".join(real))
    print(f"No stray access and no race. {passed_over} reports of Triton's hand-over passed over.")


if __name__ == "__main__":
    main()
