"""The two small kernels around the fused backward kernel, whose programs all add to dQ in fp32.

In `dq_accum`, each 16 channels are stored in the order in which four threads hold them, so that a
thread adds four with one instruction. Channel 8a + 2b + c stands at 4b + 2a + c.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import store_rows
from sparse_attn.tiled.gradients import prepare_queries

ACCUM_ROWS = tl.constexpr(32)


class Sizes(NamedTuple):
    head_dim: int
    head_dim_v: int


@triton.jit
def accum_rows(saved, dq_accum, heads, tokens, SIZE: tl.constexpr):
    """This program's queries, and where their sums are. Those are numbered as `log_sums` is."""
    head, program = tl.program_id(0) % heads, tl.program_id(0) // heads
    tiles = tl.cdiv(tokens, ACCUM_ROWS)
    batch, rows = program // tiles, program % tiles * ACCUM_ROWS + tl.arange(0, ACCUM_ROWS)
    starts = dq_accum + row_number(saved, batch, head, rows) * SIZE
    return batch, head, rows, starts[:, None] + tl.arange(0, SIZE)[None, :]


@triton.jit
def row_number(saved, batch, head, tokens):
    strides = saved.log_sums.strides
    return tl.cast(batch, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[1] + tokens


@triton.jit(do_not_specialize=["heads", "tokens"])
def preprocess(saved, results, dq_accum, heads, tokens, CONFIG: tl.constexpr):
    batch, head, rows, addresses = accum_rows(saved, dq_accum, heads, tokens, CONFIG.head_dim)
    prepare_queries(saved, results, batch, head, rows, rows < tokens, CONFIG)
    tl.store(addresses, 0.0, mask=rows[:, None] < tokens)


@triton.jit(do_not_specialize=["heads", "tokens"])
def postprocess(saved, grad_q, factor, dq_accum, heads, tokens, SIZE: tl.constexpr):
    batch, head, rows, addresses = accum_rows(saved, dq_accum, heads, tokens, SIZE)
    total = tl.load(addresses, mask=rows[:, None] < tokens) * factor
    total = (
        total.reshape(ACCUM_ROWS, SIZE // 16, 4, 2, 2)
        .permute(0, 1, 3, 2, 4)
        .reshape(ACCUM_ROWS, SIZE)
    )
    store_rows(grad_q, batch, head, rows, rows < tokens, total, SIZE)
