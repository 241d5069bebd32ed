"""Small calls that between them reach every public operation, operator and kernel.

`CALLS` maps each to the maker of its arguments, whose `extra` tokens change the shapes.
"""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import random_blocks, random_qkv

GEOMETRY = dict(canvas=(2, 8, 12), tile=(2, 8, 8))


def decoding(device, seed=0, extra=0):
    lengths = torch.tensor([200 + extra, 63 + 50 * seed], device=device)
    qkv = random_qkv((2, 4, 64), (2, 200 + extra, 2, 64), device=device, seed=seed)
    return *qkv, lengths, random_blocks(lengths, 2, 9 + extra // 10, 16, seed=seed)


def decode(q, k, v, lengths, blocks):
    return sa.decode(q, k, v, lengths, blocks, block_size=16, scale=0.2, num_splits=2)


def uneven(q, k, v, lengths, blocks):
    return sa.decode(q, k.repeat(1, 6, 1, 1), v.repeat(1, 6, 1, 1), 6 * lengths)


def topk(q, k, v, lengths, blocks):
    return sa.compat.topk_sparse_attention_decode(
        q, k, v, blocks.transpose(0, 1), q.transpose(0, 1), 16, lengths
    )


def drafted(q, k, v, lengths, blocks):
    k, v = [x.to(torch.float8_e4m3fn).view(-1, 10, 2, 64) for x in (k, v)]
    pages = torch.arange(len(k), device=q.device).view(2, -1)
    return sa.decode(
        q[:, None].expand(-1, 2, -1, -1), k, v, lengths, blocks, block_size=16, page_table=pages,
        k_scale=0.5, window=(150, 0), sinks=q[0, :, 0],
    )  # fmt: skip


def selected(q, k, v, lengths, blocks):
    summaries = sa.summarize_blocks(k, lengths, block_size=16, method="pooled")
    blocks, counts, bias = sa.select_blocks(q, summaries, lengths, 6, bias_strength=1.0)
    return sa.decode(q, k, v, lengths, blocks, block_size=16, block_counts=counts, block_bias=bias)


def bounded(q, k, v, lengths, blocks):
    summaries = sa.summarize_blocks(k.detach(), lengths - 1, block_size=16)
    sa.update_summaries(summaries, k, lengths)
    scores = sa.score_blocks(q, summaries, lengths)
    blocks = sa.top_blocks(scores, lengths, 5, block_size=16).blocks
    return sa.decode(q, k, v, lengths, blocks, block_size=16)


def kvcache(q, k, v, lengths, blocks):
    caches, angles = (k.detach().clone(), v.detach().clone()), k[0, :, 0, :8]
    return sa.flash_attn.flash_attn_with_kvcache(
        q[:, None], *caches, k[:, :1], v[:, :1], angles.cos(), angles.sin(), lengths - 1
    )


def paged(q, k, v, lengths, blocks):
    caches, rows = (k.detach().clone(), v.detach().clone()), torch.arange(2, device=q.device)
    return sa.flash_attn.flash_attn_with_kvcache(
        q[:, None], *caches, k[:, :1], v[:, :1], cache_seqlens=lengths - 1, cache_batch_idx=1 - rows
    )


def video(device, seed=0, extra=0):
    windows = torch.tensor([[1, 1, 1 + seed], [1, 1, 2 - seed]], device=device)
    lengths = torch.tensor([2 + seed], device=device)
    return *random_qkv((1, 197 + extra, 2, 64), device=device, seed=seed), windows, lengths


def tiles(q, k, v, windows, lengths):
    return sa.sliding_tile_attention(
        q, k, v, **GEOMETRY, window_tiles=windows, text_lengths=lengths
    )


def listed_tiles(q, k, v, *_):
    q, k, v = [sa.to_tiles(x, **GEOMETRY) for x in (q, k, v)]
    windows = [(1, 1, 1), (1, 1, 2)]
    out = sa.sliding_tile_attention(q, k, v, **GEOMETRY, window_tiles=windows, order="tile")
    return sa.from_tiles(out, **GEOMETRY)


def merge(q, *_):
    return sa.merge_states(q, q[..., 0].float())[0]


def dense(q, k, v, windows, lengths):
    return sa.attention(q, k, v, causal=True, starts=lengths, softcap=9.0)


def varlen(q, k, v, windows, lengths):
    cu = torch.cat([0 * lengths, lengths, 0 * lengths + q.shape[1]])
    return sa.flash_attn.flash_attn_varlen_qkvpacked_func(
        q[0, :, None].repeat(1, 3, 1, 1), cu, cu[2]
    )


def biased(q, k, v, *_):
    return sa.attention(q, k, v, bias=k[0, :, 0, 0], deterministic=True)


def block_lists(q, k, v, windows, lengths, size=128):
    rows = (q.shape[1] + size - 1) // size
    lists = (windows - 1)[None, :, None].expand(-1, -1, rows, -1)
    return sa.block_sparse_attention(q, k, v, lists, block_size=size, causal=True, starts=lengths)


def chosen_prefill(q, k, v, *_):
    mask = sa.select_prefill_blocks(q, k, threshold=1.0, first=0, recent=0, dense_last=0)
    return sa.block_sparse_attention(q, k, v, mask, causal=True)


def routed(q, k, v, *_):
    q, k, v = [x[:, -9:, :1] for x in (q, k, v)]
    return sa.topk_attention(q, k, v, block_size=2, budget=3, recent=1, bias_strength=1.0)


def token_lists(q, k, v, windows, lengths):
    lists, bias = windows[None, None], q[:, :2, :, :3].float()
    q, k, v = q[:, :2].repeat(1, 1, 8, 1), k[:, :, :1], v[:, :, :1]
    options = dict(block_size=16, query_block_size=1, deterministic=True)
    return sa.block_sparse_attention(q, k, v, lists, entry_bias=bias.repeat(1, 8, 1, 1), **options)


CALLS = dict.fromkeys(
    [decode, uneven, topk, merge, drafted, selected, bounded, kvcache, paged], decoding
)
LISTED = [block_lists, chosen_prefill, routed, token_lists]  # PyTorch prepares their lists
TRAINED = [tiles, listed_tiles, dense, varlen, biased, *LISTED]
CALLS |= dict.fromkeys(TRAINED, video)
every_call = pytest.mark.parametrize("call", CALLS)


def both_ways(call, args):
    """The output, and the gradients of q, k and v if the call has any."""
    if call not in TRAINED:
        return [call(*args)]
    leaves = [x.detach().requires_grad_() for x in args[:3]]
    out = call(*leaves, *args[3:])
    grads = torch.autograd.grad(out, leaves, out.detach(), materialize_grads=True)
    return [out.detach(), *grads]
