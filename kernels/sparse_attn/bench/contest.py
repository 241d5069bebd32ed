"""The rules for every contender: it is checked first, and timed at its best setting."""

import gc
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from sparse_attn.bench.timing import Run, time_calls

Results = dict[str, dict[str, Any]]
OURS = {"sparse_attn": "fastest", "sparse_attn, portable": "triton"}  # and their back ends


class Unavailable(Exception):
    """A rival does not take this case."""


def admit(
    entrants: Mapping[str, Callable[[], tuple[Any, float | None]]], skip: Collection[str]
) -> tuple[dict[str, Any], Results]:
    """Set up each entrant, which returns what to time and its checked error, or None.

    A rival that is missing, fails or is wrong gets a note and no time. Our own failure is raised.
    """
    runs: dict[str, Any] = {}
    results: Results = {}
    for name, enter in entrants.items():
        if any(word.lower() in name.lower() for word in skip):
            continue
        try:
            runs[name], error = enter()
            results[name] = {} if error is None else {"error": error}
        except Exception as failure:
            if name.startswith("sparse_attn"):
                raise
            results[name] = {"note": _describe(failure)}
    return runs, results


def _describe(failure: Exception) -> str:
    if isinstance(failure, ModuleNotFoundError):
        return f"not installed: {failure.name}"
    if isinstance(failure, Unavailable):
        return str(failure)
    kind = "wrong result" if isinstance(failure, AssertionError) else type(failure).__name__
    return f"{kind}: {' '.join(str(failure).split())[:200]}"


def best_settings(results: Results, times: Mapping[str, float]) -> Results:
    """Add the times, and of the entrants named "kernel/setting" keep each kernel's fastest."""
    best: Results = {}
    names = list(dict.fromkeys([*results, *times]))
    for kernel in dict.fromkeys(name.partition("/")[0] for name in names):
        own = [name for name in names if name.partition("/")[0] == kernel]
        name = min(own, key=lambda name: times.get(name, float("inf")))
        best[kernel] = dict(results.get(name, {}))
        if name in times:
            best[kernel]["microseconds"] = round(times[name], 2)
        if "/" in name:
            best[kernel]["setting"] = name.partition("/")[2]
    return best


def race(
    entrants: Mapping[str, Callable[[], tuple[Run, float]]], skip: Collection[str],
    flops: Mapping[str, int], result_bytes: int, burst_ms: float = 100,
) -> Results:  # fmt: skip
    """Check and time kernels that are long enough to call eagerly, and note their spare memory."""
    runs, results = admit(entrants, skip)
    for name, run in runs.items():
        extra = max(0, with_peak_bytes(run)[1] - result_bytes)
        results[name] |= {"flops": flops[name], "extra_bytes": extra}
    return best_settings(results, time_calls(runs, burst_ms=burst_ms))


def with_peak_bytes(run: Run) -> tuple[Any, int]:
    """A call's result, and the most bytes that it requests at once. Its blocks may be larger."""
    # Whatever an earlier call leaves to be freed during this one would hide as much.
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return run(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
