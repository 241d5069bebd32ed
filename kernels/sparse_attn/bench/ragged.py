"""A batch whose rows have very different lengths, beside an even batch of the same bytes."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.bench.contest import admit, best_settings
from sparse_attn.bench.timing import Run, time_graphs
from sparse_attn.ops.decode import decode
from sparse_attn.runtime.device import half_dtype
from sparse_attn.testing import assert_accurate, random_blocks, random_qkv, references

TENTHS = 10  # a row reads one tenth of its blocks, and another in each call of the rotation


class Case(NamedTuple):
    """The rows' lengths rise geometrically from `shortest` to `longest`, in shuffled order."""

    batch: int
    query_heads: int
    key_heads: int
    shortest: int = 1024
    longest: int = 131_072
    block_size: int = 64
    head_size: int = 128

    def counts(self) -> Tensor:
        """Each row's listed blocks."""
        order = torch.randperm(self.batch, generator=torch.Generator().manual_seed(0))
        lengths = self.shortest * (self.longest / self.shortest) ** (order / (self.batch - 1))
        return (lengths / (TENTHS * self.block_size)).int().clamp(min=1)


CASES = {"ragged-8": Case(8, 32, 8), "ragged-16": Case(16, 32, 8), "ragged-64": Case(64, 28, 4)}


def enter(case: Case, qkv: Any, counts: Tensor, is_counted: bool) -> tuple[list[Run], float]:
    """Lists are as wide as the longest row's, and the others end in -1."""
    counts = counts.to(qkv[0].device)
    lengths, width = counts * TENTHS * case.block_size, int(counts.max())
    drawn = random_blocks(lengths, case.key_heads, TENTHS * width, case.block_size)
    options: dict[str, Any] = {"block_size": case.block_size}
    options["block_counts"] = counts if is_counted else None
    lists = [drawn[..., tenth::TENTHS].contiguous() for tenth in range(TENTHS)]
    q, k, v = qkv
    rotation: list[Any] = [functools.partial(decode, q, k, v, lengths, x, **options) for x in lists]
    rows = [int(counts.argmax()), int(counts.argmin())]  # the two that are checked
    sample = [x[rows] for x in (*qkv, lengths, lists[0])]
    expected = references(decode, *sample, block_size=case.block_size)
    return rotation, assert_accurate(rotation[0]()[rows], *expected).error


def entrants(case: Case, device: str) -> dict[str, Any]:
    shape = (case.batch, case.longest, case.key_heads, case.head_size)
    q_shape, counts = (case.batch, case.query_heads, case.head_size), case.counts()
    qkv = random_qkv(q_shape, shape, dtype=half_dtype(device), device=device)
    even = torch.full_like(counts, int(counts.sum()) // case.batch)  # no more bytes
    return {
        "sparse_attn": functools.partial(enter, case, qkv, counts, True),
        "sparse_attn, no counts": functools.partial(enter, case, qkv, counts, False),
        "sparse_attn, even batch": functools.partial(enter, case, qkv, even, False),
    }


def measure(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """A case's description and every contender's result."""
    rotations, results = admit(entrants(case, "cuda"), skip)
    return case._asdict() | {"kernels": best_settings(results, time_graphs(rotations))}
