"""A sliding tile call, once its arguments are checked."""

import math
from typing import NamedTuple

import torch

from sparse_attn.runtime.checks import Triple


class Call(NamedTuple):
    """The arguments of `sliding_tile_attention`, with q, k and v as [B, heads, S, D] views."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    canvas: Triple
    tile: Triple
    windows: list[Triple] | torch.Tensor  # a list holds one for all heads, or one for each
    text_lengths: int | torch.Tensor
    tile_order: bool
    scale: float | None

    @property
    def text(self) -> int:
        return self.q.shape[2] - math.prod(self.canvas)
