"""`block_sparse_attention` and `prepare_blocks`: the public calls."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from sparse_attn.calls import AttentionCall, ListCall, SortCall
from sparse_attn.core.block_lists import fitted_block_size
from sparse_attn.gathered.plan import goes_by_key
from sparse_attn.ops.attention_checks import check_attention_values, checked_attention
from sparse_attn.ops.list_checks import check_list_values, check_listing, checked_sizes
from sparse_attn.ops.list_operators import ATTEND_LISTS, GATHER, SORT
from sparse_attn.ops.sinks import check_sinks, with_sinks
from sparse_attn.prefill.flex import from_block_mask
from sparse_attn.prefill.lists import BlockLists, bounds_of, in_sorted_order, sort_lists, transpose
from sparse_attn.prefill.short_lists import SHORT_LIST
from sparse_attn.reference.block_sparse import Listing, block_sparse_reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import in_one_dtype
from sparse_attn.runtime.backends import chosen, has_kernels, require_kernels

Blocks = Tensor | BlockMask | BlockLists


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Blocks,
    *,
    block_size: int | None = None,
    query_block_size: int | None = None,
    entry_bias: Tensor | None = None,
    causal: bool = False,
    layout: str = "bshd",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    block_lengths: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention from each block of queries to the key blocks in its list, forward and backward.

    Query ``i`` is in query block ``i // query_block_size``. Key block ``j`` holds ``block_size``
    keys from ``starts[b] + j * block_size``. Packed sequences count both from their own beginning.
    Gradients flow from the output and the lse, to q, k, v, the bias and the sinks.

    Arguments that are not described here, and the results, are those of :func:`attention`. A packed
    sequence that is longer than ``max_seqlen_q`` or ``max_seqlen_k`` gives NaN, as do all after it.

    Args:
        blocks: Integer lists ``[B, Hl, Mq, n]``, where ``Hl`` is 1, ``Hk`` or ``Hq``, ``Mq`` counts
            query blocks, and ``B`` may be 1. Entries are in any order. Negative ones and those past
            the keys are skipped, and of repeated ones the first counts. Or a boolean mask
            ``[B, Hl, Mq, Mk]``; or FlexAttention's ``BlockMask``, whose ``mask_mod`` then applies
            in its partial blocks; or any of these from :func:`prepare_blocks`.
        block_size: Keys in a block. It must be given, unless ``blocks`` brings it.
        query_block_size: Queries that share a list. The default is ``block_size``, and 1 gives
            each token its own.
        entry_bias: ``[B, Hq, Mq, n]``, where ``B`` may be 1: a number for each entry, added to
            its logits after the softcap. With a boolean mask, every block is an entry.
        block_lengths: ``[Mk]``, the valid keys at the beginning of each block, for blocks that are
            padded one by one. One below 0 or above ``block_size`` makes every row NaN.
        deterministic: Give every gradient the same bits on every run. Otherwise q's is summed in
            no fixed order on Hopper, and with a bias or query blocks under 32 all of them are.
    """
    q, k, v = in_one_dtype(q, k, v)
    checks.tensors_given(q=q, k=k, v=v)
    checks.option("return_lse", return_lse, (False, True))
    call = checked_attention(
        q, k, v, layout, causal, None, scale, None, None, softcap, 0.0, cu_seqlens_q, cu_seqlens_k,
        max_seqlen_q, max_seqlen_k, starts, lengths, deterministic,
    )  # fmt: skip
    sizes = checked_sizes(blocks, block_size, query_block_size)
    source = blocks.source if isinstance(blocks, BlockLists) else blocks
    listing = Listing(source, *sizes, entry_bias, block_lengths)
    check_listing(call, listing)
    if sinks is not None:
        check_sinks(sinks, q, layout)
    if checks.values_wanted(q):
        check_attention_values(call)
        check_list_values(listing)

    call = _with_wrong_values_marked(call, listing)
    if call.backend == "torch":
        out, lse = block_sparse_reference(call, listing)
    else:
        require_kernels("q", q, k, v, entry_bias)
        if not isinstance(blocks, BlockLists):
            blocks = _sorted(blocks, *sizes, call.sequences, call.qkv()[0].shape[1])
        is_trained = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (q, k, v, entry_bias)
        )
        listed = list_call(call, blocks, listing, is_trained)
        out, lse = (GATHER if _is_gathered(blocks, listing) else ATTEND_LISTS)(listed)
    if sinks is not None:
        out, lse = with_sinks(out, lse, sinks, layout)
    return (out, lse) if return_lse else out


