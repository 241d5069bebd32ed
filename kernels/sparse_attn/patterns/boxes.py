"""Choosing the sides of the boxes that cover tiles and windows."""

import functools
import math

import triton

from sparse_attn.runtime.checks import Triple


def boxes_on_axis(size: int, tile: int, side: int, window: int = 1) -> int:
    """Boxes with this side that cover one axis of each tile's window, summed over the tiles."""
    tiles = triton.cdiv(size, tile)
    window = min(window, tiles)
    at_the_end = tiles if window == tiles else window - window // 2  # windows with the last tile
    last = size - (tiles - window) * tile
    return (tiles - at_the_end) * triton.cdiv(window * tile, side) + at_the_end * triton.cdiv(
        last, side
    )


def count_boxes(canvas: Triple, tile: Triple, box: Triple, window: int = 1) -> int:
    """Boxes that cover every tile's window of `window` tiles a side."""
    return math.prod(boxes_on_axis(*axis, window) for axis in zip(canvas, tile, box))


@functools.lru_cache(maxsize=1024)
def choose_box(canvas: Triple, tile: Triple, tokens: int, windows: tuple[int, ...]) -> Triple:
    """The box of `tokens` tokens that wastes least on these windows; of equals, the widest."""
    sides = [1 << power for power in range(tokens.bit_length())]
    boxes = [(tokens // (h * w), h, w) for w in sides for h in sides if h * w <= tokens]

    def cost(box: Triple) -> int:
        return math.prod(count_boxes(canvas, tile, box, window) for window in windows)

    return min(reversed(boxes), key=cost)


def row_box(canvas: Triple, tile: Triple, tokens: int) -> Triple:
    return choose_box(canvas, tile, tokens, (1,))


def column_box(canvas: Triple, tile: Triple, tokens: int) -> Triple:
    """The real windows may be in device memory, so this serves those of one and three tiles."""
    return choose_box(canvas, tile, tokens, (1, 3))


def overhangs(canvas: Triple, tile: Triple, box: Triple) -> bool:
    """Whether some window is not a whole number of boxes."""
    return any(size % side or min(edge, size) % side for size, edge, side in zip(canvas, tile, box))
