"""Selection in plain PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.calls import CentreCall, ScoreCall, SummarizeCall, TopCall
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.core.paging import capacity_of
from sparse_attn.reference.common import (
    bad_rows,
    dequantised,
    product,
    result_dtypes,
    softmax,
    unpaged,
    working_dtype,
)
from sparse_attn.runtime import checks
from sparse_attn.selection.budget import WHOLE, Budget


def summarize_reference(call: SummarizeCall) -> None:
    k, data, covered, block_size, lengths, starts, page_table, k_factor, k_scales, new_tokens = call
    capacity, dtype = capacity_of(k, page_table), torch.promote_types(data.dtype, torch.float32)
    is_bad = bad_rows(capacity, lengths, starts)
    for row, end in enumerate(lengths.clamp(0, capacity).tolist()):
        start = 0 if starts is None else min(max(int(starts[row]), 0), end)
        unchanged = end - start - max(new_tokens, 1)
        if covered is not None:
            old_start, old_length = covered[row, 0].tolist()
            unchanged = min(unchanged, old_length) if old_start == start else 0
            covered[row] = covered.new_tensor([-1 if is_bad[row] else start, end - start])
        if start == end:
            continue
        own = (k[row, None], None) if page_table is None else (k, page_table[row, None])
        first = max(unchanged, 0) // block_size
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


class _Rows(NamedTuple):
    numbers: Tensor  # [m], of the blocks
    valid: Tensor  # [B, 1, m]
    start: Tensor  # [B, 1, 1], as are the rest
    tokens: Tensor
    is_bad: Tensor  # such a row has no tokens


def _rows(blocks: int, block_size: int, lengths: Tensor, starts: Tensor | None) -> _Rows:
    ends = lengths.long().clamp(0, checks.MAX_TOKENS)  # or the difference could wrap around
    start = 0 * ends if starts is None else starts.clamp(min=0).minimum(ends)
    is_bad = bad_rows(checks.MAX_TOKENS, lengths, starts) | (ends - start > blocks * block_size)
    tokens = (ends - start).masked_fill(is_bad, 0)[:, None, None]
    numbers = torch.arange(blocks, device=lengths.device)
    return _Rows(
        numbers, numbers * block_size < tokens, start[:, None, None], tokens, is_bad[:, None, None]
    )


def score_reference(call: ScoreCall) -> tuple[Tensor, Tensor]:
    q, data, covered, block_size, lengths, starts, scale = call
    numbers, valid, start, tokens, is_bad = _rows(data.shape[2], block_size, lengths, starts)
    is_unknown = is_bad.expand_as(valid)
    if covered is not None:
        ends = (numbers + 1) * block_size
        differs = ends.minimum(covered[..., 1:]) != ends.minimum(tokens)
        is_unknown = is_unknown | valid & (differs | (covered[..., :1] != start))
    dtype, result = working_dtype(q), result_dtypes(q)[1]
    data = data.to(dtype).masked_fill(~valid[..., None, None], 0.0)  # [B, Hk, m, parts, D]
    queries = q.to(dtype).mean(1).unflatten(1, (data.shape[1], -1))  # [B, Hk, group, D]
    if data.shape[3] == 2:
        products = scale * queries.mean(2)[:, :, None, None] * data
        bounds = products.amax(3).sum(-1).to(result).masked_fill(~valid, -math.inf)
        return bounds.masked_fill(is_unknown, math.nan), bounds[:, :0]
    logits = (product(queries, data[:, :, :, 0].mT) * scale).to(result)
    logits = logits.masked_fill(~valid[:, :, None], -math.inf)
    logits = logits.masked_fill(is_unknown[:, :, None], math.nan)
    has_no_vote = ~(logits < math.inf)
    shares = softmax(logits.masked_fill(has_no_vote, -math.inf))[0]
    shares = shares.masked_fill(~valid[:, :, None], -math.inf).masked_fill(has_no_vote, math.nan)
    return shares.mean(2), logits.flatten(1, 2)


def _is_recent(numbers: Tensor, tokens: Tensor, block_size: int, budget: Budget) -> Tensor:
    own = (tokens - budget.new_tokens).clamp(min=0) // block_size
    return (numbers > own - budget.recent) & (numbers >= budget.first) & (budget.recent > 0)


def top_reference(call: TopCall) -> tuple[Tensor, Tensor]:
    scores, block_size, lengths, starts, _ = call
    budget, blocks = Budget(*call.budget), scores.shape[2]
    numbers, valid, _, tokens, is_bad = _rows(blocks, block_size, lengths, starts)
    forced = valid & ((numbers < budget.first) | _is_recent(numbers, tokens, block_size, budget))
    share = -(-valid.sum(-1, keepdim=True) * budget.millionths // WHOLE.value)
    wanted = share.clamp(min=budget.least).clamp(forced.sum(-1, True), valid.sum(-1, True))

    order = scores.argsort(descending=True, stable=True)  # NaN comes first
    tier = (valid.int() + forced.int()).expand_as(scores).gather(2, order)
    order = order.gather(2, tier.argsort(descending=True, stable=True))
    lists = order.masked_fill(numbers >= wanted, blocks).sort().values
    is_unknown = torch.nn.functional.pad(scores.isnan() & ~forced, (0, 1)).gather(2, lists)
    lists = lists.masked_fill(lists == blocks, -1).masked_fill(is_unknown | is_bad, NO_CHOICE.value)
    lists = lists[..., : budget.width(blocks, block_size)]
    return lists.int(), wanted.masked_fill(is_bad, -1).flatten().int()


def centre_reference(call: CentreCall) -> Tensor:
    logits, lists, block_size, lengths, starts, budget, strength = call
    numbers, valid, _, tokens, _ = _rows(logits.shape[2], block_size, lengths, starts)
    scored = valid & ~_is_recent(numbers, tokens, block_size, Budget(*budget))
    listed = lists.new_zeros((*lists.shape[:2], len(numbers) + 1), dtype=torch.bool)
    listed = listed.scatter(2, lists.long().clamp(min=-1) + 1, True)[..., 1:] & scored
    listed = listed.repeat_interleave(logits.shape[1] // lists.shape[1], 1)
    mean = logits.masked_fill(~listed, 0.0).sum(-1, True) / listed.sum(-1, True).clamp(min=1)
    return strength * (logits.masked_fill(~scored, 0.0) - mean) * scored
