"""Giving each query head of a group its own programs in the backward pass, and adding their parts.

A program that takes a group's heads one after another soon drifts from its neighbours. With
scattered lists, the L2 cache must then hold all the Q, dO and dQ of those heads at once, and on a
long sequence it cannot.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.tensors import View, load_rows, store_rows, view
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.recording import empty
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.gradients import program_tokens
from sparse_attn.tiled.hopper.dq_accum import ACCUM_ROWS

L2_BUDGET = 32 * 2**20  # of an H100's 50 MB


def count_parts(attention: Attention) -> int:
    """How many programs share a tile of keys: one, or one for each query head of its group."""
    (_, heads, queries, size), (_, key_heads, keys, _) = attention.q.shape, attention.k.shape
    group = heads // key_heads
    outgrows_l2 = group * queries * size * (2 + 2 + 4) > L2_BUDGET  # Q, dO, and dQ in fp32
    is_affordable = keys <= queries  # the parts then take no more memory than dQ's sums
    return group if attention.is_scattered and outgrows_l2 and is_affordable else 1


def make_parts(attention: Attention) -> Tensor:
    """Room for each query head's own dK or dV."""
    (batch, _, keys, size), heads = attention.k.shape, attention.q.shape[1]
    shape = 1 if attention.is_packed else batch, heads, keys, size
    return empty(attention.k, shape).expand(batch, -1, -1, -1)


@triton.jit(do_not_specialize=["heads", "tokens"])
def add_parts(parts, grad, heads, tokens, GROUP: tl.constexpr, SIZE: tl.constexpr):
    """In a fixed order, so that dK and dV have the same bits every time."""
    batch, head, rows = program_tokens(heads, tokens, ACCUM_ROWS)
    total = tl.zeros([ACCUM_ROWS, SIZE], tl.float32)
    for member in range(GROUP):
        total += load_rows(parts, batch, head * GROUP + member, rows, rows < tokens, SIZE)
    store_rows(grad, batch, head, rows, rows < tokens, total, SIZE)


def plan_sum(attention: Attention, parts: Tensor, grad: View) -> Launch:
    """Rows that are in no packed sequence get junk, which the guard then replaces."""
    _, heads, tokens, size = attention.k.shape
    programs = attention.programs_over(attention.k, ACCUM_ROWS.value)
    args = view(parts), grad, heads, tokens, parts.shape[1] // heads, size
    return Launch(add_parts, programs, args, {})
