"""How many splits: the count that a small model of the kernel says is fastest.

The model's unit of time is one step of a program that has the GPU to itself. Its constants come
from sweeps on an H100.
"""

import functools

import torch
import triton

from sparse_attn.decoding.settings import CROWD, STEP_BYTES
from sparse_attn.runtime import checks
from sparse_attn.runtime.device import describe

RESIDENT = 3  # programs that fit on an SM at once; twice as many in a crowd
SATURATING = 0.57  # fitted: the steps that HBM delivers for each SM in a unit of time
SHARING_COST = 0.33  # on a step, for each other program on the same SM
KNEE = 4  # how sharply one limit gives way to the other
WAVE_COST = 2.0  # to start a wave: its first loads overlap nothing
PROGRAM_COST = 0.4  # for each program on an SM: its query, and its partial result
COMBINE_COST = 1.6  # to run the combine kernel at all
PART_COST = 0.005  # for each part that it merges
MOST_SPLITS = 128
NEARLY_ONE = 1.2  # lists for each SM: above 1 and up to this, the model splits and should not
LONG_ROW = 64  # steps: so many in one program would outlast the rest of an uneven batch
SHARED_SPLITS = 3  # at least, for such a batch: no program is then over 1.5 times the mean


def modelled_time(units: int, steps: int, splits: int, multiprocessors: int) -> float:
    """The time to cut each of `units` lists of `steps` steps into `splits` shares."""

    def wave(programs: int) -> float:
        neighbours = triton.cdiv(programs, multiprocessors) - 1
        slowest_program = triton.cdiv(steps, splits) * (1 + SHARING_COST * neighbours)
        streaming = programs * (steps / splits) / (SATURATING * multiprocessors)
        return WAVE_COST + (slowest_program**KNEE + streaming**KNEE) ** (1 / KNEE)

    room = RESIDENT * multiprocessors * (2 if units > CROWD * multiprocessors else 1)
    full_waves, tail = divmod(units * splits, room)
    time = full_waves * wave(room) + (wave(tail) if tail else 0)
    time += PROGRAM_COST * units * splits / multiprocessors
    return time + (COMBINE_COST + PART_COST * splits if splits > 1 else 0)


@functools.lru_cache(maxsize=4096)
def fastest_splits(units: int, steps: int, multiprocessors: int, least: int) -> int:
    if least == 1 and multiprocessors < units <= NEARLY_ONE * multiprocessors:
        return 1
    candidates = range(least, max(1, min(steps, MOST_SPLITS)) + 1)
    return min(candidates, key=lambda splits: modelled_time(units, steps, splits, multiprocessors))


def choose_splits(
    batch: int,
    key_heads: int,
    keys: int,
    *,
    head_size: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    uneven: bool = False,
    multiprocessors: int | None = None,
) -> int:
    """The number of splits that :func:`decode` uses by default. Nothing is run or measured.

    A release may tune the answer. Pass ``num_splits`` to :func:`decode` to fix it.

    Args:
        batch: Batch rows.
        key_heads: Key heads. One whose query heads fill several tiles counts once for each.
        keys: Keys that each reads: a block list's width times the block size, or with no list the
            cache's size.
        head_size: The larger of the keys' and the values' head size.
        dtype: The cache's dtype.
        uneven: Rows may read fewer keys than that, as with ``block_counts`` or with no list. The
            number is then an average: the kernel shares the splits out by each row's work.
        multiprocessors: The GPU's count of them. The default is the current GPU's.
    """
    units = checks.integer("batch", batch, 0) * checks.integer("key_heads", key_heads, 1)
    checks.option("dtype", dtype, (*checks.FLOATS, checks.FP8))
    key_bytes = 2 * checks.integer("head_size", head_size, 1, checks.MAX_HEAD_SIZE) * dtype.itemsize
    steps = triton.cdiv(checks.integer("keys", keys, 0) * key_bytes, STEP_BYTES)
    if multiprocessors is None:
        if not torch.cuda.is_available():
            raise ValueError("multiprocessors must be given where there is no GPU, got None")
        multiprocessors = describe(torch.device(torch.cuda.current_device())).sm_count
    checks.option("uneven", uneven, (False, True))
    multiprocessors = checks.integer("multiprocessors", multiprocessors, 1)
    least = SHARED_SPLITS if uneven and batch > 1 and steps >= LONG_ROW else 1
    return fastest_splits(units, steps, multiprocessors, least)
