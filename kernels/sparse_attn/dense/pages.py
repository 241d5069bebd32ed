"""Paged keys for the dense kernels, which read only packed ones."""

import torch
from torch import Tensor

from sparse_attn.core import checks


def packed_copies(
    k: Tensor, v: Tensor, block_table: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int | Tensor
) -> list[Tensor]:
    """Each sequence's keys and values, end to end, from [pages, page size, Hk, D] pools."""
    axes: dict[str, int | None] = {"pages": None, "page size": None, "Hk": None, "D": None}
    checks.tensor("k", k, checks.floats(), axes)
    checks.tensor("v", v, [k.dtype], dict(zip(axes, [*k.shape[:3], None])), k.device)
    checks.tensor("block_table", block_table, checks.INDICES, {"B": None, "n": None}, k.device)
    (batch, width), (pool, page_size) = block_table.shape, k.shape[:2]
    checks.tensor("cu_seqlens_k", cu_seqlens_k, checks.INDICES, {"B + 1": batch + 1}, k.device)
    longest = width * page_size if pool else 0
    if not isinstance(max_seqlen_k, Tensor):
        longest = min(longest, checks.integer("max_seqlen_k", max_seqlen_k, 0))

    tokens = torch.arange(batch * longest, device=k.device)
    row = torch.searchsorted(cu_seqlens_k[1:-1].contiguous(), tokens, right=True)
    position = (tokens - cu_seqlens_k[row]).clamp(0, longest - 1)
    page = block_table[row, position // page_size]
    if checks.eager_values_wanted(k):
        sizes = cu_seqlens_k.diff(prepend=cu_seqlens_k[:1])
        accepted = f"above the entry before it by at most {longest}"
        checks.values("cu_seqlens_k", cu_seqlens_k, sizes > longest, accepted)
        used = torch.arange(width, device=k.device) * page_size < sizes[1:, None]
        wrong = used & ((block_table < 0) | (block_table >= pool))
        checks.values("block_table", block_table, wrong, f"from 0 to {pool - 1}")
    return [x[page.clamp(0, pool - 1), position % page_size] for x in (k, v)]
