"""What the gathering kernels share: a list's rows, a block's keys, and the logits between them.

A list serves a query block in some heads that share a key head. Its *rows* are those queries and
heads, heads fastest. With a list for each token, they are just the heads of its group.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.score_mod import apply_score_mod
from sparse_attn.core.softmax import LOG2_E, NEG_INF
from sparse_attn.core.tensors import entry
from sparse_attn.patterns.block_list import block_length
from sparse_attn.patterns.sequences import find_sequence


class Config(NamedTuple):
    """What a gathering kernel is compiled for."""

    BLOCK_M: int  # rows
    BLOCK_N: int  # keys
    head_dim: int
    head_dim_v: int
    group: int  # query heads that share a key head
    together: int  # of those, how many share a list: all, or one
    list_rows: int
    query_block_size: int
    block_size: int
    pieces: int  # of BLOCK_N keys in a block
    precise: bool


class Heads(NamedTuple):
    """The heads of one sequence that share their lists and their keys."""

    sequence: Any
    first: tl.tensor
    key_head: tl.tensor


class Rows(NamedTuple):
    query_blocks: tl.tensor
    queries: tl.tensor  # numbered within the sequence
    tokens: tl.tensor  # where they are stored
    heads: tl.tensor
    valid: tl.tensor


class Keys(NamedTuple):
    first: tl.tensor
    end: tl.tensor
    numbers: tl.tensor  # within the sequence
    tokens: tl.tensor
    valid: tl.tensor


@triton.jit
def find_heads(problem, number, CONFIG: tl.constexpr):
    per_sequence = problem.sequences.grid[1]
    first = number % per_sequence * CONFIG.together
    return Heads(
        find_sequence(problem.sequences, number // per_sequence), first, first // CONFIG.group
    )


@triton.jit
def find_rows(heads, query_blocks, rows, exists, CONFIG: tl.constexpr):
    """Some of the rows of these query blocks' lists."""
    s = heads.sequence
    queries = query_blocks * CONFIG.query_block_size + rows // CONFIG.together
    own_heads = heads.first + rows % CONFIG.together
    return Rows(
        query_blocks, queries, s.q_base + queries, own_heads, exists & (queries < s.queries)
    )


@triton.jit
def find_keys(problem, s, block, piece, CONFIG: tl.constexpr):
    """One piece of a block. A block past the sequence's end has no valid key."""
    exists = block < tl.cdiv(s.valid_end - s.valid_first, CONFIG.block_size)
    block = tl.where(exists, block, 0)  # or its first key could overflow
    origin = s.valid_first + block * CONFIG.block_size
    length = tl.where(exists, block_length(problem.block_lengths, block, CONFIG.block_size), 0)
    first, end = origin + piece * CONFIG.BLOCK_N, tl.minimum(origin + length, s.valid_end)
    numbers = first + tl.arange(0, CONFIG.BLOCK_N)
    return Keys(first, end, numbers, s.k_base + numbers, numbers < end)


@triton.jit
def add_entry_sums(grad_bias, batch, rows, indices, grad_logits, weights):
    """Add to each row's sums, over an entry's keys, of the logits' gradient and of the weights."""
    at = batch, rows.heads, rows.queries, indices
    tl.atomic_add(entry(grad_bias[0], at), tl.sum(grad_logits, 1), mask=rows.valid, sem="relaxed")
    tl.atomic_add(entry(grad_bias[1], at), tl.sum(weights, 1), mask=rows.valid, sem="relaxed")


@triton.jit
def masked_logits(scores, score_mod, bias, s, rows, indices, keys, CONFIG: tl.constexpr):
    """Logits and the softcap's derivative. `indices` are the entries' in their lists."""
    logits, derivative = apply_score_mod(scores, score_mod, s.batch, 0, 0, CONFIG.precise)
    if bias is not None:
        at = s.batch, rows.heads, rows.query_blocks, indices
        added = tl.load(entry(bias, at), mask=rows.valid, other=0.0).to(tl.float32) * LOG2_E
        logits += added[:, None]
    ends = tl.where(rows.valid, tl.minimum(rows.queries + s.after + 1, keys.end), 0)
    return tl.where(keys.numbers[None, :] < ends[:, None], logits, NEG_INF), derivative
