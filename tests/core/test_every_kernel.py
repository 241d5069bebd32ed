"""Launches every kernel, at sizes that compute-sanitizer can take. `make sanitize` runs this."""

from unittest import mock

import torch

import sparse_attn as sa
from sparse_attn.runtime import launch
from sparse_attn.runtime.device import describe
from sparse_attn.runtime.plans import Plan
from tests.core.calls import CALLS, TRAINED, block_lists, both_ways
from tools.settings import settings


def serving_and_fixed_bits(device):
    """A cache's step, top-k of a long row, and Hopper's ordered adds to dQ."""
    q, k, v = sa.testing.random_qkv((1, 300, 2, 64), device=device)
    cache = sa.SparseCache(1, 300, 2, 64, block_size=16, dtype=q.dtype, device=device)
    cache.append(k[:, 1:], v[:, 1:])
    stepped = cache.step(q[:, 0], k[:, 0], v[:, 0])
    listed = sa.top_blocks(k.view(1, 1, -1)[..., :9000], 9000 * 64 + 0 * cache.lengths, 0.1).blocks
    out = sa.attention(q.requires_grad_(), k, v, causal=True, deterministic=True)
    return [stepped, listed, *torch.autograd.grad(out, q, v)]


def test_the_calls_reach_every_kernel(device):
    with (
        mock.patch.object(Plan, "launch", Plan.launch_tensors),  # each buffer is its own allocation
        mock.patch.object(launch, "run", wraps=launch.run) as run,
    ):
        results = [x for call, make in CALLS.items() for x in both_ways(call, make(device))]
        results += serving_and_fixed_bits(device)
        if device == "cuda":  # on Hopper, blocks of 64 and long groups have programs of their own
            q, k, v, *others = CALLS[block_lists](device)
            with mock.patch("sparse_attn.tiled.hopper.groups.L2_BUDGET", 0):
                results += both_ways(block_lists, (q, k[:, :, :1], v[:, :, :1], *others, 64))
        with sa.backend("triton"):
            for call in TRAINED if device == "cuda" else []:
                results += both_ways(call, CALLS[call](device))
    assert all(x.isfinite().all() for x in results)
    launched = {x.kernel.__name__ for call in run.call_args_list for x in call.args[0]}
    assert launched == {kernel for kernel, _ in settings(describe(torch.device(device, 0)))}
