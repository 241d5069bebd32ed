import math

import torch

import sparse_attn as sa
from sparse_attn.runtime.checks import FP8
from sparse_attn.testing import check
from tests.fuzz.cases import FLOATS, check_right_or_nan, outside, poison_unseen, random_cases
from tests.fuzz.guards import guarded


def draw_cache(case, batch, key_heads, dtype, sizes):
    """k, v, the most tokens in a row, and the options that say where a row's tokens are."""
    where, rows = {}, (batch, case.length("S", 300))
    capacity = rows[1]
    if page_size := case.compiled("page size", [None, None, 16, 1, 24, 256]):
        width = case.length("pages in a row", 1 + 300 // page_size)
        rows, capacity = (1 + batch * width, page_size), width * page_size
        where["page_table"] = case.in_range_or_junk(
            "page_table", (batch, width), rows[0] - 1, holes=0.2
        )
    if case.has("starts"):
        where["starts"] = case.in_range_or_junk("starts", (batch,), capacity // 2)
    k, v = (case.floats(name, (*rows, key_heads, n), dtype) for name, n in zip("kv", sizes))
    return k, v, capacity, where


def draw_lists(case, batch, key_heads, blocks):
    width = case.number("list width", 0, min(blocks, 40) + 2)

    def one():
        draw = case.random.choice([case.random.sample, case.random.choices])  # with repeats or not
        numbers = draw(range(blocks + 2), k=width)
        if case.random.random() < 0.3:
            return sorted(numbers)
        return [case.junk() if case.random.random() < 0.2 else n for n in numbers]

    lists = [one() for _ in range(batch * key_heads)]
    options = {"blocks": case.indices("blocks", lists, (batch, key_heads, width))}
    if case.has("block_counts"):
        options["block_counts"] = case.in_range_or_junk("block_counts", (batch,), width)
    return options


def draw_modifiers(case, batch, heads):
    """The options that dense attention has too."""
    options = {"scale": case.compiled("scale", [None, None, 0.05, -0.1, 0.0])}
    if case.has("softcap"):
        options["softcap"] = case.compiled("cap", [2.0, 30.0, 1e4])
    if not case.is_hopper and case.has("alibi_slopes"):
        shape = (batch, heads) if case.has("slopes for each row") else (heads,)
        options["alibi_slopes"] = case.floats("slopes", shape, torch.float32, 0.05).abs_()
    return options


@random_cases
def test_decode(case):
    batch, key_heads = case.choice("B", [2, 3, 1, 0]), case.choice("Hk", [1, 2])
    heads = key_heads * case.compiled("group", [4, 1, 7, 33])
    tokens = case.compiled("T", [(), (), (1,), (3,), (5,)])
    dtype, sizes, is_fp8 = case.dtype(), case.head_sizes(), case.has("fp8")
    q = case.floats("q", (batch, *tokens, heads, sizes[0]), dtype)
    k, v, capacity, seen = draw_cache(case, batch, key_heads, FP8 if is_fp8 else dtype, sizes)
    seen["lengths"] = case.in_range_or_junk("lengths", (batch,), capacity)
    seen["block_size"] = case.compiled("block_size", [16, 64, 1, 7, 48, 256])
    seen["causal"], blocks = (
        case.choice("causal", [True, False]),
        -(-capacity // seen["block_size"]),
    )
    if case.has("blocks"):
        seen |= draw_lists(case, batch, key_heads, blocks)
    if case.has("window"):
        seen["window"] = case.window()
    poison_unseen(sa.decode, q, k, v, **seen)

    options = seen | draw_modifiers(case, batch, heads)
    options["num_splits"] = case.compiled("num_splits", [None, 1, 2, 5])
    if case.has("block_bias"):
        shape = batch, heads, case.number("bias width", 0, blocks + 1)
        bias = case.floats("bias", shape, case.compiled("bias dtype", FLOATS), 2.0)
        options["block_bias"] = bias.masked_fill_(bias < -3, -math.inf)
    if case.has("sinks"):
        options["sinks"] = case.floats("sinks", (heads,), torch.float32, 2.0)
    if is_fp8:
        options["k_scale"] = case.floats("k_scale", (key_heads,), torch.float32, 0.1).add_(0.7)
        options["v_scale"] = case.choice("v_scale", [None, 0.25, 3.0])
    is_bad = outside(capacity, seen["lengths"], seen.get("starts"))
    if "page_table" in seen:
        is_bad |= outside(len(k) - 1, seen["page_table"].clamp(min=0))
    if "block_counts" in seen:
        is_bad |= outside(seen["blocks"].shape[2], seen["block_counts"])
    with guarded(q, k, v, *options.values()):
        check_right_or_nan(is_bad, sa.decode, q, k, v, **options, return_lse=True)


@random_cases
def test_merge_states(case):
    middle = case.compiled("middle axes", [(3,), (), (2, 3), (2, 1, 2), (0,)])
    shape = case.choice("parts", [2, 1, 3, 17, 65, 130, 0]), *middle
    size = case.compiled("D", [64, 1, 59, 300])
    outs = case.floats("outs", (*shape, size), case.dtype())
    lses = case.floats("lses", shape, torch.float32, gain := case.choice("gain", [1.0, 30.0, 1e4]))
    is_empty = lses < case.choice("empty below", [-1.0, 1.0, -9.0]) * gain
    outs.masked_fill_(is_empty[..., None], math.nan)
    with guarded(outs, lses.masked_fill_(is_empty, case.choice("empty", [-math.inf, math.inf]))):
        check(sa.merge_states, outs, lses)
