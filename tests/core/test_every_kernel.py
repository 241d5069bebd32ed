"""Launches every kernel, at sizes that compute-sanitizer can take. `make sanitize` runs this."""

from unittest import mock

import torch

import sparse_attn as sa
from sparse_attn.runtime import launch
from sparse_attn.runtime.device import describe
from sparse_attn.runtime.plans import Plan
from tests.core.calls import CALLS, TRAINED, block_lists, both_ways
from tools.settings import settings


def test_the_calls_reach_every_kernel(device):
    with (
        mock.patch.object(Plan, "launch", Plan.launch_tensors),  # each buffer is its own allocation
        mock.patch.object(launch, "run", wraps=launch.run) as run,
    ):
        results = [x for call, make in CALLS.items() for x in both_ways(call, make(device))]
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
