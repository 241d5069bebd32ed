"""An append never loses a token quietly, and never writes over a live one."""

import itertools
from unittest import mock

import pytest
import torch

import sparse_attn as sa
from sparse_attn.flash_attn import flash_attn_with_kvcache
from sparse_attn.runtime import checks
from sparse_attn.runtime.overlap import may_overlap, overlaps_itself
from sparse_attn.testing import assert_accurate, random_qkv, references

TOKENS = 2  # that each row appends


def append(device, lengths, **places):
    """With q = 0, old values 0 and new ones 1: each row's share of new tokens, and the pool."""
    ones = torch.ones(len(lengths), TOKENS, 1, 16, device=device)
    k, v = torch.zeros(2, 6 if places else len(lengths), 4, 1, 16, device=device)
    places = {name: torch.tensor(x, device=device) for name, x in places.items()}
    lengths = torch.tensor(lengths, device=device)
    out = flash_attn_with_kvcache(0 * ones, k, v, ones, ones, cache_seqlens=lengths, **places)
    return out[:, 0, 0, 0].nan_to_num(-1).tolist(), v[:, :, 0, 0].int().tolist()


EMPTY, FIRST, LAST = [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]
ROWS = {  # lengths, where the rows are, the results with -1 for NaN, and the pages that are written
    "a full row": ([4, 2], {}, [-1, 0.5], {1: LAST}),
    "junk lengths": ([-1, 2**32, 0], {}, [-1, -1, 1], {2: FIRST}),
    "no such row": ([0] * 3, dict(cache_batch_idx=[-1, 6, 5]), [-1, -1, 1], {5: FIRST}),
    "one row twice": ([0, 2, 2], dict(cache_batch_idx=[3, 3, 1]), [-1, -1, 0.5], {1: LAST}),
    "a full table": ([8, 6], dict(block_table=[[0, 1], [2, 3]]), [-1, 0.25], {3: LAST}),
    "no page": ([3, 3, 0], dict(block_table=[[0, -1], [1, 6], [2, -1]]), [-1, -1, 1], {2: FIRST}),
    "a table padded with 0": ([6, 4], dict(block_table=[[0, 1], [2, 0]]), [0.25, -1], {1: LAST}),
    "its own page again": ([4], dict(block_table=[[0, 0]]), [-1], {}),
    "a shared prefix": ([6, 6], dict(block_table=[[0, 1], [0, 2]]), [0.25] * 2, {1: LAST, 2: LAST}),
    "a shared last page": ([6, 6], dict(block_table=[[0, 1], [0, 1]]), [-1, -1], {}),
    "a page that is not used yet": (
        [2, 0],
        dict(block_table=[[0, 1], [1, 0]]),
        [0.5, 1],
        {0: LAST, 1: FIRST},
    ),
}


@pytest.mark.parametrize(("lengths", "places", "results", "written"), ROWS.values(), ids=ROWS)
def test_a_row_is_right_or_nan(device, kernel_and_reference, lengths, places, results, written):
    with mock.patch.object(checks, "can_wait", return_value=False):  # as in a CUDA graph
        found, pool = append(device, lengths, **places)
    assert found == results
    assert pool == [written.get(page, EMPTY) for page in range(len(pool))]


@pytest.mark.parametrize(
    ("length", "tokens", "pages"),
    [(513, 0, [0, 1]), (512, 1, [0, 1]), (256, 1, [0, -1]), (255, 2, [0, 2])],
)
@pytest.mark.parametrize("is_tensor", [True, False])
def test_a_block_table_without_room_raises(device, length, tokens, pages, is_tensor):
    q, *new = random_qkv((1, 1, 1, 16), (1, tokens, 1, 16), device=device)
    caches = q.new_zeros(2, 2, 256, 1, 16)
    options = dict(zip("kv", new if tokens else ()))
    options["cache_seqlens"] = torch.tensor([length], device=device) if is_tensor else length
    with pytest.raises(RuntimeError, match="block_table"):
        flash_attn_with_kvcache(q, *caches, **options, block_table=torch.tensor([pages]).to(device))
    assert not caches.any()


