"""Choosing blocks: the public calls."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sparse_attn.core.block_lists import DEFAULT_BLOCK_SIZE, block_size_of, with_block_size
from sparse_attn.core.paging import capacity_of
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.ops.cache_checks import check_cache, checked_scale
from sparse_attn.ops.selection_checks import (
    MAX_BLOCKS,
    check_choice,
    check_group,
    check_summaries,
    checked_budget,
    checked_strength,
)
from sparse_attn.reference import selection as reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autograd import tied
from sparse_attn.runtime.backends import chosen, require_kernels
from sparse_attn.selection import operators
from sparse_attn.selection.summaries import PARTS, Summaries


class Selection(NamedTuple):
    """The chosen blocks, as :func:`decode` takes them."""

    blocks: Tensor
    """int32 ``[B, Hk, n]``: each list in rising order, and then -1."""
    counts: Tensor
    """int32 ``[B]``: how many blocks each of a row's lists holds, for ``block_counts``."""
    bias: Tensor | None = None
    """fp32 ``[B, Hq, m]``, for ``block_bias``, if it was asked for."""


def _engine(name: str, x: Tensor, *others: Tensor | None) -> Any:
    if chosen.name == "torch":
        return reference
    require_kernels(name, x, *others)
    return operators


def summarize_blocks(
    k: Tensor,
    lengths: Tensor,
    *,
    block_size: int = DEFAULT_BLOCK_SIZE,
    method: str = "minmax",
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: float | Tensor | None = None,
) -> Summaries:
    """Summarise the live keys of every block, with room for the blocks that are still empty.

    The cache and its blocks are as in :func:`decode`. The summaries have k's dtype, or bf16 for an
    fp8 cache, whose bounds then hold only to within that rounding.

    Args:
        k: ``[B, S, Hk, D]``, after any rotary embedding.
        lengths: ``[B]``, where each row's tokens end.
        block_size: Tokens in a block.
        method: ``"minmax"`` keeps each channel's least and greatest value, and ``"pooled"`` its
            mean.
        starts: ``[B]``, the left padding of each row.
        page_table: ``[B, pages per row]``, if k is ``[pages, page size, Hk, D]``.
        k_scale: Multiplies the keys of an fp8 cache.
    """
    check_cache(k, (*checks.floats(), checks.FP8), lengths, starts, page_table)
    checks.option("method", method, tuple(PARTS))
    size = checks.integer("block_size", block_size, 1, checks.MAX_TOKENS)
    capacity = capacity_of(k, page_table)
    blocks = checks.integer("k's block count", triton.cdiv(capacity, size), 0, MAX_BLOCKS)
    shape = len(lengths), k.shape[2], blocks, PARTS[method], k.shape[3]
    dtype = torch.bfloat16 if k.dtype == checks.FP8 else k.dtype
    data = k.new_zeros(shape, dtype=chosen.precision or dtype)
    data = tied("sparse_attn.summarize_blocks", data, k)
    data.covered = k.new_zeros((*shape[:2], 2), dtype=torch.int32)  # type: ignore[attr-defined]
    summaries = Summaries(data, size)
    update_summaries(
        summaries, k, lengths,
        new_tokens=capacity, starts=starts, page_table=page_table, k_scale=k_scale,
    )  # fmt: skip
    return summaries


def update_summaries(
    summaries: Summaries,
    k: Tensor,
    lengths: Tensor,
    *,
    new_tokens: int | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: float | Tensor | None = None,
) -> None:
    """Bring the summaries up to date, in place, after rows have grown, shrunk or moved their start.

    Summaries record how many tokens they cover, so the blocks that have changed are found on the
    device. If ``data`` was replaced by a copy, there is no record, and every block is read again.
    The arguments are those of :func:`summarize_blocks`, and one more. No gradient passes.

    Args:
        new_tokens: Also read each row's last so many tokens again, whatever the record says. Give
            it if they were written over earlier ones, which no length can show. It also makes a
            long append's blocks be read in parallel.
    """
    check_cache(k, (*checks.floats(), checks.FP8), lengths, starts, page_table)
    checks.integer("k's head count", k.shape[2], 1)
    checks.integer("k's head size", k.shape[3], 1, checks.MAX_HEAD_SIZE)
    check_summaries(summaries, k, len(lengths), k.shape[2])
    (data, block_size), capacity = summaries, capacity_of(k, page_table)
    checks.integer("summaries' block count", data.shape[2], triton.cdiv(capacity, block_size))
    if new_tokens is None:
        new_tokens = capacity if summaries.covered is None else 1
    tokens = checks.integer("new_tokens", new_tokens, 0)
    cache = summaries.covered, k, lengths, starts, page_table, *checked_scale("k_scale", k_scale, k)
    with torch.no_grad():
        _engine("k", k).summarize(data, block_size, *cache, tokens)


