"""Compile the kernels for each target GPU, and fail if one does not fit. This needs no GPU.

The interpreter accepts kernels that no GPU does, and cannot run Gluon at all.
"""

import argparse
import itertools
import json
import multiprocessing
import re
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton

from sparse_attn.runtime.device import release
from sparse_attn.runtime.launch import Launch
from sparse_attn.tiled.hopper.support import has_pipeline
from tools import launches
from tools.offline import (
    Resources,
    compile_for,
    loses_an_operand,
    product_loops,
    resources,
    spills_in_a_step,
    widens_a_constant,
)
from tools.settings import BF16, MAIN, PACKED, settings
from tools.targets import TARGETS

RECORD = Path(__file__).parents[1] / "book" / "results" / "targets.json"
H100 = TARGETS["sm_90"]
# The kernels whose common settings may spill. book/setup.md says why.
MAY_SPILL = {  # for "kernel: call"
    "sm_90": r"(dq_kernel: .*dense|dkv_kernel: .*|\w+_hopper: .*)",
    "gfx1100": r"dkv_kernel: .*",
}
MAY_SPILL_IN_A_STEP = {  # on these releases of Triton
    "backward_hopper: main on Hopper, a list a head, lists": ((3, 9),),
}


class Job(NamedTuple):
    target: str
    kernel: str
    call: str


def begin() -> None:
    warnings.filterwarnings("error", module="sparse_attn|triton")
    # Servers watch for compilations with this hook. It fails on a constexpr that is not JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None


def check(job: Job) -> tuple[Resources | None, list[str]]:
    """What one launch uses, and its faults."""
    _, device, target = TARGETS[job.target]
    name = f"{job.target} {job.kernel}: {job.call}"
    try:
        compiled = compile_for(target, settings(device)[job.kernel, job.call])
    except Exception as error:  # Triton's own errors cannot always be sent between processes
        return None, [f"{name}: {type(error).__name__}: {error}"]
    print(f"{name}: {(used := resources(compiled))}", flush=True)
    faults = []
    if used.shared_memory > device.shared_memory:
        faults.append(
            f"needs {used.shared_memory} bytes of shared memory, of {device.shared_memory}"
        )
    if job.call.startswith(MAIN) and used.spilled:
        if not re.fullmatch(MAY_SPILL.get(job.target, ""), f"{job.kernel}: {job.call}"):
            faults.append(f"spills {used.spilled} bytes")
        releases = MAY_SPILL_IN_A_STEP.get(f"{job.kernel}: {job.call}", ())
        is_known = release(triton.__version__) in releases
        if job.kernel.endswith("_hopper") and not is_known and spills_in_a_step(compiled):
            faults.append("spills in each step")
    if job.kernel.endswith("_hopper") and not product_loops(compiled):
        faults.append("the checks of its machine code cannot find its loops")
    if loses_an_operand(compiled):
        faults.append("ptxas wrote over an operand inside a loop")
    if widens_a_constant(compiled):
        faults.append("ptxas put a constant in place of masked fp8 numbers")
    return used, [f"{name}: {fault}" for fault in faults]


def check_variants() -> list[str]:
    """Many list widths, cache sizes, canvases and text lengths must share each kernel."""
    device = H100.device
    found: dict[str, list[Launch]] = defaultdict(list)
    backend = "fastest" if has_pipeline(device) else "triton"
    for i in range(12):
        found["decode"] += launches.decode_launches(
            device, BF16, 128, listed=60 + i, capacity=1000 + i
        )
    for i in range(5):
        canvas, text = (12, 16, 16 + 8 * i), 1 + 15 * i
        found["tiles"] += launches.tile_launches(
            device, backend, BF16, 128, canvas=canvas, text=text
        )
        found["dense"] += launches.dense_launches(device, backend, BF16, 128, 120 + 8 * i)
        found["score"] += launches.score_launches(device, BF16, 128, 1, capacity=4096 + 576 * i)
        found["choice"] += launches.choice_launches(device, 64 + 9 * i)
        found["append"] += launches.append_launches(device, BF16, 128, 5 + i)
    variants = {
        (f"{call} {x.kernel.__name__}", compile_for(H100.triton, x).hash)
        for call in found for x in found[call]
    }  # fmt: skip
    return [] if len(variants) == len(dict(variants)) else [f"sizes alone gave {sorted(variants)}"]