def test_a_block_table_may_be_exactly_full(device):
    assert append(device, [6], block_table=[[4, 1]])[0] == [0.25]


@pytest.mark.parametrize("rows", [[-1, 1], [2, 1]])
def test_reading_a_row_that_is_not_there(device, kernel_and_reference, rows):
    q, k, v = random_qkv((2, 1, 1, 16), (2, 9, 1, 16), device=device)
    out = flash_attn_with_kvcache(q, k, v, cache_batch_idx=torch.tensor(rows, device=device))
    assert out[0].isnan().all()
    assert_accurate(out[1:], *references(sa.attention, q[1:], k[1:], v[1:]))


def test_a_query_past_the_rotary_tables_is_nan(device, kernel_and_reference):
    q, k, v = random_qkv((1, 3, 1, 16), (1, 1, 1, 16), device=device)
    angles = torch.ones(2, 8, device=device)
    out = flash_attn_with_kvcache(
        q, *q.new_zeros(2, 1, 2, 1, 16), k, v, angles, angles, 1, causal=True
    )
    assert out[0, 2].isnan().all()


def test_caches_that_share_memory_are_refused(device, kernel_and_reference):
    q, k, v = random_qkv((2, 1, 1, 16), device=device)
    own, beams = q.new_zeros(2, 9, 1, 16), q.new_zeros(1, 9, 1, 16).expand(2, -1, -1, -1)
    with pytest.raises(ValueError, match="k_cache's entries must not share memory"):
        flash_attn_with_kvcache(q, beams, own, k, v, cache_seqlens=3)
    with pytest.raises(ValueError, match="k_cache and v_cache must not share memory"):
        flash_attn_with_kvcache(q, own, own, k, v, cache_seqlens=3)
    assert not own.any() and not beams.any()
    flash_attn_with_kvcache(q, own, own[..., :8], k, k[..., :8], cache_seqlens=3)
    assert torch.equal(own[:, 3:4], k)


def test_new_tokens_may_be_a_view_of_the_cache(device, kernel_and_reference):
    q, k, v = random_qkv((1, 1, 8, 16), (1, 40, 8, 16), device=device)
    expected = [torch.cat([x[:, :10], x[:, 5:35]], 1) for x in (k, v)]
    flash_attn_with_kvcache(q, k, v, k[:, 5:35], v[:, 5:35], cache_seqlens=10)
    assert all(map(torch.equal, (k, v), expected))


def test_overlap_agrees_with_marking_every_entry():
    marks = torch.zeros(3, 2, 4, 6)
    views = [marks[:, 0], marks[:, 1], marks[1:, 0], marks[0], marks[:, 1, 1:], marks[:, 1, :1]]
    views += [marks[:, 0, :, :3], marks[:, 0, :, 3:], marks[:, 0, :, 2:], marks[2]]
    for a, b in itertools.product(views, repeat=2):
        marks.zero_(), a.fill_(1)
        if b.any() or a.stride() == b.stride():
            assert may_overlap(a, b) == b.any()
    assert not any(map(overlaps_itself, views))
    assert overlaps_itself(marks.flatten().unfold(0, 4, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 2])
def test_a_compiled_append_to_the_halves_of_one_buffer(device, axis):
    def step(q, kv, k, v, lengths):
        return flash_attn_with_kvcache(q, *kv.unbind(axis), k, v, cache_seqlens=lengths)

    def halves(q, k_cache, v_cache, k, v, lengths):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths)

    torch.compiler.reset()
    options = dict(dynamic=True, fullgraph=True, backend="inductor")
    q, k, v = random_qkv((3, 1, 2, 16), device=device)
    kv = torch.stack(random_qkv((), (3, 9, 2, 16), device=device, seed=1)[1:], axis)
    lengths, buffers = torch.tensor([4, 8, 0], device=device), [kv.clone(), kv.clone()]
    expected = step(q, kv, k, v, lengths)
    found = [
        torch.compile(step, **options)(q, buffers[0], k, v, lengths),
        torch.compile(halves, **options)(q, *buffers[1].unbind(axis), k, v, lengths),
    ]
    assert all(map(torch.equal, (*found, *buffers), (expected, expected, kv, kv)))