def score_blocks(
    q: Tensor,
    summaries: Summaries,
    lengths: Tensor,
    *,
    starts: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """fp32 ``[B, Hk, m]``: a score for each block, and ``-inf`` for one with no live token.

    From ``"minmax"`` summaries, it is an upper bound on the block's logits for the mean query of
    the group. From ``"pooled"`` ones, each query head takes a softmax over the blocks' mean
    logits, and the score is the group's mean of those. There is no backward pass.

    A block whose summary is out of date scores NaN, and so does all of a row that the summaries
    have no room for.

    Args:
        q: ``[B, Hq, D]``, or ``[B, T, Hq, D]``, whose tokens are averaged.
        summaries: From :func:`summarize_blocks`.
        lengths: ``[B]``, where each row's tokens end.
        starts: ``[B]``, the left padding of each row.
        scale: The factor on ``q·k``. The default is ``D ** -0.5``.
    """
    scores = _score(q, summaries, lengths, starts, scale)[0]
    return with_block_size(summaries.block_size, scores, lengths)


def _score(
    q: Tensor, summaries: Summaries, lengths: Tensor, starts: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    checks.queries(q)
    check_summaries(summaries, q, len(q))
    checks.heads(q, summaries.data[:, :, :, 0].transpose(1, 2), q, -2)
    checks.rows(len(q), q.device, lengths, starts)
    q = q if q.ndim == 4 else q[:, None]
    checks.integer("q's token count", q.shape[1], 1)
    check_group(q, summaries)
    factor = scale_or_default(checks.optional_number("scale", scale), q.shape[3])
    rows = summaries.covered, lengths, starts
    return _engine("q", q, summaries.data).score(q, *summaries, *rows, factor)


def top_blocks(
    scores: Tensor,
    lengths: Tensor,
    budget: int | float,
    *,
    block_size: int | None = None,
    min_blocks: int | None = None,
    first: int = 1,
    recent: int = 2,
    new_tokens: int = 1,
    starts: Tensor | None = None,
) -> Selection:
    """Keep each key head's forced blocks, and then its best-scored ones up to the budget.

    Of equal scores, the lower block number wins. Forced blocks count towards the budget, and are
    all kept even if they exceed it. If a block that must be ranked scores NaN, or a row has more
    blocks than scores, :func:`decode` gives NaN for that list.

    Args:
        scores: ``[B, Hk, m]``, from :func:`score_blocks` or of your own.
        lengths: ``[B]``, where each row's tokens end.
        budget: An int is a count of blocks. A float is a share of each row's own live blocks,
            rounded up: ``1`` keeps one block and ``1.0`` keeps all.
        block_size: Tokens in a block. Scores from :func:`score_blocks` bring their own. For
            others the default is 64.
        min_blocks: Raises the budget to at least so many blocks. The default is 16 for a share,
            and leaves a count as it is.
        first: So many blocks at the start of a row are forced.
        recent: So many blocks at its end are forced, the partly filled one among them.
        new_tokens: The query tokens that will share the list. ``recent`` counts back from the
            block of the first of them, and forces any later block too.
        starts: ``[B]``, the left padding of each row.
    """
    checks.tensor("scores", scores, checks.floats(), {"B": None, "Hk": None, "m": None})
    checks.integer("scores' head count", scores.shape[1], 1)
    checks.integer("scores' block count", scores.shape[2], 0, MAX_BLOCKS)
    checks.rows(len(scores), scores.device, lengths, starts)
    size = block_size_of(scores, lengths, block_size)
    kept = checked_budget(budget, min_blocks, first, recent, new_tokens)
    return Selection(*_top(scores, size, list(kept), lengths, starts))


def _top(
    scores: Tensor, block_size: int, budget: list[int], lengths: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    engine = _engine("scores", scores)
    blocks, counts = engine.top(scores.detach(), block_size, budget, lengths, starts)
    check_choice(scores, blocks)
    return with_block_size(block_size, blocks, lengths), counts


def select_blocks(
    q: Tensor,
    summaries: Summaries,
    lengths: Tensor,
    budget: int | float = 0.1,
    *,
    min_blocks: int | None = None,
    first: int = 1,
    recent: int = 2,
    bias_strength: float | None = None,
    starts: Tensor | None = None,
    scale: float | None = None,
) -> Selection:
    """:func:`score_blocks` and then :func:`top_blocks`, whose arguments these are.

    With a ``bias_strength``, ``"pooled"`` summaries also give the pooled-score bias: each head's
    mean logit for a block, less its average over the listed blocks, times the strength. The
    ``recent`` blocks take no part in that average, and get a bias of 0.
    """
    checks.queries(q)
    check_summaries(summaries, q, len(q))
    kept = list(checked_budget(budget, min_blocks, first, recent, q.shape[1] if q.ndim == 4 else 1))
    strength = checked_strength(bias_strength, summaries.is_pooled)
    scores, logits = _score(q, summaries, lengths, starts, scale)
    rows = summaries.block_size, kept, lengths, starts
    blocks, counts = _top(scores, *rows)
    bias = None if strength is None else _engine("q", q).centre(logits, blocks, *rows, strength)
    return Selection(blocks, counts, bias)
