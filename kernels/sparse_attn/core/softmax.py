"""Online softmax: the state of attention over some keys, and how more keys join it.

Logits are in base 2 inside a kernel, because 2**x is one instruction. Only the combine kernel is
handed natural logits, and says so with `BITS`, the number of bits in a logit's unit.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.numerics import add_product

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
NEG_INF = tl.constexpr(-math.inf)  # the logit of a key that a query may not see


class State(NamedTuple):
    """Attention over the keys so far, for a tile of queries. All in fp32."""

    row_max: tl.tensor  # [BLOCK_M], the largest logit
    row_sum: tl.tensor  # [BLOCK_M], the sum of the weights 2**(logit - row_max)
    acc: tl.tensor  # [BLOCK_M, head_dim_v], the sum of weight * value


@triton.jit
def empty_state(BLOCK_M: tl.constexpr, HEAD_DIM_V: tl.constexpr):
    """The state of no keys."""
    row_max = tl.full([BLOCK_M], NEG_INF, tl.float32)
    row_sum = tl.full([BLOCK_M], 0.0, tl.float32)
    return State(row_max, row_sum, tl.full([BLOCK_M, HEAD_DIM_V], 0.0, tl.float32))


@triton.jit
def softmax_weights(row_max, row_sum, scores, scale, BITS: tl.constexpr = 1.0):
    """Weights for the logits `scores * scale`, and `alpha`, which rescales all earlier sums.

    `scale` is positive, so it can be applied after the maximum, and joins the subtraction in one
    multiply-add.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    shift = tl.where(new_max == NEG_INF, 0.0, new_max)  # no keys yet: -inf - -inf would be NaN
    weights = tl.exp2((scores * scale - shift[:, None]) * BITS)
    alpha = tl.exp2((row_max - shift) * BITS)
    return weights, alpha, new_max, row_sum * alpha + tl.sum(weights, 1)


@triton.jit
def softmax_update(state, scores, scale, values, keep=None):
    """The state with more keys in it. scores: [BLOCK_M, BLOCK_N]; values: [BLOCK_N, head_dim_v]."""
    weights, alpha, row_max, row_sum = softmax_weights(state.row_max, state.row_sum, scores, scale)
    if keep is not None:  # dropout, which the sum does not see
        weights *= keep
    acc = add_product(state.acc * alpha[:, None], weights, values)
    return State(row_max, row_sum, acc)


@triton.jit
def finish(state, BITS: tl.constexpr = 1.0):
    """The output and the natural log-sum-exp. A row with no keys gives 0 and -inf."""
    row_sum = tl.where(state.row_sum == 0.0, 1.0, state.row_sum)
    return state.acc * (1.0 / row_sum)[:, None], state.row_max * (BITS * LN_2) + tl.log(row_sum)


def scale_or_default(scale: float | None, head_size: int) -> float:
    return head_size**-0.5 if scale is None else scale


def base_two(scale: float | None, head_size: int) -> float:
    """The factor that turns q·k into a base-2 logit."""
    return scale_or_default(scale, head_size) * LOG2_E.value
