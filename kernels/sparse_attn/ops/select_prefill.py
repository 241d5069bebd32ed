"""`select_prefill_blocks`: the public call and its operator."""

from typing import Any

import torch
import triton
from torch import Tensor

from sparse_attn.calls import AttentionCall, BlockScoreCall
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.ops.attention_checks import (
    MAX_DENSE_TOKENS,
    check_attention_values,
    checked_attention,
)
from sparse_attn.ops.summaries import summarize_blocks
from sparse_attn.prefill.scores import plan_block_scores
from sparse_attn.reference.block_sparse import block_score_reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import in_one_dtype
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.recording import empty
from sparse_attn.selection.budget import WHOLE


def select_prefill_blocks(
    q: Tensor,
    k: Tensor,
    *,
    block_size: int = 128,
    threshold: float = 0.1,
    max_share: float | None = None,
    first: int = 2,
    recent: int = 4,
    dense_last: int = 2,
    causal: bool = True,
    layout: str = "bshd",
    scale: float | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Tensor:
    """Choose the key blocks for each block of a prompt's queries, by FlashPrefill's rule.

    A key block's score is the sum, over the query block, of ``exp(scale * q·mean(k))``. A block is
    kept if it scores at least ``threshold`` times the best in its row, or if its score is NaN. The
    arguments from ``causal`` on are those of :func:`attention`; give the same ones to
    :func:`block_sparse_attention`. A choice depends on every query of its block, so it suits a
    prompt that is known whole, and not training a causal model.

    Args:
        block_size: Tokens in a block, of queries and of keys.
        threshold: From 0, which keeps every block, to 1.
        max_share: The most of a row's visible blocks to keep, rounded up. Forced blocks count
            towards it, and are kept even beyond it.
        first: So many blocks at the beginning are always kept.
        recent: So are this many, counted back from that of the query block's last query.
        dense_last: This many query blocks at the end keep every visible block.

    Returns:
        A boolean mask ``[B, Hq, Mq, Mk]``, which brings its block size with it.
    """
    q, k = in_one_dtype(q, k)
    checks.tensors_given(q=q, k=k)
    call = checked_attention(
        q.detach(), k.detach(), k.detach(), layout, causal, None, scale, None, None, None, 0.0,
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, starts, lengths,
    )  # fmt: skip
    size = checks.integer("block_size", block_size, 1, MAX_DENSE_TOKENS)
    threshold, share = (
        _share("threshold", threshold),
        _share("max_share", 1 if max_share is None else max_share),
    )
    counts = {"first": first, "recent": recent, "dense_last": dense_last}
    first, recent, dense_last = (
        checks.integer(name, x, 0, MAX_DENSE_TOKENS) for name, x in counts.items()
    )
    if checks.values_wanted(q):
        check_attention_values(call)

    scores, seen, own, to_end = _scores(call, size)
    numbers = torch.arange(scores.shape[3], device=q.device)
    visible = numbers < seen
    is_forced = (
        (numbers < first) | ((numbers > own - recent) & (numbers <= own)) | (to_end <= dense_last)
    )
    is_forced = (is_forced | scores.isnan()) & visible
    scores = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    best = scores.amax(3, keepdim=True) if scores.numel() else scores
    kept = visible & ~((scores - best).exp() < threshold)
    if max_share is not None:
        order = scores.masked_fill(is_forced, torch.inf).argsort(descending=True, stable=True)
        allowed = numbers * WHOLE.value < seen * round(share * WHOLE.value)
        kept &= torch.zeros_like(kept).scatter(3, order, allowed.expand_as(kept))
    kept = (kept | is_forced).view_as(kept)
    kept.block_size = size  # type: ignore[attr-defined]
    return kept


def _share(name: str, x: Any) -> float:
    if not 0 <= (share := checks.number(name, x)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {x}")
    return share


def _scores(call: AttentionCall, size: int) -> tuple[Tensor, ...]:
    """The scores. And as [B, 1, Mq, 1]: the blocks that each query block sees, that of its last
    query, and the query blocks from it to the end.
    """
    q, k, _ = call.qkv()
    zeros = torch.zeros(len(q), dtype=torch.int64, device=q.device)

    def extent(firsts: Any, ends: Any, tokens: int) -> tuple[Tensor, Tensor]:
        """Held inside the tensor. Attention gives NaN for a wrong one, whatever is chosen."""
        end = (zeros + (tokens if ends is None else ends)).clamp(0, tokens)
        return (zeros + (0 if firsts is None else firsts)).clamp(min=0).minimum(end), end

    of_q, of_k = (None, None), (call.starts, call.lengths)
    if call.q_offsets is not None and call.k_offsets is not None:
        of_q, of_k = ((x[:-1], x[1:]) for x in (call.q_offsets, call.k_offsets))  # type: ignore[assignment]
    (q_first, q_end), (k_first, k_end) = extent(*of_q, q.shape[2]), extent(*of_k, k.shape[2])
    summaries = summarize_blocks(
        k.transpose(1, 2), k_end, starts=k_first, block_size=size, method="pooled"
    )
    pooled = summaries.data[:, :, : triton.cdiv(call.longest_k, size), 0]
    spare = triton.cdiv(call.longest_k, size) - pooled.shape[2]  # max_seqlen_k may be generous
    pooled = torch.nn.functional.pad(pooled, (0, 0, 0, spare)) if spare else pooled

    q_first, q_end, keys = q_first[:, None], q_end[:, None], (k_end - k_first)[:, None]
    firsts = q_first + size * torch.arange(triton.cdiv(call.longest_q, size), device=q.device)
    ends, to_end = (firsts + size).minimum(q_end), -((firsts - q_end) // size)
    last_key = keys - (q_end - ends) - 1  # where a block's last query stands
    seen = (last_key if call.right == 0 else keys - 1) // size + 1
    seen = seen.clamp(0, pooled.shape[2]).masked_fill(firsts >= q_end, 0)
    if call.right == 0:  # queries before the first key are padding
        firsts = firsts.maximum(q_end - keys)
    spans = torch.stack([firsts, ends, seen], 2).int()
    scores = SCORE_BLOCKS(
        BlockScoreCall(q, pooled, spans, scale_or_default(call.scale, q.shape[3]))
    )
    return scores, *(x[:, None, :, None] for x in (seen, last_key // size, to_end))


def _allocate(call: BlockScoreCall) -> Tensor:
    shape = *call.q.shape[:2], call.spans.shape[1], call.pooled.shape[2]
    return empty(call.q, shape, torch.float32)


SCORE_BLOCKS = Operator(
    "score_block_pairs", BlockScoreCall, allocate=_allocate, results=1, plan=plan_block_scores,
    reference=block_score_reference,
)  # fmt: skip
