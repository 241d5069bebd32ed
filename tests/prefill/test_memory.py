"""A list for each token needs under 1 GiB of scratch, beyond buffers of the inputs' sizes."""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.bench.contest import with_peak_bytes
from sparse_attn.testing import random_qkv


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2**15, 2**18])
def test_scratch_stays_under_a_gibibyte(device, tokens):
    q = random_qkv((1, 1024, 8, 128), device=device)[0].repeat(1, tokens // 1024, 1, 1)
    qkv = [x.clone().requires_grad_() for x in (q, q[:, :, :2], q[:, :, 2:4])]
    own = torch.arange(tokens, device=device)[:, None] // 64
    lists = (own * torch.arange(16, device=device) // 15).int().expand(1, 2, -1, -1)
    options = dict(block_size=64, query_block_size=1, causal=True)
    out, forward = with_peak_bytes(lambda: sa.block_sparse_attention(*qkv, lists, **options))
    grads, backward = with_peak_bytes(lambda: torch.autograd.grad(out, qkv, q))
    assert forward - out.nbytes < 2**30
    assert backward - 3 * sum(x.nbytes for x in grads) < 2**30  # each is summed in fp32 first
