"""Paged keys for the dense kernels, which read only packed ones."""

import math

import torch
from torch import Tensor

from sparse_attn.core.paging import pages_holding
from sparse_attn.runtime import checks


def packed_copies(
    k: Tensor, v: Tensor, block_table: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int | Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each sequence's keys and values, end to end, from [pages, page size, Hk, D] pools.

    The third result is a bias for each key: -inf in a hole, and NaN where there should be a page.
    It is None if the host has seen that every key has one, which lets the fastest kernel run.
    """
    axes: dict[str, int | None] = {"pages": None, "page size": None, "Hk": None, "D": None}
    checks.tensor("k", k, checks.floats(), axes)
    checks.tensor("v", v, [k.dtype], dict(zip(axes, [*k.shape[:3], None])), k.device)
    checks.tensor("block_table", block_table, checks.INDICES, {"B": None, "n": None}, k.device)
    (batch, width), (pool, page_size) = block_table.shape, k.shape[:2]
    checks.tensor("cu_seqlens_k", cu_seqlens_k, checks.INDICES, {"B + 1": batch + 1}, k.device)
    capacity = width * page_size if pool else 0
    if checks.can_wait(k):
        total, may_have_holes = _read_table(k, block_table, cu_seqlens_k)
    elif isinstance(max_seqlen_k, Tensor):
        total, may_have_holes = batch * capacity, True
    else:  # offsets past the copies give NaN
        longest = min(capacity, checks.integer("max_seqlen_k", max_seqlen_k, 0))
        total, may_have_holes = batch * longest, True

    tokens = torch.arange(total, device=k.device)
    row = torch.searchsorted(cu_seqlens_k[1:-1].contiguous(), tokens, right=True)
    position = (tokens - cu_seqlens_k[row]).clamp(min=0)
    page = block_table[row, position.clamp(max=capacity - 1) // page_size]
    k, v = [x[page.clamp(0, pool - 1), position % page_size] for x in (k, v)]
    if not may_have_holes:
        return k, v, None
    is_missing = ((page >= pool) | (position >= capacity)) & (tokens < cu_seqlens_k[-1])
    bias = torch.where(is_missing, math.nan, torch.where(page < 0, -math.inf, 0.0))
    k, v = [x.masked_fill((bias != 0)[:, None, None], 0.0) for x in (k, v)]
    return k, v, bias


def _read_table(k: Tensor, block_table: Tensor, cu_seqlens_k: Tensor) -> tuple[int, bool]:
    """The count of keys, and whether any is in a hole. This waits for the device."""
    sizes, capacity = cu_seqlens_k.diff(), block_table.shape[1] * k.shape[1]
    is_used = pages_holding(k, block_table, 0 * sizes, sizes)
    is_wrong = (sizes > capacity) | (is_used & (block_table >= len(k))).any(1)
    facts = sizes.clamp(min=0).sum(), (is_used & (block_table < 0)).sum(), is_wrong.sum()
    total, holes, wrong = torch.stack(facts).tolist()
    if wrong:
        row = int(is_wrong.nonzero()[0])
        raise RuntimeError(
            f"block_table[{row}] must have a page below {len(k)} for each of {int(sizes[row])} "
            f"keys: its {block_table.shape[1]} entries hold {capacity}"
        )
    return total, holes > 0
