import itertools
import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.window_search import geometry


@pytest.mark.parametrize(
    ("canvas", "tile", "window"),
    [
        ((21, 45, 80), (2, 8, 8), (7, 3, 3)),
        ((33, 45, 80), (2, 8, 8), (7, 3, 3)),
        ((1, 64, 64), (1, 8, 16), (1, 3, 3)),
    ],
    ids=str,
)
def test_the_tile_suits_the_canvas(canvas, tile, window):
    assert geometry.choose_tile(canvas) == tile
    assert geometry.window_for(geometry.REACH, canvas, tile) == window


@pytest.mark.parametrize(("reach", "tile"), list(itertools.product([0, 1, 4, 5, 99], [1, 4, 7])))
def test_a_query_sees_its_reach_on_both_sides(reach, tile):
    shape = dict(canvas=(1, 1, 30), tile=(1, 1, tile))
    window = geometry.window_for((0, 0, reach), **shape)
    v = torch.eye(30)[None, :, None]
    with sa.backend("torch"):
        sees = sa.sliding_tile_attention(0 * v, v, v, **shape, window_tiles=window)[0, :, 0] > 0
    near = (torch.arange(30) - torch.arange(30)[:, None]).abs() <= reach
    assert sees[near].all()
    assert sees.sum() == geometry.pairs(**shape, window=window)
    assert sees.sum(1).max() <= (2 * math.ceil(reach / tile) + 1) * tile
