"""Decoding and merging in plain PyTorch. Each token asks whether its block is listed."""

import itertools
import math

import torch
from torch import Tensor

from sparse_attn.calls import DecodeCall
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.reference.common import (
    CHUNK,
    bad_rows,
    counted,
    dequantised,
    masked_attention,
    nan_where,
    result_dtypes,
    softmax,
    unpaged,
    working_dtype,
)


def decode_reference(call: DecodeCall) -> tuple[Tensor, Tensor]:
    """The output and lse, from one key head and a few batch rows at a time."""
    (batch, tokens, query_heads, head_dim), key_heads = call.queries.shape, call.k.shape[2]
    group = query_heads // key_heads
    out_dtype, lse_dtype = result_dtypes(call.q)
    out = call.q.new_empty((batch, tokens, query_heads, call.v.shape[3]), dtype=out_dtype)
    lse = call.q.new_empty((batch, tokens, query_heads), dtype=lse_dtype)
    chunk = max(1, CHUNK // max(1, call.capacity * max(head_dim, tokens * group)))
    for first, head in itertools.product(range(0, batch, chunk), range(key_heads)):
        rows, heads = slice(first, first + chunk), slice(head * group, (head + 1) * group)
        out[rows, :, heads], lse[rows, :, heads] = _one_group(call, rows, head, heads)
    is_bad = _bad_lists(call).repeat_interleave(group, 1)[:, None]
    out, lse = nan_where(is_bad, out), nan_where(is_bad, lse)
    return (out, lse) if call.q.ndim == 4 else (out[:, 0], lse[:, 0])


def _bad_lists(call: DecodeCall) -> Tensor:
    """[B, Hk]: the key heads whose result is NaN, whatever their keys hold."""
    is_bad = bad_rows(call.capacity, call.lengths, call.starts)[:, None]
    if call.blocks is None:
        return is_bad.expand(-1, call.k.shape[2])
    if call.counts is not None:
        is_bad = is_bad | bad_rows(call.blocks.shape[2], call.counts)[:, None]
    return is_bad | (counted(call.blocks, call.counts) == NO_CHOICE.value).any(2)


def _one_group(call: DecodeCall, rows: slice, head: int, heads: slice) -> tuple[Tensor, Tensor]:
    q, device = call.queries[rows, :, heads], call.q.device  # [rows, T, group, D]
    k, exists = _stored(call, call.k, call.k_factor, call.k_scales, rows, head)
    v, _ = _stored(call, call.v, call.v_factor, call.v_scales, rows, head)
    keys, ends = torch.arange(call.capacity, device=device), call.lengths[rows, None]
    ends = ends.clamp(0, call.capacity)
    starts = 0 * ends if call.starts is None else call.starts[rows, None].clamp(min=0)
    valid = exists & (keys >= starts) & (keys < ends)  # [rows, S]
    block_of = (keys - starts).clamp(min=0) // call.block_size
    if call.blocks is not None:
        valid &= _is_listed(block_of, counted(call.blocks, call.counts)[rows, head])

    positions = ends + torch.arange(-q.shape[1], 0, device=device)
    distance = positions[:, :, None, None] - keys  # [rows, T, 1, S]
    visible = valid[:, None, None].expand(*q.shape[:3], -1)
    visible = visible if call.left < 0 else visible & (distance <= call.left)
    visible = visible if call.right < 0 else visible & (distance >= -call.right)
    bias = torch.zeros(visible.shape, dtype=result_dtypes(q)[1], device=device)
    if call.bias is not None:
        bias = bias + _bias_of(block_of, call.bias[rows, heads])[:, None]
    if call.slopes is not None:
        slopes = call.slopes.expand(len(call.q), -1)[rows, None, heads, None]
        bias = bias - slopes.to(bias.dtype) * distance.abs()

    flat = q.flatten(1, 2), k, v, visible.flatten(1, 2), call.scale, bias.flatten(1, 2)
    out, lse = (x.unflatten(1, q.shape[1:3]) for x in masked_attention(*flat, call.softcap))
    if call.sinks is None:
        return out, lse
    weights, lse = softmax(torch.stack([lse, call.sinks[heads].to(lse.dtype).expand_as(lse)], -1))
    return out * weights[..., :1], lse


def _stored(
    call: DecodeCall, x: Tensor, factor: float, scales: Tensor | None, rows: slice, head: int
) -> tuple[Tensor, Tensor]:
    """[rows, S, D] of one key head, and which of the tokens are on a page that exists."""
    own = slice(head, head + 1)
    if call.page_table is None:
        x, exists = unpaged(x[rows, :, own], None)
    else:
        x, exists = unpaged(x[:, :, own], call.page_table[rows])
    scales = None if scales is None else scales[own]
    return dequantised(x, factor, scales, working_dtype(call.q))[:, :, 0], exists


def _is_listed(block_of: Tensor, blocks: Tensor) -> Tensor:
    ordered, block_of = blocks.long().contiguous().sort().values, block_of.contiguous()
    return torch.searchsorted(ordered, block_of, right=True) > torch.searchsorted(ordered, block_of)


def _bias_of(block_of: Tensor, bias: Tensor) -> Tensor:
    index = block_of.clamp(max=bias.shape[2])[:, None].expand(-1, bias.shape[1], -1)
    return torch.nn.functional.pad(bias, (0, 1)).gather(2, index)


def merge_reference(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Each part weighs in by its share of the whole sum."""
    dtype, (out_dtype, lse_dtype) = working_dtype(outs), result_dtypes(outs)
    is_empty = lses.isinf()
    weights, lse = softmax(lses.masked_fill(is_empty, -math.inf).movedim(0, -1).to(lse_dtype))
    parts = outs.to(dtype).masked_fill(is_empty[..., None], 0.0)
    return (weights.movedim(-1, 0)[..., None] * parts).sum(0).to(out_dtype), lse
