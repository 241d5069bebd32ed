import math
from unittest import mock

import torch

import sparse_attn as sa
from sparse_attn.runtime import checks
from sparse_attn.runtime.checks import FP8
from sparse_attn.testing import _nan_filled, assert_accurate, references
from tests.fuzz.cases import DEVICE, judge_with_others, random_cases
from tests.fuzz.guards import guarded
from tests.fuzz.test_random_decoding import draw_cache


def draw_budget(case):
    return dict(
        budget=case.choice("budget", [0.3, 1, 5, 1.0, 0.01, 10_000]),
        min_blocks=case.choice("min_blocks", [0, 3]),
        first=case.number("first", 0, 2),
        recent=case.number("recent", 0, 3),
    )


@random_cases
def test_summaries_and_scores(case):
    batch, key_heads = case.choice("B", [2, 1, 0]), case.choice("Hk", [1, 2])
    dtype, sizes, is_fp8 = case.dtype(), case.head_sizes(), case.has("fp8")
    k, _, capacity, where = draw_cache(case, batch, key_heads, FP8 if is_fp8 else dtype, sizes)
    lengths = case.in_range_or_junk("lengths", (batch,), capacity)
    options = where | {"k_scale": 0.5 if is_fp8 else None}
    options["block_size"] = case.compiled("block_size", [64, 16, 48, 256, 2**30])
    options["method"] = case.compiled("method", ["minmax", "pooled"])

    with guarded(k, lengths, *where.values()):
        shorter = lengths.clamp(0, capacity) // case.choice("first summarised", [1, 2])
        summaries = sa.summarize_blocks(k, shorter, **options)
        sa.update_summaries(summaries, k, lengths, **where, k_scale=options["k_scale"])
    with sa.backend("torch"):
        plain = sa.summarize_blocks(k, lengths, **options)
        wide = k.double() * (options["k_scale"] or 1)
        exact = sa.summarize_blocks(wide, lengths, **options | {"k_scale": None})
    assert torch.equal(summaries.covered, plain.covered)
    assert torch.equal(summaries.data.isnan(), plain.data.isnan())
    assert_accurate(*(x.data.nan_to_num(0) for x in (summaries, exact, plain)), name="summaries")

    heads = key_heads * case.compiled("group", [4, 1, 7, 33])
    q = case.floats("q", (batch, *case.compiled("T", [(), (3,)]), heads, sizes[0]), dtype)
    with guarded(q, summaries.data, lengths), _nan_filled():
        scores = sa.score_blocks(q, summaries, lengths, starts=where.get("starts"))
    assert scores[lengths < 0].isnan().all()
    judge_with_others(scores, sa.score_blocks, q, summaries, lengths, starts=where.get("starts"))


@random_cases
def test_top_blocks(case):
    batch, key_heads = case.choice("B", [2, 1, 0]), case.choice("Hk", [1, 2])
    blocks = case.length("m", case.compiled("most blocks", [300, 2000, 9000]))
    scores = case.floats("scores", (batch, key_heads, blocks), case.dtype(), gain=3.0)
    if case.choice("ties", [False, True]):
        scores.round_()
    special = case.choice("special", [0.0, -0.0, math.nan, math.inf, -math.inf, 1e-40, 6e4])
    scores.masked_fill_(scores > case.choice("special above", [99, 4, -1]), special)
    options = draw_budget(case) | {"block_size": case.compiled("block_size", [16, 1, 48])}
    options["new_tokens"] = case.choice("new_tokens", [1, 4, 70])
    lengths = case.in_range_or_junk("lengths", (batch,), blocks * options["block_size"])
    if case.has("starts"):
        options["starts"] = case.in_range_or_junk("starts", (batch,), blocks)
    with guarded(scores, lengths, *options.values()):
        found = sa.top_blocks(scores, lengths, **options)
    with sa.backend("torch"):
        expected = sa.top_blocks(scores, lengths, **options)
    assert torch.equal(found.blocks, expected.blocks)
    assert torch.equal(found.counts, expected.counts)


as_in_a_graph = mock.patch.object(checks, "can_wait", lambda _: False)  # so bad rows are NaN


