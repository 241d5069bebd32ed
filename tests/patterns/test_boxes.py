import itertools

import pytest

from sparse_attn.patterns import boxes


def test_counts_agree_with_listing_every_window():
    for size, tile, side, window in itertools.product(
        range(1, 24), (1, 3, 4), (1, 2, 8), (1, 2, 3)
    ):
        tiles = -(-size // tile)
        width = min(window, tiles)
        firsts = [min(max(i - width // 2, 0), tiles - width) for i in range(tiles)]
        spans = [range(first * tile, min((first + width) * tile, size), side) for first in firsts]
        assert boxes.boxes_on_axis(size, tile, side, window) == sum(map(len, spans))


@pytest.mark.parametrize(
    ("canvas", "masked"), [((18, 48, 80), False), ((30, 48, 80), False), ((33, 45, 80), True)]
)
def test_the_usual_tile(canvas, masked):
    assert boxes.row_box(canvas, (6, 8, 8), 128) == (2, 8, 8)
    assert boxes.column_box(canvas, (6, 8, 8), 128) == (2, 8, 8)
    assert boxes.overhangs(canvas, (6, 8, 8), (2, 8, 8)) == masked
