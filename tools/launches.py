"""The launches that the library plans for a device, made from empty tensors on the CPU."""

import math
from typing import Any

import torch

from sparse_attn.decoding import arguments as decode_arguments
from sparse_attn.decoding import plan as decoding
from sparse_attn.decoding.append import Append, plan_append
from sparse_attn.decoding.rotary import plan_rotation
from sparse_attn.dense import operators
from sparse_attn.dense import plan as dense
from sparse_attn.dense.arguments import checked_call
from sparse_attn.ops import attention as dense_api
from sparse_attn.runtime import checks
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch
from sparse_attn.selection.bias import plan_bias
from sparse_attn.selection.operators import allocate_lists
from sparse_attn.selection.scores import allocate_scores, plan_scores
from sparse_attn.selection.summaries import Summaries, plan_summaries
from sparse_attn.selection.top import Budget, plan_top
from sparse_attn.tile import arguments as tile_arguments
from sparse_attn.tile import operators as tile_operators
from sparse_attn.tile import plan as tiles
from sparse_attn.tiled.bad_rows import plan_bad_rows

PARTIAL = 9, 13, 20  # a canvas that the default tile does not divide


def dense_launches(
    device: Device, backend: str, dtype: torch.dtype, size: int, tokens: int = 256, **options: Any
) -> list[Launch]:
    """The launches of the forward and the backward pass."""
    batch = () if options.get("layout") == "thd" else (2,)
    q, k = (torch.empty(*batch, tokens, heads, size, dtype=dtype) for heads in (4, 2))
    call = dense_api.seeded(checked_call([q, k, k], **options))
    results, grads = operators.allocate(call), operators.allocate_gradients(call, with_bias=True)
    grad_bias = None if call.bias is None else grads.pop()
    forward = dense.plan_attention(call, *results, device, backend)
    return forward + dense.plan_gradients(call, results, results, grads, grad_bias, device, backend)


def tile_launches(
    device: Device, backend: str, dtype: torch.dtype, size: int, value_size: int | None = None,
    text: int = 7, group: int = 1, **options: Any,
) -> list[Launch]:  # fmt: skip
    """The forward launch, and those of the backward pass."""
    options = {"canvas": PARTIAL, "tile": (6, 8, 8), "window_tiles": (3, 3, 3)} | options
    tokens = math.prod(options["canvas"]) + text
    q, v = (torch.empty(1, tokens, 2, each, dtype=dtype) for each in (size, value_size or size))
    call = tile_arguments.checked_call(q, q[:, :, ::group], v[:, :, ::group], **options)
    out, lse = results = [x.transpose(1, 2) for x in tile_operators.allocate(q, v)]
    backward = tiles.plan_backward(call, results, results, call[:3], device, backend)
    spoil = plan_bad_rows(results, tiles.device_ranges(call))
    return [tiles.plan(call, out, lse, device, backend), *spoil, *backward]


def decode_launches(
    device: Device, dtype: torch.dtype, size: int, group: int = 4, block_size: int | None = 64,
    has_options: bool = False, is_fp8: bool = False, batch: int = 2, listed: int = 20,
    capacity: int = 4096, num_splits: int | None = 4, **changes: Any,
) -> list[Launch]:  # fmt: skip
    """With no block size there is no list. `has_options`: a bias, pages and all the others."""
    q, rows = torch.empty(batch, group, size, dtype=dtype), torch.zeros(batch).int()
    shape = (8, 16) if has_options else (batch, capacity)
    k = torch.empty(*shape, 1, size, dtype=checks.FP8 if is_fp8 else dtype)
    blocks = torch.zeros(batch, 1, listed).long() if block_size else None
    options: dict[str, Any] = {"block_size": block_size or 64, "num_splits": num_splits}
    if has_options:
        options |= dict(
            block_bias=torch.empty(batch, group, listed), block_counts=rows if block_size else None,
            starts=rows, page_table=torch.zeros(batch, capacity // 16).long(), window=(99, 0),
            alibi_slopes=q[0, :, 0], softcap=30.0, sinks=q[0, :, 0],
        )  # fmt: skip
    if is_fp8:
        options |= {"k_scale": torch.empty(1), "v_scale": 0.5}
    call = decode_arguments.checked_call(q, k, k, rows, blocks, **(options | changes))
    return decoding.plan(call, *decoding.allocate(q, k), device)


def append_launches(device: Device, dtype: torch.dtype, size: int, tokens: int) -> list[Launch]:
    """Rotating the queries, and appending to pages with rotary embeddings and summaries."""
    rows, pages, angles = torch.zeros(2).int(), torch.zeros(2, 256).long(), torch.empty(4096, 8)
    new, pool = (torch.empty(2, n, 2, size, dtype=dtype) for n in (tokens, 16))
    added = Append(pool, pool, rows, rows, rows.bool(), new, new, rows, rows, pages, angles, angles)
    added = added._replace(extremes=new.new_empty(2, 2, 64, 2, size), block_size=64)
    return [plan_rotation(new, new, rows, angles, angles, False, 1), *plan_append(added, device)]


def score_launches(
    device: Device, dtype: torch.dtype, size: int, parts: int, group: int = 4,
    has_options: bool = False, capacity: int = 4096, queries: torch.dtype | None = None,
) -> list[Launch]:  # fmt: skip
    """Summaries of `parts` vectors, and their scores. `has_options`: fp8 pages, blocks of 48."""
    q, rows = torch.empty(2, 3, 2 * group, size, dtype=dtype), torch.zeros(2).int()
    summaries = Summaries(torch.empty(2, 2, capacity // 64, parts, size, dtype=dtype), 64)
    cache: tuple[Any, ...] = q.new_empty(2, capacity, 2, size), rows, None, None, 1.0, None
    if has_options:
        pool, pages = torch.empty(2, 16, 2, size, dtype=checks.FP8), torch.zeros(2, capacity // 16)
        cache = pool, rows, rows, pages.long(), 1.0, torch.empty(2)
        summaries = summaries._replace(block_size=48)
    results = allocate_scores(q, summaries.data)
    covered, q = rows.new_zeros(2, 2, 2), q.to(queries or dtype)
    scoring = plan_scores(q, summaries, covered, rows, cache[2], 0.1, *results, device)
    return [plan_summaries(summaries, covered, *cache, 3, device), *scoring]  # type: ignore[call-arg]


def choice_launches(device: Device, blocks: int) -> list[Launch]:
    """Listing the best of so many blocks, and their bias."""
    scores, rows = torch.empty(2, 2, blocks), torch.zeros(2).int()
    lists, counts = allocate_lists(scores, 64, budget := Budget(100_000, 16, 1, 2, 3))
    return [
        plan_top(scores, rows, rows, budget, 64, lists, counts, device),
        plan_bias(scores, lists, scores, rows, rows, budget, 1.0, 64, device),
    ]
