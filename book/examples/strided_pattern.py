"""Strided attention: a block of queries sees its own block, and every `stride`-th before it."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.tiled.pattern import Pattern

BLOCK = tl.constexpr(128)  # tokens. Every kernel's BLOCK_M and BLOCK_N divide it


class Work(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    first: tl.tensor  # the tile's first row
    tokens: tl.tensor
    stride: tl.tensor  # from one visible block to the next: back for queries, on for keys


@triton.jit
def tile(problem, index, member, CONFIG: tl.constexpr):
    heads, tokens, stride = problem
    tiles = tl.cdiv(tokens, CONFIG.BLOCK_M)
    batch_head, first = index // tiles, index % tiles * CONFIG.BLOCK_M
    return Work(batch_head // heads, batch_head % heads, first, tokens, stride)


@triton.jit
def rows(work, lanes, CONFIG: tl.constexpr):
    tokens = work.first + lanes
    return tokens, tokens < work.tokens, tokens < work.tokens


@triton.jit
def begin(work, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    own, last = work.first // BLOCK, (work.tokens - 1) // BLOCK
    blocks = tl.where(work.stride < 0, own, last - own) // tl.abs(work.stride) + 1
    return blocks * (BLOCK // CONFIG.BLOCK_N), 0 * blocks  # the cursor counts steps


@triton.jit
def columns(work, step, lanes, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    STEPS: tl.constexpr = BLOCK // CONFIG.BLOCK_N  # in a block
    block = work.first // BLOCK + step // STEPS * work.stride
    tokens = block * BLOCK + step % STEPS * CONFIG.BLOCK_N + lanes
    return tokens, tokens < work.tokens


STRIDED = Pattern(tile=tile, rows=rows, begin=begin, columns=columns)
