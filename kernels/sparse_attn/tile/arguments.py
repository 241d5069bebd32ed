"""Checks on the arguments of `sliding_tile_attention`."""

from typing import Any

import torch
import triton
from torch import Tensor

from sparse_attn.patterns.tile_order import video_tokens
from sparse_attn.runtime import checks
from sparse_attn.runtime.checks import Triple
from sparse_attn.tile.call import Call
from sparse_attn.tile.walk import MAX_TILES

MAX_LISTED = 256  # windows: a list travels in the launch's arguments, which hold 4 KiB


def heads_first(x: Tensor, layout: str) -> Tensor:
    """A view with the head axis before the token axis. It is its own inverse."""
    return x.transpose(1, 2) if layout == "bshd" else x


def checked_call(
    q: Tensor, k: Tensor, v: Tensor, canvas: Any, tile: Any, window_tiles: Any,
    text_lengths: Any = None, order: str = "raster", layout: str = "bshd", scale: Any = None,
) -> Call:  # fmt: skip
    """Check all that the host knows about the arguments."""
    checks.option("order", order, ("raster", "tile"))
    checks.option("layout", layout, ("bshd", "bhsd"))
    checks.qkv(q, k, v, layout, same_tokens=True)
    q, k, v = [heads_first(x, layout) for x in (q, k, v)]
    batch, heads, tokens, _ = q.shape
    canvas, tile = checks.triple("canvas", canvas), checks.triple("tile", tile)
    checks.integer("q's token count", tokens, 0, checks.MAX_TOKENS)
    text = tokens - video_tokens("q", tokens, canvas)
    for size, edge in zip(canvas, tile):
        tiles = triton.cdiv(size, edge)
        checks.integer("the tile count on an axis of canvas", tiles, 1, MAX_TILES.value)

    if isinstance(text_lengths, Tensor):
        checks.tensor("text_lengths", text_lengths, checks.INDICES, {"B": batch}, q.device)
    elif text_lengths is None:
        text_lengths = text
    else:
        text_lengths = checks.integer("text_lengths", text_lengths, 0, text)
    windows = _checked_windows(window_tiles, heads, q.device)
    scale = checks.optional_number("scale", scale)
    return Call(q, k, v, canvas, tile, windows, text_lengths, order == "tile", scale)


def _checked_windows(windows: Any, heads: int, device: torch.device) -> list[Triple] | Tensor:
    if isinstance(windows, Tensor):
        checks.tensor("window_tiles", windows, checks.INDICES, {"Hq": heads, "axes": 3}, device)
        return windows
    if not (
        isinstance(windows, (list, tuple)) and windows and isinstance(windows[0], (list, tuple))
    ):
        return [checks.triple("window_tiles", windows)]
    if len(windows) != heads:
        raise ValueError(
            f"window_tiles must be one triple, or one for each of the {heads} query heads, "
            f"got {len(windows)}"
        )
    if heads > MAX_LISTED:
        raise ValueError(
            f"window_tiles must list at most {MAX_LISTED} windows, got {heads}: pass a tensor"
        )
    return [checks.triple(f"window_tiles[{head}]", each) for head, each in enumerate(windows)]


def check_values(call: Call) -> None:
    if not checks.values_wanted(call.q):
        return
    windows, lengths = call.windows, call.text_lengths
    if isinstance(windows, Tensor):
        checks.values("window_tiles", windows, windows < 1, "at least 1")
    if isinstance(lengths, Tensor):
        checks.token_numbers(call.text, text_lengths=lengths)
