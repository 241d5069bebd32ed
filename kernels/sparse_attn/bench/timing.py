"""Timing on the GPU. Contenders take turns, so that they share its clock speed and its heat."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Run = Callable[[], object]
CALLS_PER_GRAPH = 32  # at least
CALLS_PER_BURST = 128
HOST_ROUNDS = 15
PAUSE_CYCLES = 3e6  # for each millisecond of a queued burst: over a millisecond on any GPU
_shuffler = random.Random(0)  # one for all calls, so that a repeated run has other orders


def _microseconds(run: Run, repeats: int, pause: int = 0) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if pause:
        torch.cuda._sleep(pause)
    run()  # the GPU is then busy when the clock starts, and the host is ahead of it
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / repeats


def time_calls(
    runs: Mapping[str, Run], rounds: int = 5, burst_ms: float = 100, queued: bool = False
) -> dict[str, float]:
    """Median microseconds per call. In each round, each contender runs for about `burst_ms`.

    Their order is shuffled for each round, because one that follows a frugal kernel starts cooler.
    With `queued`, the GPU first idles while the host queues the burst, so a slow host is not timed.
    """
    pause = int(queued * burst_ms * PAUSE_CYCLES)
    names = list(runs)
    repeats = {name: math.ceil(1000 * burst_ms / _microseconds(runs[name], 1)) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in _shuffler.sample(names, len(names)):
            times[name].append(_microseconds(runs[name], repeats[name], pause))
    return {name: statistics.median(each) for name, each in times.items()}


def time_graphs(
    rotations: Mapping[str, Sequence[Run]], rounds: int = 7, burst_ms: float = 3
) -> dict[str, float]:
    """Median microseconds per call, replayed from CUDA graphs so that the host is not timed.

    A contender is a list of calls on different data, taken in rotation to keep the L2 cache cold.
    """
    graphs, calls = {}, {}
    stream = torch.cuda.Stream()
    for name, rotation in rotations.items():
        rotation[0]()  # compiles
        torch.cuda.synchronize()
        sequence = list(rotation) * math.ceil(CALLS_PER_GRAPH / len(rotation))
        graphs[name], calls[name] = torch.cuda.CUDAGraph(), len(sequence)
        with torch.cuda.stream(stream):
            graphs[name].capture_begin()
            try:
                for run in sequence:
                    run()
            finally:
                graphs[name].capture_end()
    times = time_calls({name: graph.replay for name, graph in graphs.items()}, rounds, burst_ms)
    return {name: each / calls[name] for name, each in times.items()}


def time_host(rotations: Mapping[str, Sequence[Run]]) -> dict[str, float]:
    """Median microseconds until a call returns, in bursts too short to fill the GPU's queue."""
    times: dict[str, list[float]] = {name: [] for name in rotations}
    for _ in range(HOST_ROUNDS):
        for name, rotation in rotations.items():
            sequence = list(rotation) * math.ceil(CALLS_PER_BURST / len(rotation))
            torch.cuda.synchronize()
            start = time.perf_counter()
            for run in sequence:
                run()
            times[name].append(1e6 * (time.perf_counter() - start) / len(sequence))
    return {name: statistics.median(each) for name, each in times.items()}
