"""Moving tokens between raster order and tile order."""

import math

import torch
import triton
from torch import Tensor

from sparse_attn.runtime import checks
from sparse_attn.runtime.checks import Triple


def to_tiles(x: Tensor, canvas: Triple, tile: Triple, dim: int = 1) -> Tensor:
    """A copy of ``x`` with its video tokens moved from raster order to tile order.

    Tiles follow each other row-major, and so do the tokens inside each. A partial tile holds only
    the tokens that exist, so nothing is padded. Tokens after the video stay where they are.

    Args:
        x: Any tensor with at least ``T * H * W`` tokens along ``dim``.
        canvas: ``(T, H, W)``, the video's size in tokens.
        tile: A tile's size in tokens.
        dim: The token axis.
    """
    order = _tile_order(x, canvas, tile, dim)
    return x.index_select(dim, order)


def from_tiles(x: Tensor, canvas: Triple, tile: Triple, dim: int = 1) -> Tensor:
    """The inverse of :func:`to_tiles`, with the same arguments."""
    order = _tile_order(x, canvas, tile, dim)
    return x.index_select(dim, order.argsort())


def tile_coordinates(canvas: Triple, tile: Triple, device: torch.device) -> Tensor:
    """[T * H * W, 3]: the tile of each token, in raster order."""
    axes = [torch.arange(size, device=device) // edge for size, edge in zip(canvas, tile)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 2)


def _tile_order(x: Tensor, canvas: Triple, tile: Triple, dim: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
    canvas, tile = checks.triple("canvas", canvas), checks.triple("tile", tile)
    tokens = x.shape[checks.integer("dim", dim, -x.ndim, x.ndim - 1)]
    video = video_tokens("x", tokens, canvas)
    t, h, w = tile_coordinates(canvas, tile, x.device).unbind(1)
    number = (t * triton.cdiv(canvas[1], tile[1]) + h) * triton.cdiv(canvas[2], tile[2]) + w
    return torch.cat([number.argsort(stable=True), torch.arange(video, tokens, device=x.device)])


def video_tokens(name: str, tokens: int, canvas: Triple) -> int:
    """The canvas's token count, which a sequence of `tokens` must hold."""
    video = math.prod(canvas)
    if tokens < video:
        raise ValueError(
            f"{name} must have at least the {video} tokens of canvas {canvas}, got {tokens}"
        )
    return video
