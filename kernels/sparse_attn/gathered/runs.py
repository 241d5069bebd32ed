"""Block by block: a program holds a key block, and gathers the rows of the lists that name it.

Its products are then large at any group size. The transposed lists have a *run* of entries for each
key block, and runs differ greatly: every list names the first block. So a program takes a fixed
number of entries, whatever runs they belong to.

A row meets each of its blocks in another program. Forward, each leaves a part, and a second kernel
merges them. Backward, each adds to the gradients atomically.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import load_rows
from sparse_attn.gathered.rows import find_heads, find_keys, find_rows
from sparse_attn.patterns.block_list import list_number


class Chunks(NamedTuple):
    """The transposed lists, beside the problem's `numbers` and `extents`."""

    key_blocks: Any
    entries: Any
    per_set: int  # chunks in each set of lists
    query_blocks: int  # in each
    share: int  # entries for one program
    first: int  # the launch's first chunk, counted over all heads


class Chunk(NamedTuple):
    heads: Any
    first_block: tl.tensor  # of the queries
    base: tl.tensor  # of its entries in the transposed lists
    bounds: tl.tensor  # the address of its runs' bounds


@triton.jit
def find_chunk(problem, chunks, number, CONFIG: tl.constexpr):
    heads, own = find_heads(problem, number // chunks.per_set, CONFIG), number % chunks.per_set
    place = list_number(problem, heads.sequence.batch, heads.first) * chunks.per_set + own
    base, bounds = place * chunks.query_blocks * problem.sizes[1], place * (problem.sizes[2] + 1)
    return Chunk(heads, own * chunks.query_blocks, base, problem.extents + bounds)


@triton.jit
def find_share(problem, chunks, program, CONFIG: tl.constexpr):
    """A program's chunk, that chunk's place in the launch, and the program's entries."""
    shares = tl.cdiv(chunks.query_blocks * problem.sizes[1], chunks.share)
    chunk = find_chunk(problem, chunks, chunks.first + program // shares, CONFIG)
    first = program % shares * chunks.share
    end = tl.minimum(first + chunks.share, tl.load(chunk.bounds + problem.sizes[2]))
    return chunk, program // shares, first, end


@triton.jit
def gather_rows(problem, chunks, chunk, first, end, done, CONFIG: tl.constexpr):
    """The next BLOCK_M rows of the entries from `first` to `end`, and each one's entry."""
    lanes = (done + tl.arange(0, CONFIG.BLOCK_M)).to(tl.uint32)  # which divides with less work
    at = first + (lanes // CONFIG.list_rows).to(tl.int32)
    row = (lanes % CONFIG.list_rows).to(tl.int32)
    query_blocks = tl.load(problem.numbers + chunk.base + at, mask=at < end, other=0)
    entries = tl.load(chunks.entries + chunk.base + at, mask=at < end, other=0)
    rows = find_rows(chunk.heads, query_blocks, row, at < end, CONFIG)
    indices = entries - (query_blocks - chunk.first_block) * problem.sizes[1]
    return rows, indices, entries * CONFIG.list_rows + row


@triton.jit
def load_block(k, v, problem, heads, block, piece, CONFIG: tl.constexpr):
    s, own = heads.sequence, find_keys(problem, heads.sequence, block, piece, CONFIG)
    keys = load_rows(k, s.batch, heads.key_head, own.tokens, own.valid, CONFIG.head_dim)
    return (
        own,
        keys,
        load_rows(v, s.batch, heads.key_head, own.tokens, own.valid, CONFIG.head_dim_v),
    )
