import math

import pytest
import torch

import sparse_attn as sa

CANVAS, TILE, FULL = (3, 6, 6), (1, 2, 2), [3, 3, 3]
CANDIDATES = [(1, 3, 3), (3, 1, 1), (1, 1, 1)]


def known_heads(device, text=0):
    """Four heads, which attend to their own token, frame, place in every frame, and everything."""
    t, h, w = torch.cartesian_prod(*map(torch.arange, CANVAS)).T
    groups = torch.stack([torch.arange(108), t, h * 6 + w, 0 * t], 1)
    q = 20.0 * torch.nn.functional.one_hot(groups, 128)[None]
    q = torch.nn.functional.pad(q, (0, 0, 0, 0, 0, text)).to(device)
    return q, q, sa.testing.random_qkv(q.shape, dtype=q.dtype, device=device)[2]


@pytest.fixture
def search():
    with sa.backend("torch"):
        yield sa.WindowSearch(CANVAS, TILE, CANDIDATES)


def chosen(search, budget):
    return search.strategy(budget).windows[0, 0].tolist()


def test_a_budget_finds_the_cheapest_window_that_holds_each_head(device, kernel_and_reference):
    search = sa.WindowSearch(CANVAS, TILE, CANDIDATES)
    qkv = known_heads(device)
    assert torch.equal(search.observe(*qkv), sa.attention(*qkv))
    assert search.candidates == [(1, 1, 1), (3, 1, 1), (1, 3, 3)]
    assert chosen(search, 0.01) == [[1, 1, 1], [1, 3, 3], [3, 1, 1], FULL]
    assert chosen(search, 1e9) == 4 * [[1, 1, 1]]
    assert chosen(search, None)[1:] == [[1, 3, 3], [3, 1, 1], [1, 3, 3]]


def test_by_default_a_head_that_no_candidate_holds_stays_dense(device, search):
    search.observe(*known_heads(device))
    assert search.errors[0, 0, 3].min() > 1
    assert search.strategy().windows[0, 0].tolist() == [[1, 1, 1], [1, 3, 3], [3, 1, 1], FULL]


def test_a_last_step_that_was_skipped_stays_dense(device, search):
    search.observe(*known_heads(device))
    search.timesteps = [900.0, 500.0]
    assert search.strategy().windows[1, 0].tolist() == 4 * [FULL]


def test_the_error_is_relative_pooled_and_of_the_video_alone(device, search):
    q, k, v = sa.testing.random_qkv((2, 108 + 5, 2, 16), dtype=torch.float64, device=device)
    lengths = torch.tensor([5, 2], device=device)
    v[1, -3:] = math.nan
    for row in range(2):
        search.observe(q[row, None], k[row, None], v[row, None], text_lengths=lengths[row, None])
    options = dict(canvas=CANVAS, tile=TILE, text_lengths=lengths)
    dense, local = (
        sa.sliding_tile_attention(q, k, v, **options, window_tiles=each)[:, :108, 1]
        for each in (FULL, (1, 1, 1))
    )
    expected = (local - dense).norm() / dense.norm()
    assert search.errors[0, 0, 1, 0].item() == pytest.approx(expected.item())


@pytest.mark.parametrize("budget", [None, 1e9])
def test_what_was_not_measured_stays_dense(device, search, budget):
    q, k, v = known_heads(device)
    v[:, 0, 0] = math.inf
    search.observe(q, k, v, step=1, layer=1)
    is_dense = search.strategy(budget).windows.eq(3).all(-1).flatten().tolist()
    assert is_dense == 13 * [True] + 3 * [False]


def test_default_candidates_leave_out_the_full_window():
    search = sa.WindowSearch((21, 45, 80))
    assert search.tile == (2, 8, 8)
    assert len(search.candidates) == 9 and (11, 6, 10) not in search.candidates
    assert sa.WindowSearch((1, 2, 2)).candidates == [(1, 1, 1)]


def test_bad_arguments_are_named(device, search):
    q, k, v = known_heads(device, text=2)
    with pytest.raises(ValueError, match="observed nothing"):
        search.strategy()
    search.observe(q, k, v)
    for message, call in {
        "need a tile": lambda: sa.WindowSearch(CANVAS, candidates=CANDIDATES),
        r"candidates\[0\]\[1\]": lambda: sa.WindowSearch(CANVAS, TILE, [(1, 0, 1)]),
        "budget must be at least 0": lambda: search.strategy(-0.1),
        "4 heads, as before": lambda: search.observe(*[x[:, :, :2] for x in (q, k, v)]),
        "text_lengths must be from 0 to 2": lambda: search.observe(q, k, v, text_lengths=3),
        "an empty batch": lambda: search.observe(q[:0], k[:0], v[:0]),
        "step must be at least 0": lambda: search.observe(q, k, v, step=-1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
