"""Dropout with no stored mask: whether a weight stays is a function of where it is.

Philox turns a seed and four counters into four random words. The counters are the key's number
over four, the query's number, the head and the batch row, so any kernel, with any tiles, can draw
the same mask again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Dropout(NamedTuple):
    seed: Any  # one int64 on the device
    threshold: float  # a weight is dropped if its 24-bit random number is below this
    boost: float  # on the weights that stay


def draw_seed(device: torch.device) -> torch.Tensor:
    """From torch's generator, on the device, so that each replay of a CUDA graph draws anew."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)


def dropout(seed: torch.Tensor | None, probability: float) -> Dropout | None:
    if seed is None:
        return None
    return Dropout(seed, float(round(probability * 2**24)), 1 / (1 - probability))


@triton.jit
def keep_factors(drop, batch, head, rows, first_key, KEYS: tl.constexpr):
    """[rows, KEYS] factors, 0 or the boost, for the keys from `first_key`, a multiple of 4."""
    zero = tl.full([rows.shape[0], KEYS // 4], 0, tl.int32)
    fours = first_key // 4 + tl.arange(0, KEYS // 4)
    counters = zero + fours[None, :], zero + rows[:, None], zero + head, zero + batch
    a, b, c, d = tl.philox(tl.load(drop.seed), counters[0], counters[1], counters[2], counters[3])
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))  # a, b, c, d, a, b, ...
    return tl.where((words >> 8).to(tl.float32) >= drop.threshold, drop.boost, 0.0)
