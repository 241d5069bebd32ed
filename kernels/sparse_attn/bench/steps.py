"""The whole decoding step, which appends, selects and attends, beside dense attention alone."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.bench import decoding
from sparse_attn.bench.contest import admit, best_settings
from sparse_attn.bench.decoding import Case, Workload
from sparse_attn.bench.timing import Run, time_graphs
from sparse_attn.kv_cache import SparseCache
from sparse_attn.ops.decode import decode
from sparse_attn.ops.select import score_blocks, top_blocks
from sparse_attn.ops.summaries import summarize_blocks
from sparse_attn.testing import assert_accurate, check, references

CASES = {name: decoding.CASES[name] for name in ("long", "batch", "fine")}
SHARE = 0.1  # of the blocks
LAYERS = 4  # caches taken in rotation, so that L2 is cold
ROOM = 2048  # tokens to grow by while the steps are timed


def make_layers(work: Workload, method: str) -> list[SparseCache]:
    batch, _, key_heads, tokens, _, block_size, size = work.case
    options: dict[str, Any] = {"block_size": block_size, "method": method, "budget": SHARE}
    options |= {"dtype": work.k.dtype, "device": work.k.device}
    layers = [SparseCache(batch, tokens + ROOM, key_heads, size, **options) for _ in range(LAYERS)]
    for layer in layers:
        layer.append(work.k, work.v)
    return layers


def enter_step(work: Workload, layers: Sequence[SparseCache]) -> tuple[list[Run], float]:
    """Each stage of one step is checked against its reference, from the stage before it."""
    new, cache, size = (work.q, work.k[:, 0], work.v[:, 0]), layers[0], work.case.block_size
    out, lengths = cache.step(*new), cache.lengths
    method = "pooled" if cache.summaries.is_pooled else "minmax"
    expected = references(summarize_blocks, cache.k, lengths, block_size=size, method=method)
    assert_accurate(cache.summaries.data, *(each.data for each in expected), name="summaries")
    check(score_blocks, work.q, cache.summaries, lengths)
    scores = score_blocks(work.q, cache.summaries, lengths)
    blocks = references(top_blocks, scores, lengths, SHARE, block_size=size)[0].blocks
    expected = references(decode, work.q, cache.k, cache.v, lengths, blocks, block_size=size)
    rotation: list[Run] = [functools.partial(layer.step, *new) for layer in layers]
    return rotation, assert_accurate(out, *expected).error


def enter_torch_choice(work: Workload, layers: Sequence[SparseCache]) -> tuple[list[Run], float]:
    """Min/max scores as one product, and `topk`, before our attention. It appends nothing."""
    blocks, size = work.case.tokens // work.case.block_size, work.case.block_size

    def choose(summaries: Tensor) -> Tensor:
        q = work.q.unflatten(1, (work.case.key_heads, -1)).mean(2, keepdim=True)
        scores = torch.cat([q.clamp(max=0), q.clamp(min=0)], -1) @ summaries.mT
        return scores[:, :, 0].topk(work.case.blocks, sorted=False).indices

    def run(cache: SparseCache, summaries: Tensor) -> Tensor:
        return decode(work.q, cache.k, cache.v, work.lengths, choose(summaries), block_size=size)

    own = [each.summaries.data[:, :, :blocks].flatten(3).contiguous() for each in layers]
    expected = references(decode, *work.cache, choose(own[0]), block_size=size)
    rotation: list[Run] = [functools.partial(run, *pair) for pair in zip(layers, own)]
    return rotation, assert_accurate(run(layers[0], own[0]), *expected).error


def measure(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """A case's description and every contender's result."""
    work, bind = Workload(case), functools.partial
    minmax, pooled = make_layers(work, "minmax"), make_layers(work, "pooled")
    entrants = {
        "sparse_attn": bind(enter_step, work, minmax),
        "sparse_attn, pooled": bind(enter_step, work, pooled),
        "sparse_attn, blocks given": bind(decoding.enter_ours, work),
        "blocks chosen by PyTorch": bind(enter_torch_choice, work, minmax),
        "sparse_attn, every block": lambda: (
            [bind(decode, *work.cache)],
            check(decode, *work.cache).error,
        ),
        **decoding.dense_entrants(work),
    }
    rotations, results = admit(entrants, skip)
    kernels = best_settings(results, time_graphs(rotations))
    for layer in minmax + pooled:
        layer.check()
    return case._asdict() | {"kernels": kernels}