def prepare_blocks(
    blocks: Tensor | BlockMask,
    *,
    block_size: int | None = None,
    query_block_size: int | None = None,
    batch: int | None = None,
    heads: int | None = None,
) -> BlockLists:
    """Sort and transpose block lists once, for many calls of :func:`block_sparse_attention`.

    A ``BlockMask`` has its ``mask_mod`` evaluated now, on its partial blocks. That waits for the
    device, so a CUDA graph needs one that is prepared. Prepare again if the lists change, or a
    tensor that ``mask_mod`` reads.

    Args:
        blocks: This and the two sizes are as in that call.
        batch: The batch size, for a ``BlockMask`` that has one row and a ``mask_mod`` that reads b.
        heads: The query heads, for one that has one head and a ``mask_mod`` that reads h.
    """
    if isinstance(blocks, BlockLists):
        raise TypeError("blocks are prepared already")
    lists = _sorted(blocks, *checked_sizes(blocks, block_size, query_block_size), batch, heads)
    return lists._replace(transposed=transpose(lists))


def _sorted(
    blocks: Any, block_size: int, query_block_size: int, batch: int | None, heads: int | None
) -> BlockLists:
    if isinstance(blocks, BlockMask):
        return from_block_mask(blocks, batch, heads)
    is_short = blocks.dtype != torch.bool and blocks.shape[3] <= SHORT_LIST
    if is_short and chosen.name != "torch" and has_kernels(blocks.device):
        rising, order, counts = SORT(SortCall(blocks))
        return BlockLists(blocks, block_size, query_block_size, rising, counts, order)
    return sort_lists(blocks, block_size, query_block_size)


def _with_wrong_values_marked(call: AttentionCall, listing: Listing) -> AttentionCall:
    """Turn what only this call finds wrong into a wrong length or offset, and so into NaN."""
    if call.q_offsets is not None and call.k_offsets is not None:
        is_long = (call.q_offsets.diff() > call.longest_q) | (
            call.k_offsets.diff() > call.longest_k
        )
        return call._replace(q_offsets=call.q_offsets.masked_fill(F.pad(is_long, (1, 0)), -1))
    if (own := listing.block_lengths) is not None:
        lengths = (
            own.new_full((call.sequences,), call.longest_k)
            if call.lengths is None
            else call.lengths
        )
        return call._replace(
            lengths=lengths.masked_fill(((own < 0) | (own > listing.block_size)).any(), -1)
        )
    return call


def _is_gathered(lists: BlockLists, listing: Listing) -> bool:
    return lists.are_small or listing.entry_bias is not None


def list_call(
    dense: AttentionCall, lists: BlockLists, listing: Listing, is_trained: bool
) -> ListCall:
    """The operator's call. It has the transposed lists if either pass will read them."""
    q, k, v = dense.qkv()
    if len(lists.blocks) not in (1, len(q)) or lists.blocks.shape[1] not in (
        1,
        k.shape[1],
        q.shape[1],
    ):
        raise ValueError(
            f"blocks were prepared for other batch rows or heads than q's {list(q.shape[:2])}"
        )
    bias, sizes = listing.entry_bias, (lists.block_size, lists.query_block_size)
    bias = None if bias is None else in_sorted_order(bias, lists, len(q))
    is_gathered = _is_gathered(lists, listing)
    if is_gathered and dense.backend == "hopper":
        raise ValueError("the hopper back end needs query blocks of 32 or more, and no entry_bias")
    longest = min(dense.longest_q, q.shape[2]), min(dense.longest_k, k.shape[2])
    if lists.bits is None:
        sizes = fitted_block_size(sizes[0], longest[1]), fitted_block_size(sizes[1], longest[0])
    assert dense.k is not None and dense.v is not None
    call = ListCall(
        dense.q, dense.k, dense.v, bias, lists.blocks, lists.counts, lists.masks, lists.bits,
        listing.block_lengths if longest[1] else None, dense.q_offsets, dense.k_offsets,
        dense.starts, dense.lengths, dense.layout, *sizes, dense.right == 0, dense.scale,
        dense.softcap, *longest, dense.deterministic, dense.backend,
    )  # fmt: skip
    if is_trained or (is_gathered and goes_by_key(call)):
        transposed = lists.transposed or transpose(lists)
        call = call._replace(
            key_blocks=transposed.key_blocks, query_blocks=transposed.query_blocks,
            entries=transposed.entries, key_masks=transposed.masks,
            bounds=bounds_of(transposed, triton.cdiv(call.longest_k, call.block_size)),
        )  # fmt: skip
    return call
