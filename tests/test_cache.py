from unittest import mock

import numpy
import pytest
import torch
from torch.autograd import forward_ad

import sparse_attn as sa
from sparse_attn.kv_cache import steps
from sparse_attn.runtime import checks
from sparse_attn.testing import assert_accurate, random_qkv, references


def make(device, capacity=150, **options):
    options = dict(dtype=torch.float16, device=device, block_size=16, budget=0.5) | options
    return sa.SparseCache(2, capacity, 2, 64, min_blocks=0, **options)


def tokens(device, count, seed=0):
    return random_qkv((2, count, 6, 64), (2, count, 2, 64), device=device, seed=seed)


def filled(device, counts=(110, 30), **options):
    cache = make(device, **options)
    cache.append(*tokens(device, max(counts))[1:], torch.tensor(counts, device=device))
    return cache


@pytest.mark.parametrize("options", [{}, dict(method="pooled", bias_strength=2.0)], ids=str)
def test_a_ragged_batch_grows_across_a_block(device, kernel_and_reference, options):
    cache, rows = filled(device, **options), [x.clone() for x in tokens(device, 110)[1:]]
    rows = [torch.cat([x, 0 * x[:, :40]], 1) for x in rows]
    lengths = torch.tensor([110, 30], device=device)
    for seed, count in enumerate((1, 1, 1, 3), 1):
        q, *new = tokens(device, count, seed)
        out = cache.step(q, *new)
        for row, length in enumerate(lengths.tolist()):
            for x, added in zip(rows, new):
                x[row, length : length + count] = added[row]
        lengths += count
        method, strength = options.get("method", "minmax"), options.get("bias_strength")
        summaries = sa.summarize_blocks(rows[0], lengths, block_size=16, method=method)
        blocks, _, bias = sa.select_blocks(
            q, summaries, lengths, 0.5, min_blocks=0, bias_strength=strength
        )
        expected = references(sa.decode, q, *rows, lengths, blocks, block_size=16, block_bias=bias)
        assert_accurate(out, *expected)
        assert torch.equal(cache.summaries.data, summaries.data)
    assert cache.select(q).counts.tolist() == [4, 3]
    cache.check()


@pytest.mark.parametrize("recent", [0, 1])
def test_a_new_block_is_kept_for_its_score_or_by_force(device, fresh_plans, recent):
    """Its key matches the query far better than any other. Scoring may run before the append."""
    cache, (q, k, v) = filled(device, (64, 32), budget=1, first=0, recent=recent), tokens(device, 1)
    k = 3 * q.unflatten(2, (2, 3)).sum(3)
    with mock.patch.object(steps, "write_and_choose", wraps=steps.write_and_choose) as together:
        assert torch.equal(cache.step(q, k, v), v.repeat_interleave(3, 2))
    assert together.called == bool(recent)  # the race itself need not show on any one run


def test_a_full_budget_is_dense_attention(device):
    cache, (q, k, v) = make(device, budget=1.0), tokens(device, 70)
    cache.append(k[:, :-1], v[:, :-1])
    out = cache.step(q[:, -1], k[:, -1], v[:, -1], scale=0.2, softcap=3.0)
    expected = references(sa.attention, q[:, -1:], k, v, scale=0.2, softcap=3.0)
    assert_accurate(out[:, None], *expected)


def state(cache):
    return [x.clone() for x in (cache.k, cache.v, cache.lengths, cache.summaries.data)]


def unable_to_wait():
    """As in a CUDA graph."""
    return mock.patch.object(checks, "can_wait", return_value=False)


def test_tokens_that_do_not_fit_raise_and_change_nothing(device):
    cache = filled(device, (49, 2), capacity=50)
    cache.step(*tokens(device, 1))
    before = state(cache)
    with pytest.raises(RuntimeError, match=r"rows \[0\] .* 51 tokens, past its capacity of 50"):
        cache.step(*tokens(device, 1))
    with pytest.raises(RuntimeError, match=r"rows \[0, 1\] .* capacity of 50"):
        cache.append(*tokens(device, 60)[1:])
    assert all(map(torch.equal, before, state(cache)))
    cache.append(*tokens(device, 60)[1:], torch.tensor([0, 47], device=device))
    assert cache.lengths.tolist() == [50, 50]
    cache.check()


def test_a_cache_with_room_does_not_wait(device):
    cache = filled(device, (49, 2), capacity=50)
    with mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        cache.append(*tokens(device, 1)[1:])
        cache.truncate(40)
        cache.append(*tokens(device, 10)[1:])


@pytest.mark.parametrize("method", ["minmax", "pooled"])
@pytest.mark.parametrize("count", [1, 20])
def test_a_row_that_lost_a_token_is_nan_until_freed(device, kernel_and_reference, method, count):
    cache, roomy = (filled(device, (50, 2), capacity=n, method=method) for n in (50, 80))
    kept, new = cache.k[0].clone(), tokens(device, count, 1)
    with unable_to_wait():
        out = cache.step(*new)
    assert out[0].isnan().all() and torch.equal(cache.k[0], kept)
    torch.testing.assert_close(out[1], roomy.step(*new)[1])
    with pytest.raises(RuntimeError, match=r"rows \[0\] .* capacity of 50"):
        cache.check()
    with pytest.raises(RuntimeError, match="past its capacity"):
        cache.step(*tokens(device, 1))
    cache.truncate(30)
    assert cache.step(*tokens(device, 1)).isnan().any((1, 2, 3)).tolist() == [True, False]
    cache.truncate(torch.tensor([0, 99], device=device))
    assert cache.step(*tokens(device, 1)).isfinite().all()


