"""The Hopper backward pass with programs for each query head of a group."""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.core.tensors import view
from sparse_attn.runtime.launch import run
from sparse_attn.testing import check_gradients, random_qkv
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.hopper import groups
from tests.prefill.lists import messy_lists


def shaped(queries, keys, key_heads):
    q, k = (torch.empty(1, *x, 128, device="meta") for x in ((32, queries), (key_heads, keys)))
    return Attention(q, k, k, None, is_scattered=True)


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "parts"),
    [(65_536, 65_536, 8, 4), (65_536, 65_536, 32, 1), (1024, 1024, 8, 1), (16_384, 65_536, 8, 1)],
)
def test_only_a_long_group_whose_parts_are_small_is_divided(queries, keys, key_heads, parts):
    assert groups.count_parts(shaped(queries, keys, key_heads)) == parts
    assert groups.count_parts(shaped(queries, keys, key_heads)._replace(is_scattered=False)) == 1


@pytest.mark.parametrize("is_packed", [False, True])
def test_parts_are_added_in_fp32(device, is_packed):
    q, k, _ = random_qkv((1 if is_packed else 2, 6, 70, 64), (2, 2, 70, 64), device=device)
    grad = torch.full_like(k[: len(q)], torch.nan)
    attention = Attention(q, k, k, None, is_packed=is_packed)
    run([groups.plan_sum(attention, q, view(grad))], q.device)
    assert torch.equal(grad, q.float().unflatten(1, (2, 3)).sum(2).to(q.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize("list_heads", [2, 6])
@pytest.mark.parametrize("is_packed", [False, True])
def test_gradients_from_parts(
    device, hopper, monkeypatch, fresh_plans, is_packed, list_heads, block_size
):
    monkeypatch.setattr(groups, "L2_BUDGET", 0)
    batch, options = (2,), dict(block_size=block_size, causal=True)
    if is_packed:
        ends = torch.tensor([0, 100, 371], dtype=torch.int32, device=device)
        batch, options["layout"] = (), "thd"
        options |= dict(cu_seqlens_q=ends, cu_seqlens_k=ends, max_seqlen_q=384, max_seqlen_k=384)
    lists = messy_lists(device, (2, list_heads, 384 // block_size, 3), 384 // block_size)
    qkv = random_qkv((*batch, 384, 6, 64), (*batch, 384, 2, 64), device=device)
    check_gradients(sa.block_sparse_attention, *(x.requires_grad_() for x in qkv), lists, **options)
