"""Each operator's schema, fake kernel and autograd formula agree with what it does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sparse_attn as sa
from sparse_attn.runtime.checks import FP8
from tests.core.calls import CALLS, both_ways

NAMES = torch._C._dispatch_get_all_op_names()  # the book's strided example may be among them
OPERATORS = [x for x in NAMES if x.startswith("sparse_attn::") and "strided" not in x]
TRAINED = "sparse_attn::attention", "sparse_attn::sliding_tile_attention"


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each operator's last call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        has_fp8 = any(getattr(x, "dtype", None) == FP8 for x in tree_leaves(args))
        if op.name() in OPERATORS and not has_fp8:  # opcheck cannot compare fp8 tensors
            self.calls[op.name()] = op, tree_map_only(torch.Tensor, torch.clone, args)
        return op(*args, **kwargs or {})


@pytest.fixture(scope="module")
def recorded():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with Recorder() as recorder, sa.backend("triton"):  # whose gradients repeat their bits
        for call, arguments in CALLS.items():
            both_ways(call, arguments(device))
    return recorder.calls


@pytest.mark.parametrize("name", sorted(set(OPERATORS) - {"sparse_attn::no_backward"}))
def test_opcheck(recorded, name):
    def leaf(x):
        return x.detach().requires_grad_(name in TRAINED and x.is_floating_point())

    op, args = recorded[name]
    found = torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, args))
    assert set(found.values()) == {"SUCCESS"}
