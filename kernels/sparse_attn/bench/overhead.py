"""The host's time for each eager call, beside SDPA's. The tensors are small: no GPU work counts."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from sparse_attn import flash_attn
from sparse_attn.bench.timing import CALLS_PER_BURST, HOST_ROUNDS, Run, time_host
from sparse_attn.kv_cache import SparseCache
from sparse_attn.ops.attention import attention
from sparse_attn.ops.decode import decode
from sparse_attn.ops.select import select_blocks
from sparse_attn.ops.sliding_tile import sliding_tile_attention
from sparse_attn.ops.summaries import summarize_blocks
from sparse_attn.runtime.device import half_dtype
from sparse_attn.testing import random_qkv


class Case(NamedTuple):
    tokens: int = 8192  # in the KV cache
    query_heads: int = 32
    key_heads: int = 8


CASES = {"eager": Case()}
CANVAS, TILE = (6, 8, 16), (6, 8, 8)


def eager_calls(case: Case, device: str = "cuda") -> dict[str, Run]:
    options: dict[str, Any] = {"dtype": half_dtype(device), "device": device}
    q, k, v = random_qkv(
        (1, case.query_heads, 128), (1, case.tokens, case.key_heads, 128), **options
    )
    lengths = torch.tensor([case.tokens - 1], dtype=torch.int32, device=device)
    summaries = summarize_blocks(k, lengths)
    blocks = select_blocks(q, summaries, lengths).blocks
    room = (HOST_ROUNDS + 1) * CALLS_PER_BURST  # every timed step appends
    cache = SparseCache(1, case.tokens + room, case.key_heads, 128, **options)
    cache.append(k, v)
    new_k, new_v, one_q = k[:, :1].clone(), v[:, :1].clone(), q[:, None]
    video = random_qkv((1, math.prod(CANVAS), 2, 128), **options)
    heads_first: Any = [x.transpose(1, 2) for x in video]
    return {
        "sparse_attn, decode": lambda: decode(q, k, v, lengths, blocks),
        "sparse_attn, attention": lambda: attention(video[0], video[1], video[2], causal=True),
        "sparse_attn, sliding tiles": lambda: sliding_tile_attention(
            video[0], video[1], video[2], canvas=CANVAS, tile=TILE, window_tiles=(1, 1, 1)
        ),
        "sparse_attn, flash_attn_with_kvcache": lambda: flash_attn.flash_attn_with_kvcache(
            one_q, k, v, new_k, new_v, cache_seqlens=lengths
        ),
        "sparse_attn, select_blocks": lambda: select_blocks(q, summaries, lengths),
        "sparse_attn, SparseCache.step": lambda: cache.step(one_q, new_k, new_v),
        "SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(*heads_first),
    }


def measure(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """A case's description and each call's time. Other suites check the results."""
    calls = eager_calls(case)
    for call in calls.values():
        call()  # compiles and plans
    times = time_host({name: [call] for name, call in calls.items()})
    kernels = {name: {"microseconds": round(time, 2)} for name, time in times.items()}
    return case._asdict() | {"kernels": kernels}
