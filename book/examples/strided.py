"""The strided pattern as a call, with gradients, `torch.compile` and the Hopper kernels."""

from typing import NamedTuple

import triton
from torch import Tensor

from examples.strided_pattern import STRIDED
from sparse_attn.ops.tiled import attention_operators
from sparse_attn.runtime.launch import do_not_specialize
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.pattern import Blocks, Tiling


class StridedCall(NamedTuple):
    q: Tensor  # [B, S, heads, D]
    k: Tensor
    v: Tensor
    stride: int
    deterministic: bool = False
    backend: str = "fastest"

    def heads_first(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


def attention_of(call: StridedCall) -> Attention:
    q, k, v = map(call.heads_first, call[:3])

    def tiling(blocks: Blocks) -> Tiling:
        batch, heads, tokens, _ = (k if blocks.is_transposed else q).shape
        stride = call.stride if blocks.is_transposed else -call.stride
        tiles = batch * heads * triton.cdiv(tokens, blocks.BLOCK_M)
        return Tiling(STRIDED, tiles, do_not_specialize(heads, tokens, stride))

    return Attention(q, k, v, tiling)


ATTEND, ATTEND_BACKWARD = attention_operators("strided", StridedCall, attention_of)
