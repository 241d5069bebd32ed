import numpy
import pytest
import torch
from torch.autograd import forward_ad

import sparse_attn as sa
from sparse_attn.testing import assert_accurate, random_qkv, references


def make(device, capacity=150, **options):
    options = dict(dtype=torch.float16, device=device, block_size=16, budget=0.5) | options
    return sa.SparseCache(2, capacity, 2, 64, **options)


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
        blocks, _, bias = sa.select_blocks(q, summaries, lengths, 0.5, bias_strength=strength)
        expected = references(sa.decode, q, *rows, lengths, blocks, block_size=16, block_bias=bias)
        assert_accurate(out, *expected)
        assert torch.equal(cache.summaries.data, summaries.data)
    assert cache.select(q).counts.tolist() == [4, 3]
    cache.check()


def test_a_full_budget_is_dense_attention(device):
    cache, (q, k, v) = make(device, budget=1.0), tokens(device, 70)
    cache.append(k[:, :-1], v[:, :-1])
    out = cache.step(q[:, -1], k[:, -1], v[:, -1], scale=0.2, softcap=3.0)
    expected = references(sa.attention, q[:, -1:], k, v, scale=0.2, softcap=3.0)
    assert_accurate(out[:, None], *expected)


@pytest.mark.parametrize("count", [3, 40])
def test_tokens_past_the_capacity_are_dropped(device, kernel_and_reference, count):
    cache, (_, k, v) = filled(device, (49, 2), capacity=50), tokens(device, count, 1)
    expected = cache.k.clone()
    expected[0, 49], expected[1, 2 : 2 + count] = k[0, 0], k[1]
    cache.append(k, v)
    assert torch.equal(cache.k, expected)
    assert cache.lengths.tolist() == [50, 2 + count]
    with pytest.raises(RuntimeError, match=r"rows \[0\] .* capacity of 50"):
        cache.check()
    cache.truncate(torch.tensor([0, 99], device=device))
    cache.check()


def test_checking_raises_at_the_step_that_overflows(device, monkeypatch):
    cache = filled(device, (4, 2), capacity=5)
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    cache.step(*tokens(device, 1))
    with pytest.raises(RuntimeError, match=r"rows \[0\]"):
        cache.step(*tokens(device, 1))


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
        assert torch.equal(out, eager.step(*new))
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([150, 75], [True, False])
