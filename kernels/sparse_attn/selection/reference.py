"""Selection in plain PyTorch. These functions take the arguments of those in `operators`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_attn.core import checks
from sparse_attn.core.caches import capacity_of, unpaged
from sparse_attn.core.fp8 import dequantised
from sparse_attn.core.reference import product, result_dtypes, softmax, working_dtype
from sparse_attn.selection.arguments import check_cache_values
from sparse_attn.selection.top import WHOLE, Budget


def summarize(
    data: Tensor, block_size: int, k: Tensor, lengths: Tensor, starts: Tensor | None,
    page_table: Tensor | None, k_factor: float, k_scales: Tensor | None, new_tokens: int,
) -> None:  # fmt: skip
    capacity, dtype = capacity_of(k, page_table), torch.promote_types(data.dtype, torch.float32)
    check_cache_values(k, lengths, starts, page_table, k_scales)
    for row, end in enumerate(lengths.clamp(0, capacity).tolist()):
        start = 0 if starts is None else min(max(int(starts[row]), 0), end)
        if start == end or not new_tokens:
            continue
        own = (k[row, None], None) if page_table is None else (k, page_table[row, None])
        first = max(end - start - new_tokens, 0) // block_size
        keys, exists = (x[0, start + first * block_size : end] for x in unpaged(*own))
        keys, missing = dequantised(keys, k_factor, k_scales, dtype).to(dtype), ~exists
        size = min(block_size, len(keys))  # a lone block needs no padding
        spare = -len(keys) % size
        keys = torch.cat([keys, keys.new_zeros((spare, *keys.shape[1:]))])
        keys = keys.unflatten(0, (-1, size))  # [blocks, block size, Hk, D]
        missing = torch.cat([missing, missing.new_ones(spare)]).view(-1, size, 1, 1)
        if data.shape[3] == 1:
            parts = [keys.masked_fill(missing, 0.0).sum(1) / (~missing).sum(1).clamp(min=1)]
        else:
            low, high = (keys.masked_fill(missing, x) for x in (math.inf, -math.inf))
            parts = [x.masked_fill(missing.all(1), 0.0) for x in (low.amin(1), high.amax(1))]
        data[row, :, first : first + len(keys)] = torch.stack(parts, 2).transpose(0, 1)


def _live(blocks: int, block_size: int, lengths: Tensor, starts: Tensor | None) -> list[Tensor]:
    """The blocks' numbers, [B, 1, m] for whether each is live, and [B, 1, 1] of live tokens."""
    checks.block_rows(lengths, starts, blocks * block_size)
    ends = lengths.long().clamp(0, checks.MAX_TOKENS)  # or the difference could wrap around
    tokens = ends - (0 if starts is None else starts.clamp(min=0))
    tokens = tokens.clamp(0, blocks * block_size)[:, None, None]
    numbers = torch.arange(blocks, device=lengths.device)
    return [numbers, numbers * block_size < tokens, tokens]


def score(
    q: Tensor, data: Tensor, block_size: int, lengths: Tensor, starts: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    _, live, _ = _live(data.shape[2], block_size, lengths, starts)
    dtype, result = working_dtype(q), result_dtypes(q)[1]
    data = data.to(dtype).masked_fill(~live[..., None, None], 0.0)  # [B, Hk, m, parts, D]
    queries = q.to(dtype).mean(1).unflatten(1, (data.shape[1], -1))  # [B, Hk, group, D]
    if data.shape[3] == 2:
        products = scale * queries.mean(2)[:, :, None, None] * data
        bounds = products.amax(3).sum(-1).to(result).masked_fill(~live, -math.inf)
        return bounds, bounds[:, :0]
    logits = (product(queries, data[:, :, :, 0].mT) * scale).to(result)
    logits = logits.masked_fill(~live[:, :, None], -math.inf)
    return softmax(logits)[0].mean(2).masked_fill(~live, -math.inf), logits.flatten(1, 2)


def _is_recent(numbers: Tensor, tokens: Tensor, block_size: int, budget: Budget) -> Tensor:
    own = (tokens - budget.new_tokens).clamp(min=0) // block_size
    return (numbers > own - budget.recent) & (numbers >= budget.first) & (budget.recent > 0)


def top(
    scores: Tensor, block_size: int, budget: Sequence[int], lengths: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    budget, blocks = Budget(*budget), scores.shape[2]
    numbers, live, tokens = _live(blocks, block_size, lengths, starts)
    forced = live & ((numbers < budget.first) | _is_recent(numbers, tokens, block_size, budget))
    share = -(-live.sum(-1, keepdim=True) * budget.millionths // WHOLE.value)
    wanted = share.clamp(min=budget.least).clamp(forced.sum(-1, True), live.sum(-1, True))

    order = scores.masked_fill(scores.isnan(), -math.inf).argsort(descending=True, stable=True)
    tier = (live.int() + forced.int()).expand_as(scores).gather(2, order)
    order = order.gather(2, tier.argsort(descending=True, stable=True))
    lists = order.masked_fill(numbers >= wanted, blocks).sort().values
    lists = lists.masked_fill(lists == blocks, -1)[..., : budget.width(blocks, block_size)]
    return lists.int(), wanted.flatten().int()


def centre(
    logits: Tensor, lists: Tensor, block_size: int, budget: Sequence[int], lengths: Tensor,
    starts: Tensor | None, strength: float,
) -> Tensor:  # fmt: skip
    numbers, live, tokens = _live(logits.shape[2], block_size, lengths, starts)
    scored = live & ~_is_recent(numbers, tokens, block_size, Budget(*budget))
    listed = lists.new_zeros((*lists.shape[:2], len(numbers) + 1), dtype=torch.bool)
    listed = listed.scatter(2, lists.long() + 1, True)[..., 1:] & scored
    listed = listed.repeat_interleave(logits.shape[1] // lists.shape[1], 1)
    mean = logits.masked_fill(~listed, 0.0).sum(-1, True) / listed.sum(-1, True).clamp(min=1)
    return strength * (logits.masked_fill(~scored, 0.0) - mean) * scored
