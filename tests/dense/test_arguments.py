import math

import pytest
import torch

import sparse_attn as sa

CU = torch.tensor([0, 2, 5])
PACKED = dict(layout="thd", cu_seqlens_q=CU, cu_seqlens_k=CU, max_seqlen_q=3, max_seqlen_k=3)


def attend(device, options):
    shape = (5, 2, 64) if options.get("layout") == "thd" else (1, 5, 2, 64)
    given = dict(zip("qkv", sa.testing.random_qkv(shape))) | options
    on_device = {key: x.to(device) for key, x in given.items() if getattr(x, "is_cpu", False)}
    return sa.attention(**given | on_device)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(layout="sbhd"), ValueError, "layout must be one of"),
        (dict(k=torch.ones(1, 5, 2, 64, device="meta").half()), ValueError, "k must be on .* meta"),
        (dict(k=torch.ones(2, 5, 2, 64).half()), ValueError, r"k must have shape \[B=1,"),
        (dict(v=torch.ones(1, 4, 2, 64).half()), ValueError, "v must have shape .*S=5"),
        (dict(q=[1.0]), TypeError, "q must be a torch.Tensor"),
        (dict(window=3), TypeError, r"window must be \(left, right\)"),
        (dict(window=(-2, 0)), ValueError, r"window\[0\] must be from -1"),
        (dict(softcap=0.0), ValueError, "softcap must be positive or None, got 0.0"),
        (dict(dropout_p=1.0), ValueError, "dropout_p must be at least 0 and below 1, got 1.0"),
        (dict(bias=torch.ones(5, 4)), ValueError, r"bias must broadcast .* got \[5, 4\]"),
        (dict(bias=torch.ones(5, 5).bool()), TypeError, "bias must have dtype"),
        (dict(alibi_slopes=torch.ones(3)), ValueError, r"alibi_slopes must have shape \[Hq=2\]"),
        (dict(lengths=CU), ValueError, r"lengths must have shape \[B=1\]"),
        (dict(cu_seqlens_q=CU), ValueError, "cu_seqlens_q must be None with layout='bshd'"),
        (PACKED | dict(bias=torch.ones(5)), ValueError, "bias must be None with layout='thd'"),
        (PACKED | dict(max_seqlen_k=None), ValueError, "max_seqlen_k must be given"),
        (
            PACKED | dict(cu_seqlens_k=CU[:2]),
            ValueError,
            r"cu_seqlens_k must have shape \[B \+ 1=3",
        ),
    ],
)
def test_bad_arguments(device, options, error, message):
    with pytest.raises(error, match=message):
        attend(device, options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(lengths=torch.tensor([6])), r"lengths\[0\] must be from 0 to 5, got 6"),
        (dict(bias=torch.tensor([math.nan])), r"bias\[0\] must be finite or -inf"),
        (PACKED | dict(cu_seqlens_q=CU + 1), r"cu_seqlens_q\[2\] must be from 0 to 5, got 6"),
        (
            PACKED | dict(cu_seqlens_k=torch.tensor([0, 3, 2])),
            r"cu_seqlens_k\[2\] must be above the entry",
        ),
        (PACKED | dict(cu_seqlens_k=CU.clamp(min=1)), r"cu_seqlens_k\[0\] must be 0, got 1"),
        (PACKED | dict(max_seqlen_q=2), r"cu_seqlens_q\[2\] .* max_seqlen_q=2"),
    ],
)
def test_values_are_checked_on_request(device, kernel_and_reference, monkeypatch, options, message):
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        attend(device, options)


@pytest.mark.parametrize(
    "options", [dict(bias=torch.ones(5)), dict(alibi_slopes=torch.ones(2)), dict(dropout_p=0.1)]
)
def test_forcing_hopper_never_falls_back(device, options):
    with sa.backend("hopper"), pytest.raises(ValueError, match="needs a call with no"):
        attend(device, options)


def test_a_gradient_for_the_slopes_is_refused(device):
    out = attend(device, dict(alibi_slopes=torch.ones(2, requires_grad=True)))
    with pytest.raises(NotImplementedError, match="alibi_slopes has no backward pass"):
        out.sum().backward()
