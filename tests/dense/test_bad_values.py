"""A length or an offset out of range gives NaN, forward and backward. Other rows are right."""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import random_qkv

pytestmark = pytest.mark.usefixtures("each_backend")


def both_ways(qkv, **options):
    leaves = [x.detach().requires_grad_() for x in qkv]
    out, lse = sa.attention(*leaves, causal=True, deterministic=True, return_lse=True, **options)
    return out, lse, *torch.autograd.grad(out.sum(), leaves)


@pytest.mark.parametrize("name", ["lengths", "starts"])
@pytest.mark.parametrize("wrong", [-1, 7, 2**32 + 3])
def test_a_padded_row(device, each_backend, name, wrong):
    qkv = random_qkv((2, 6, 2, 64), (2, 6, 1, 64), device=device)
    found, expected = (
        both_ways(qkv, **{name: torch.tensor([n, 3]).to(device)}) for n in (wrong, 3)
    )
    spoiled = found[:2] if each_backend == "torch" else found  # which masks a hidden key's gradient
    assert all(x[0].isnan().all() for x in spoiled)
    assert all(torch.equal(a[1], b[1]) for a, b in zip(found, expected))


@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    ("offsets", "right"),
    [([2, 4, 7, 12], 0), ([-1, 4, 7, 12], 0), ([0, 4, 3, 12], 4), ([0, 4, 7, 13], 7)],
    ids=["no leading 0", "negative", "falling", "past the end"],
)
def test_packed_rows_from_the_first_wrong_sequence(device, side, offsets, right):
    qkv, good = random_qkv((12, 2, 64), device=device), torch.tensor([0, 4, 7, 12], device=device)
    packing = dict(
        layout="thd", cu_seqlens_q=good, cu_seqlens_k=good, max_seqlen_q=5, max_seqlen_k=5
    )
    found = both_ways(qkv, **packing | {side: torch.tensor(offsets, device=device)})
    assert all(x[right:].isnan().all() for x in found[:2])
    assert all(torch.equal(a[:right], b[:right]) for a, b in zip(found, both_ways(qkv, **packing)))


@pytest.mark.parametrize("ends", [[7, 12], [12]], ids=str)
def test_a_cumulative_sum_with_no_leading_zero(device, ends):
    qkv, cu = random_qkv((12, 2, 64), device=device), torch.tensor(ends, device=device)
    packing = dict(cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=12, max_seqlen_k=12)
    assert sa.attention(*qkv, layout="thd", **packing).isnan().all()
