"""The launcher gives compiled kernels the addresses of the views that the interpreter gets."""

from unittest import mock

import pytest
import torch
import triton

from sparse_attn.runtime import plans
from sparse_attn.runtime.launch import Launch, map_leaves
from sparse_attn.runtime.launcher import Launcher
from sparse_attn.runtime.plans import Plan
from sparse_attn.runtime.slots import is_descriptor
from tests.core.calls import CALLS, both_ways, routed, token_lists
from tools.targets import TARGETS


def as_numbers(x):
    if is_descriptor(x):
        return x.base.data_ptr(), x.shape, x.strides
    return x.data_ptr() if isinstance(x, torch.Tensor) else x


def received(plan, tensors):
    """What stand-ins for compiled kernels are called with, and the workspace."""
    calls, workspaces, empty = [], [], torch.empty

    kernel = mock.MagicMock()
    kernel.run = lambda *args: calls.append(map_leaves(as_numbers, args[9:]))
    kernel.__getitem__.return_value = lambda *args, stream: kernel.run(*9 * [None], *args)

    def keep(*args, **options):
        workspaces.append(empty(*args, **options))
        return workspaces[-1]

    with (
        mock.patch.object(Launch, "compile", lambda _: kernel),
        mock.patch.object(triton.runtime, "driver"),
        mock.patch.object(torch.cuda, "current_device", lambda: plan.device.index),
        mock.patch.object(torch.cuda, "set_device"),
        mock.patch.object(torch, "empty", keep),
    ):
        launcher = Launcher(plan.launches, plan.slots, len(tensors), plan.device)
        launcher.run([x.data_ptr() for x in tensors])
    return calls, launcher, workspaces


# No kernel runs here, and `routed` would index a tensor by lists that were never written.
@pytest.mark.parametrize("call", [call for call in CALLS if call is not routed])
def test_addresses_are_those_of_the_views(device, call, fresh_plans, monkeypatch):
    if call is token_lists:  # whose bias is gathered by the sort's results, so PyTorch must sort
        monkeypatch.setattr("sparse_attn.ops.block_sparse.SHORT_LIST", 0)

    compared = []

    def compare(plan, tensors, addresses):
        calls, launcher, workspaces = received(plan, tensors)
        starts = [start for _, start in launcher.origins[len(tensors) :]]
        ends = [start + x.nbytes for start, x in zip(starts, plan.scratch)]
        assert all(
            end <= start for end, start in zip(ends, [*starts[1:], launcher.workspace_bytes])
        )
        scratch = [workspaces[0][start:] if workspaces else tensors[0] for start in starts]
        expected = [plan.slots.bind(x, tensors + scratch).args for x in plan.launches]
        for found, args in zip(calls, expected, strict=True):
            assert found == map_leaves(as_numbers, args)
        compared.extend(calls)

    monkeypatch.setattr(plans, "describe", lambda _: TARGETS["sm_100"].device)  # which has TMA
    monkeypatch.setattr(Plan, "launch", compare)
    both_ways(call, CALLS[call](device))
    assert compared
