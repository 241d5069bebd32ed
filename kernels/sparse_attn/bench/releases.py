"""The dense and tile kernels under several releases of Triton, each in a process of its own."""

import functools
import multiprocessing
import statistics
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from sparse_attn.bench import dense, tile_gradients, tiles, video
from sparse_attn.bench.timing import Run, time_calls

ROUNDS, BURST_MS = 9, 40


class Case(NamedTuple):
    work: dense.Case | video.Case
    is_backward: bool


WORK: dict[str, dense.Case | video.Case] = {
    **{name: dense.CASES[name] for name in ("8K", "8K-causal", "8K-D64")},
    **{name: video.CASES[name] for name in ("18x48x80", "21x45x80")},
}
CASES = {
    f"{name}-{direction}": Case(work, direction == "backward")
    for name, work in WORK.items()
    for direction in ("forward", "backward")
}
_prepared: dict[str, Run] = {}  # in a worker


def prepare(case: Case) -> tuple[str, float]:
    """In a worker: compile and check the case. Gives Triton's version and the error."""
    _prepared.clear()
    torch.cuda.empty_cache()
    if isinstance(case.work, dense.Case):
        work = dense.Workload(case.work)
        enter = dense.enter_backward if case.is_backward else dense.enter_forward
        _prepared["run"], error = enter(work, dense.ours(work, "fastest"))
    else:
        suite = tile_gradients if case.is_backward else tiles
        _prepared["run"], error = suite.enter_ours(video.Workload(case.work), "fastest")
    torch.cuda.synchronize()
    return triton.__version__, error


def burst() -> float:
    return time_calls(_prepared, rounds=1, burst_ms=BURST_MS)["run"]


@functools.cache
def worker(folder: Path | None) -> ProcessPoolExecutor:
    """A process that imports Triton from `folder`, or else the installed one."""
    pool, path = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), sys.path
    sys.path = path if folder is None else [str(folder), *path]
    try:
        pool.submit(int)  # which starts it, with this path
    finally:
        sys.path = path
    return pool


def measure(case: Case, skip: Collection[str] = (), folders: Sequence[Path] = ()) -> dict[str, Any]:
    """A case's description, and its time under the installed Triton and each one in `folders`."""
    pools = [worker(folder) for folder in (None, *folders)]
    found = [each.result() for each in [pool.submit(prepare, case) for pool in pools]]
    times: list[list[float]] = [[] for _ in pools]
    for turn in range(ROUNDS):
        for place in range(turn, turn + len(pools)):
            times[place % len(pools)].append(pools[place % len(pools)].submit(burst).result())
    kernels = {
        f"sparse_attn, Triton {version}": {
            "error": error,
            "microseconds": round(statistics.median(each), 2),
        }
        for (version, error), each in zip(found, times)
    }
    return case.work._asdict() | {"kernels": kernels}
