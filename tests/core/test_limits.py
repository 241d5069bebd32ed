"""Each stated limit is refused by name before any launch, and large sizes within them work."""

from unittest import mock

import pytest
import torch

import sparse_attn as sa
from sparse_attn.runtime import launch
from sparse_attn.testing import check, random_qkv, references

WINDOW = 1, 1, 1


def shaped(device, *shape):
    """Any shape, in the memory of one number."""
    return torch.zeros((), dtype=torch.float16, device=device).expand(shape)


def decoding(x, q=(1, 1, 16), k=(1, 8, 1, 16), **options):
    lengths = x(q[0]).int()
    return sa.decode(x(*q), x(*k), x(*k), lengths, **options)


def tiled(x, tokens, heads, canvas, windows):
    qkv = 3 * [x(1, tokens, heads, 16)]
    return sa.sliding_tile_attention(*qkv, canvas=canvas, tile=WINDOW, window_tiles=windows)


def scored(x, heads, blocks):
    summaries = sa.summarize_blocks(x(1, 0, 1, 16), x(1).int())
    return sa.score_blocks(
        x(1, heads, 16), summaries._replace(data=x(1, 1, blocks, 2, 16)), x(1).int()
    )


def appended(x):
    q, cache, new = x(1, 1, 2, 16), x(1, 8, 2, 16), x(1, 2**29 + 1, 2, 16)
    return sa.flash_attn.flash_attn_with_kvcache(
        q, cache, cache, new, new, cache_seqlens=x(1).int()
    )


TOO_LARGE = [
    ("q must have a head size from 1 to 256", lambda x: sa.attention(*3 * [x(1, 1, 1, 257)])),
    ("token count .* 268435456", lambda x: sa.attention(*3 * [x(1, 2**28 + 1, 1, 16)])),
    ("k's token count .* 1073741824", lambda x: decoding(x, k=(1, 2**30 + 1, 1, 16))),
    ("q's tokens times heads", lambda x: decoding(x, q=(1, 2**15, 2**15 + 1, 16))),
    ("num_splits .* 65536", lambda x: decoding(x, num_splits=65_537)),
    ("width times block_size", lambda x: decoding(x, blocks=x(1, 1, 2).int(), block_size=2**30)),
    ("k's tokens times heads", appended),
    ("q's token count .* 1073741824", lambda x: tiled(x, 2**30 + 1, 1, WINDOW, WINDOW)),
    ("tile count on an axis", lambda x: tiled(x, 2**20, 1, (1, 1, 2**20), WINDOW)),
    ("at most 256 windows", lambda x: tiled(x, 1, 257, WINDOW, 257 * [WINDOW])),
    ("q's heads for each key head .* 256", lambda x: scored(x, 257, 1)),
    ("summaries' block count", lambda x: scored(x, 1, 2**28 + 1)),
    ("scores' block count", lambda x: sa.top_blocks(x(1, 1, 2**28 + 1), x(1).int(), 1)),
    (
        "k's block count",
        lambda x: sa.summarize_blocks(x(1, 2**29, 1, 16), x(1).int(), block_size=1),
    ),
]


@pytest.mark.parametrize(("message", "call"), TOO_LARGE, ids=[name for name, _ in TOO_LARGE])
def test_one_past_a_limit(device, message, call):
    with mock.patch.object(launch, "run") as run, pytest.raises(ValueError, match=message):
        call(lambda *shape: shaped(device, *shape))
    assert not any(x.programs for each in run.call_args_list for x in each.args[0])


def test_too_many_programs_stop_the_launches_before_them(device):
    kernel = mock.MagicMock()
    launches = [launch.Launch(kernel, programs, (), {}) for programs in (1, 2**31)]
    with pytest.raises(ValueError, match="needs 2147483648 programs"):
        launch.run(launches, torch.device(device, 0))
    assert not kernel.mock_calls


