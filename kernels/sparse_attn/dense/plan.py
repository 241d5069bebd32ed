"""From a checked call to the launches of its forward and its backward pass."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import triton
from torch import Tensor

from sparse_attn.core import tma
from sparse_attn.core.dropout import dropout
from sparse_attn.core.score_mod import make_score_mod, needs_precise_tanh
from sparse_attn.core.tensors import table, view
from sparse_attn.dense.backward import key_gradients, query_gradients
from sparse_attn.dense.call import Call, unpack
from sparse_attn.dense.configs import dense_configs
from sparse_attn.dense.forward import attend_dense
from sparse_attn.dense.walk import Config, Problem
from sparse_attn.patterns.offsets import plan_offsets
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.tiled.bad_rows import Range, plan_bad_rows
from sparse_attn.tiled.gradients import Saved, save
from sparse_attn.tiled.hopper import support
from sparse_attn.tiled.hopper.dq_accum import plan_dq_accum
from sparse_attn.tiled.settings import AllSettings

L2_BUDGET = 16 * 2**20  # for the tokens that one section's programs walk
SHORT = 64  # queries: so few leave most of a large tile empty


def lay_out(call: Call, own: int, step: int, of_queries: bool) -> tuple[int, Problem, Config]:
    """The programs, sizes and compiled shape of a kernel that owns queries, or keys."""
    q, k, v = call.qkv()
    sequences, heads, tokens, _ = (q if of_queries else k).shape
    tiles, planes = triton.cdiv(tokens, own), sequences * heads
    if call.q_offsets is not None:
        tiles, planes = tokens // own + sequences, heads if sequences else 0
    walked = call.longest_k if of_queries else call.longest_q
    section = L2_BUDGET // max(1, walked * (k.shape[3] + v.shape[3]) * k.element_size())
    sides = ((call.left, k.shape[2]), (call.right, q.shape[2]))
    problem = Problem(
        do_not_specialize(sequences, heads, tiles, max(1, min(section, planes))),
        do_not_specialize(q.shape[2], k.shape[2]),
        do_not_specialize(*(widest if side < 0 else min(side, widest) for side, widest in sides)),
        *map(table, (call.q_offsets, call.k_offsets, call.starts, call.lengths)),
    )
    group, precise = q.shape[1] // k.shape[1], needs_precise_tanh(q.dtype, call.softcap)
    return planes * tiles, problem, Config(k.shape[3], v.shape[3], group, own, step, precise)


def pairs(call: Call, x: Tensor) -> Tensor:
    """A bias, or its gradient, as [batch, head, query, key]."""
    q, k, _ = call.qkv()
    return x.expand(*q.shape[:3], k.shape[2])


def score_options(call: Call) -> tuple[Any, ...]:
    """The kernels' arguments `score_mod`, `bias` and `drop`."""
    slopes = None if call.slopes is None else call.slopes.expand(call.sequences, -1)
    return (
        make_score_mod(call.factor(), call.softcap, slopes, call.bias is not None),
        None if call.bias is None else view(pairs(call, call.bias)),
        dropout(call.seed, call.dropout_p),
    )


def configs_for(call: Call, device: Device) -> AllSettings:
    q, _, v = unpack(call.inputs)
    is_light = call.bias is None and call.seed is None and call.longest_q > SHORT
    return dense_configs(device, max(q.shape[-1], v.shape[-1]), q.element_size(), is_light)


def key_ranges(call: Call) -> list[Range]:
    """The padded rows' lengths and starts, which must lie among the keys."""
    keys = call.qkv()[1].shape[2]
    return [Range(x[:, None], 0, keys) for x in (call.lengths, call.starts) if x is not None]


def plan_attention(
    call: Call, out: Tensor, lse: Tensor, device: Device, backend: str
) -> list[Launch]:
    """The forward launch, with those that deal with wrong offsets, lengths and starts."""
    if call.layout != "thd":
        spoil = plan_bad_rows([call.planes(out), call.planes(lse)], key_ranges(call))
        return [plan_forward(call, out, lse, device, backend), *spoil]
    call, before, after = plan_offsets(call, (out, lse), (0, 0), (0.0, -math.inf))
    own = [plan_forward(call, out, lse, device, backend)] if call.sequences else []
    return [before, *own, after]


def plan_gradients(
    call: Call, results: Sequence[Tensor], upstream: Sequence[Tensor], grads: Sequence[Tensor],
    grad_bias: Tensor | None, device: Device, backend: str,
) -> list[Launch]:  # fmt: skip
    """The same for the backward pass."""
    rest = results, upstream, grads, grad_bias, device, backend
    if call.layout != "thd":
        spoil = plan_bad_rows([call.planes(x) for x in unpack(grads)], key_ranges(call))
        return [*plan_backward(call, *rest), *spoil]
    call, before, after = plan_offsets(call, unpack(grads), (0, 1, 1), (0.0, 0.0, 0.0))
    return [before, *(plan_backward(call, *rest) if call.sequences else []), after]


