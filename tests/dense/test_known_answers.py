import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import random_qkv


def positions(device, queries, keys, batch=1):
    """q = 0 and V[j] = j, so the output is the mean of the keys that are seen."""
    v = torch.arange(keys, device=device).half()[None, :, None, None].repeat(batch, 1, 1, 64)
    return v.new_zeros(batch, queries, 1, 64), torch.ones_like(v), v


@pytest.mark.parametrize(
    ("options", "means"),
    [
        (dict(), [2.5, 2.5, 2.5]),
        (dict(causal=True), [1.5, 2, 2.5]),
        (dict(window=(1, 0)), [2.5, 3.5, 4.5]),
        (dict(window=(0, -1)), [4, 4.5, 5]),
        (dict(window=(-1, 1)), [2, 2.5, 2.5]),
        (dict(window=(2, 2**40), causal=True), [2, 3, 4]),
        (dict(lengths=[4], causal=True), [0.5, 1, 1.5]),
        (dict(starts=[4], causal=True), [0, 4, 4.5]),
        (dict(starts=[1], lengths=[5], window=(0, 0)), [2, 3, 4]),
        (dict(starts=[6], lengths=[2]), [0, 0, 0]),
    ],
    ids=str,
)
def test_mean_position(device, each_backend, options, means):
    tables = {key: torch.tensor(x, device=device) for key, x in options.items() if type(x) is list}
    out = sa.attention(*positions(device, 3, 6), **options | tables)
    assert out[0, :, 0, 0].tolist() == means


def test_queries_that_see_no_key(device, each_backend):
    q, k, _ = random_qkv((1, 5, 1, 64), (1, 2, 1, 64), device=device)
    out, lse = sa.attention(q.requires_grad_(), k, torch.ones_like(k), causal=True, return_lse=True)
    assert out[0, :, 0, 0].tolist() == [0, 0, 0, 1, 1]
    assert lse[0, :3, 0].tolist() == [-math.inf] * 3
    (out.sum() + lse.sum()).backward()
    assert (q.grad[0, :3] == 0).all()
    assert q.grad.isfinite().all()


def test_a_query_with_no_keys_may_hold_nan(device, each_backend):
    q, k, v = random_qkv((1, 8, 1, 64), device=device)
    q[:, :3] = math.nan
    grad_out, leaves = q.clone(), [x.requires_grad_() for x in (q, k, v)]
    out = sa.attention(*leaves, causal=True, softcap=30, starts=torch.tensor([3], device=device))
    for x in (out, *torch.autograd.grad(out, leaves, grad_out)):
        assert (x[:, :3] == 0).all()
        assert x.isfinite().all()


def test_a_saturated_softcap_gives_the_mean(device, each_backend):
    _, k, v = positions(device, 8, 8)
    assert (sa.attention(100 * k, 100 * k, v, softcap=30) == 3.5).all()


def test_softcap_comes_before_the_bias(device, kernel_and_reference):
    _, k, v = positions(device, 2, 2)
    bias = torch.tensor([0, math.log(3)], device=device)
    assert (sa.attention(100 * k, 100 * k, v, softcap=30, bias=bias) == 0.75).all()


def test_alibi_counts_from_the_last_key(device, kernel_and_reference):
    slopes = torch.tensor([math.log(2)], device=device)
    _, lse = sa.attention(*positions(device, 2, 3), alibi_slopes=slopes, return_lse=True)
    assert lse.exp().flatten().tolist() == pytest.approx([1 / 2 + 1 + 1 / 2, 1 / 4 + 1 / 2 + 1])


@pytest.mark.parametrize("offsets", [[0, 4, 10], [0, 0, 4, 4], [0]], ids=str)
def test_rows_after_the_last_sequence(device, each_backend, offsets):
    outside = [row for row in range(12) if not offsets[0] <= row < offsets[-1]]
    qkv = random_qkv((12, 2, 64), device=device)
    for x in qkv:
        x[outside] = math.nan
        x.requires_grad_()
    cu = torch.tensor(offsets, device=device)
    packing = dict(cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=6, max_seqlen_k=6)
    out, lse = sa.attention(*qkv, layout="thd", **packing, return_lse=True)
    assert (lse[outside] == -math.inf).all()
    for x in (out, *torch.autograd.grad(out.sum(), qkv)):
        assert (x[outside] == 0).all()
        assert x.isfinite().all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(device, each_backend, batch, queries, keys):
    qkv = random_qkv((batch, queries, 2, 64), (batch, keys, 1, 64), device=device)
    out, lse = sa.attention(*[x.requires_grad_() for x in qkv], return_lse=True)
    assert out.shape == qkv[0].shape
    assert (lse == -math.inf).all()
    assert all((x == 0).all() for x in (out, *torch.autograd.grad(out.sum(), qkv)))


@pytest.mark.gpu
def test_batch_past_a_second_grid_axis(device):
    q, k, v = random_qkv((65_536, 1, 1, 16), device=device)
    out = sa.attention(q, k, v.requires_grad_())
    assert torch.equal(out, v)
    assert torch.equal(torch.autograd.grad(out, v, k)[0], k)


def test_packed_tokens_with_no_sequence_at_all(device, kernel_and_reference):
    q, k, v = random_qkv((5, 2, 16), device=device)
    none = torch.zeros(1, dtype=torch.int32, device=device)
    packing = dict(cu_seqlens_q=none, cu_seqlens_k=none, max_seqlen_q=5, max_seqlen_k=5)
    assert not sa.attention(q, k, v, layout="thd", alibi_slopes=q[0, :, 0], **packing).any()
