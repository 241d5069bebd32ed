"""The two small kernels around the fused backward kernel, whose programs all add to dQ in fp32.

In `dq_accum`, each 16 channels are stored in the order in which four threads hold them, so that a
thread adds four with one instruction. Channel 8a + 2b + c has the place 4b + 2a + c. Those 16 are
half of a line of the L2 cache, and the other half has the same of the next row. An instruction's
adds to eight rows then reach four lines and not eight.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import store_rows
from sparse_attn.tiled.gradients import prepare_queries, program_tokens

ACCUM_ROWS = tl.constexpr(32)


class Sizes(NamedTuple):
    head_dim: int
    head_dim_v: int


@triton.jit
def accum_number(row, SIZE: tl.constexpr):
    """Where the sums of a row of `log_sums` begin, in half lines. An int32 counts 128 GiB."""
    return ((row >> 1) * (SIZE // 8) + (row & 1)).to(tl.int32)


@triton.jit
def accum_addresses(dq_accum, numbers, places):
    starts = dq_accum + numbers.to(tl.int64) * 16
    return starts[:, None] + places[None, :] % 16 + places[None, :] // 16 * 32


@triton.jit
def row_number(saved, batch, head, tokens):
    strides = saved.log_sums.strides
    return tl.cast(batch, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[1] + tokens


@triton.jit(do_not_specialize=["heads", "tokens"])
def preprocess(saved, results, dq_accum, heads, tokens, CONFIG: tl.constexpr):
    SIZE: tl.constexpr = CONFIG.head_dim
    batch, head, rows = program_tokens(heads, tokens, ACCUM_ROWS)
    prepare_queries(saved, results, batch, head, rows, rows < tokens, CONFIG)
    numbers = accum_number(row_number(saved, batch, head, rows), SIZE)
    addresses = accum_addresses(dq_accum, numbers, tl.arange(0, SIZE))
    tl.store(addresses, 0.0, mask=rows[:, None] < tokens)


@triton.jit(do_not_specialize=["heads", "tokens"])
def postprocess(saved, grad_q, factor, dq_accum, heads, tokens, SIZE: tl.constexpr):
    batch, head, rows = program_tokens(heads, tokens, ACCUM_ROWS)
    numbers = accum_number(row_number(saved, batch, head, rows), SIZE)
    addresses = accum_addresses(dq_accum, numbers, tl.arange(0, SIZE))
    total = tl.load(addresses, mask=rows[:, None] < tokens) * factor
    total = (
        total.reshape(ACCUM_ROWS, SIZE // 16, 4, 2, 2)
        .permute(0, 1, 3, 2, 4)
        .reshape(ACCUM_ROWS, SIZE)
    )
    store_rows(grad_q, batch, head, rows, rows < tokens, total, SIZE)