def plan_forward(call: Call, out: Tensor, lse: Tensor, device: Device, backend: str) -> Launch:
    """The launch that fills `out` and `lse`, which are in the call's layout."""
    q, k, v = call.qkv()
    results = view(call.planes(out)), table(call.planes(lse))
    extras = {"bias": call.bias, "alibi_slopes": call.slopes, "dropout": call.seed}
    lacking = [f"a call with no {name}" for name, x in extras.items() if x is not None]
    if k.shape[2] and support.takes(q, k, v, device, backend, lacking, call.longest_q > SHORT):
        return plan_hopper(call, results, device)
    config = configs_for(call, device).forward
    programs, problem, shape = lay_out(call, config.BLOCK_M, config.BLOCK_N, of_queries=True)
    args = (view(q), view(k), view(v), *results, problem, *score_options(call), shape)
    return Launch(attend_dense, programs, args, config.options)


def plan_hopper(call: Call, results: tuple[Any, Any], device: Device) -> Launch:
    # Imported here, because Gluon is experimental and only some Triton releases have ours.
    from sparse_attn.dense.hopper import attend_dense_hopper
    from sparse_attn.tiled.hopper.copies import descriptor, descriptor_from_origin
    from sparse_attn.tiled.hopper.scheduler import persistent

    q, k, v = call.qkv()
    programs, problem, shape = lay_out(call, support.QUERIES, support.KEYS, of_queries=True)
    args = (
        descriptor(q, [q.shape[2]], [shape.own]),
        *(descriptor_from_origin(x, shape.step) for x in (k, v)),
        tuple(tma.planes_of(x).steps for x in (q, k, v)),
        *results, problem, score_options(call)[0], shape,
    )  # fmt: skip
    return persistent(attend_dense_hopper, programs, args, q, device)


def plan_hopper_backward(call: Call, saved: Saved, grads: tuple[Any, ...]) -> Launch:
    from sparse_attn.dense.hopper_backward import dense_gradients_hopper
    from sparse_attn.tiled.hopper.copies import descriptor_from_origin

    programs, problem, shape = lay_out(call, support.KEYS, support.BACKWARD_QUERIES, False)
    walked = saved.q.data, saved.grad_out.data
    args = (
        *(descriptor_from_origin(x, shape.step) for x in walked),
        tuple(tma.planes_of(x).steps for x in walked),
        saved, grads, problem, (score_options(call)[0].outer, call.factor()), shape,
    )  # fmt: skip
    return Launch(dense_gradients_hopper, programs, args, support.OPTIONS)


def turns(call: Call, grad_bias: Tensor | None) -> Iterable[tuple[int, int]]:
    """The (batch row, key head) that each launch of the key kernel serves; -1 is all of them.

    Planes that share a bias add to its gradient in whatever order they happen to run. To fix
    that order, they take turns.
    """
    if grad_bias is None or not call.deterministic:
        return [(-1, -1)]
    sizes, strides = call.qkv()[1].shape[:2], pairs(call, grad_bias).stride()[:2]
    rows, heads = (range(size) if stride == 0 else [-1] for size, stride in zip(sizes, strides))
    return itertools.product(rows, heads)


def plan_backward(
    call: Call, results: Sequence[Tensor], upstream: Sequence[Tensor], grads: Sequence[Tensor],
    grad_bias: Tensor | None, device: Device, backend: str,
) -> list[Launch]:  # fmt: skip
    """The launches that fill `grads` and add to `grad_bias`. results, upstream: (out, lse)."""
    q, k, v = call.qkv()
    out, lse, grad_out, grad_lse = map(call.planes, (*results, *upstream))
    grad_q, grad_k, grad_v = (view(call.planes(x)) for x in unpack(grads))
    saved = save(q, k, v, grad_out, is_packed=call.layout == "thd", is_biased=call.bias is not None)
    configs, scores = configs_for(call, device), score_options(call)
    is_plain = scores[0].inner is None and call.seed is None and k.shape[2] > 0
    is_faster = call.longest_q > SHORT
    if is_plain and support.takes_backward((q, k, v, grad_out), device, backend, is_faster):
        begin, sums, end = plan_dq_accum(saved, (out, lse, grad_lse), grad_q.data, call.factor())
        return [begin, plan_hopper_backward(call, saved, (sums, grad_k, grad_v)), end]

    programs, problem, shape = lay_out(call, *configs.queries[:2], of_queries=True)
    forward = view(out), table(lse), table(grad_lse)
    args = (saved, forward, grad_q, call.factor(), problem, *scores, shape)
    launches = [Launch(query_gradients, programs, args, configs.queries.options)]

    programs, problem, shape = lay_out(call, *configs.keys[:2], of_queries=False)
    targets = (grad_k, grad_v) + (() if grad_bias is None else (view(pairs(call, grad_bias)),))
    sums_queries = grad_bias is not None and pairs(call, grad_bias).stride(2) == 0
    for turn in turns(call, grad_bias):
        args = (saved, targets, call.factor(), *turn, problem, *scores, sums_queries, shape)
        launches.append(Launch(key_gradients, programs, args, configs.keys.options))
    return launches
