"""The checks on a call of `decode`."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn.calls import DecodeCall
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.ops.cache_checks import check_cache, check_cache_values, checked_scale
from sparse_attn.reference.common import counted
from sparse_attn.runtime import checks

MAX_SPLITS = 65_536


def checked_decode(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, blocks: Any = None, block_size: int = 64,
    block_bias: Any = None, block_counts: Any = None, scale: Any = None, num_splits: Any = None,
    starts: Any = None, page_table: Any = None, k_scale: Any = None, v_scale: Any = None,
    causal: bool = True, window: Any = None, alibi_slopes: Any = None, softcap: Any = None,
    sinks: Any = None,
) -> DecodeCall:  # fmt: skip
    """Check all that the host knows about the arguments."""
    checks.queries(q)
    batch, query_heads, size = len(q), *q.shape[-2:]
    check_cache(k, [q.dtype, checks.FP8], lengths, starts, page_table, batch, size, q.device)
    rows = ("B", "S") if page_table is None else ("pages", "page size")
    checks.tensor("v", v, [k.dtype], dict(zip((*rows, "Hk", "Dv"), (*k.shape[:3], None))), q.device)
    checks.heads(q, k, v, -2)
    checks.option("causal", causal, (False, True))
    left, right = checks.window(window)
    checks.slopes(alibi_slopes, batch, query_heads, q.device)
    if sinks is not None:
        checks.tensor("sinks", sinks, checks.floats(), {"Hq": query_heads}, q.device)
    call = DecodeCall(
        q, k, v, lengths, starts, blocks, block_bias, block_size,
        checks.optional_number("scale", scale),
        None if num_splits is None else checks.integer("num_splits", num_splits, 1, MAX_SPLITS),
        block_counts, page_table,
        *checked_scale("k_scale", k_scale, k), *checked_scale("v_scale", v_scale, v),
        left, 0 if causal else right, alibi_slopes, checks.softcap(softcap), sinks,
    )  # fmt: skip
    _check_lists(call)
    return call


def _check_lists(call: DecodeCall) -> None:
    batch, device = len(call.q), call.q.device
    if call.blocks is not None:
        axes = {"B": batch, "Hk": call.k.shape[2], "n": None}
        checks.tensor("blocks", call.blocks, checks.INDICES, axes, device)
        listed = call.blocks.shape[2] * call.block_size
        checks.integer("blocks' width times block_size", listed, 0, checks.MAX_TOKENS)
    if call.counts is not None:
        if call.blocks is None:
            raise ValueError("block_counts must be None when blocks is None")
        checks.tensor("block_counts", call.counts, checks.INDICES, {"B": batch}, device)
    if call.bias is not None:
        axes = {"B": batch, "Hq": call.q.shape[-2], "m": None}
        checks.tensor("block_bias", call.bias, checks.floats(), axes, device)


def check_decode_values(call: DecodeCall) -> None:
    check_cache_values(call.k, call.lengths, call.starts, call.page_table)
    tokens = call.lengths - (0 if call.starts is None else call.starts)
    valid = -(-tokens[:, None, None] // call.block_size)  # blocks; those past them are padding
    if call.blocks is not None:
        checks.token_numbers(call.blocks.shape[2], block_counts=call.counts)
        is_unknown = counted(call.blocks, call.counts) == NO_CHOICE.value
        checks.values("blocks", call.blocks, is_unknown, "from a selection that had good values")
    if call.bias is not None:
        is_valid = torch.arange(call.bias.shape[2], device=valid.device) < valid
        checks.logits("block_bias", call.bias, is_valid)
    checks.logits("sinks", call.sinks)
    checks.finite(alibi_slopes=call.slopes, k_scale=call.k_scales, v_scale=call.v_scales)