def test_a_refused_step_leaves_the_cache_alone(device):
    cache, new = (
        sa.SparseCache(1, 8, 1, 16, dtype=torch.float16, device=device),
        shaped(device, 1, 1, 16),
    )
    with pytest.raises(ValueError, match="q's heads for each key head"):
        cache.step(shaped(device, 1, 257, 16), new, new)
    with pytest.raises(ValueError, match="k's tokens times heads"):
        cache.append(*2 * [shaped(device, 1, 2**30 + 1, 1, 16)])
    assert cache.lengths.item() == 0


def test_the_largest_block_is_the_whole_row(device, kernel_and_reference):
    k, lengths = random_qkv((1, 70, 1, 16), device=device)[1], torch.tensor([50], device=device)
    found = sa.summarize_blocks(k, lengths, block_size=2**30).data
    assert torch.equal(found.flatten(), torch.cat(k[0, :50, 0].aminmax(dim=0)))


@pytest.mark.gpu
def test_the_largest_group_and_list_of_windows(device, each_kernel):
    q, k, _ = random_qkv((1, 256, 64), (1, 500, 1, 64), device=device)
    lengths = torch.tensor([500], device=device)
    for method in ("minmax", "pooled"):
        check(sa.score_blocks, q, sa.summarize_blocks(k, lengths, method=method), lengths)
    windows = [(1, 1, 1 + head % 3) for head in range(256)]
    qkv = random_qkv((1, 384, 256, 64), device=device)
    check(sa.sliding_tile_attention, *qkv, canvas=(2, 8, 24), tile=(2, 8, 8), window_tiles=windows)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["minmax", "pooled"])
@pytest.mark.parametrize(
    ("batch", "tokens", "key_heads"), [(1, 2**20 + 5, 17), (66_000, 70, 1)],
    ids=["a million tokens, past 2**31 entries", "a batch past 65,535"],
)  # fmt: skip
def test_a_step_at_a_large_size(device, method, batch, tokens, key_heads):
    q, k, v = random_qkv((batch, key_heads, 128), (batch, tokens, key_heads, 128), device=device)
    k[-1, tokens // 2, -1] = 40 * q[-1, -1]  # a needle, in the last head of the last row
    cache = sa.SparseCache(
        batch, tokens, key_heads, 128, dtype=q.dtype, device=device, method=method, block_size=16
    )
    cache.append(k[:, :-1], v[:, :-1])
    out = cache.step(q, k[:, -1], v[:, -1], scale=1.0)
    assert torch.equal(cache.k, k) and torch.equal(cache.v, v)
    if batch == 1:
        assert torch.equal(out[-1, -1], v[-1, tokens // 2, -1])
    blocks, last = cache.select(q, scale=1.0).blocks, (slice(-1, None), slice(-1, None))
    cached = [x[-1:, :, -1:] for x in (k, v)]
    expected = references(
        sa.decode, q[last], *cached, cache.lengths[-1:], blocks[last], block_size=16, scale=1.0
    )
    sa.testing.assert_accurate(out[last], *expected)


def far_apart(x, axis):
    """A copy whose entries on one axis lie 2**31 apart in all. Untouched memory costs nothing."""
    strides, count = list(x.contiguous().stride()), x.shape[axis] - 1
    strides[axis] = 16 * (2**27 // count + 1)
    return x.new_empty(strides[axis] * count + x.numel()).as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("axis", range(4), ids=["batch", "token", "head", "channel"])
def test_offsets_are_64_bit(device, axis):
    k = random_qkv((3, 20, 3, 16), device=device)[1]
    lengths = torch.full((3,), 20, device=device)

    def results(x):
        return [
            sa.attention(x, x, x),
            sa.sliding_tile_attention(
                x, x, x, canvas=(1, 4, 4), tile=(1, 4, 4), window_tiles=WINDOW
            ),
            sa.decode(x[:, -1], x, x, lengths),
            sa.summarize_blocks(x, lengths).data,
            sa.merge_states(x, x[..., 0].float())[0],
        ]

    with sa.backend("triton"):
        for found, expected in zip(results(far_apart(k, axis)), results(k)):
            torch.testing.assert_close(found, expected)
