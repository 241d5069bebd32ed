"""What must agree between summaries, scores and lists travels with them."""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import random_qkv

pytestmark = pytest.mark.usefixtures("kernel_and_reference")


@pytest.fixture
def cache(device):
    q, k, v = random_qkv((2, 2, 16), (2, 600, 1, 16), device=device)
    return q, k, v, torch.tensor([600, 300], device=device)


def nan_rows(cache, blocks, **options):
    return sa.decode(*cache, blocks, **options).isnan().any((1, 2)).tolist()


@pytest.mark.parametrize("size", [32, 128])
def test_the_block_size_travels(cache, size):
    q, k, v, lengths = cache
    summaries = sa.summarize_blocks(k, lengths, block_size=size)
    blocks, _, _ = sa.select_blocks(q, summaries, lengths, 4)
    scores = sa.score_blocks(q, summaries, lengths)
    assert torch.equal(sa.top_blocks(scores, lengths, 4).blocks, blocks)
    expected = sa.decode(*cache, blocks.clone(), block_size=size)
    assert torch.equal(sa.decode(q, k, v, lengths.clone(), blocks), expected)

    with pytest.raises(ValueError, match=f"block_size must be {size}, as in the summaries, got 64"):
        sa.decode(*cache, blocks, block_size=64)
    with pytest.raises(ValueError, match=f"block_size must be given: .* blocks of {size}"):
        sa.decode(*cache, blocks.clone())
    with pytest.raises(ValueError, match="block_size must be given"):
        sa.top_blocks(scores + 1, lengths, 4)


def test_the_block_size_travels_out_of_a_compiled_call(cache):
    q, k, _, lengths = cache
    torch.compiler.reset()
    select = torch.compile(sa.select_blocks, fullgraph=True, backend="aot_eager")
    blocks = select(q, sa.summarize_blocks(k, lengths, block_size=32), lengths, 4).blocks
    assert torch.equal(sa.decode(*cache, blocks), sa.decode(*cache, blocks.clone(), block_size=32))


@pytest.mark.parametrize("method", ["minmax", "pooled"])
def test_stale_summaries_serve_only_while_their_stale_blocks_are_forced(cache, method, monkeypatch):
    q, k, _, lengths = cache
    behind = torch.tensor([20, 90], device=q.device)
    summaries = sa.summarize_blocks(k, lengths - behind, block_size=32, method=method)
    stale = sa.score_blocks(q, summaries, lengths)[:, 0].isnan().nonzero().tolist()
    assert stale == [[0, 18], [1, 6], [1, 7], [1, 8], [1, 9]]
    assert nan_rows(cache, sa.select_blocks(q, summaries, lengths, 5).blocks) == [False, True]
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"scores\[1, 0, 6\] .* summaries that are up to date"):
        sa.select_blocks(q, summaries, lengths, 5)


def test_summaries_from_other_starts(cache):
    q, k, _, lengths = cache
    summaries = sa.summarize_blocks(k, lengths, starts=torch.tensor([0, 7], device=q.device))
    assert nan_rows(cache, sa.select_blocks(q, summaries, lengths, 4).blocks) == [False, True]


def test_summaries_of_less_than_the_row(cache):
    q, k, _, lengths = cache
    summaries = sa.summarize_blocks(k[:, :320], lengths.clamp(max=320))
    blocks, counts, _ = sa.select_blocks(q, summaries, lengths, 4)
    assert counts.tolist() == [-1, 4]
    assert nan_rows(cache, blocks.clone()) == [True, False]


@pytest.mark.parametrize("method", ["minmax", "pooled"])
def test_a_page_past_the_pool_is_not_passed_over(cache, method):
    q, k, v, lengths = cache
    k, v, pages = k.view(24, 50, 1, 16), v.view(24, 50, 1, 16), torch.arange(24).view(2, 12)
    pages[0, 4] = pages[1, 11] = 24
    where = dict(page_table=pages.to(q.device))
    summaries = sa.summarize_blocks(k, lengths, method=method, **where)
    blocks = sa.select_blocks(q, summaries, lengths, 4).blocks
    assert nan_rows((q, k, v, lengths), blocks, **where) == [True, False]
