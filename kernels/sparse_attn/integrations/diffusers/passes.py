"""What one forward pass of a transformer tells its layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.integrations import ulysses
from sparse_attn.integrations.ranks import Ranks
from sparse_attn.runtime.checks import Triple
from sparse_attn.window_search.attend import attend
from sparse_attn.window_search.geometry import full_window

Windows = Triple | Tensor | None  # one for all, or [layers, heads, 3]; None is dense


class Layer:
    """An attention processor's place in its model, and the stock one that it stands in for."""

    def __init__(self, number: int, is_dense: bool, stock: Any) -> None:
        self.number, self.is_dense, self.stock = number, is_dense, stock
        # A compiled block that read the number itself would be compiled again for each layer.
        self.index = torch.tensor([number], device="cpu")

    @property
    def _attention_backend(self) -> Any:
        """What `set_attention_backend` sets. The stock processor keeps it for after `disable`."""
        return self.stock._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.stock._attention_backend = backend


@dataclass
class Video:
    """The canvas and the windows of one pass."""

    canvas: Triple
    tile: Triple
    ranks: Ranks | None
    windows: Sequence[Windows] = (None,)  # one entry for the batch, or one for each sample
    observe: Callable[..., Tensor] | None = None  # a search's, which then stands in for attention

    def attend(
        self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, text_tokens: int = 0,
        text_lengths: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, the norms give fp32
        if self.observe is not None:
            return self.observe(q, k, v, layer=layer.number, text_lengths=text_lengths)
        if layer.is_dense or len(self.windows) == 1:
            return self.attend_with(self.windows[0], layer, q, k, v, text_tokens, text_lengths)
        outs = []
        for sample, windows in enumerate(self.windows):
            own = slice(sample, sample + 1)
            length = None if text_lengths is None else text_lengths[own]
            outs.append(
                self.attend_with(windows, layer, q[own], k[own], v[own], text_tokens, length)
            )
        return torch.cat(outs)

    def attend_with(
        self, windows: Any, layer: Layer, q: Tensor, k: Tensor, v: Tensor, text_tokens: int,
        text_lengths: Tensor | None,
    ) -> Tensor:  # fmt: skip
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
