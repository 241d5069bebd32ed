"""Making packed sequences' offsets safe, and filling the rows that are in no sequence.

Offsets are right if they begin at 0, never fall and stay inside their tensor. From the first
sequence that breaks this, nothing says whose a token is, so those rows are NaN. After right
offsets, the remaining rows are padding.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import AttentionCall
from sparse_attn.core.tensors import entry, table
from sparse_attn.runtime.launch import Launch
from sparse_attn.runtime.recording import empty
from sparse_attn.tiled.bad_rows import Guard, fill_tokens, target

STEP = tl.constexpr(512)  # offsets that are read at once


@triton.jit
def right_offsets(offsets, count, tokens):
    """How many of the offsets come before the first wrong one."""
    right = tl.full([STEP], 0, tl.int32) + count
    for first in range(0, count, STEP):
        indices = first + tl.arange(0, STEP)
        own = tl.load(entry(offsets, (indices,)), mask=indices < count, other=0)
        before = tl.load(
            entry(offsets, (indices - 1,)), mask=(indices > 0) & (indices < count), other=0
        )
        is_wrong = (own < before) | (own > tl.where(indices == 0, 0, tokens))
        right = tl.where(is_wrong, tl.minimum(right, indices), right)
    return tl.min(right, 0)


@triton.jit(do_not_specialize=["count", "queries", "keys"])
def cut_offsets(q_offsets, k_offsets, safe, count, queries, keys):
    """Copy both, with every sequence empty from the first wrong one. Then note if there was one."""
    right = tl.minimum(
        right_offsets(q_offsets, count, queries), right_offsets(k_offsets, count, keys)
    )
    for first in range(0, count, STEP):
        indices = first + tl.arange(0, STEP)
        sources = tl.minimum(indices, right - 1)
        for side in tl.static_range(2):
            offsets = k_offsets if side else q_offsets
            copies = tl.load(entry(offsets, (sources,)), mask=sources >= 0, other=0)
            tl.store(safe + side * count + indices, copies.to(tl.int32), mask=indices < count)
    tl.store(safe + 2 * count, (right < count).to(tl.int32))


@triton.jit(do_not_specialize=["count"])
def fill_remainder(targets, safe, count, SIDES: tl.constexpr, PADDING: tl.constexpr):
    """One program fills one head's tokens after the last sequence."""
    is_wrong = tl.load(safe + 2 * count) > 0
    for i in tl.static_range(len(targets)):
        first = tl.load(safe + (SIDES[i] + 1) * count - 1)
        fill_tokens(
            targets[i], 0, tl.program_id(0), first, tl.where(is_wrong, float("nan"), PADDING[i])
        )


def plan_offsets(
    call: AttentionCall,
    results: Sequence[Tensor],
    sides: tuple[int, ...],
    padding: tuple[float, ...],
) -> Guard:
    """Give the call safe offsets.

    Each of the [token, head, ...] `results` has the tokens of q (side 0) or of k (side 1), and its
    own number for padding.
    """
    (q, k, _), count = call.qkv(), call.sequences + 1
    safe = empty(q, (2 * count + 1,), torch.int32)
    given = table(call.q_offsets), table(call.k_offsets)
    before = Launch(cut_offsets, 1, (*given, safe, count, q.shape[2], k.shape[2]), {})
    targets = tuple(target(x.transpose(0, 1)[None]) for x in results)
    heads = max(x.shape[1] for x in results)
    after = Launch(fill_remainder, heads, (targets, safe, count, sides, padding), {})
    return Guard(call._replace(q_offsets=safe[:count], k_offsets=safe[count:-1]), [before], [after])
