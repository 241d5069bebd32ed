"""The launches of attention's forward and backward pass, on the kernels that suit the call."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sparse_attn.core import tma
from sparse_attn.core.tensors import table, view
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import DoNotSpecialize, Launch
from sparse_attn.runtime.recording import empty
from sparse_attn.runtime.settings import Settings
from sparse_attn.tiled.attention import Attention
from sparse_attn.tiled.backward import BiasGradient, dkv_kernel, dq_kernel
from sparse_attn.tiled.forward import forward_kernel
from sparse_attn.tiled.gradients import Saved
from sparse_attn.tiled.hopper import support
from sparse_attn.tiled.pattern import Blocks
from sparse_attn.tiled.steps import source


class Backward(NamedTuple):
    """The backward pass's tensors, with heads before tokens."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor
    grad_q: Tensor
    grad_k: Tensor
    grad_v: Tensor
    grad_bias: Tensor | None  # which starts at 0, and is added to


def _portable(
    kernel: Any, attention: Attention, settings: Settings, inputs: Any, results: Any,
    columns: Sequence[Tensor], device: Device,
) -> Launch:  # fmt: skip
    """`columns` are the two tensors that each step loads."""
    tiling, config = attention.lay_out(Blocks(*settings[:2], kernel is dkv_kernel, False))
    descriptors: Any = None, None  # Triton cannot launch a kernel with one inside a tuple
    feeds_tensor_cores = device.uses_tma and attention.q.element_size() == 2
    if tiling.prefers_tma and feeds_tensor_cores and all(map(tma.is_addressable, columns)):
        descriptors = [TensorDescriptor(x, *tma.axes(x, tiling.column_boxes[0])) for x in columns]
    score_mod = attention.score_mod()
    args = inputs, *descriptors, results, tiling.problem, score_mod, config
    if not device.capability or (kernel is forward_kernel and score_mod.common.inner is not None):
        settings = settings._replace(registers=None)  # a softcap or ALiBi would spill under a cap
    return Launch(kernel, tiling.tiles, args, settings.options)


def plan_forward(
    attention: Attention, out: Tensor, lse: Tensor, device: Device, backend: str
) -> list[Launch]:
    """The launches that fill `out` and `lse`, which have heads before tokens."""
    q, k, v = attention[:3]
    results = view(out), table(lse)
    if support.takes_forward(attention, device, backend):
        # Imported here, because Gluon is experimental and only some Triton releases have ours.
        from sparse_attn.tiled.hopper.plan import plan_hopper_forward

        return plan_hopper_forward(attention, results, device)
    qkv, settings = (view(q), source(k), source(v)), attention.settings(device).forward
    return [_portable(forward_kernel, attention, settings, qkv, results, (k, v), device)]


def save(attention: Attention, grad_out: Tensor) -> Saved:
    """With room for three numbers a query, whose tokens are consecutive and aligned."""
    (q, k, v), (batch, heads, tokens, _) = attention[:3], attention.q.shape
    shape = 3, 1 if attention.is_packed else batch, heads, 16 * triton.cdiv(tokens, 16)
    log_sums, deltas, norms = empty(q, shape, torch.float32).expand(-1, batch, -1, -1)
    has_norms = q.dtype == torch.float32 or attention.bias is not None
    rows = view(log_sums), view(deltas), view(norms) if has_norms else None
    return Saved._make([*map(source, (q, k, v, grad_out)), *rows])


def turns(grad_bias: Tensor, key_heads: int, deterministic: bool) -> Iterable[tuple[int, int]]:
    """The (batch row, key head) that each launch of the dK/dV kernel serves; -1 is all of them.

    Rows and heads that share a bias add to its gradient in whatever order they happen to run. To
    fix that order, they take turns.
    """
    if not deterministic:
        return [(-1, -1)]
    axes = zip((len(grad_bias), key_heads), grad_bias.stride())
    rows, heads = (range(size) if stride == 0 else [-1] for size, stride in axes)
    return itertools.product(rows, heads)


def plan_backward(
    attention: Attention, tensors: Backward, device: Device, backend: str, deterministic: bool
) -> list[Launch]:
    """The launches that fill the gradients."""
    (q, k, v), grad_out, scale = attention[:3], tensors.grad_out, attention.factor
    saved, settings = save(attention, grad_out), attention.settings(device)
    forward = view(tensors.out), table(tensors.lse), table(tensors.grad_lse)
    grad_q, grad_k, grad_v = map(view, tensors[4:7])
    if support.takes_backward(attention, grad_out, device, backend, deterministic):
        from sparse_attn.tiled.hopper.plan import plan_hopper_backward

        grads = grad_q, grad_k, grad_v
        return plan_hopper_backward(attention, saved, forward, grads, deterministic)

    results: Any = forward, grad_q, scale
    launches = [_portable(dq_kernel, attention, settings.dq, saved, results, (k, v), device)]
    biases: list[BiasGradient | None] = [None]
    if (sums := tensors.grad_bias) is not None:
        common = view(sums), tl.constexpr(sums.stride(2) == 0)
        order = turns(sums, k.shape[1], deterministic)
        biases = [BiasGradient(*common, *map(DoNotSpecialize, turn)) for turn in order]
    for bias in biases:
        results = grad_k, grad_v, bias, scale
        launches.append(
            _portable(dkv_kernel, attention, settings.dkv, saved, results, (q, grad_out), device)
        )
    return launches
