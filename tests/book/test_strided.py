"""The pattern of the architecture page runs on every tiled kernel, with no change to them."""

import pytest
import torch
import triton
import triton.language as tl

import sparse_attn as sa
from examples import strided_pattern
from examples.strided import ATTEND, StridedCall
from sparse_attn.runtime.backends import chosen
from sparse_attn.runtime.device import INTERPRETED
from sparse_attn.testing import check, check_gradients, random_qkv
from sparse_attn.tiled.pattern import Pattern


def strided(q, k, v, stride):
    if chosen.name != "torch":
        return ATTEND(StridedCall(q, k, v, stride, backend=chosen.name))[0]
    blocks = torch.arange(q.shape[1], device=q.device) // 128  # the same pattern, as a mask
    behind = blocks[:, None] - blocks[None, :]
    bias = torch.where((behind >= 0) & (behind % stride == 0), 0.0, -torch.inf)
    return sa.attention(q, k, v, bias=bias)


@pytest.mark.parametrize(("tokens", "stride"), [(600, 2), (256, 1), (390, 3)])
def test_the_output_and_its_gradients(device, each_kernel, tokens, stride):
    qkv = random_qkv((1, tokens, 2, 64), (1, tokens, 1, 64), device=device)
    check(strided, *qkv, stride)
    check_gradients(strided, *[x.requires_grad_() for x in qkv], stride)


def test_the_pattern_is_under_60_lines():
    with open(strided_pattern.__file__) as source:
        assert len(source.readlines()) < 60


@pytest.mark.skipif(INTERPRETED, reason="the interpreter keeps no compiled kernels")
def test_a_changed_function_is_another_pattern():
    @triton.jit
    def begin(work, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
        return 0, 0

    functions = vars(strided_pattern.STRIDED)
    assert (
        Pattern(**functions) == strided_pattern.STRIDED != Pattern(**functions | {"begin": begin})
    )
