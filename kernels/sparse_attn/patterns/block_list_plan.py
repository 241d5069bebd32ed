"""From a call of `block_sparse_attention` to its tiling."""

import functools

import triton

from sparse_attn.calls import ListCall
from sparse_attn.core.tensors import table
from sparse_attn.core.tma import line_from_origin
from sparse_attn.patterns.block_list import BLOCK_LIST, BLOCK_LIST_TRANSPOSE, ListProblem, ListShape
from sparse_attn.patterns.dense_plan import SHORT
from sparse_attn.patterns.sequences import DenseProblem
from sparse_attn.runtime.launch import do_not_specialize
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.hopper.support import ROWS
from sparse_attn.tiled.pattern import Blocks, Tiling


def key_blocks(call: ListCall) -> int:
    return triton.cdiv(call.longest_k, call.block_size)


def list_problem(call: ListCall, heads: int, tiles: int, is_transposed: bool) -> ListProblem:
    """For a grid with so many heads in a sequence, and tiles in a head."""
    q, k, _ = call.qkv()
    batch, list_heads, query_blocks, width = call.blocks.shape
    sequences = DenseProblem(
        do_not_specialize(len(q), heads, tiles, 1),
        do_not_specialize(q.shape[2], k.shape[2]),
        do_not_specialize(k.shape[2], 0 if call.causal else q.shape[2]),
        *map(table, (call.q_offsets, call.k_offsets, call.starts, call.lengths)),
    )
    own = call.blocks, call.counts, call.masks
    numbers, extents, masks = (
        (call.query_blocks, call.bounds, call.key_masks) if is_transposed else own
    )
    return ListProblem(
        sequences, do_not_specialize(list_heads if batch > 1 else 0, q.shape[1] // list_heads),
        do_not_specialize(query_blocks, width, key_blocks(call)), numbers, extents,
        numbers if masks is None else masks, numbers if call.bits is None else call.bits,
        table(call.block_lengths),
    )  # fmt: skip


def list_tiling(call: ListCall, blocks: Blocks) -> Tiling:
    q, k, _ = call.qkv()
    rows, columns = (k, q) if blocks.is_transposed else (q, k)
    sizes = call.query_block_size, call.block_size
    row_block, column_block = sizes[::-1] if blocks.is_transposed else sizes
    has_lengths = call.block_lengths is not None and not blocks.is_transposed
    shape = ListShape(
        row_block, column_block, triton.cdiv(row_block, blocks.BLOCK_M),
        triton.cdiv(column_block, blocks.BLOCK_N), blocks.is_transposed,
        column_block % blocks.BLOCK_N == 0 and not has_lengths, call.bits is not None, has_lengths,
    )  # fmt: skip
    count = call.blocks.shape[2]
    if blocks.is_transposed:  # a start that falls inside a block makes one more
        count = key_blocks(call) + (call.starts is not None)
    tiles = count * shape.row_pieces
    return Tiling(
        BLOCK_LIST_TRANSPOSE if blocks.is_transposed else BLOCK_LIST,
        len(q) * rows.shape[1] * tiles,
        list_problem(call, rows.shape[1], tiles, blocks.is_transposed),
        segments=2, shape=shape, heads_differ=call.blocks.shape[1] > k.shape[1],
        column_boxes=(line_from_origin(columns.shape[2], blocks.BLOCK_N),),
    )  # fmt: skip


def list_attention(call: ListCall) -> Attention:
    q, k, v = call.qkv()
    smallest = min(call.block_size, call.query_block_size)
    return Attention(
        q, k, v, functools.partial(list_tiling, call), call.scale, call.softcap,
        is_packed=call.layout == "thd", is_short=smallest < ROWS or call.longest_q <= SHORT,
        box_tokens=smallest if smallest <= SHORT else None, warpgroups=1 if smallest <= ROWS else 2,
        is_scattered=True,
    )  # fmt: skip
