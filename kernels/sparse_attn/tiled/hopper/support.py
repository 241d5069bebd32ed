"""Which calls the Hopper pipeline can take. Importing this module does not import Gluon."""

import functools
import warnings
from collections.abc import Sequence

import torch
import triton

from sparse_attn.core.tma import is_addressable
from sparse_attn.runtime.device import Device, release

QUERIES = 128  # for one program: 64 for each of two warpgroups
KEYS = 128  # for one step
BACKWARD_QUERIES = 64  # for one step of the backward kernel, whose programs own KEYS keys
HEAD_SIZES = (64, 128)
TRITON_RELEASES = (3, 6), (3, 7), (3, 8), (3, 9)  # Gluon is experimental: see `releases`
# A multiprocessor has 512 registers for each thread of a warpgroup. The producer gives most of
# its third to the consumers.
OPTIONS = {"num_warps": 4, "maxnreg": 168}


def has_pipeline(device: Device) -> bool:
    return device.is_hopper and release(triton.__version__) in TRITON_RELEASES


def takes(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, device: Device, backend: str,
    lacking: list[str], is_faster: bool,
) -> bool:  # fmt: skip
    """Whether the pipeline gets a call. `lacking` is what the pattern needs and the call lacks."""
    if backend == "triton":
        return False
    needs = lacking[0] if lacking else obstacle(q, k, v, device)
    if needs and backend == "hopper":
        raise ValueError(f"the hopper back end needs {needs}")
    return not needs and (is_faster or backend == "hopper")


def backward_backend(backend: str, deterministic: bool) -> str:
    """The fused backward kernel adds to dQ in no fixed order, so fixed bits need the portable ones.

    PyTorch's switch asks for them too, unless it only warns and "hopper" was forced.
    """
    is_on = torch.are_deterministic_algorithms_enabled()
    is_excused = backend == "hopper" and torch.is_deterministic_algorithms_warn_only_enabled()
    return "triton" if deterministic or (is_on and not is_excused) else backend


def takes_backward(
    tensors: Sequence[torch.Tensor], device: Device, backend: str, is_faster: bool
) -> bool:
    """Whether the fused kernel can take q, k, v and dO. The portable ones take what it cannot."""
    q, k, v, grad_out = tensors
    if backend == "triton" or not (is_faster or backend == "hopper") or obstacle(q, k, v, device):
        return False
    return k.shape[3] == v.shape[3] and is_addressable(grad_out)


def obstacle(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, device: Device) -> str | None:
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
