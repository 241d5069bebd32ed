"""The decoding calls of ReSA and DashAttention."""

import torch
from torch import Tensor

from sparse_attn.core.softmax import scale_or_default
from sparse_attn.ops.decode import decode
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import like_cache

LOCAL_BLOCKS = 2


def flash_block_sparse_decoding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache_seqlens: Tensor,
    block_indices: Tensor,
    sm_scale: float | None = None,
    block_size: int = 64,
    num_splits: int | None = None,
) -> Tensor:
    """ReSA's block-sparse decoding (arXiv 2506.04108).

    This is :func:`sparse_attn.decode`, whose errors call ``cache_seqlens``, ``block_indices`` and
    ``sm_scale`` by the names ``lengths``, ``blocks`` and ``scale``.
    """
    return decode(
        q, k, v, cache_seqlens, block_indices,
        block_size=block_size, scale=sm_scale, num_splits=num_splits,
    )  # fmt: skip


def topk_sparse_attention_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    topk_idx: Tensor,
    pooled_score: Tensor,
    block_size: int,
    seqlens: Tensor,
    sm_scale: float | None = None,
) -> Tensor:
    """DashAttention's top-k decoding with a pooled-score bias (arXiv 2605.18753).

    The logit is ``sm_scale * (q·k + pooled_score[h, b, block])``, in fp32. Blocks from ``m - 2``
    on get no bias, whatever the row's length: they are the local blocks, which the caller lists
    like any other. Padding may stand anywhere in a list.

    Args:
        q: ``[B, Hq, D]``.
        k: ``[B, S, Hk, D]``.
        v: ``[B, S, Hk, Dv]``.
        topk_idx: ``[Hk, B, n]`` block numbers.
        pooled_score: ``[Hq, B, m]``.
        block_size: Tokens in a block.
        seqlens: ``[B]``, the tokens in each row.
        sm_scale: The default is ``D ** -0.5``.
    """
    q = like_cache(q, k)
    checks.tensor("q", q, checks.floats())
    checks.tensor("k", k, [q.dtype], {"B": None, "S": None, "Hk": None, "D": None})
    batch, _, key_heads, size = k.shape
    axes = {"Hk": key_heads, "B": batch, "n": None}
    checks.tensor("topk_idx", topk_idx, checks.INDICES, axes, q.device)
    axes = {"Hq": q.shape[-2] if q.ndim > 1 else None, "B": batch, "m": None}
    checks.tensor("pooled_score", pooled_score, checks.floats(), axes, q.device)
    checks.tensor("seqlens", seqlens, checks.INDICES, {"B": batch}, q.device)
    scale = checks.optional_number("sm_scale", sm_scale)

    biased = pooled_score[..., :-LOCAL_BLOCKS].transpose(0, 1)
    bias = biased.to(torch.promote_types(biased.dtype, torch.float32))
    factor = scale_or_default(scale, max(size, 1))
    bias = bias * factor if factor > 0 else torch.where(bias.isneginf(), bias, bias * factor)
    blocks = topk_idx.transpose(0, 1)
    return decode(q, k, v, seqlens, blocks, block_size=block_size, block_bias=bias, scale=scale)
