import itertools

import pytest
import torch

import sparse_attn as sa
from sparse_attn.runtime.device import describe


def on_h100(batch, key_heads, keys, **options):
    return sa.choose_splits(batch, key_heads, keys, multiprocessors=132, **options)


@pytest.mark.parametrize("units", [1, 2, 8, 33, 70, 100, 133, 500])
def test_long_work_occupies_most_multiprocessors(units):
    assert units * on_h100(units, 1, 131_072) >= 0.75 * 132


@pytest.mark.parametrize(
    "work", [(0, 8, 4096), (1, 8, 0), (1, 1, 64), (396, 1, 8192), (4096, 8, 512)]
)
def test_no_split_where_it_cannot_help(work):
    assert on_h100(*work) == 1


def test_a_thin_second_wave_is_split_away():
    assert on_h100(6 * 132 + 4, 1, 8192) > 1


def test_never_more_splits_than_steps():
    for units, steps in itertools.product(range(1, 300, 7), (1, 2, 3, 10)):
        assert 1 <= on_h100(units, 1, 64 * steps) <= steps


def test_only_the_bytes_of_a_key_matter():
    expected = on_h100(1, 2, 4096)
    assert on_h100(1, 2, 8192, head_size=64) == on_h100(2, 1, 2048, dtype=torch.float32) == expected


def test_decode_uses_it(device):
    q, k, v = sa.testing.random_qkv((1, 4, 128), (1, 2000, 1, 128), device=device)
    lengths = torch.tensor([2000], device=device)
    splits = sa.choose_splits(1, 1, 2000, multiprocessors=describe(q.device).sm_count)
    assert splits > 1
    found = [sa.decode(q, k, v, lengths, num_splits=n, return_lse=True) for n in (None, splits)]
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(keys=-1), "keys must be at least 0"),
        (dict(multiprocessors=0), "multiprocessors must be at least 1"),
        (dict(dtype=torch.int8), "dtype must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        sa.choose_splits(**dict(batch=1, key_heads=1, keys=64, multiprocessors=132) | change)
