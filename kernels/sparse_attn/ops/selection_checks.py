"""The checks on selection's arguments."""

import numbers
from typing import Any

from torch import Tensor

from sparse_attn.calls import ScoreCall, TopCall
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.runtime import checks
from sparse_attn.selection.budget import WHOLE, Budget
from sparse_attn.selection.summaries import Summaries

MAX_BLOCKS = 2**28  # a few counts of blocks are summed in int32
MAX_GROUP = 256  # one program holds a whole group's queries, or its votes
MIN_BLOCKS = 16  # by default, under a share: a tenth of a short row is only its forced blocks


def checked_budget(budget: Any, min_blocks: Any, first: Any, recent: Any, tokens: Any) -> Budget:
    if min_blocks is None:
        min_blocks = 0 if isinstance(budget, numbers.Integral) else MIN_BLOCKS
    least = checks.integer("min_blocks", min_blocks, 0, MAX_BLOCKS)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget must be an int or a float, got {type(budget).__name__}")
    if isinstance(budget, numbers.Integral):
        millionths, least = 0, max(least, checks.integer("budget", budget, 1, MAX_BLOCKS))
    elif 0 < float(budget) <= 1:
        millionths = max(1, int(float(budget) * WHOLE.value + 1e-6))
    else:
        raise ValueError(
            f"budget must be a share above 0.0 and at most 1.0, or an int count, got {budget}"
        )
    return Budget(
        millionths, least, checks.integer("first", first, 0, MAX_BLOCKS),
        checks.integer("recent", recent, 0, MAX_BLOCKS),
        checks.integer("new_tokens", tokens, 1, MAX_BLOCKS),
    )  # fmt: skip


def plain_budget(budget: Any, min_blocks: Any, first: Any, recent: Any) -> dict[str, Any]:
    """Checked keywords for `select_blocks`, as Python's own numbers, for torch.compile."""
    kept = checked_budget(budget, min_blocks, first, recent, 1)
    counts = {"min_blocks": kept.least, "first": kept.first, "recent": kept.recent}
    return {
        "budget": int(budget) if isinstance(budget, numbers.Integral) else float(budget),
        **counts,
    }


def checked_strength(strength: Any, is_pooled: bool) -> float | None:
    if strength is not None and not is_pooled:
        raise ValueError(f"bias_strength must be None unless method is 'pooled', got {strength}")
    return checks.optional_number("bias_strength", strength)


def contents(summaries: Any) -> tuple[Any, Any, Any]:
    """The summaries as three plain arguments: `data`, `covered` and `block_size`."""
    if not isinstance(summaries, Summaries):
        got = type(summaries).__name__
        raise TypeError(f"summaries must be what summarize_blocks returns, got {got}")
    return summaries.data, summaries.covered, summaries.block_size


def check_summaries(
    data: Any, block_size: Any, x: Tensor, batch: int, key_heads: int | None = None
) -> int:
    """`x` holds queries or keys, and has the summaries' head size and device. Gives the size."""
    axes = {"B": batch, "Hk": key_heads, "m": None, "parts": None, "D": x.shape[-1]}
    checks.tensor("summaries.data", data, checks.floats(), axes, x.device)
    checks.integer("summaries' block count", data.shape[2], 0, MAX_BLOCKS)
    checks.integer("summaries.data's parts", data.shape[3], 1, 2)
    return checks.integer("summaries.block_size", block_size, 1, checks.MAX_TOKENS)


def check_group(q: Tensor, data: Tensor) -> None:
    checks.integer("q's heads for each key head", q.shape[-2] // data.shape[1], 1, MAX_GROUP)


def check_row_values(call: ScoreCall | TopCall) -> None:
    """Refuse a row that does not fit in the blocks that there are."""
    blocks = call.data.shape[2] if isinstance(call, ScoreCall) else call.scores.shape[2]
    lengths, starts, tokens = call.lengths, call.starts, blocks * call.block_size
    checks.token_numbers(checks.MAX_TOKENS, lengths=lengths, starts=starts)
    valid = lengths if starts is None else lengths - starts
    checks.values("lengths", lengths, valid > tokens, f"at most {tokens} past the row's start")


def check_choice(scores: Tensor, blocks: Tensor) -> None:
    """With SPARSE_ATTN_CHECK=1, name the NaN score that a list could not do without."""
    if checks.values_wanted(scores):
        wrong = scores.isnan() & (blocks == NO_CHOICE.value).any(2, keepdim=True)
        accepted = (
            "a number, which takes finite queries and keys, and summaries that are up to date"
        )
        checks.values("scores", scores, wrong, accepted)
