"""What one forward pass of a transformer tells its layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.core.checks import Triple
from sparse_attn.integrations import ulysses
from sparse_attn.integrations.ranks import Ranks
from sparse_attn.windows.attend import attend
from sparse_attn.windows.geometry import full_window


class Layer:
    """An attention processor's place in its model."""

    def __init__(self, number: int, is_dense: bool) -> None:
        self.number, self.is_dense = number, is_dense
        # A compiled block that read the number itself would be compiled again for each layer.
        self.index = torch.tensor([number], device="cpu")


@dataclass
class Video:
    """The canvas and the windows of one pass."""

    canvas: Triple
    tile: Triple
    ranks: Ranks | None
    windows: Triple | Tensor | None = None  # one for all, or [layers, heads, 3]; None is dense
    observe: Callable[..., Tensor] | None = None  # a search's, which then stands in for attention

    def attend(
        self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, text_tokens: int = 0,
        text_lengths: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, the norms give fp32
        if self.observe is not None:
            return self.observe(q, k, v, layer=layer.number, text_lengths=text_lengths)
        windows: Any = self.windows
        if layer.is_dense or windows is None:
            windows = full_window(self.canvas, self.tile)
        elif isinstance(windows, Tensor):
            windows = windows.index_select(0, layer.index)[0]
        if self.ranks is not None:
            return ulysses.sliding_tile_attention(
                q, k, v, canvas=self.canvas, tile=self.tile, window_tiles=windows,
                text_tokens=text_tokens, text_lengths=text_lengths, group=self.ranks.group,
            )  # fmt: skip
        windows = windows.to(q.device) if isinstance(windows, Tensor) else [windows]
        return attend(q, k, v, self.canvas, self.tile, windows, text_lengths)


class Rotary(NamedTuple):
    """Takes the place of the rotary tables, which the model hands to every block.

    So the `Video` travels as an argument, and a checkpointed block that runs again after another
    pass still finds its own.
    """

    cos: Tensor  # [tokens, 1, D / 2]
    sin: Tensor
    video: Video


def rotary_for(video: Video, cos: Tensor, sin: Tensor) -> Rotary:
    """From the model's tables, in which each angle stands twice."""
    own = slice(None) if video.ranks is None else video.ranks.own
    cos, sin = [x.reshape(-1, 1, x.shape[-1])[own, :, ::2] for x in (cos, sin)]
    return Rotary(cos, sin, video)
