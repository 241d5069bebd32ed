"""Selection's PyTorch operators. `reference` has functions with the same names and arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_attn.ops.selection_checks import check_row_values, check_summary_values
from sparse_attn.runtime import launch
from sparse_attn.runtime.autograd import refuse_backward
from sparse_attn.runtime.device import describe
from sparse_attn.selection.bias import plan_bias
from sparse_attn.selection.scores import allocate_scores, plan_scores
from sparse_attn.selection.summaries import Summaries, plan_summaries
from sparse_attn.selection.top import Budget, plan_top


@torch.library.custom_op("sparse_attn::summarize", mutates_args=("data", "covered"))
def summarize(
    data: Tensor, block_size: int, covered: Tensor | None, k: Tensor, lengths: Tensor,
    starts: Tensor | None, page_table: Tensor | None, k_factor: float, k_scales: Tensor | None,
    new_tokens: int,
) -> None:  # fmt: skip
    check_summary_values(k, lengths, starts, page_table, k_scales)
    cache = covered, k, lengths, starts, page_table, k_factor, k_scales
    summaries = Summaries(data, block_size)
    launch.run([plan_summaries(summaries, *cache, new_tokens, describe(k.device))], k.device)


@torch.library.custom_op("sparse_attn::score", mutates_args=())
def score(
    q: Tensor, data: Tensor, block_size: int, covered: Tensor | None, lengths: Tensor,
    starts: Tensor | None, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    check_row_values(lengths, starts, data.shape[2] * block_size)
    results, summaries = allocate_scores(q, data), Summaries(data, block_size)
    rows = covered, lengths, starts
    launch.run(plan_scores(q, summaries, *rows, scale, *results, describe(q.device)), q.device)
    return results


def allocate_lists(scores: Tensor, block_size: int, budget: Sequence[int]) -> tuple[Tensor, Tensor]:
    width = Budget(*budget).width(scores.shape[2], block_size)
    lists = scores.new_empty((*scores.shape[:2], width), dtype=torch.int32)
    return lists, lists.new_empty(scores.shape[0])


@torch.library.custom_op("sparse_attn::top", mutates_args=())
def top(
    scores: Tensor, block_size: int, budget: Sequence[int], lengths: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_row_values(lengths, starts, scores.shape[2] * block_size)
    results, device = allocate_lists(scores, block_size, budget), describe(scores.device)
    best = plan_top(scores, lengths, starts, Budget(*budget), block_size, *results, device)
    launch.run([best], scores.device)
    return results


@torch.library.custom_op("sparse_attn::centre", mutates_args=())
def centre(
    logits: Tensor, lists: Tensor, block_size: int, budget: Sequence[int], lengths: Tensor,
    starts: Tensor | None, strength: float,
) -> Tensor:  # fmt: skip
    bias, device = torch.empty_like(logits), describe(logits.device)
    rest = lengths, starts, Budget(*budget), strength, block_size, device
    launch.run([plan_bias(logits, lists, bias, *rest)], logits.device)
    return bias


score.register_fake(lambda q, data, *_: allocate_scores(q, data))
top.register_fake(lambda scores, size, budget, *_: allocate_lists(scores, size, budget))
centre.register_fake(lambda logits, *_: torch.empty_like(logits))
refuse_backward(score, "sparse_attn.score_blocks")
refuse_backward(centre, "sparse_attn.select_blocks")
