"""Hopper's backward programs add to dQ in a fixed order, where fixed bits are asked for."""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.testing import check_gradients, random_qkv
from tools import launches
from tools.targets import TARGETS

OFFSETS = [0, 700, 701, 701, 1500, 2100]
PACKED = dict(cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS, max_seqlen_q=799, max_seqlen_k=799)
CASES = {  # query tokens, key tokens, heads, key heads, head size, options
    "plain": (2100, 2100, 6, 6, 128, {}),
    "causal groups": (1100, 2100, 8, 2, 128, dict(causal=True)),
    "queries with no keys": (2100, 900, 4, 2, 64, dict(causal=True)),
    "a right window": (2100, 2100, 4, 2, 64, dict(window=(-1, 300))),
    "padded": (1000, 2100, 4, 2, 128, dict(causal=True, lengths=[2100, 1333], starts=[400, 1])),
    "packed": (2100, 2100, 4, 2, 128, PACKED | dict(layout="thd", causal=True)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gradients_are_right_and_repeat(device, hopper, case):
    queries, keys, heads, key_heads, size, given = case
    options = {
        name: torch.tensor(x, device=device) if isinstance(x, list) else x
        for name, x in given.items()
    } | {"deterministic": True}
    qkv = random_qkv((2, queries, heads, size), (2, keys, key_heads, size), device=device)
    if "cu_seqlens_q" in options:
        qkv = [x[0] for x in qkv]
    qkv = [x.requires_grad_() for x in qkv]
    check_gradients(sa.attention, *qkv, **options)
    out = sa.attention(*qkv, **options)
    first, *others = [torch.autograd.grad(out, qkv, qkv[0], retain_graph=True) for _ in range(30)]
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(("window", "is_fused"), [((-1, 0), True), ((99, 0), False)])
def test_a_left_window_takes_the_portable_kernels(window, is_fused):
    """Its tiles of keys start at different queries, so none can follow another."""
    options = dict(window=window, deterministic=True)
    h100 = TARGETS["sm_90"].device
    found = launches.dense_launches(h100, "fastest", torch.bfloat16, 128, **options)
    assert any(x.kernel.__name__ == "backward_hopper" for x in found) == is_fused
