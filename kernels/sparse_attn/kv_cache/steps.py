"""The parts of a cache's calls that only check and launch, and so are each one cached plan.

Each ends with the fields of a `CacheTensors`, after those of an `Options` if it attends.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.calls import AppendCall, DecodeCall
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.kv_cache.tensors import (
    CacheTensors,
    Options,
    check_attending,
    checked_tokens,
    decode_call,
)
from sparse_attn.ops.append import append
from sparse_attn.ops.decode import DECODE
from sparse_attn.ops.select import select, top
from sparse_attn.ops.summaries import summarize
from sparse_attn.runtime.autograd import tied
from sparse_attn.runtime.backends import chosen
from sparse_attn.runtime.plans import planned
from sparse_attn.runtime.recording import empty
from sparse_attn.selection.summaries import PARTS

# Numbers in the summaries. Scoring in the append's launch takes more registers, and with more
# numbers than this, that costs more than the launch that it saves.
MOST_SHARED = 2**24


class Choice(NamedTuple):
    """The arguments of `select_blocks` that a cache keeps."""

    budget: int | float
    min_blocks: int | None
    first: int
    recent: int
    bias_strength: float | None


def _unpacked(fields: tuple[Any, ...]) -> tuple[Options, CacheTensors]:
    count = len(Options._fields)
    return Options(*fields[:count]), CacheTensors(*fields[count:])


def append_summarizes(cache: CacheTensors, tokens: int) -> bool:
    """Whether the append kernel can update the summaries: min/max ones, by one unscaled key."""
    has_extremes = cache.summaries.shape[3] == PARTS["minmax"]
    return has_extremes and tokens == 1 and cache.k_scale is None and chosen.name != "torch"


def summarize_last(cache: CacheTensors, lengths: Tensor, tokens: int) -> None:
    """Summarise the blocks of each row's last `tokens`, from the keys as they are stored."""
    summaries = cache.summaries, None, cache.block_size
    summarize(cache.k, *summaries, lengths, tokens, None, cache.page_table, cache.k_scale)


def append_call(cache: CacheTensors, k: Tensor, v: Tensor, counts: Tensor | None) -> AppendCall:
    call = AppendCall(
        cache.k, cache.v, k, v, cache.ends, lengths=cache.lengths, overflowed=cache.overflowed,
        counts=counts, page_table=cache.page_table,
    )  # fmt: skip
    if append_summarizes(cache, k.shape[1]):
        call = call._replace(extremes=cache.summaries, block_size=cache.block_size)
    return call


@planned
def write(k: Tensor, v: Tensor, counts: Tensor | None, *fields: Any) -> None:
    """Store tokens that are in the cache's own dtype, and have their pages."""
    append(append_call(CacheTensors(*fields), k, v, counts))


@planned
def check_step(q: Any, k: Any, v: Any, *fields: Any) -> None:
    options, cache = _unpacked(fields)
    check_attending(cache, q, k, v, options)


@planned
def attend_sparsely(q: Tensor, choice: tuple[Any, ...], *fields: Any) -> tuple[Tensor, Tensor]:
    """Choose blocks for the last tokens' queries, and give the output and the lse."""
    options, cache = _unpacked(fields)
    summaries = cache.summaries, None, cache.block_size
    blocks, counts, bias = select(q, *summaries, cache.ends, None, options.scale, *choice)
    call = decode_call(cache, q, options)
    return DECODE(call._replace(blocks=blocks, counts=counts, bias=bias, is_distinct=True))


def write_and_choose(
    cache: CacheTensors, call: DecodeCall, k: Tensor, v: Tensor, choice: Choice
) -> DecodeCall:
    """Append a token while the blocks are scored, to save a launch. Gives the call its lists."""
    scores = empty(call.q, cache.summaries.shape[:3], torch.float32)
    scale = scale_or_default(call.scale, call.q.shape[-1])
    append(append_call(cache, k, v, None)._replace(scores=scores, q=call.queries, scale=scale))
    blocks, counts = top(scores, cache.block_size, cache.ends, None, *choice[:4], 1)
    return call._replace(blocks=blocks, counts=counts, is_distinct=True)


@planned
def whole_step(q: Any, k: Any, v: Any, choice: tuple[Any, ...], *fields: Any) -> Any:
    """A step with no pages, fp8 or idle rows, which needs no PyTorch between its launches."""
    options, cache = _unpacked(fields)
    check_attending(cache, q, k, v, options)
    k, v = checked_tokens(cache, k, v)
    summarizes, kept = append_summarizes(cache, k.shape[1]), Choice(*choice)
    is_small = cache.summaries.numel() <= MOST_SHARED
    if summarizes and kept.recent and is_small:  # the new token's block is then forced
        out, lse = DECODE(write_and_choose(cache, decode_call(cache, q, options), k, v, kept))
    else:
        write(k, v, None, *cache)
        if not summarizes:
            summarize_last(cache, cache.lengths, k.shape[1])
        out, lse = attend_sparsely(q, choice, *fields)
    return results("SparseCache.step", out, lse, options, k, v)


def results(name: str, out: Tensor, lse: Tensor, options: Options, *inputs: Tensor | None) -> Any:
    """What a call returns. No gradient of `inputs` passes the cache, so asking for one raises."""
    out = tied(name, out, *inputs)
    return (out, tied(name, lse, *inputs)) if options.return_lse else out
