"""A repeated eager call skips its checks and its plan, and must behave as if it had not."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
import triton
from torch.utils.flop_counter import FlopCounterMode

import sparse_attn as sa
from sparse_attn.core.tensors import View
from sparse_attn.decoding import repeats
from sparse_attn.runtime import replay
from sparse_attn.testing import random_blocks, random_qkv


def test_a_binder_puts_addresses_in_place_of_tensors():
    a, b = torch.empty(4), torch.empty(4)
    arguments = (View(b[:2], (1,)), None, (3, (a, b), 0.5), a, 7)
    bind = replay.binder(arguments, {a.data_ptr(): 0, b.data_ptr(): 1})
    assert bind([16, 32]) == ((32, (1,)), None, (3, (16, 32), 0.5), 16, 7)


@pytest.fixture
def known():
    if not torch.cuda.is_available() or not replay.IS_SUPPORTED:
        pytest.skip("needs a GPU, and a Triton whose launcher is known")
    repeats.known.clear()
    return repeats.known


def inputs(seed=0):
    qkv = random_qkv((2, 4, 64), (2, 4000, 2, 64), device="cuda", seed=seed)
    lengths = torch.tensor([4000 - seed, 900], device="cuda")
    return [*qkv, lengths, random_blocks(lengths, 2, 20, seed=seed)]


def same_as_the_operator(*args, **options):
    found = sa.decode(*args, **options)
    with FlopCounterMode(display=False):  # any dispatch mode sees the operator
        torch.testing.assert_close(found, sa.decode(*args, **options), rtol=0, atol=0)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("splits", [None, 1])
def test_new_tensors_of_the_same_kind(known, return_lse, splits):
    for seed, args in [(seed, inputs(seed)) for seed in range(3)]:
        options = dict(num_splits=splits, return_lse=return_lse, block_counts=args[3] // 300)
        bias = random_qkv((2, 4, 63), dtype=torch.float32, device="cuda", seed=seed)[0]
        same_as_the_operator(*args, block_bias=bias, **options)
    assert [len(each) for each in known.values()] == [1]


def test_tensors_that_were_one_may_later_differ(known):
    q, k, v, lengths, blocks = inputs()
    for values in (k, k[:], v, k[:], k):
        same_as_the_operator(q, k, values, lengths, blocks)


def test_tensors_that_only_look_alike(known):
    q, k, v, lengths, blocks = inputs()
    unaligned = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    for queries in (q, unaligned, q.transpose(0, 1).contiguous().transpose(0, 1), q):
        same_as_the_operator(queries, k, v, lengths, blocks)
    for values, listed in ((v[..., :32], blocks), (v, blocks.long()), (v, blocks[..., :9])):
        same_as_the_operator(q, k, values, lengths, listed)
    assert [len(each) for each in known.values()] == [5]


def test_every_option(known):
    q, k, v, lengths, blocks = inputs()
    k, v = (x.view(-1, 16, 2, 64).to(torch.float8_e4m3fn) for x in (k, v))
    for seed in range(2):
        sinks, slopes, scales = random_qkv((4,), dtype=torch.float32, device="cuda", seed=seed)
        same_as_the_operator(
            torch.stack([q, -q], 1), k, v, lengths, blocks, starts=lengths // 9, softcap=20.0,
            page_table=torch.randperm(500, device="cuda").view(2, -1), k_scale=scales[0],
            v_scale=0.5, window=(3000, 0), alibi_slopes=slopes.abs() / 99, sinks=sinks,
        )  # fmt: skip
    assert [len(each) for each in known.values()] == [1]


def test_errors_are_still_raised(known, monkeypatch):
    q, k, v, lengths, blocks = args = inputs()
    sa.decode(*args)
    with pytest.raises(TypeError, match="block_size must be an int"):
        sa.decode(*args, block_size=64.0)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        sa.decode(q.clone().requires_grad_(), *args[1:]).sum().backward()
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="lengths"):
        sa.decode(q, k, v, lengths + 9999, blocks)


def test_no_tensor_is_kept_alive(known):
    args = inputs()
    sa.decode(*args)
    references = [weakref.ref(x.untyped_storage()) for x in args]
    del args
    gc.collect()
    assert known and not any(each() for each in references)


def test_the_table_is_bounded(known, monkeypatch):
    monkeypatch.setattr(repeats, "MOST_KEYS", 3)
    q, k, v, lengths, _ = inputs()
    for tokens in range(3000, 3010):
        sa.decode(q, k[:, :tokens], v[:, :tokens], lengths)
        assert 1 <= len(known) <= 3


@pytest.mark.parametrize("is_set", [False, True])
def test_a_launch_hook_may_be_a_function_or_none(known, monkeypatch, is_set):
    args, seen = inputs(), []
    expected = sa.decode(*args, num_splits=1)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", seen.append if is_set else None)
    assert torch.equal(sa.decode(*args, num_splits=1), expected)
    assert len(seen) == is_set


@pytest.mark.gpu
def test_a_repeat_with_no_scratch_under_the_drivers_allocator():
    program = """
import torch, sparse_attn as sa
q, k, v = sa.testing.random_qkv((2, 4, 64), (2, 400, 2, 64), device="cuda")
lengths = torch.tensor([400, 90], device="cuda")
first, again = (sa.decode(q, k, v, lengths, num_splits=1, return_lse=True) for _ in range(2))
torch.testing.assert_close(again, first, rtol=0, atol=0)
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