def check_growth() -> list[str]:
    """A cache that grows token by token, with every block listed, must take few compilations."""
    decode, hashes = partial(launches.decode_launches, H100.device, BF16, 128, batch=1), set()
    for tokens in (*range(1, 66), *range(66, 4098, 29), 4097):
        found = decode(capacity=tokens, listed=triton.cdiv(tokens, 64), num_splits=None)
        hashes |= {compile_for(H100.triton, launch).hash for launch in found}
    return [] if len(hashes) <= 4 else [f"a growing cache took {len(hashes)} compilations"]


def check_pipelining() -> list[str]:
    """With grouped heads too, whose steps the kernel takes in one flat loop."""
    planned = launches.dense_launches(H100.device, "triton", BF16, 128, **PACKED)
    (launch,) = (x for x in planned if x.kernel.__name__ == "dkv_kernel")
    if re.search(r"async_copy.*ptr<bf16>", compile_for(H100.triton, launch).asm["ttgir"]):
        return []
    return ["a packed batch's backward pass does not load its steps ahead"]


CHECKS = check_variants, check_growth, check_pipelining


def jobs_for(target: str, record: dict[str, Any] | None) -> list[Job]:
    """Every launch; or with a record, each kernel's largest, and any kernel that it lacks."""
    jobs = [Job(target, *names) for names in settings(TARGETS[target].device)]
    kernels = record.get(target, {}) if record else {}
    largest = [job for job in jobs if kernels.get(job.kernel, {}).get("largest") == job.call]
    return largest + [job for job in jobs if all(job.kernel != x.kernel for x in largest)]


def summary(used: dict[Job, Resources]) -> dict[str, Any]:
    """For each target and kernel: its launches, their largest, and the main ones' worst spill."""
    found: dict[str, Any] = {}
    for (target, kernel), group in itertools.groupby(sorted(used), lambda job: job[:2]):
        largest = max(jobs := list(group), key=used.__getitem__)
        spills = [used[job].spilled for job in jobs if job.call.startswith(MAIN)]
        found.setdefault(target, {})[kernel] = {
            "launches": len(jobs),
            "largest": largest.call,
            "shared_memory": used[largest].shared_memory,
            "main_spill": max(spills, default=0),
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--kernels", default="", help="a regular expression for their names")
    parser.add_argument("--calls", default="", help="the same for their calls in settings.py")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes compile")
    parser.add_argument("--all", action="store_true", help="every setting, not only the largest")
    parser.add_argument(
        "--record", action="store_true", help=f"note each kernel's largest in {RECORD.name}"
    )
    options, record = parser.parse_args(), json.loads(RECORD.read_text())
    if options.record and (options.calls or not options.all):
        parser.error("--record needs --all, and every call")
    jobs = [job for x in options.targets for job in jobs_for(x, None if options.all else record)]
    jobs = [job for job in jobs if re.search(options.kernels, job.kernel)]
    if not (jobs := [job for job in jobs if re.search(options.calls, job.call)]):
        parser.error(f"no launch matches --kernels {options.kernels!r} --calls {options.calls!r}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), begin) as pool:
        is_whole = "sm_90" in options.targets and not options.kernels and not options.calls
        others = [pool.submit(x) for x in CHECKS if is_whole]
        results = dict(zip(jobs, pool.map(check, jobs)))
    faults = [x for _, own in results.values() for x in own] + [
        x for f in others for x in f.result()
    ]
    if faults:
        sys.exit("\n".join(faults))
    if options.record:
        found = summary({job: used for job, (used, _) in results.items() if used})
        for target, kernels in found.items():
            record[target] = record[target] | kernels if options.kernels else kernels
        RECORD.write_text(json.dumps(record, indent=1) + "\n")
    targets = ", ".join(options.targets)
    print(f"{len(jobs)} launches compile and fit on {targets}, with Triton {triton.__version__}.")


if __name__ == "__main__":
    main()
