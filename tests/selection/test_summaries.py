import math
from itertools import permutations

import pytest
import torch

import sparse_attn as sa
from sparse_attn.runtime.checks import FLOATS
from sparse_attn.testing import assert_accurate, check, random_qkv, references

METHODS = pytest.mark.parametrize("method", ["minmax", "pooled"])


def inputs(device, dtype=torch.float16, tokens=1, heads=14, size=59):
    q, k, _ = random_qkv((3, tokens, heads, size), (3, 210, 2, size), dtype=dtype, device=device)
    k[0, :5] = k[0, 205:] = k[1, 63:] = k[2] = math.nan
    return q, k, *(torch.tensor(x, device=device) for x in ([205, 63, 0], [5, 0, 0]))


@pytest.mark.parametrize(
    ("method", "expected"),
    [("minmax", [[2, 5], [6, 9], [10, 10], [0, 0]]), ("pooled", [[3.5], [7.5], [10], [0]])],
)
def test_keys_that_are_their_positions(device, kernel_and_reference, method, expected):
    k = torch.arange(13, dtype=torch.float16, device=device).view(1, 13, 1, 1)
    lengths, starts = torch.tensor([[11], [2]], device=device)
    found = sa.summarize_blocks(k, lengths, block_size=4, method=method, starts=starts)
    assert found.data[0, 0, :, :, 0].tolist() == expected


@METHODS
@pytest.mark.parametrize("block_size", [24, 200])
def test_summaries_and_scores(device, dtype, method, block_size):
    q, k, lengths, starts = inputs(device, dtype, tokens=2)
    options = dict(block_size=block_size, method=method, starts=starts)
    summaries = sa.summarize_blocks(k, lengths, **options)
    expected = references(sa.summarize_blocks, k, lengths, **options)
    assert_accurate(summaries.data, *(each.data for each in expected))
    summaries.data[2] = math.nan
    check(sa.score_blocks, q, summaries, lengths, starts=starts, scale=-0.3)


@METHODS
@pytest.mark.parametrize("types", list(permutations(FLOATS, 2)), ids=str)
def test_queries_of_another_dtype_lose_no_bits(device, method, types):
    """An fp8 cache has bf16 summaries, whatever the model's dtype."""
    q, k, lengths, starts = inputs(device, torch.float32)
    with sa.backend("torch"):
        summaries = sa.summarize_blocks(
            k.to(types[0]), lengths, block_size=8, method=method, starts=starts
        )
    args = q.to(types[1]), summaries, lengths
    exact = references(sa.score_blocks, *args, starts=starts)[0]
    found = sa.score_blocks(*args, starts=starts)
    torch.testing.assert_close(found, exact.float(), rtol=1e-5, atol=0)


@METHODS
def test_scores_of_many_blocks_and_heads(device, method):
    q, k, _ = random_qkv((1, 71, 16), (1, 150, 1, 16), device=device)
    lengths = torch.tensor([140], device=device)
    with sa.backend("torch"):
        summaries = sa.summarize_blocks(k, lengths, block_size=1, method=method)
    check(sa.score_blocks, q, summaries, lengths)


@pytest.mark.parametrize("ends", [(-(2**31), 29), (2**31 - 1, 2**30), (65, 1), (9, -1)])
def test_a_row_out_of_range_scores_nan(device, kernel_and_reference, ends):
    q, k, _ = random_qkv((1, 1, 16), (1, 64, 1, 16), device=device)
    lengths, starts = torch.tensor(ends, dtype=torch.int32, device=device)[:, None]
    summaries = sa.summarize_blocks(k, lengths, block_size=16, starts=starts)
    assert sa.score_blocks(q, summaries, lengths, starts=starts).isnan().all()


@pytest.mark.parametrize("group", [1, 7, 33, 41])
def test_a_lone_block_gets_the_whole_vote(device, group):
    q, k, _ = random_qkv((2, 4 * group, 16), (2, 40, 4, 16), device=device)
    lengths = torch.tensor([16, 5], device=device)
    summaries = sa.summarize_blocks(k, lengths, block_size=16, method="pooled")
    assert sa.score_blocks(30 * q, summaries, lengths)[..., 0].eq(1).all()


