import functools
import math

import pytest
import torch
import triton
import triton.language as tl

import sparse_attn as sa
from sparse_attn.core.numerics import INTERPRETED, dot, round_to
from sparse_attn.testing import random_qkv


@triton.jit
def _round(x, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out + lanes, round_to(tl.load(x + lanes), out.dtype.element_ty))


def test_rounds_as_pytorch_does(device, dtype):
    x = torch.randn(1024, device=device)
    x[:7] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, 0, math.inf, -math.inf, math.nan])
    out = torch.empty_like(x, dtype=dtype)
    _round[(1,)](x, out, 1024)
    torch.testing.assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@triton.jit
def both_products(a, b, out):
    cells = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    x, y = tl.load(a + cells), tl.load(b + cells)
    tl.store(out + cells, dot(x, y.T) - dot(y, x.T).T)


@pytest.mark.skipif(not INTERPRETED, reason="the fault is the CPU's matrix library's")
def test_a_product_has_the_same_bits_either_way_round():
    a, b, out = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    both_products[(1,)](a, b, out)
    assert not out.any()


def decode_each_token(q, k, v, **options):
    lengths = torch.ones(q.shape[1], dtype=torch.int32, device=q.device)
    return sa.decode(q[0], k.transpose(0, 1), v.transpose(0, 1), lengths, **options)


OWN_KEY_ONLY = {
    "dense": functools.partial(sa.attention, window=(0, 0)),
    "tiles": functools.partial(
        sa.sliding_tile_attention, canvas=(1, 1, 512), tile=(1, 1, 1), window_tiles=(1, 1, 1)
    ),
    "decode": decode_each_token,
}


@pytest.mark.gpu
@pytest.mark.parametrize("attend", OWN_KEY_ONLY.values(), ids=OWN_KEY_ONLY)
def test_a_long_fp32_product_does_not_drift(attend):
    """A lone key's lse is its logit. One chain of 256 additions would be off by over two steps."""
    q, k, v = random_qkv((1, 512, 1, 256), value_size=16, dtype=torch.float32, device="cuda")
    exact = (q.double() * k).sum(3).flatten() / 16
    errors = attend(q, k, v, return_lse=True)[1].flatten() - exact
    assert errors.norm() < 1.5 * torch.finfo(torch.float32).eps * exact.norm()