@pytest.mark.parametrize("count", [-1, 4])
def test_a_count_out_of_range_spoils_its_row(device, kernel_and_reference, count):
    cache = make(device)
    cache.append(*tokens(device, 3)[1:], torch.tensor([count, 3], device=device))
    assert cache.step(*tokens(device, 1)).isnan().any((1, 2, 3)).tolist() == [True, False]


def test_a_negative_cut_loses_nothing(device):
    cache, untouched, new = filled(device), filled(device), tokens(device, 1)
    cache.truncate(torch.tensor([-2, -1], device=device))
    assert all(map(torch.equal, state(cache), state(untouched)))
    with pytest.raises(RuntimeError, match=r"rows \[0, 1\] .* negative length"):
        cache.check()
    assert cache.step(*new).isnan().all()
    cache.truncate(untouched.lengths)
    assert torch.equal(cache.step(*new), untouched.step(*new))


def test_the_defaults_find_a_needle_in_a_short_row(device):
    q, k, v = random_qkv((1, 1, 64), (1, 1920, 1, 64), device=device)
    k[0, 10 * 64 + 5] = 9 * q[0]
    cache = sa.SparseCache(1, 1920, 1, 64, dtype=q.dtype, device=device)
    cache.append(k[:, :-1], v[:, :-1])
    assert torch.equal(cache.step(q, k[:, -1], v[:, -1]), v[:, 10 * 64 + 5])
    assert torch.equal(
        cache.select(q).blocks, sa.select_blocks(q, cache.summaries, cache.lengths).blocks
    )


@pytest.mark.parametrize("method", ["minmax", "pooled"])
def test_a_nan_key_is_not_passed_over(device, kernel_and_reference, method):
    cache, (_, k, v) = make(device, budget=4, method=method), tokens(device, 120)
    k[0, 40, 1, 7] = torch.nan
    for part in (slice(40), slice(40, 41), slice(41, 42), slice(42, None)):
        cache.append(k[:, part], v[:, part])
    is_nan = cache.step(*tokens(device, 1))[:, 0, :, 0].isnan()
    assert is_nan.tolist() == [[False] * 3 + [True] * 3, [False] * 6]


def test_a_rejected_draft_leaves_no_trace(device):
    cache, untouched = filled(device), filled(device)
    cache.step(*(100 * x for x in tokens(device, 5, 1)))
    cache.truncate(cache.lengths - 5)
    new = tokens(device, 1, 2)
    assert torch.equal(cache.summaries.data[0, :, :7], untouched.summaries.data[0, :, :7])
    assert torch.equal(cache.step(*new), untouched.step(*new))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[:, :, :5], "Hq=5 and Hk=2"),
        ("q", lambda q: q[:, :1], "the same batch rows and tokens"),
        ("v", lambda v: v[..., :9], r"v must have shape \[B=2, T=2, Hk=2, Dv=64\]"),
        ("q", lambda q: q[:1], r"q must have shape \[B=2, T, Hq, D=64\]"),
        ("softcap", lambda _: -1.0, "softcap must be positive"),
        ("sinks", lambda _: torch.full((6,), torch.nan), r"sinks\[0\] must be finite or -inf"),
    ],
)
def test_a_refused_step_changes_nothing(device, monkeypatch, name, change, message):
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    cache, good = make(device), dict(zip("qkv", tokens(device, 2)))
    with pytest.raises(ValueError, match=message), torch.device(device):
        cache.step(**good | {name: change(good.get(name))})
    assert not cache.lengths.any() and not cache.k.any()


def test_a_step_with_a_tangent_changes_nothing(device):
    cache, (q, k, v) = make(device), tokens(device, 1)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        cache.step(forward_ad.make_dual(q, q), k, v)
    assert not cache.lengths.any()


def test_a_gradient_of_the_new_keys_is_not_dropped(device):
    q, k, v = tokens(device, 1)
    with pytest.raises(NotImplementedError, match="SparseCache.step has no backward"):
        make(device).step(q, k.requires_grad_(), v).sum().backward()


def test_a_compiled_step_advances_the_cache(device):
    cache, eager = filled(device, budget=numpy.float64(0.5)), filled(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    step = torch.compile(cache.step, fullgraph=True, backend=backend)
    for seed in (1, 2):
        new = tokens(device, 1, seed)
        assert torch.equal(step(*new), eager.step(*new))
    assert cache.lengths.tolist() == [112, 32]


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["minmax", "pooled"])
def test_one_graph_serves_every_step(device, method):
    cache, eager = (filled(device, method=method) for _ in range(2))
    new, graph = tokens(device, 1), torch.cuda.CUDAGraph()
    make(device, method=method).step(*new)  # compiles
    with torch.cuda.graph(graph):
        out = cache.step(*new)
    for seed in range(1, 46):
        for old, x in zip(new, tokens(device, 1, seed)):
            old.copy_(x)
        graph.replay()
        if seed <= 40:
            assert torch.equal(out, eager.step(*new))
    assert out[0].isnan().all() and out[1].isfinite().all() and torch.equal(cache.k[0], eager.k[0])
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([150, 75], [True, False])
