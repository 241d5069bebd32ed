"""Which calls the Hopper pipeline can take. Importing this module does not import Gluon."""

import functools
import warnings

import torch
import triton
from torch import Tensor

from sparse_attn.core.tma import is_addressable
from sparse_attn.runtime.device import Device, release
from sparse_attn.tiled.attention import Attention

ROWS = 64  # of one consumer warpgroup: queries, or in the backward kernel keys
QUERIES = 2 * ROWS  # for a program with two of those
HEAD_SIZES = (64, 128)
TRITON_RELEASES = (3, 6), (3, 7), (3, 8), (3, 9)  # Gluon is experimental: see `releases`


def has_pipeline(device: Device) -> bool:
    return device.is_hopper and release(triton.__version__) in TRITON_RELEASES


def takes_forward(attention: Attention, device: Device, backend: str) -> bool:
    """Whether the pipeline gets a call. If it was forced and cannot take it, this raises."""
    if backend == "triton" or not attention.k.shape[2]:
        return False
    needs = _lacking(attention) or obstacle(*attention[:3], device)
    if needs and backend == "hopper":
        raise ValueError(f"the hopper back end needs {needs}")
    return not needs and (backend == "hopper" or not attention.is_short)


def takes_backward(
    attention: Attention, grad_out: Tensor, device: Device, backend: str, deterministic: bool
) -> bool:
    """Whether the fused kernel gets a call. The portable ones take what it cannot."""
    q, k, v = attention[:3]
    if backend == "triton" or (attention.is_short and backend != "hopper") or not k.shape[2]:
        return False
    if deterministic and not attention.has_leaders:
        return False
    if attention.score_mod().common.inner is not None or _lacking(attention):
        return False
    return not obstacle(q, k, v, device) and k.shape[3] == v.shape[3] and is_addressable(grad_out)


def _lacking(attention: Attention) -> str | None:
    extras = {
        "bias": attention.bias,
        "alibi_slopes": attention.slopes,
        "dropout": attention.dropout,
    }
    needs = [f"a call with no {name}" for name, x in extras.items() if x is not None]
    return needs[0] if needs else attention.hopper_needs


def wants_fixed_bits(backend: str, deterministic: bool) -> bool:
    """PyTorch's switch asks for them too, unless it only warns and "hopper" was forced.

    `testing` sets it so, to fill new memory with NaN, and must still reach the unordered adds.
    """
    is_on = torch.are_deterministic_algorithms_enabled()
    is_excused = backend == "hopper" and torch.is_deterministic_algorithms_warn_only_enabled()
    return deterministic or (is_on and not is_excused)


def obstacle(q: Tensor, k: Tensor, v: Tensor, device: Device) -> str | None:
    """What the pipeline needs and these [batch, head, token, channel] tensors lack, if anything."""
    if not device.is_hopper:
        return "a Hopper GPU (sm_90), without TRITON_INTERPRET"
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"q in fp16 or bf16, got {q.dtype}"
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.shape[3] not in HEAD_SIZES:
            return f"{name} with a head size in {HEAD_SIZES}, got {x.shape[3]}"
        if not is_addressable(x):
            return (
                f"{name} with a contiguous last axis, and an address and strides that are "
                f"multiples of 16 bytes, got offset {x.storage_offset()} and strides {x.stride()}"
            )
    return _triton_obstacle(triton.__version__)


@functools.cache  # so that it warns once
def _triton_obstacle(version: str) -> str | None:
    if release(version) in TRITON_RELEASES:
        return None
    oldest, *_, newest = (f"{major}.{minor}" for major, minor in TRITON_RELEASES)
    needs = f"Triton {oldest} to {newest}, got {version}"
    warnings.warn(f"the Hopper pipeline needs {needs}: using the portable kernel", stacklevel=2)
    return needs
