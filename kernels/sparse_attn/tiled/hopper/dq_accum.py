"""The two small kernels around the fused backward kernel, whose programs all add to dQ in fp32.

In the sums, each 16 channels are stored in the order in which four threads hold them, so that a
thread adds four with one instruction. Channel 8a + 2b + c stands at 4b + 2a + c.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.tensors import store_rows, table, view
from sparse_attn.runtime.launch import Launch
from sparse_attn.tiled.gradients import Saved, prepare_queries

ROWS = tl.constexpr(32)


class Sizes(NamedTuple):
    head_dim: int
    head_dim_v: int


@triton.jit
def own_rows(saved, sums, heads, tokens, SIZE: tl.constexpr):
    """This program's queries, and where their sums are. Those are numbered as `log_sums` is."""
    head, program = tl.program_id(0) % heads, tl.program_id(0) // heads
    tiles = tl.cdiv(tokens, ROWS)
    batch, rows = program // tiles, program % tiles * ROWS + tl.arange(0, ROWS)
    starts = sums + row_number(saved, batch, head, rows) * SIZE
    return batch, head, rows, starts[:, None] + tl.arange(0, SIZE)[None, :]


@triton.jit
def row_number(saved, batch, head, tokens):
    strides = saved.log_sums.strides
    return tl.cast(batch, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[1] + tokens


@triton.jit(do_not_specialize=["heads", "tokens"])
def preprocess(saved, results, sums, heads, tokens, CONFIG: tl.constexpr):
    batch, head, rows, addresses = own_rows(saved, sums, heads, tokens, CONFIG.head_dim)
    prepare_queries(saved, results, batch, head, rows, rows < tokens, CONFIG)
    tl.store(addresses, 0.0, mask=rows[:, None] < tokens)


@triton.jit(do_not_specialize=["heads", "tokens"])
def postprocess(saved, grad_q, factor, sums, heads, tokens, SIZE: tl.constexpr):
    batch, head, rows, addresses = own_rows(saved, sums, heads, tokens, SIZE)
    total = tl.load(addresses, mask=rows[:, None] < tokens) * factor
    total = total.reshape(ROWS, SIZE // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, SIZE)
    store_rows(grad_q, batch, head, rows, rows < tokens, total, SIZE)


def plan_dq_accum(
    saved: Saved, results: Sequence[Tensor], grad_q: Tensor, factor: float
) -> tuple[Launch, Tensor, Launch]:
    """The launch before the fused kernel, the sums, and the launch after it.

    results: the output, the lse and its gradient. All have heads first.
    """
    (out, lse, grad_lse), (_, heads, tokens, size) = results, grad_q.shape
    log_sums = saved.log_sums.data
    batch = len(log_sums) if log_sums.stride(0) else 1  # packed sequences share one token axis
    sums = grad_q.new_empty((batch * heads * log_sums.shape[2], size), dtype=torch.float32)
    programs, rest = batch * heads * triton.cdiv(tokens, ROWS.value), (sums, heads, tokens)
    forward: Any = view(out), table(lse), table(grad_lse)
    begin = Launch(preprocess, programs, (saved, forward, *rest, Sizes(size, size)), {})
    return (
        begin,
        sums,
        Launch(postprocess, programs, (saved, view(grad_q), factor, *rest, size), {}),
    )
