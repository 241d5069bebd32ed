"""Choosing blocks: the public calls and their operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.calls import CentreCall, ScoreCall, TopCall
from sparse_attn.core.block_lists import block_size_of, with_block_size
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.ops.selection_checks import (
    MAX_BLOCKS,
    check_choice,
    check_group,
    check_row_values,
    check_summaries,
    checked_budget,
    checked_strength,
    contents,
)
from sparse_attn.reference.selection import centre_reference, score_reference, top_reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autograd import no_gradient
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.plans import planned
from sparse_attn.runtime.recording import empty
from sparse_attn.selection.bias import plan_bias
from sparse_attn.selection.budget import Budget
from sparse_attn.selection.scores import plan_scores
from sparse_attn.selection.summaries import PARTS, Summaries
from sparse_attn.selection.top import plan_top


class Selection(NamedTuple):
    """The chosen blocks, as :func:`decode` takes them."""

    blocks: Tensor
    """int32 ``[B, Hk, n]``: each list in rising order, and then -1."""
    counts: Tensor
    """int32 ``[B]``: how many blocks each of a row's lists holds, for ``block_counts``."""
    bias: Tensor | None = None
    """fp32 ``[B, Hq, m]``, for ``block_bias``, if it was asked for."""


def score_blocks(
    q: Tensor,
    summaries: Summaries,
    lengths: Tensor,
    *,
    starts: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """fp32 ``[B, Hk, m]``: a score for each block, and ``-inf`` for one with no valid token.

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
    scores = _score(q, *contents(summaries), lengths, starts, scale)[0]
    return with_block_size(summaries.block_size, scores, lengths)


@planned
def _score(
    q: Any, data: Any, covered: Any, block_size: Any, lengths: Any, starts: Any, scale: Any
) -> tuple[Tensor, Tensor]:
    checks.queries(q)
    size = check_summaries(data, block_size, q, len(q))
    checks.heads(q, data[:, :, :, 0].transpose(1, 2), q, -2)
    checks.rows(len(q), q.device, lengths, starts)
    q = q if q.ndim == 4 else q[:, None]
    checks.integer("q's token count", q.shape[1], 1)
    check_group(q, data)
    factor = scale_or_default(checks.optional_number("scale", scale), q.shape[3])
    return SCORE(ScoreCall(q, data, covered, size, lengths, starts, factor))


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
        budget: An int is a count of blocks. A float is a share of each row's own valid blocks,
            rounded up: ``1`` keeps one block and ``1.0`` keeps all.
        block_size: Tokens in a block. Scores from :func:`score_blocks` bring their own. For
            others the default is 64.
        min_blocks: Raises the budget to at least so many blocks. The default is 16 for a share,
            and leaves a count as it is. A model that was trained dense needs more: the
            transformers integration keeps the blocks of 8,192 tokens.
        first: So many blocks at the start of a row are forced.
        recent: So many blocks at its end are forced, the partly filled one among them.
        new_tokens: The query tokens that will share the list. ``recent`` counts back from the
            block of the first of them, and forces any later block too.
        starts: ``[B]``, the left padding of each row.
    """
    size = block_size_of(scores, lengths, block_size)
    blocks, counts = top(
        scores, size, lengths, starts, budget, min_blocks, first, recent, new_tokens
    )
    return Selection(with_block_size(size, blocks, lengths), counts)


@planned
def top(
    scores: Any, block_size: int, lengths: Any, starts: Any, *budget: Any
) -> tuple[Tensor, Tensor]:
    checks.tensor("scores", scores, checks.floats(), {"B": None, "Hk": None, "m": None})
    checks.integer("scores' head count", scores.shape[1], 1)
    checks.integer("scores' block count", scores.shape[2], 0, MAX_BLOCKS)
    checks.rows(len(scores), scores.device, lengths, starts)
    kept = list(checked_budget(*budget))
    blocks, counts = TOP(TopCall(scores.detach(), block_size, lengths, starts, kept))
    check_choice(scores, blocks)
    return blocks, counts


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
    choice = budget, min_blocks, first, recent, bias_strength
    blocks, counts, bias = select(q, *contents(summaries), lengths, starts, scale, *choice)
    return Selection(with_block_size(summaries.block_size, blocks, lengths), counts, bias)


@planned
def select(
    q: Any, data: Any, covered: Any, block_size: Any, lengths: Any, starts: Any, scale: Any,
    budget: Any, min_blocks: Any, first: Any, recent: Any, bias_strength: Any = None,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The lists, their counts and their bias."""
    checks.queries(q)
    size = check_summaries(data, block_size, q, len(q))
    choice = budget, min_blocks, first, recent, q.shape[1] if q.ndim == 4 else 1
    kept = list(checked_budget(*choice))
    strength = checked_strength(bias_strength, data.shape[3] == PARTS["pooled"])
    scores, logits = _score(q, data, covered, size, lengths, starts, scale)
    blocks, counts = top(scores, size, lengths, starts, *choice)
    if strength is None:
        return blocks, counts, None
    return blocks, counts, CENTRE(CentreCall(logits, blocks, size, lengths, starts, kept, strength))


def allocate_scores(call: ScoreCall) -> tuple[Tensor, Tensor]:
    """Room for the scores, and for the pooled logits, which are empty for min/max summaries."""
    batch, key_heads, blocks, parts, _ = call.data.shape
    heads = call.q.shape[2] if parts == PARTS["pooled"] else 0
    scores = empty(call.q, (batch, key_heads, blocks), torch.float32)
    return scores, empty(scores, (batch, heads, blocks))


def allocate_lists(call: TopCall) -> tuple[Tensor, Tensor]:
    batch, key_heads, blocks = call.scores.shape
    width = Budget(*call.budget).width(blocks, call.block_size)
    lists = empty(call.scores, (batch, key_heads, width), torch.int32)
    return lists, empty(lists, (batch,))


SCORE = Operator(
    "score", ScoreCall, allocate=allocate_scores, results=2, plan=plan_scores,
    reference=score_reference, check_values=check_row_values,
    gradient=no_gradient("sparse_attn.score_blocks"),
)  # fmt: skip
TOP = Operator(
    "top", TopCall, allocate=allocate_lists, results=2, plan=plan_top, reference=top_reference,
    check_values=check_row_values,
    prepare=lambda call: call._replace(scores=call.scores.contiguous()),
)  # fmt: skip
CENTRE = Operator(
    "centre", CentreCall, allocate=lambda call: empty(call.logits, call.logits.shape), results=1,
    plan=plan_bias, reference=centre_reference, gradient=no_gradient("sparse_attn.select_blocks"),
)  # fmt: skip