def test_no_logit_passes_its_bound(device):
    q, k, _ = random_qkv((1, 2, 64), (1, 160, 2, 64), dtype=torch.float32, device=device)
    lengths = torch.tensor([160], device=device)
    bounds = sa.score_blocks(q, sa.summarize_blocks(k, lengths, block_size=16), lengths)
    logits = torch.einsum("bhd,bshd->bhs", q, k) / 8
    assert (logits.unflatten(2, (10, 16)).amax(3) <= bounds).all()


@METHODS
def test_a_paged_fp8_cache(device, method):
    _, k, lengths, starts = inputs(device)
    k, table = k.to(torch.float8_e4m3fn), torch.arange(30, device=device).view(3, 10)
    table[0, 3:6] = -1
    options = dict(block_size=32, method=method, starts=starts, page_table=table, k_scale=0.25)
    args = k.view(30, 21, 2, 59), lengths
    actual = sa.summarize_blocks(*args, **options).data
    with sa.backend("torch"):
        torch.testing.assert_close(actual, sa.summarize_blocks(*args, **options).data)
    assert actual.dtype == torch.bfloat16 and not actual[0, :, 2].any()


@METHODS
@pytest.mark.parametrize("block_size", [24, 48])
def test_fp8_blocks_that_never_fill_a_step(device, method, block_size):
    k = random_qkv((1, 100, 2, 96), device=device)[0].to(torch.float8_e4m3fn)
    args = k, torch.tensor([100], device=device)
    actual = sa.summarize_blocks(*args, block_size=block_size, method=method).data
    with sa.backend("torch"):
        expected = sa.summarize_blocks(*args, block_size=block_size, method=method).data
    torch.testing.assert_close(actual, expected)


@METHODS
@pytest.mark.parametrize("new_tokens", [None, 0, 26, 56])
def test_an_update_equals_a_fresh_summary(device, kernel_and_reference, method, new_tokens):
    _, k, lengths, starts = inputs(device)
    options = dict(block_size=24, method=method, starts=starts)
    summaries = sa.summarize_blocks(k, (lengths - 56).clamp(min=0), **options)
    sa.update_summaries(summaries, k, lengths, new_tokens=new_tokens, starts=starts)
    assert torch.equal(summaries.data, sa.summarize_blocks(k, lengths, **options).data)


@pytest.mark.parametrize("change", ["start", "copy"])
def test_an_update_starts_over_if_it_must(device, kernel_and_reference, change):
    _, k, lengths, starts = inputs(device)
    if change == "start":
        summaries = sa.summarize_blocks(k, lengths, starts=starts + 1)
    else:
        summaries = sa.summarize_blocks(k, 0 * lengths, starts=starts)
        summaries = summaries._replace(data=summaries.data.clone())
    sa.update_summaries(summaries, k, lengths, starts=starts)
    assert torch.equal(summaries.data, sa.summarize_blocks(k, lengths, starts=starts).data)


@pytest.mark.parametrize(("heads", "size", "named"), [(0, 64, "count"), (1, 300, "size")])
def test_a_bad_cache_is_refused_as_k(device, heads, size, named):
    k, lengths = torch.zeros(1, 8, heads, size, device=device), torch.tensor([8], device=device)
    with pytest.raises(ValueError, match=f"^k's head {named} must"):
        sa.summarize_blocks(k, lengths)


def test_bad_arguments(device, monkeypatch):
    q, k, lengths, _ = inputs(device)
    summaries = sa.summarize_blocks(k[:, :64], lengths)
    with pytest.raises(ValueError, match="method must be one of"):
        sa.summarize_blocks(k, lengths, method="mean")
    with pytest.raises(ValueError, match="summaries' block count must be at least 4, got 1"):
        sa.update_summaries(summaries, k, lengths)
    with pytest.raises(TypeError, match="summaries must be what summarize_blocks returns"):
        sa.score_blocks(q, summaries.data, lengths)
    with pytest.raises(ValueError, match="Hq=5 and Hk=2"):
        sa.score_blocks(q[:, :, :5], summaries, lengths)
    with pytest.raises(ValueError, match="bias_strength must be None unless method is 'pooled'"):
        sa.select_blocks(q, summaries, lengths, bias_strength=1.0)
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"lengths\[0\] must be at most 64 past .* got 205"):
        sa.score_blocks(q, summaries, lengths)
