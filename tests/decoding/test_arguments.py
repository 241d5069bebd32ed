import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.core.block_lists import NO_CHOICE


@pytest.fixture
def good(device):
    q, k, v = sa.testing.random_qkv((2, 4, 32), (2, 40, 2, 32), device=device)
    lengths = torch.tensor([40, 20], device=device)
    blocks = torch.tensor([[[0, -1, -1, 9, 9]] * 2] * 2, device=device)
    bias = torch.tensor([0, math.nan], device=device).repeat(2, 4, 1)  # block 1 is past the end
    return dict(q=q, k=k, v=v, lengths=lengths, blocks=blocks, starts=0 * lengths, block_bias=bias)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q.new_zeros(2, 5, 32), ValueError, "Hq=5 and Hk=2"),
        ("q", lambda q: q.new_zeros(2, 32), ValueError, r"q must .* got \[2, 32\]"),
        ("q", torch.Tensor.double, TypeError, "q must have dtype .* got torch.float64"),
        ("k", torch.Tensor.float, TypeError, "k must have dtype torch.float16 or .*float32"),
        ("k", lambda k: k[..., :16], ValueError, r"k must have shape \[B=2, S, Hk, D=32\]"),
        ("k", lambda k: k.to("meta"), ValueError, "k must be on .* got meta"),
        ("v", lambda v: v[:, :30], ValueError, "v must have shape .*S=40"),
        ("v", lambda v: v.new_zeros(2, 40, 2, 257), ValueError, "v .* from 1 to 256, got 257"),
        ("lengths", torch.Tensor.tolist, TypeError, "lengths must be a torch.Tensor, got list"),
        ("lengths", torch.Tensor.float, TypeError, "lengths must have dtype torch.int32 or"),
        ("starts", lambda starts: starts[:1], ValueError, r"starts must have shape \[B=2\]"),
        ("blocks", lambda blocks: blocks[:, :1], ValueError, "blocks must have shape .*Hk=2"),
        ("block_bias", lambda bias: bias[:, :2], ValueError, "block_bias must have shape .*Hq=4"),
        ("block_size", lambda _: 0, ValueError, "block_size must be from 1 to .* got 0"),
        ("block_size", lambda _: 16.0, TypeError, "block_size must be an int, got float"),
        ("block_size", lambda _: 2**30, ValueError, "blocks' width times block_size"),
        ("num_splits", lambda _: 0, ValueError, "num_splits must be from 1"),
        ("num_splits", lambda _: True, TypeError, "num_splits must be an int, got bool"),
        ("scale", lambda _: math.nan, ValueError, "scale must be finite, got nan"),
        ("scale", lambda _: torch.ones(()), TypeError, "scale must be a float or None"),
        ("block_counts", lambda _: torch.zeros(2), TypeError, "block_counts must have dtype"),
        ("page_table", lambda _: torch.zeros(2).int(), ValueError, r"page_table .*\[B=2, pages"),
        ("k_scale", lambda _: 2.0, ValueError, "k_scale must be None unless the cache is"),
        ("causal", lambda _: None, ValueError, "causal must be one of"),
        ("window", lambda _: 5, TypeError, r"window must be \(left, right\)"),
        ("alibi_slopes", lambda _: torch.zeros(2), ValueError, r"alibi_slopes .*\[Hq=4\]"),
        ("softcap", lambda _: 0.0, ValueError, "softcap must be positive"),
        ("sinks", lambda _: torch.zeros(2), ValueError, r"sinks must have shape \[Hq=4\]"),
        ("return_lse", lambda _: "yes", ValueError, "return_lse must be one of"),
    ],
)
def test_bad_arguments(good, name, change, error, message):
    with pytest.raises(error, match=message):
        sa.decode(**good | {name: change(good.get(name))})


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("lengths", 1, 41, r"lengths\[1\] must be from 0 to 40, got 41"),
        ("starts", 0, -1, r"starts\[0\] must be from 0 to 40, got -1"),
        ("blocks", (1, 0, 2), NO_CHOICE.value, r"blocks\[1, 0, 2\] must be from a selection"),
        ("block_bias", (0, 3, 0), math.inf, r"block_bias\[0, 3, 0\] must be finite or -inf"),
    ],
)
@pytest.mark.usefixtures("kernel_and_reference")
def test_values_are_checked_on_request(good, monkeypatch, name, index, value, message):
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    assert sa.decode(**good).isfinite().all()
    good[name][index] = value
    with pytest.raises(ValueError, match=message):
        sa.decode(**good)