@random_cases
@as_in_a_graph
def test_a_cache_through_appends_cuts_and_a_step(case):
    batch, key_heads = case.choice("B", [2, 1]), case.choice("Hk", [1, 3])
    dtype, (size, value_size), capacity = case.dtype(), case.head_sizes(), case.length("S", 150)
    method = case.compiled("method", ["minmax", "pooled"])
    options = draw_budget(case) | dict(value_size=value_size, dtype=dtype, device=DEVICE)
    options |= dict(block_size=case.compiled("block_size", [16, 24]), method=method)
    options["bias_strength"] = 1.0 if method == "pooled" and case.has("bias") else None
    caches = {
        name: sa.SparseCache(batch, capacity, key_heads, size, **options)
        for name in ("triton", "torch")
    }

    def new(tokens, heads=key_heads):
        return [
            case.floats(name, (batch, tokens, heads, n), dtype)
            for name, n in (("k", size), ("v", value_size))
        ]

    for _ in range(3):
        tokens = case.choice("T", [1, 1, 5, 40, 0])
        added, counts = new(tokens), case.in_range_or_junk("counts", (batch,), tokens)
        cut = (
            case.in_range_or_junk("cut", (batch,), capacity) if case.random.random() < 0.3 else None
        )
        for name, cache in caches.items():
            with sa.backend(name), guarded(*added, counts, cut):
                cache.append(*added, counts)
                if cut is not None:
                    cache.truncate(cut)
    cache, expected = caches.values()
    for name in ("k", "v", "lengths", "overflowed"):
        assert torch.equal(getattr(cache, name), getattr(expected, name)), name
    live = torch.arange(cache.summaries.data.shape[2], device=DEVICE) * options["block_size"]
    is_dead = (live >= cache.lengths[:, None])[:, None, :, None, None]
    torch.testing.assert_close(*(c.summaries.data.masked_fill(is_dead, 0) for c in caches.values()))

    q = case.floats("q", (batch, 1, 2 * key_heads, size), dtype)
    with guarded(q):
        out = cache.step(q, *new(1))
        blocks, counts, bias = cache.select(q)
    assert out[cache.overflowed].isnan().all()
    lists = dict(block_counts=counts, block_bias=bias)
    judge_with_others(out, sa.decode, q, cache.k, cache.v, cache.lengths, blocks, **lists)


@random_cases
@as_in_a_graph
def test_kvcache_with_an_append(case):
    batch, key_heads, tokens = (
        case.choice("B", [2, 1]),
        case.choice("Hk", [1, 2]),
        case.number("T", 1, 3),
    )
    dtype, size = case.dtype(), case.head_sizes()[0]
    page_size, width = case.compiled("page size", [16, 100, 7]), case.number("pages in a row", 1, 3)
    pages = [case.random.choice([case.junk(), 0]) if case.random.random() < 0.2 else page
             for page in case.random.sample(range(batch * width), batch * width)]  # fmt: skip
    q = case.floats("q", (batch, tokens, 2 * key_heads, size), dtype)
    new = [
        case.floats(name, (batch, tokens, key_heads, size), dtype) for name in ("new k", "new v")
    ]
    pools = [case.floats(name, (batch * width, page_size, key_heads, size), dtype) for name in "kv"]
    options = dict(
        block_table=case.indices("block_table", pages, (batch, width)), causal=case.has("causal"),
        cache_seqlens=case.in_range_or_junk("cache_seqlens", (batch,), width * page_size),
    )  # fmt: skip
    if case.has("rotary"):
        pairs = case.compiled("pairs", [size // 2, size // 4])
        angles = case.floats("angles", (width * page_size, pairs), torch.float32)
        options |= dict(rotary_cos=angles.cos(), rotary_sin=angles.sin())
        options["rotary_interleaved"] = case.has("interleaved")

    def attend(q, caches=None):
        caches = caches or [x.to(q.dtype, copy=True) for x in pools]
        added = [x.to(q.dtype) for x in new]
        return sa.flash_attn.flash_attn_with_kvcache(q, *caches, *added, **options), *caches

    with sa.backend("torch"):
        exact = attend(q.double())
    plain = references(attend, q)[1]
    with guarded(q, *new, *options.values()):
        found = attend(q, pools)
    assert torch.equal(found[0].isnan(), exact[0].isnan())
    assert found[0][options["cache_seqlens"] > width * page_size - tokens].isnan().all()
    for name, *results in zip(("output", "k_cache", "v_cache"), found, exact, plain):
        assert_accurate(*(x.nan_to_num(0) for x in results), name=name)
