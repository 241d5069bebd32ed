"""Sliding tiles as PyTorch operators, so that autograd and torch.compile can use them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.runtime import launch
from sparse_attn.runtime.checks import Triple
from sparse_attn.runtime.device import describe
from sparse_attn.tile.arguments import check_values, heads_first
from sparse_attn.tile.call import Call
from sparse_attn.tile.plan import device_ranges, plan, plan_backward
from sparse_attn.tiled.bad_rows import plan_bad_rows
from sparse_attn.tiled.gradients import wide_rows
from sparse_attn.tiled.hopper.support import backward_backend

CALL_SCHEMA = (  # what `flatten` gives
    "str layout, Tensor q, Tensor k, Tensor v, Tensor? window_table, Tensor? length_table, "
    "SymInt[] windows, SymInt text_length, SymInt[] canvas, SymInt[] tile, bool tile_order, "
    "float? scale"
)
TENSORS = 5  # after `layout`


def flatten(call: Call, layout: str) -> tuple[Any, ...]:
    """A call as an operator's arguments, with its tensors back in `layout`."""
    windows, lengths = call.windows, call.text_lengths
    return (
        layout, *[heads_first(x, layout) for x in (call.q, call.k, call.v)],
        windows if isinstance(windows, Tensor) else None,
        lengths if isinstance(lengths, Tensor) else None,
        [] if isinstance(windows, Tensor) else [size for each in windows for size in each],
        0 if isinstance(lengths, Tensor) else lengths,
        call.canvas, call.tile, call.tile_order, call.scale,
    )  # fmt: skip


def unflatten(
    layout: str, q: Tensor, k: Tensor, v: Tensor, window_table: Tensor | None,
    length_table: Tensor | None, windows: Sequence[int], text_length: int, canvas: Sequence[int],
    tile: Sequence[int], tile_order: bool, scale: float | None,
) -> Call:  # fmt: skip
    return Call(
        heads_first(q, layout), heads_first(k, layout), heads_first(v, layout),
        _triples(canvas)[0], _triples(tile)[0],
        _triples(windows) if window_table is None else window_table,
        text_length if length_table is None else length_table, tile_order, scale,
    )  # fmt: skip


def _triples(flat: Sequence[int]) -> list[Triple]:
    return list(zip(flat[0::3], flat[1::3], flat[2::3]))


def allocate(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the output and the lse, in q's layout."""
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=torch.float32)


def allocate_gradients(qkv: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in qkv]


@torch.library.custom_op(
    "sparse_attn::sliding_tile_attention",
    mutates_args=(),
    schema=f"(str backend, bool deterministic, {CALL_SCHEMA}) -> (Tensor, Tensor)",
)
def forward(backend: str, deterministic: bool, layout: str, *fields: Any) -> tuple[Tensor, Tensor]:
    call = unflatten(layout, *fields)
    check_values(call)
    out, lse = allocate(fields[0], fields[2])
    if out.numel():
        results = heads_first(out, layout), heads_first(lse, layout)
        attend = plan(call, *results, describe(out.device), backend)
        launch.run([attend, *plan_bad_rows(results, device_ranges(call))], out.device)
    return out, lse


@torch.library.custom_op(
    "sparse_attn::sliding_tile_attention_backward",
    mutates_args=(),
    schema=f"(str backend, Tensor[] results, Tensor[] upstream, {CALL_SCHEMA}) -> Tensor[]",
)
def backward(backend: str, results: Any, upstream: Any, layout: str, *fields: Any) -> list[Tensor]:
    grads, device = allocate_gradients(fields[:3]), results[0].device
    if not results[0].numel():
        return [grad.zero_() for grad in grads]
    groups = results, wide_rows(upstream), grads
    results, upstream, targets = ([heads_first(x, layout) for x in each] for each in groups)
    call = unflatten(layout, *fields)
    launch.run(plan_backward(call, results, upstream, targets, describe(device), backend), device)
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, ctx.deterministic, ctx.layout, *fields = inputs
    ctx.save_for_backward(*output, *fields[:TENSORS])
    ctx.options = fields[TENSORS:]


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    backend = backward_backend(ctx.backend, ctx.deterministic)
    grads = backward(backend, [out, lse], [grad_out, grad_lse], ctx.layout, *tensors, *ctx.options)
    return None, None, None, *grads, *[None] * (TENSORS - 3 + len(ctx.options))


forward.register_fake(lambda backend, deterministic, layout, q, k, v, *_: allocate(q, v))
backward.register_fake(lambda *args: allocate_gradients(args[4:7]))
forward.register_autograd(_differentiate, setup_context=_remember)
