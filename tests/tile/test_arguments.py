import pytest
import torch

import sparse_attn as sa
from sparse_attn.tiled.hopper import support


@pytest.fixture
def good(device):
    q, k, v = sa.testing.random_qkv((1, 12 + 64, 2, 64), device=device)
    return dict(q=q, k=k, v=v, canvas=(2, 2, 3), tile=(2, 2, 2), window_tiles=(1, 1, 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(text_lengths=100), ValueError, "text_lengths must be from 0 to 64, got 100"),
        (dict(text_lengths=-1), ValueError, "text_lengths must be from 0 to 64, got -1"),
        (dict(text_lengths=[3]), TypeError, "text_lengths must be an int, got list"),
        (dict(text_lengths=torch.ones(2).int()), ValueError, r"text_lengths .* shape \[B=1\]"),
        (dict(window_tiles=(1, 0, 1)), ValueError, r"window_tiles\[1\] must be at least 1, got 0"),
        (dict(window_tiles=[(1, 1, 1), (-1, 1, 1)]), ValueError, r"window_tiles\[1\]\[0\] .* -1"),
        (dict(window_tiles=[(1, 1, 1)] * 3), ValueError, "each of the 2 query heads, got 3"),
        (dict(window_tiles=torch.ones(3).int()), ValueError, r"window_tiles .* \[Hq=2, axes=3\]"),
        (dict(window_tiles=3), TypeError, "window_tiles must be a tuple of three ints"),
        (dict(canvas=(4, 5, 4)), ValueError, r"at least the 80 tokens of canvas .* got 76"),
        (dict(canvas=(3, 4)), ValueError, "canvas must be three ints"),
        (dict(tile=(2, 2, 2.0)), TypeError, r"tile\[2\] must be an int"),
        (dict(order="zigzag"), ValueError, r"order must be one of \('raster', 'tile'\)"),
        (dict(layout="thd"), ValueError, r"layout must be one of \('bshd', 'bhsd'\)"),
        (dict(k=torch.ones(1, 70, 2, 64).half()), ValueError, "k must have shape .*S=76"),
        (dict(v=torch.ones(1, 76, 2, 64, device="meta").half()), ValueError, "v must be on"),
    ],
)
def test_bad_arguments(good, change, error, message):
    with pytest.raises(error, match=message):
        sa.sliding_tile_attention(**good | change)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("text_lengths", [65], r"text_lengths\[0\] must be from 0 to 64, got 65"),
        ("window_tiles", [[1, 1, 1], [1, 0, 1]], r"window_tiles\[1, 1\] must be at least 1, got 0"),
    ],
)
def test_values_are_checked_on_request(good, each_backend, monkeypatch, name, value, message):
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        sa.sliding_tile_attention(**good | {name: torch.tensor(value, device=good["q"].device)})


def test_forcing_hopper_never_falls_back(good):
    with sa.backend("hopper"), pytest.raises(ValueError, match="the hopper back end needs"):
        sa.sliding_tile_attention(**good | {name: good[name].float() for name in "qkv"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda good: dict(v=good["v"][..., :32]), "v with a head size in .* got 32"),
        (lambda good: dict(k=good["k"].repeat(1, 1, 1, 2)[..., 1:65]), "k with .* got offset 1"),
        (lambda good: dict(order="tile"), "order='raster' where the tile does not divide"),
    ],
)
def test_hopper_says_what_it_lacks(good, hopper, change, message):
    with sa.backend("hopper"), pytest.raises(ValueError, match=message):
        sa.sliding_tile_attention(**good | change(good))


def test_an_unknown_triton_is_reported_once():
    with pytest.warns(UserWarning, match="using the portable kernel") as caught:
        found = [support._triton_obstacle("9.1.0") for _ in range(2)]
    assert len(caught) == 1
    assert all("got 9.1.0" in each for each in found)
