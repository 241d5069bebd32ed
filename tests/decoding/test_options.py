"""Pages, fp8, several tokens and the score modifiers, alone and all together."""

import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import assert_accurate, check, random_blocks, random_qkv, references

FP8 = torch.float8_e4m3fn


def inputs(device, dtype=torch.float16, tokens=3, size=64):
    qkv = random_qkv((2, tokens, 14, size), (2, 336, 2, size), dtype=dtype, device=device)
    return *qkv, torch.tensor([333, 63], dtype=torch.int32, device=device)


def paged(k, v, page_size):
    """The same tokens on shuffled pages, with one spare page of NaN."""
    k, v = (x.view(-1, page_size, *x.shape[2:]) for x in (k, v))
    order = torch.randperm(len(k), generator=torch.Generator().manual_seed(0)).to(k.device)
    pools = [torch.cat([x[order], torch.full_like(x[:1], math.nan)]) for x in (k, v)]
    return *pools, order.argsort().view(2, -1)


@pytest.mark.parametrize("page_size", [1, 7, 16, 48, 336])
@pytest.mark.parametrize("padded", [False, True], ids=["", "starts"])
def test_pages_give_the_bits_of_one_piece(device, page_size, padded):
    q, k, v, lengths = inputs(device, tokens=1)
    options = dict(blocks=random_blocks(lengths, 2, 5, 32), block_size=32, num_splits=2)
    options["starts"] = torch.tensor([37, 2], device=device) if padded else None
    *pools, table = paged(k, v, page_size)
    out = sa.decode(q, *pools, lengths, page_table=table, **options)
    assert torch.equal(out, sa.decode(q, k, v, lengths, **options))


def test_each_page_of_a_block_is_looked_up_and_judged_alone(device):
    q, k, v, lengths = inputs(device, tokens=1)
    *pools, table = paged(k, v, 16)
    table = table.int().T.contiguous().T  # a row's entries are not side by side in memory
    table[:, 1], table[:, 6] = -(2**31), -1
    check(sa.decode, q, *pools, lengths, page_table=table)


@pytest.mark.parametrize("tokens", [2, 5])
@pytest.mark.parametrize(
    "options",
    [{}, dict(causal=False), dict(window=(70, 0)), dict(causal=False, window=(9, 1), softcap=2.0)],
    ids=["causal", "open", "window", "band"],
)
def test_several_tokens_match_dense_attention(device, tokens, options):
    q, k, v, lengths = inputs(device, tokens=tokens)
    options = {"causal": True, "alibi_slopes": q[:, 0, :, 0].abs() / 64, **options}
    options |= {"lengths": lengths, "starts": torch.tensor([5, 60], device=device)}
    actual = sa.decode(q, k, v, **options, num_splits=3, return_lse=True)
    for each in zip(actual, *references(sa.attention, q, k, v, **options, return_lse=True)):
        assert_accurate(*each)


@pytest.mark.parametrize("size", [59, 128, 256])
def test_fp8(device, size, dtype):
    q, k, v, lengths = inputs(device, dtype, 1, size)
    scales = torch.tensor([0.03, 0.011], device=device)
    k, v = ((x.float() / scales[:, None]).to(FP8) for x in (k, v))
    k[1, 63:] = v[1, 63:] = math.nan
    check(sa.decode, q, k, v, lengths, k_scale=scales, v_scale=0.02, return_lse=True)


@pytest.mark.parametrize("gain", [2.0**-60, 2.0**60])
def test_fp8_takes_queries_outside_the_range_of_fp16(device, gain):
    q, k, v, lengths = inputs(device, torch.bfloat16)
    k, v = k.to(FP8), v.to(FP8)
    out = sa.decode(gain * q, k, v, lengths, k_scale=1 / gain)
    assert torch.equal(out, sa.decode(q, k, v, lengths))


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("listed", [True, False], ids=["listed", "all"])
def test_everything_together(device, dtype, splits, listed):
    q, k, v, lengths = inputs(device, dtype)
    *pools, table = paged((40 * k).to(FP8), (40 * v).to(FP8), 21)
    noise = random_qkv((2, 14, 9), dtype=torch.float32, device=device, seed=1)[0]
    check(
        sa.decode, q, *pools, lengths, random_blocks(lengths, 2, 9, 24) if listed else None,
        block_size=24, block_bias=3 * noise, starts=torch.tensor([37, 2], device=device),
        page_table=table, k_scale=0.1, v_scale=noise[0, :2, 1], window=(200, 0), softcap=6.0,
        alibi_slopes=noise[0, :, 0].abs() / 50, sinks=4 + noise[1, :, 0], num_splits=splits,
        return_lse=True,
    )  # fmt: skip


def test_fp8_with_more_lists_than_fit_at_once(device):
    batch = 13 if device == "cpu" else 700
    q, k, v = random_qkv((batch, 4, 128), (batch, 111, 1, 128), device=device)
    check(sa.decode, q, k.to(FP8), v.to(FP8), torch.arange(batch, device=device) % 50 + 60)


def test_no_query_tokens(device):
    assert sa.decode(*inputs(device, tokens=0)).shape == (2, 0, 14, 64)


@pytest.mark.gpu
def test_a_page_past_two_to_the_31(device):
    q, k, v, lengths = inputs(device)
    pool, _, table = paged(k, v, 168)
    far = k.new_empty(2**32 + 2**15).as_strided(pool.shape, (2**30, *pool.stride()[1:])).copy_(pool)
    out = sa.decode(q, far, far, lengths, page_table=table)
    assert torch.equal(out, sa.decode(q, k, k, lengths))
