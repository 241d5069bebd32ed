"""Attention on some pattern, as the plans of the tiled kernels take it."""

from collections.abc import Callable
from typing import NamedTuple

import triton
from torch import Tensor

from sparse_attn.core.dropout import Dropout
from sparse_attn.core.score_mod import make_score_mod, needs_precise_tanh
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.core.tensors import view
from sparse_attn.core.tma import line
from sparse_attn.runtime.device import Device
from sparse_attn.tiled.pattern import Blocks, Config, Tiling
from sparse_attn.tiled.settings import AllSettings, tiled_settings
from sparse_attn.tiled.steps import TiledScoreMod


class Attention(NamedTuple):
    q: Tensor  # [batch, head, token, channel] views
    k: Tensor
    v: Tensor
    tiling: Callable[[Blocks], Tiling]
    scale: float | None = None
    softcap: float | None = None
    slopes: Tensor | None = None  # [batch, head]
    bias: Tensor | None = None  # [batch, head, query, key]
    dropout: Dropout | None = None
    is_packed: bool = False  # the batch rows share one token axis
    is_short: bool = False  # there are too few queries together to fill a large tile
    is_scattered: bool = False  # neighbouring tiles do not visit the same columns
    has_leaders: bool = False  # the transpose's `leader` holds for this call
    box_tokens: int | None = None  # see `tiled_settings`
    hopper_needs: str | None = None  # what the pattern lacks for the Hopper kernels
    warpgroups: int = 2  # the consumers of a Hopper program: one, where only 64 rows share steps

    @property
    def factor(self) -> float:
        return scale_or_default(self.scale, self.q.shape[3])

    def programs_over(self, x: Tensor, count: int) -> int:
        """The grid of a kernel that passes over q or k with `program_tokens`, `count` at a time."""
        batch, heads, tokens, _ = x.shape
        return (1 if self.is_packed else batch) * heads * triton.cdiv(tokens, count)

    def score_mod(self) -> TiledScoreMod:
        common = make_score_mod(self.factor, self.softcap, self.slopes, self.bias is not None)
        return TiledScoreMod(common, None if self.bias is None else view(self.bias), self.dropout)

    def settings(self, device: Device) -> AllSettings:
        is_heavy = self.bias is not None or self.dropout is not None
        is_compact = is_heavy or (self.is_short and not self.box_tokens)
        head_dim, itemsize = max(self.k.shape[3], self.v.shape[3]), self.q.element_size()
        return tiled_settings(device, head_dim, itemsize, is_compact, self.box_tokens)

    def lay_out(self, blocks: Blocks) -> tuple[Tiling, Config]:
        """The pattern's tiling for these block sizes, and what the kernel is compiled for."""
        tiling, group = self.tiling(blocks), self.q.shape[1] // self.k.shape[1]
        rows, columns = (self.k, self.q) if blocks.is_transposed else (self.q, self.k)
        config = Config(
            tiling.pattern, tiling.shape, tiling.segments, blocks.BLOCK_M, blocks.BLOCK_N,
            self.k.shape[3], self.v.shape[3], group, 1 if tiling.heads_differ else group,
            needs_precise_tanh(self.q.dtype, self.softcap), blocks.is_hopper, blocks.is_ordered,
        )  # fmt: skip
        return tiling._replace(
            row_boxes=tiling.row_boxes or (line(rows.shape[2], blocks.BLOCK_M),),
            column_boxes=tiling.column_boxes or (line(columns.shape[2], blocks.BLOCK_N),),
        ), config
