"""From a call of `attention` to its tiling, and to the launches that guard it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton
from torch import Tensor

from sparse_attn.calls import AttentionCall
from sparse_attn.core.dropout import dropout
from sparse_attn.core.tensors import table
from sparse_attn.core.tma import line_from_origin
from sparse_attn.patterns.dense import DENSE, DENSE_TRANSPOSE
from sparse_attn.patterns.offsets import plan_offsets
from sparse_attn.patterns.sequences import DenseProblem
from sparse_attn.runtime.launch import do_not_specialize
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.bad_rows import Guard, Limits, plan_bad_rows
from sparse_attn.tiled.pattern import Blocks, Tiling

L2_BUDGET = 16 * 2**20  # for the columns that the programs of one swizzle group visit
MANY_TILES = 8192  # so many leave no tail worth evening out, and dQ has a use for the L2 cache
MOST_IN_ORDER = 16  # heads in a swizzle group
SHORT = 64  # queries: so few leave most of a large tile empty


def dense_tiling(call: AttentionCall, blocks: Blocks) -> Tiling:
    q, k, v = call.qkv()
    rows, columns = (k, q) if blocks.is_transposed else (q, k)
    sequences, heads, tokens, _ = rows.shape
    tiles, batch_heads = triton.cdiv(tokens, blocks.BLOCK_M), sequences * heads
    if call.q_offsets is not None:
        tiles, batch_heads = tokens // blocks.BLOCK_M + sequences, heads
    longest = call.longest_q if blocks.is_transposed else call.longest_k
    group = L2_BUDGET // max(1, longest * (k.shape[3] + v.shape[3]) * k.element_size())
    if blocks.is_ordered:  # a head's programs start one after another, so more heads keep SMs busy
        group = min(2 * group, MOST_IN_ORDER)
    elif blocks.is_hopper and blocks.is_transposed and batch_heads * tiles >= MANY_TILES:
        group = 1
    sides = (call.left, k.shape[2]), (call.right, q.shape[2])
    problem = DenseProblem(
        do_not_specialize(sequences, heads, tiles, max(1, min(group, batch_heads))),
        do_not_specialize(q.shape[2], k.shape[2]),
        do_not_specialize(*(widest if side < 0 else min(side, widest) for side, widest in sides)),
        *map(table, (call.q_offsets, call.k_offsets, call.starts, call.lengths)),
    )
    pattern = DENSE_TRANSPOSE if blocks.is_transposed else DENSE
    box = line_from_origin(columns.shape[2], blocks.BLOCK_N)
    return Tiling(pattern, batch_heads * tiles, problem, segments=2, column_boxes=(box,))


def dense_attention(call: AttentionCall) -> Attention:
    q, k, v = call.qkv()
    return Attention(
        q, k, v, functools.partial(dense_tiling, call), call.scale, call.softcap,
        slopes=None if call.slopes is None else call.slopes.expand(len(q), -1),
        bias=None if call.bias is None else call.bias.expand(*q.shape[:3], k.shape[2]),
        dropout=dropout(call.seed, call.dropout_p), is_packed=call.layout == "thd",
        is_short=call.longest_q <= SHORT, has_leaders=call.left < 0,
    )  # fmt: skip


def guard_dense(call: Any, results: Sequence[Tensor], is_backward: bool) -> Guard:
    """Deal with wrong offsets, lengths and starts. results: (out, lse), or the three gradients."""
    if call.layout == "thd":
        sides, padding = ((0, 1, 1), (0.0, 0.0, 0.0)) if is_backward else ((0, 0), (0.0, -math.inf))
        return plan_offsets(call, results, sides, padding)
    keys = call.qkv()[1].shape[2]
    ranges = [Limits(x[:, None], 0, keys) for x in (call.lengths, call.starts) if x is not None]
    return Guard(call, [], plan_bad_rows([call.heads_first(x) for x in results], ranges))
