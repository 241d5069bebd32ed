"""What pages, fp8 and several query tokens do to the time of block-sparse decoding."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from sparse_attn.bench.contest import admit, best_settings
from sparse_attn.bench.decoding import Case, Workload
from sparse_attn.bench.timing import Run, time_graphs
from sparse_attn.ops.decode import decode
from sparse_attn.runtime.checks import FP8
from sparse_attn.testing import check, random_qkv

PAGE_SIZES = (16, 256)
DRAFT = 4  # query tokens
FP8_SCALE = 1 / 64  # standard normal numbers then reach most of fp8's range


def enter(work: Workload, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Any, float]:
    options["block_size"] = work.case.block_size
    rotation: list[Run] = [
        functools.partial(decode, q, k, v, work.lengths, each, **options) for each in work.lists
    ]
    return rotation, check(decode, q, k, v, work.lengths, work.lists[0], **options).error


def enter_paged(work: Workload, page_size: int) -> tuple[Any, float]:
    """The same tokens, on pages that are shuffled over the whole pool."""
    k, v = (x.view(-1, page_size, *x.shape[2:]) for x in (work.k, work.v))
    order = torch.randperm(len(k), generator=torch.Generator().manual_seed(0)).to(k.device)
    page_table = order.argsort().int().view(work.case.batch, -1)
    return enter(work, work.q, k[order], v[order], page_table=page_table)


def enter_fp8(work: Workload) -> tuple[Any, float]:
    k, v = ((x / FP8_SCALE).clamp_(-448, 448).to(FP8) for x in (work.k, work.v))
    return enter(work, work.q, k, v, k_scale=FP8_SCALE, v_scale=FP8_SCALE)


def entrants(work: Workload) -> dict[str, Any]:
    batch, heads, size = work.q.shape
    draft = random_qkv((batch, DRAFT, heads, size), dtype=work.q.dtype, device=work.q.device)[0]
    bind = functools.partial
    return {
        "sparse_attn": bind(enter, work, work.q, work.k, work.v),
        **{f"sparse_attn, pages of {size}": bind(enter_paged, work, size) for size in PAGE_SIZES},
        "sparse_attn, fp8": bind(enter_fp8, work),
        f"sparse_attn, {DRAFT} tokens": bind(enter, work, draft, work.k, work.v),
    }


def measure(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """A case's description and every contender's result."""
    rotations, results = admit(entrants(Workload(case)), skip)
    kernels = best_settings(results, time_graphs(rotations))
    return case._asdict() | {"bytes": case.bytes, "kernels": kernels}
