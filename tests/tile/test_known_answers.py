import itertools
import math

import pytest
import torch

import sparse_attn as sa

pytestmark = pytest.mark.usefixtures("each_backend")


def mean_of_seen(values, device, **options):
    """With q = 0, each query's output is the mean of the values that it sees."""
    v = torch.as_tensor(values, device=device).half()[None, :, None, None].repeat(1, 1, 1, 64)
    out, lse = sa.sliding_tile_attention(torch.zeros_like(v), v, v, return_lse=True, **options)
    return out[0, :, 0, 0].tolist(), lse[0, :, 0].exp().round().int().tolist()


@pytest.mark.parametrize(("canvas", "tile"), [((3, 5, 7), (2, 4, 4)), ((3, 10, 16), (3, 5, 8))])
def test_missing_tokens_add_nothing(device, canvas, tile):
    tokens = math.prod(canvas)
    found = mean_of_seen([1] * tokens, device, canvas=canvas, tile=tile, window_tiles=(3, 3, 3))
    assert found == ([1] * tokens, [tokens] * tokens)


@pytest.mark.parametrize("canvas", [(4, 8, 12), (3, 7, 9)])
def test_a_window_of_one_is_the_tile_itself(device, canvas):
    cells = itertools.product(*map(range, canvas))
    numbers = [t // 2 * 6 + h // 4 * 3 + w // 4 for t, h, w in cells]
    means, counts = mean_of_seen(
        numbers, device, canvas=canvas, tile=(2, 4, 4), window_tiles=(1, 1, 1)
    )
    assert means == numbers
    assert counts == [numbers.count(number) for number in numbers]


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("window", "centres"),
    [
        (2, [0.5, 0.5, 1.5, 2.5, 3.5]),
        (3, [1, 1, 2, 3, 3]),
        (4, [1.5, 1.5, 1.5, 2.5, 2.5]),
        (2**40, [2] * 5),
    ],
)
def test_a_window_shifts_at_a_border(device, axis, window, centres):
    def on_axis(size):
        return tuple(size if each == axis else 1 for each in range(3))

    shape = dict(canvas=on_axis(5), tile=(1, 1, 1), window_tiles=on_axis(window))
    assert mean_of_seen(range(5), device, **shape) == (centres, [min(window, 5)] * 5)


@pytest.mark.parametrize(("valid", "seen"), [(0, 0), (1, 1), (None, 3)])
def test_who_sees_the_text(device, valid, seen):
    values = [1] * 8 + [1] * seen + [math.nan] * (3 - seen)
    found = mean_of_seen(
        values, device, canvas=(2, 2, 2), tile=(1, 2, 2), window_tiles=(1, 1, 1), text_lengths=valid
    )
    assert found == ([1] * 11, [4 + seen] * 8 + [8 + seen] * 3)


def test_a_bad_window_or_text_length_spoils_its_own_head_or_row(device):
    qkv = sa.testing.random_qkv((3, 11, 3, 64), device=device)
    windows = torch.tensor([[1, 0, 1], [1, 1, 2**40], [-3, 1, 1]], device=device)
    lengths, shape = torch.tensor([-9, 2, 4], device=device), dict(canvas=(2, 2, 2), tile=(1, 2, 1))
    out = sa.sliding_tile_attention(*qkv, **shape, window_tiles=windows, text_lengths=lengths)
    expected = sa.sliding_tile_attention(*qkv, **shape, window_tiles=(1, 1, 2), text_lengths=2)
    assert torch.equal(out[1, :, 1], expected[1, :, 1])
    assert out[::2].isnan().all() and out[:, :, ::2].isnan().all()


def test_empty_batch(device):
    q, k, v = sa.testing.random_qkv((0, 8, 2, 64), device=device)
    out = sa.sliding_tile_attention(
        q, k, v, canvas=(2, 2, 2), tile=(2, 2, 2), window_tiles=(1, 1, 1)
    )
    assert out.shape == (0, 8, 2, 64)
