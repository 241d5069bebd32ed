"""FlashAttention-2's decoding function, which `sparse_attn.flash_attn` exports."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.core.paging import capacity_of, pages_holding
from sparse_attn.decoding.append import Append, append
from sparse_attn.decoding.arguments import check_values, checked_call
from sparse_attn.decoding.call import Call
from sparse_attn.decoding.rotary import rotate
from sparse_attn.ops.attention import attention
from sparse_attn.ops.decode import attend
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import like_cache
from sparse_attn.runtime.autograd import tied
from sparse_attn.runtime.backends import chosen, require_kernels
from sparse_attn.runtime.overlap import overlaps_itself

MANY_TOKENS = 128  # from here on, the dense kernel's large tiles are the better fit


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Write k and v into the cache at ``cache_seqlens``, in place, and attend to all of it.

    ``cache_seqlens`` is not changed. Errors use the names of :func:`sparse_attn.decode`, where
    ``cache_batch_idx`` is a ``page_table`` with one page in a row. There is no backward pass.

    A row gives NaN if its new tokens do not fit, or if their place is missing or also another
    row's. With a ``block_table``, an eager call waits for the device, as flash-attn's does, and
    raises ``RuntimeError`` for a row that outgrows the table or appends to no page.

    Args:
        q: ``[B, T, Hq, D]``.
        k_cache: ``[at least B, S, Hk, D]``, or with a ``block_table``
            ``[pages, page size, Hk, D]``.
        k: ``[B, new tokens, Hk, D]``, or None to append nothing.
        rotary_cos: ``[at least S, pairs]``; turns the first ``2 * pairs`` channels of q and k. New
            key ``t`` turns to ``cache_seqlens + t``. So does query ``t`` if the call is causal or
            has a window; otherwise every query turns to ``cache_seqlens``.
        cache_seqlens: An int or ``[B]``, where each row's tokens end. The default is ``S``.
        cache_batch_idx: ``[B]``, each row's place in the cache. Rows that append must differ.
        cache_leftpad: ``[B]``, where each row's tokens start.
        rotary_interleaved: Whether a pair is two neighbours, or a channel from each half.
        num_splits: 0 leaves the choice to :func:`sparse_attn.choose_splits`.
        return_softmax_lse: Also return the ``[B, Hq, T]`` lse, ``+inf`` where no key is seen.
    """
    q, k, v = [like_cache(x, k_cache) for x in (q, k, v)]
    checks.tensor("q", q, checks.floats(), {"B": None, "T": None, "Hq": None, "D": None})
    checks.tensor("k_cache", k_cache, [q.dtype], dict.fromkeys(("rows", "S", "Hk", "D")))
    checks.tensor("v_cache", v_cache, [q.dtype], dict.fromkeys(("rows", "S", "Hk", "Dv")))
    page_table = _page_table(q, k_cache, cache_batch_idx, block_table)
    if k is not None and torch.compiler.is_compiling():
        for cache in (k_cache, v_cache):
            if cache._base is not None:  # Inductor cannot write to a view whose shape is symbolic
                torch._dynamo.mark_static(cache)
    caches = [x[: len(q)] if page_table is None else x for x in (k_cache, v_cache)]
    checks.option("rotary_interleaved", rotary_interleaved, (False, True))
    checks.option("return_softmax_lse", return_softmax_lse, (False, True))
    is_given = isinstance(cache_seqlens, Tensor)
    lengths: Any = cache_seqlens if is_given else q.new_zeros(len(q), dtype=torch.int32)
    call = checked_call(
        q, caches[0], caches[1], lengths, scale=softmax_scale, starts=cache_leftpad, causal=causal,
        window=flash_window(window_size, capacity_of(k_cache, page_table)),
        num_splits=checks.integer("num_splits", num_splits, 0) or None,
        softcap=flash_softcap(softcap), page_table=page_table, alibi_slopes=alibi_slopes,
    )  # fmt: skip
    tokens = _checked_new_tokens(call, k, v, rotary_cos, rotary_sin, cache_seqlens)
    if not is_given:
        length = call.capacity if cache_seqlens is None else cache_seqlens
        most = call.capacity - tokens if block_table is None else checks.MAX_TOKENS
        call.lengths.fill_(checks.integer("cache_seqlens", length, 0, most))
    _check_room(call, tokens, has_block_table=block_table is not None)
    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            pace = int(call.left >= 0 or call.right >= 0)
            q = rotate(q, call.lengths, rotary_cos, rotary_sin, rotary_interleaved, pace)
        lengths, ends = call.lengths.clone(), call.lengths.clone()
        where = call.starts, page_table, rotary_cos, rotary_sin, bool(rotary_interleaved)
        append(Append(k_cache, v_cache, lengths, ends, None, k, v, None, *where))
        call = call._replace(q=q, lengths=ends)

    out, lse = (tied("flash_attn_with_kvcache", x, k, v) for x in _attend(call))
    if not return_softmax_lse:
        return out
    return out, flash_lse(lse)


