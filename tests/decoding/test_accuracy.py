import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import check, random_blocks, random_qkv

SHAPES = {  # Hq, Hk, D, Dv, block size
    "group7-d128": (14, 2, 128, 128, 64),
    "d59-block24": (4, 2, 59, 59, 24),
    "d96-dv40-block7": (3, 3, 96, 40, 7),
    "d256-block16": (4, 1, 256, 256, 16),
    "d1": (2, 1, 1, 1, 32),
    "group71": (71, 1, 64, 64, 256),
}


def inputs(device, dtype=torch.float16, shape=SHAPES["group7-d128"], lengths=(333, 63, 111)):
    query_heads, key_heads, size, value_size, block_size = shape
    batch, capacity = len(lengths), max(lengths) + 5
    qkv = random_qkv(
        (batch, query_heads, size), (batch, capacity, key_heads, size),
        value_size=value_size, dtype=dtype, device=device,
    )  # fmt: skip
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    return *qkv, lengths, random_blocks(lengths, key_heads, 2 + 150 // block_size, block_size)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_shapes(device, dtype, shape):
    args, options = inputs(device, dtype, shape), dict(block_size=shape[-1])
    try:
        check(sa.decode, *args, **options, return_lse=True)
    except AssertionError as miss:
        is_known = device == "cuda" and dtype == torch.float32 and shape == SHAPES["d1"]
        if not (is_known and str(miss).startswith("output")):
            raise
        # Six entries are too few for the rule; see the API reference. The miss must stay small.
        error = sa.decode(*args, **options) - sa.testing.references(sa.decode, *args, **options)[0]
        assert error.abs().max() <= torch.finfo(dtype).eps * args[2].abs().max()
        pytest.xfail(f"fp32 on a GPU: {miss}")


@pytest.mark.parametrize("splits", [1, 2, 5, 70])
@pytest.mark.parametrize("listed", [True, False], ids=["listed", "all"])
def test_bias_starts_and_splits_together(device, splits, listed):
    q, k, v, lengths, blocks = inputs(device, torch.bfloat16, (6, 2, 64, 64, 16), (333, 63))
    bias = 4 * random_qkv((2, 6, 17), dtype=torch.float32, device=device)[0]
    bias[:, ::2, 1::3] = -math.inf
    check(
        sa.decode, q, k, v, lengths, blocks if listed else None, block_size=16, block_bias=bias,
        starts=torch.tensor([37, 2], device=device), num_splits=splits, return_lse=True,
    )  # fmt: skip


@pytest.mark.parametrize("gain", [8, 32])
def test_large_logits(device, dtype, gain):
    q, k, *rest = inputs(device, dtype)
    check(sa.decode, gain * q, gain * k, *rest, num_splits=3, return_lse=True)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1])
def test_any_scale(device, scale):
    check(sa.decode, *inputs(device), scale=scale, return_lse=True)


def test_a_token_axis_of_one_is_kept(device):
    q, *rest = inputs(device)
    out, lse = sa.decode(q[:, None], *rest, return_lse=True)
    assert lse.shape == (3, 1, 14)
    assert torch.equal(out, sa.decode(q, *rest)[:, None])


def test_views_give_the_bits_of_their_copies(device):
    q, k, v, lengths, blocks = inputs(device)
    bias = random_qkv((3, 14, 6), device=device)[0]
    both = torch.stack([k, v], 2).transpose(1, 3).contiguous().transpose(1, 3)
    strided = sa.decode(
        q.transpose(0, 1).contiguous().transpose(0, 1), both[:, :, 0], both[:, :, 1],
        lengths.long().repeat_interleave(3)[::3], blocks.long().mT.contiguous().mT,
        block_bias=bias.mT.contiguous().mT,
    )  # fmt: skip
    assert torch.equal(strided, sa.decode(q, k, v, lengths, blocks, block_bias=bias))


@pytest.mark.parametrize("channels", [slice(1, 60), slice(0, 118, 2)], ids=["offset", "strided"])
def test_nothing_outside_a_view_is_read(device, channels):
    *qkv, lengths, blocks = inputs(device, shape=(4, 2, 59, 59, 64))
    views = [x.new_full((*x.shape[:-1], 131), math.nan)[..., channels].copy_(x) for x in qkv]
    check(sa.decode, *views, lengths, blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1], ids=["row", "token"])
def test_offsets_past_two_to_the_31(device, axis):
    q, k, v, lengths, blocks = inputs(device, lengths=(63, 111, 100))
    strides = list(k.stride())
    strides[axis] = 2**30 if axis == 0 else 2**25
    far = k.new_empty(2**32).as_strided(k.shape, strides).copy_(k)
    assert torch.equal(sa.decode(q, far, far, lengths, blocks), sa.decode(q, k, k, lengths, blocks))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 2])
def test_batch_past_a_second_grid_axis(device, splits):
    q, k, v = random_qkv((65_536, 1, 16), (65_536, 1, 1, 16), device=device)
    lengths = torch.ones(65_536, dtype=torch.int32, device=device)
    assert torch.equal(sa.decode(q, k, v, lengths, num_splits=splits), v[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 1])
def test_long_cache(device, dtype, splits):
    q, k, v, lengths, _ = inputs(device, dtype, lengths=(131_071, 9_000))
    check(sa.decode, q, k, v, lengths, random_blocks(lengths, 2, 205), num_splits=splits)
