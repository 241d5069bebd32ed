"""The router of `topk_attention`: each token's votes, its list, and the bias that trains them.

It takes a few tokens at a time, and computes their logits again in the backward pass, so nothing of
the size tokens × blocks × heads is held whole.
"""

import functools

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparse_attn.calls import TopCall
from sparse_attn.ops.select import TOP
from sparse_attn.reference.common import product
from sparse_attn.selection.budget import Budget

LOGITS_AT_ONCE = 2**25  # 128 MiB in fp32


def route(
    q: Tensor, k: Tensor, block_size: int, budget: Budget, scale: float, strength: float | None
) -> tuple[Tensor, Tensor | None]:
    """From [B, heads, tokens, D]: lists [B, Hk, tokens, n], and perhaps each head's bias."""
    (batch, heads, tokens, _), blocks = q.shape, triton.cdiv(q.shape[2], block_size)
    width = budget.width(blocks, block_size)
    if not batch * heads * tokens:
        return q.new_zeros((batch, k.shape[1], tokens, width), dtype=torch.int32), None
    if strength is None:
        q, k = q.detach(), k.detach()
    whole = k[:, :, : tokens // block_size * block_size].unflatten(2, (-1, block_size))
    pooled = _as_stored(whole.mean(3, dtype=_wide(k)), k)
    pooled = F.pad(pooled, (0, 0, 0, blocks - pooled.shape[2]))

    chunk = block_size * max(1, LOGITS_AT_ONCE // (batch * heads * blocks * block_size))
    lists, biases = [], []
    for number, (queries, keys) in enumerate(zip(q.split(chunk, 2), k.split(chunk, 2))):
        first, end = number * chunk, number * chunk + queries.shape[2]
        positions = torch.arange(first, end, device=q.device)
        inputs = (
            queries,
            keys,
            pooled[:, :, : triton.cdiv(end, block_size)],
            positions,
            block_size,
            scale,
        )
        with torch.no_grad():
            logits = pooled_logits(*inputs)
            own = _choose(logits, positions, block_size, budget)
        lists.append(F.pad(own, (0, width - own.shape[3]), value=-1))
        if strength is not None:
            centre = functools.partial(_centred, lists[-1], positions // block_size, budget)
            if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
                again = functools.partial(_recomputed, centre)
                biases.append(
                    checkpoint(again, *inputs, use_reentrant=False, preserve_rng_state=False)
                )
            else:
                biases.append(centre(logits))
    return torch.cat(lists, 2), None if strength is None else strength * torch.cat(biases, 2)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _as_stored(means: Tensor, k: Tensor) -> Tensor:
    """Rounded as a cache's summaries are. The gradient passes as if they were not."""
    return means + (means.to(k.dtype).to(means.dtype) - means).detach()


def pooled_logits(
    q: Tensor, k: Tensor, pooled: Tensor, positions: Tensor, block_size: int, scale: float
) -> Tensor:
    """[B, Hk, group, tokens, blocks]. A token's own block is pooled only as far as the token."""
    queries, tokens = q.to(pooled.dtype).unflatten(1, (k.shape[1], -1)), k.shape[2]
    logits = product(queries.flatten(2, 3), pooled.mT).unflatten(2, (-1, tokens))
    in_blocks = F.pad(k.to(pooled.dtype), (0, 0, 0, -tokens % block_size)).unflatten(
        2, (-1, block_size)
    )
    sums = in_blocks.cumsum(3).flatten(2, 3)[:, :, :tokens]
    so_far = _as_stored(sums / (positions % block_size + 1)[:, None], k)
    of_own = (queries * so_far[:, :, None]).sum(4, keepdim=True)
    numbers, own = torch.arange(pooled.shape[2], device=q.device), positions[:, None] // block_size
    return (scale * torch.where(numbers == own, of_own, logits)).masked_fill(
        numbers > own, -torch.inf
    )


def _choose(logits: Tensor, positions: Tensor, block_size: int, budget: Budget) -> Tensor:
    """Each token is a batch row of the decoding's own top-k."""
    is_known = logits < torch.inf
    shares = logits.masked_fill(~is_known, -torch.inf).softmax(4).nan_to_num(0.0)
    votes = shares.masked_fill(~is_known, torch.nan).mean(2).transpose(1, 2).flatten(0, 1)
    lengths = (positions + 1).repeat(len(logits))
    lists, _ = TOP(TopCall(votes, block_size, lengths, None, list(budget)))
    return lists.unflatten(0, (len(logits), -1)).transpose(1, 2)


def _centred(lists: Tensor, own: Tensor, budget: Budget, logits: Tensor) -> Tensor:
    """Each entry's logit less the mean of its list's. The recent blocks take no part, and get 0."""
    is_recent = (lists > own[:, None] - budget.recent) & (lists >= budget.first)
    is_scored = ((lists >= 0) & ~is_recent)[:, :, None]
    listed = logits.gather(4, lists.clamp(min=0).long()[:, :, None].expand(*logits.shape[:4], -1))
    listed = listed.masked_fill(~is_scored, 0.0)
    mean = listed.sum(4, keepdim=True) / is_scored.sum(4, keepdim=True).clamp(min=1)
    return (listed - mean).masked_fill(~is_scored, 0.0).flatten(1, 2)


def _recomputed(centre: functools.partial[Tensor], *inputs: Tensor) -> Tensor:
    return centre(pooled_logits(*inputs))  # type: ignore[arg-type]
