"""The launches that the library plans for a device, recorded on empty tensors on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import sparse_attn as sa
from sparse_attn.calls import (
    AppendCall,
    BlockScoreCall,
    CentreCall,
    RotateCall,
    ScoreCall,
    SortCall,
    SummarizeCall,
    TopCall,
)
from sparse_attn.ops.append import APPEND, ROTATE
from sparse_attn.ops.attention import ATTEND, ATTEND_BACKWARD, seeded
from sparse_attn.ops.attention_checks import checked_attention
from sparse_attn.ops.block_sparse import list_call
from sparse_attn.ops.list_operators import (
    ATTEND_LISTS,
    ATTEND_LISTS_BACKWARD,
    GATHER,
    GATHER_BACKWARD,
    SORT,
)
from sparse_attn.ops.select import CENTRE, SCORE, TOP
from sparse_attn.ops.select_prefill import SCORE_BLOCKS
from sparse_attn.ops.sliding_tile import ATTEND_TILES, ATTEND_TILES_BACKWARD, checked_tiles
from sparse_attn.ops.summaries import SUMMARIZE
from sparse_attn.prefill.lists import sort_lists
from sparse_attn.reference.block_sparse import Listing
from sparse_attn.runtime import checks
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.recording import record
from sparse_attn.selection.budget import Budget

PARTIAL = 9, 13, 20  # a canvas that the default tile does not divide


def recorded(device: Device, call: Callable[..., Any], *args: Any, **options: Any) -> list[Launch]:
    with record(device) as recording:
        call(*args, **options)
    return recording.launches


def both_passes(device: Device, operators: Sequence[Operator], call: Any) -> list[Launch]:
    forward, backward = operators
    with record(device) as recording:
        results = forward(call)
        with_bias = getattr(call, "bias", getattr(call, "entry_bias", None)) is not None
        backward(backward.call_type(*results, *results, with_bias, *call))
    return [launch for launch in recording.launches if launch.programs]


def dense_launches(
    device: Device, backend: str, dtype: torch.dtype, size: int, tokens: int = 256, group: int = 2,
    **options: Any,
) -> list[Launch]:  # fmt: skip
    batch = () if options.get("layout") == "thd" else (2,)
    q, k = (torch.empty(*batch, tokens, heads, size, dtype=dtype) for heads in (4, 4 // group))
    call = seeded(checked_attention(q, k, k, **options))._replace(backend=backend)
    return both_passes(device, (ATTEND, ATTEND_BACKWARD), call)


def tile_launches(
    device: Device, backend: str, dtype: torch.dtype, size: int, value_size: int | None = None,
    text: int = 7, group: int = 1, **options: Any,
) -> list[Launch]:  # fmt: skip
    options = {"canvas": PARTIAL, "tile": (6, 8, 8), "window_tiles": (3, 3, 3)} | options
    tokens = math.prod(options["canvas"]) + text
    q, v = (torch.empty(1, tokens, 2, each, dtype=dtype) for each in (size, value_size or size))
    call = checked_tiles(q, q[:, :, ::group], v[:, :, ::group], **options)._replace(backend=backend)
    return both_passes(device, (ATTEND_TILES, ATTEND_TILES_BACKWARD), call)


def list_launches(
    device: Device, backend: str, dtype: torch.dtype, size: int, sizes: tuple[int, int],
    heads: tuple[int, int, int] = (8, 2, 2), has_bias: bool = False, has_bits: bool = False,
    has_lengths: bool = False, tokens: int = 256, **options: Any,
) -> list[Launch]:  # fmt: skip
    """sizes: of a key block and a query block. heads: of the queries, the keys and the lists."""
    batch = () if options.get("layout") == "thd" else (2,)
    q, k = (torch.empty(*batch, tokens, count, size, dtype=dtype) for count in heads[:2])
    lists = sort_lists(torch.zeros(2, heads[2], -(-tokens // sizes[1]), 3).int(), *sizes)
    if has_bits:
        lists = lists._replace(masks=lists.blocks, bits=lists.blocks)
    bias = torch.empty(2, heads[0], *lists.blocks.shape[2:]) if has_bias else None
    listing = Listing(None, *sizes, bias, torch.zeros(2).int() if has_lengths else None)
    dense = checked_attention(q, k, k, causal=True, **options)._replace(backend=backend)
    is_gathered = has_bias or lists.are_small
    operators = (GATHER, GATHER_BACKWARD) if is_gathered else (ATTEND_LISTS, ATTEND_LISTS_BACKWARD)
    return both_passes(device, operators, list_call(dense, lists, listing, True))


def sort_launches(device: Device, width: int) -> list[Launch]:
    return recorded(device, SORT, SortCall(torch.zeros(2, 2, 3, width).int()))


def block_score_launches(device: Device, dtype: torch.dtype, size: int) -> list[Launch]:
    q = torch.empty(2, 2, 256, size, dtype=dtype)
    return recorded(device, SCORE_BLOCKS, BlockScoreCall(q, q, torch.zeros(2, 2, 3).int(), 0.1))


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
    return recorded(device, sa.decode, q, k, k, rows, blocks, **(options | changes))


def append_launches(device: Device, dtype: torch.dtype, size: int, tokens: int) -> list[Launch]:
    """Rotating the queries, and appending to pages with rotary embeddings and summaries."""
    rows, pages, angles = torch.zeros(2).int(), torch.zeros(2, 256).long(), torch.empty(4096, 8)
    new, pool = (torch.empty(2, n, 2, size, dtype=dtype) for n in (tokens, 16))
    keys, values = pool, torch.empty_like(pool)
    added = AppendCall(
        keys, values, new, new, rows, None, rows, rows.bool(), rows, rows, pages, angles, angles,
        extremes=new.new_empty(2, 2, 64, 2, size), block_size=64,
    )  # fmt: skip
    turned = RotateCall(new, rows, angles, angles, False, 1)
    return recorded(device, ROTATE, turned) + recorded(device, APPEND, added)


def step_launches(device: Device, dtype: torch.dtype, size: int) -> list[Launch]:
    """Appending a token while the summaries are scored."""
    rows, q = torch.zeros(2).int(), torch.empty(2, 1, 8, size, dtype=dtype)
    new, k, v = (q.new_empty(2, n, 2, size) for n in (1, 4096, 4096))
    call = AppendCall(
        k, v, new, new, rows, None, rows, rows.bool(), extremes=q.new_empty(2, 2, 64, 2, size),
        block_size=64, scores=torch.empty(2, 2, 64), q=q,
    )  # fmt: skip
    return recorded(device, APPEND, call)


def fp8_append_launches(device: Device, size: int, tokens: int) -> list[Launch]:
    """Appending tokens that are already fp8 to pages, as a `SparseCache` does."""
    rows, pages = torch.zeros(2).int(), torch.zeros(2, 256).int()
    new, k, v = (torch.empty(2, n, 2, size, dtype=checks.FP8) for n in (tokens, 16, 16))
    call = AppendCall(k, v, new, new, rows, None, rows, rows.bool(), rows, page_table=pages)
    return recorded(device, APPEND, call)


def score_launches(
    device: Device, dtype: torch.dtype, size: int, parts: int, group: int = 4,
    has_options: bool = False, capacity: int = 4096, queries: torch.dtype | None = None,
) -> list[Launch]:  # fmt: skip
    """Summaries of `parts` vectors, and their scores. `has_options`: fp8 pages, blocks of 48."""
    q, rows = torch.empty(2, 3, 2 * group, size, dtype=dtype), torch.zeros(2).int()
    data, covered = q.new_empty(2, 2, capacity // 64, parts, size), rows.new_zeros(2, 2, 2)
    k = q.new_empty(2, capacity, 2, size)
    call = SummarizeCall(k, data, covered, 64, rows, None, None, 1.0, None, 3)
    if has_options:
        call = call._replace(
            k=torch.empty(2, 16, 2, size, dtype=checks.FP8), block_size=48, starts=rows,
            page_table=torch.zeros(2, capacity // 16).long(), k_scales=torch.empty(2),
        )  # fmt: skip
    scoring = ScoreCall(
        q.to(queries or dtype), data, covered, call.block_size, rows, call.starts, 0.1
    )
    return recorded(device, SUMMARIZE, call) + recorded(device, SCORE, scoring)


def choice_launches(device: Device, blocks: int) -> list[Launch]:
    """Listing the best of so many blocks, and their bias."""
    scores, rows = torch.empty(2, 2, blocks), torch.zeros(2).int()
    rest = 64, rows, rows, Budget(100_000, 16, 1, 2, 3)
    with record(device) as recording:
        lists, _ = TOP(TopCall(scores, *rest))
        CENTRE(CentreCall(scores, lists, *rest, 1.0))
    return recording.launches
