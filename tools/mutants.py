"""Bugs of the kinds that kernels really have, each one small edit to the library."""

from typing import NamedTuple


class Mutant(NamedTuple):
    name: str
    file: str  # under kernels/sparse_attn
    right: str  # occurs once in the file
    wrong: str
    tests: str  # the folder or file under tests/ that must notice


MUTANTS = [
    Mutant("the output is not rescaled", "core/softmax.py",
           "state.weighted * decay[:, None]", "state.weighted", "dense"),
    Mutant("the sum is not rescaled", "core/softmax.py",
           "row_sum * decay + tl.sum", "row_sum + tl.sum", "tile"),
    Mutant("-inf less -inf, before a row's first key", "core/softmax.py",
           "tl.where(new_max == HIDDEN, 0.0, new_max)", "new_max", "decoding"),
    Mutant("the lse stays in base 2", "core/softmax.py",
           "state.row_max * LN_2", "state.row_max", "dense"),
    Mutant("channels are taken to be contiguous", "core/views.py",
           ".to(tl.int64) * x.strides[3]", ".to(tl.int64)", "dense"),
    Mutant("a token's offset is 32-bit", "core/views.py",
           "tl.cast(token, tl.int64) * x.strides[2]", "token * x.strides[2]",
           "core/test_limits.py"),
    Mutant("a length is cast before it is clamped", "core/views.py",
           "tl.load(entry(table, (index,)))", "tl.load(entry(table, (index,))).to(tl.int32)",
           "decoding"),
    Mutant("a page number is not held to the pool", "core/caches.py",
           "is_index(page, reveal(pages.pool))", "(page >= 0)", "decoding"),
    Mutant("dropout draws one mask for all heads", "core/dropout.py",
           "zero + head,", "zero,", "dense"),
    Mutant("the lse's gradient is dropped", "core/gradients.py",
           "delta -= tl.load", "_ = tl.load", "dense"),
    Mutant("the softcap's derivative is missing from dK", "core/gradients.py",
           "grad_k, grad_logits * derivative", "grad_k, grad_logits", "dense"),
    Mutant("the causal mask is off by one", "dense/walk.py",
           "keys <= queries + sequence.after", "keys < queries + sequence.after", "dense"),
    Mutant("a step on the window's edge goes unmasked", "dense/walk.py",
           "own_end - 1 - before, first", "own_end - 2 - before, first", "dense"),
    Mutant("the last key's neighbour is read", "decoding/walk.py",
           "live = tokens < row.length", "live = tokens <= row.length", "decoding"),
    Mutant("the splits' remainder is dropped", "decoding/walk.py",
           "first + each + (split < spare)", "first + each", "decoding"),
    Mutant("a huge block number wraps around", "decoding/walk.py",
           "is_index(numbers, tl.cdiv(row.length, SHAPE.block_size))",
           "is_index(numbers * SHAPE.block_size, row.length)", "decoding"),
    Mutant("every split counts the sink", "decoding/kernel.py",
           "tl.where(split == 0, logits, HIDDEN)", "logits", "decoding"),
    Mutant("the combine multiplies an empty part's junk by 0", "decoding/combine.py",
           "tl.where(part_lses[:, None] == HIDDEN, 0.0, part_outs)", "part_outs",
           "decoding/test_merge.py"),
    Mutant("an append runs past the capacity", "decoding/append.py",
           "tl.minimum(count, capacity - length)", "count", "test_cache.py"),
    Mutant("top-k keeps one tie too many", "selection/top.py",
           "before >> 16 < room", "before >> 16 <= room", "selection"),
    Mutant("a partial block's mean counts dead tokens", "selection/summaries.py",
           "total / tl.maximum(seen, 1)", "total / SHAPE.block_size", "selection"),
    Mutant("a window is not clamped to the canvas", "tile/walk.py",
           "tl.minimum(tl.maximum(window, 1), tiles)", "tl.maximum(window, 1)", "tile"),
    Mutant("a window shrinks at the far border", "tile/walk.py",
           "tl.minimum(tl.maximum(tile - window // 2, 0), tiles - window)",
           "tl.maximum(tile - window // 2, 0)", "tile"),
    Mutant("an edge tile is taken to be whole", "tile/walk.py",
           "tl.minimum(canvas[1] - h0, SHAPE.tile[1])", "SHAPE.tile[1]", "tile"),
]  # fmt: skip