def flash_lse(lse: Tensor) -> Tensor:
    """As flash-attn gives it: heads before tokens, and +inf for a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous()


def flash_softcap(softcap: Any) -> Any:
    """flash-attn turns it off with any number up to 0."""
    return None if isinstance(softcap, numbers.Real) and softcap <= 0 else softcap


def flash_window(window: Any, keys: int | None = None) -> Any:
    """flash-attn opens a side that is negative, or as long as the `keys`."""

    def is_open(side: Any) -> bool:
        return isinstance(side, numbers.Integral) and (
            side < 0 or (keys is not None and side >= keys)
        )

    sides = checks.plain(window)
    return [-1 if is_open(side) else side for side in sides] if isinstance(sides, list) else sides


def _attend(call: Call) -> tuple[Tensor, Tensor]:
    is_forced = call.splits or chosen.name == "hopper"  # which might refuse, after the append
    if call.q.shape[1] < MANY_TOKENS or call.page_table is not None or is_forced:
        return attend(call)
    return attention(
        call.q, call.k, call.v, window=(call.left, call.right), scale=call.scale,
        alibi_slopes=call.slopes, softcap=call.softcap, starts=call.starts, lengths=call.lengths,
        return_lse=True,
    )  # fmt: skip


def _page_table(
    q: Tensor, cache: Tensor, rows: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    if rows is None:
        if block_table is not None:
            checks.tensor("block_table", block_table, checks.INDICES, {"B": len(q), "n": None})
        return block_table
    if block_table is not None:
        raise ValueError("cache_batch_idx must be None with a block_table")
    checks.tensor("cache_batch_idx", rows, checks.INDICES, {"B": len(q)}, q.device)
    if checks.values_wanted(rows):
        checks.token_numbers(len(cache) - 1, cache_batch_idx=rows)
    return rows.masked_fill(rows < 0, len(cache))[:, None]  # a negative row is no hole, but wrong


def _checked_new_tokens(call: Call, k: Any, v: Any, cos: Any, sin: Any, lengths: Any) -> int:
    """Refuse all that the host knows to be wrong, and give the count of new tokens."""
    q, tokens = call.q, 0
    if k is not None or v is not None:
        axes = {"B": len(q), "new tokens": None, "Hk": call.k.shape[2], "D": q.shape[3]}
        checks.tensor("k", k, [q.dtype], axes, q.device)
        checks.tensor("v", v, [q.dtype], dict(zip(axes, (*k.shape[:3], call.v.shape[3]))), q.device)
        checks.row_count("k", k)
        tokens = k.shape[1]
        if lengths is None:
            raise ValueError("cache_seqlens must be given with k and v, got None")
        for name, x in (("k_cache", call.k), ("v_cache", call.v)):
            if overlaps_itself(x):
                raise ValueError(
                    f"{name}'s entries must not share memory when tokens are appended, got the "
                    f"strides {x.stride()}: clone a cache that was expanded"
                )
    if cos is not None or sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin must be None without k and v")
        checks.tensor("rotary_cos", cos, checks.floats(), {"S": None, "pairs": None}, q.device)
        checks.tensor(
            "rotary_sin", sin, [cos.dtype], dict(zip(("S", "pairs"), cos.shape)), q.device
        )
        checks.integer("rotary_cos's position count", len(cos), call.capacity)
        checks.integer("rotary_cos's pair count", cos.shape[1], 0, q.shape[3] // 2)
    if chosen.name != "torch":
        require_kernels("q", q, k, v, call.k, call.v, call.slopes)
    return tokens


def _check_room(call: Call, tokens: int, has_block_table: bool) -> None:
    """Read the lengths and the pages before the cache is written, if that is wanted."""
    if has_block_table and call.page_table is not None and checks.can_wait(call.q):
        pages, lengths = call.page_table, call.lengths
        is_written = pages_holding(call.k, pages, lengths, lengths + tokens)
        is_missing = is_written & ((pages < 0) | (pages >= len(call.k)))
        if (is_wrong := (lengths > call.capacity - tokens) | is_missing.any(1)).any():
            row = int(is_wrong.nonzero()[0])
            raise RuntimeError(
                f"block_table[{row}] must have a page for each of {tokens} new tokens after "
                f"{int(lengths[row])}, and room for all: its {pages.shape[1]} entries hold "
                f"{call.capacity} tokens, on pages from 0 to {len(call.k) - 1}"
            )
    if checks.values_wanted(call.q):
        checks.token_numbers(call.capacity - tokens, cache_seqlens=call.lengths)
        check_values(call)
