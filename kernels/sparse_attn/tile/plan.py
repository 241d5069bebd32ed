"""From checked tensors to the launches of the kernels that suit them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from sparse_attn.core import tma
from sparse_attn.core.softmax import base_two, scale_or_default
from sparse_attn.core.tensors import padded, table, view
from sparse_attn.patterns import boxes
from sparse_attn.runtime.checks import Triple
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.tile.backward import tile_key_gradients, tile_query_gradients
from sparse_attn.tile.call import Call
from sparse_attn.tile.configs import tile_configs
from sparse_attn.tile.kernel import attend_tiles
from sparse_attn.tile.walk import MAX_TILES, WINDOW_BITS, Config, Problem
from sparse_attn.tiled.bad_rows import Range
from sparse_attn.tiled.gradients import Saved, save
from sparse_attn.tiled.hopper import support
from sparse_attn.tiled.hopper.dq_accum import plan_dq_accum
from sparse_attn.tiled.settings import AllSettings


def plan(call: Call, out: torch.Tensor, lse: torch.Tensor, device: Device, backend: str) -> Launch:
    """The launch that fills `out` and `lse`, which are [B, heads, S, ...] views."""
    call = as_raster(call)
    lacking = ["order='raster' where the tile does not divide the canvas"] * call.tile_order
    if support.takes(call.q, call.k, call.v, device, backend, lacking, fills_half(call)):
        return plan_hopper(call, out, lse, device)
    return plan_portable(call, out, lse, device)


def device_ranges(call: Call) -> list[Range]:
    """The text lengths and the windows, if only the device knows them."""
    lengths, windows = call.text_lengths, call.windows
    ranges = [] if isinstance(lengths, int) else [Range(lengths[:, None], 0, call.text)]
    if isinstance(windows, torch.Tensor):
        ranges += [Range(sizes, 1, -1) for sizes in windows.unbind(1)]
    return ranges


def fills_half(call: Call) -> bool:
    """Whether a tile fills over half of a Hopper program. Smaller tiles want smaller boxes."""
    return 2 * math.prod(call.tile) > support.QUERIES


def as_raster(call: Call) -> Call:
    """The same call in raster order on another canvas, if there is one.

    Whole tiles, stored one after another, are the raster order of a canvas in which each tile
    is one row of tokens.
    """
    t, h, w = map(min, call.tile, call.canvas)
    if not call.tile_order or any(size % edge for size, edge in zip(call.canvas, (t, h, w))):
        return call._replace(tile=(t, h, w))
    canvas = (call.canvas[0] // t, call.canvas[1] // h, call.canvas[2] * t * h)
    return call._replace(canvas=canvas, tile=(1, 1, t * h * w), tile_order=False)


def pack(window: Triple) -> int:
    """A window as one integer, so that it travels in the launch and needs no copy to the device."""
    t, h, w = (min(size, MAX_TILES.value) for size in window)
    return (w << 2 * WINDOW_BITS.value) | (h << WINDOW_BITS.value) | t


def lay_out(call: Call, queries: int, keys: int) -> tuple[int, Problem, float, Config]:
    """The number of programs, and the kernels' `problem`, `scale` and `CONFIG`."""
    (batch, heads, _, head_dim), canvas, tile = call.q.shape, call.canvas, call.tile
    query_box, key_box = boxes.query_box(canvas, tile, queries), boxes.key_box(canvas, tile, keys)
    per_head = boxes.count_boxes(canvas, tile, query_box) + triton.cdiv(call.text, queries)
    lengths, windows = call.text_lengths, call.windows
    problem = Problem(
        canvas=do_not_specialize(*canvas),
        counts=do_not_specialize(
            batch, heads, call.text, lengths if isinstance(lengths, int) else 0
        ),
        text_lengths=None if isinstance(lengths, int) else table(lengths),
        window_table=None if isinstance(windows, list) else table(windows),
        packed_windows=do_not_specialize(
            *map(pack, windows if isinstance(windows, list) else [(1, 1, 1)])
        ),
    )
    scale = base_two(call.scale, head_dim)
    sign = 0 if abs(scale) < torch.finfo(torch.float32).tiny else int(math.copysign(1, scale))
    shape = Config(
        head_dim, call.v.shape[3], heads // call.k.shape[1], tile,
        query_box, key_box, queries, keys,
        boxes.overhangs(canvas, tile, key_box), call.tile_order, call.text > 0, sign,
    )  # fmt: skip
    return batch * heads * per_head, problem, abs(scale) if sign else 1.0, shape


def describe_boxes(
    call: Call, tensors: Sequence[torch.Tensor], box: Triple, device: Device
) -> tuple[Any, ...]:
    """For the tensors that a portable kernel walks: a descriptor or None each, then their planes.

    Triton cannot launch a kernel with a descriptor inside a tuple.
    """
    planes = tuple(tma.planes_of(x).steps for x in tensors)
    feeds_tensor_cores = device.uses_tma and call.q.element_size() == 2
    if call.tile_order or not (feeds_tensor_cores and all(map(tma.is_addressable, tensors))):
        return *(None,) * len(tensors), planes
    descriptors = (
        TensorDescriptor(x, *tma.axes(x, call.canvas), [1, *box, padded(x.shape[3])])
        for x in tensors
    )
    return *descriptors, planes


def configs_for(call: Call, device: Device) -> AllSettings:
    head_size = max(call.k.shape[3], call.v.shape[3])
    return tile_configs(device, math.prod(call.tile), head_size, call.q.element_size())


def plan_portable(call: Call, out: torch.Tensor, lse: torch.Tensor, device: Device) -> Launch:
    q, k, v = call.q, call.k, call.v
    config = configs_for(call, device).forward
    programs, problem, scale, shape = lay_out(call, config.BLOCK_M, config.BLOCK_N)
    walked = describe_boxes(call, (k, v), shape.key_box, device)
    args = (*map(view, (q, k, v, out)), table(lse), *walked, problem, scale, shape)
    return Launch(attend_tiles, programs, args, config.options)


def plan_hopper(call: Call, out: torch.Tensor, lse: torch.Tensor, device: Device) -> Launch:
    # Imported here, because Gluon is experimental and only some Triton releases have ours.
    from sparse_attn.tile.hopper import attend_tiles_hopper
    from sparse_attn.tiled.hopper.copies import descriptor
    from sparse_attn.tiled.hopper.scheduler import persistent

    programs, problem, scale, shape = lay_out(call, support.QUERIES, support.KEYS)
    query_box, key_box = shape.query_box, shape.key_box
    inputs = ((call.q, query_box), (call.k, key_box), (call.v, key_box))
    videos = [descriptor(x, call.canvas, box) for x, box in inputs]
    lines = [descriptor(x, [x.shape[2]], [math.prod(box)]) for x, box in inputs]
    planes = tuple(tma.planes_of(x).steps for x, _ in inputs)
    args = (*videos, *lines, planes, view(out), table(lse), problem, scale, shape)
    return persistent(attend_tiles_hopper, programs, args, out, device)


def plan_hopper_backward(call: Call, saved: Saved, grads: tuple[Any, ...], factor: float) -> Launch:
    from sparse_attn.tile.hopper_backward import tile_gradients_hopper
    from sparse_attn.tiled.hopper.copies import descriptor

    sizes = support.KEYS, support.BACKWARD_QUERIES
    programs, problem, scale, shape = lay_out(call._replace(q=call.k), *sizes)
    walked = call.q, saved.grad_out.data
    args = (
        *(descriptor(x, call.canvas, shape.key_box) for x in walked),
        *(descriptor(x, [x.shape[2]], [shape.keys]) for x in walked),
        tuple(tma.planes_of(x).steps for x in walked),
        saved, grads, problem, (scale, factor), call.q.shape[1] // call.k.shape[1], shape,
    )  # fmt: skip
    return Launch(tile_gradients_hopper, programs, args, support.OPTIONS)


def plan_backward(
    call: Call, results: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor],
    grads: Sequence[torch.Tensor], device: Device, backend: str,
) -> list[Launch]:  # fmt: skip
    """The launches that fill `grads`. results, upstream: (out, lse). All have heads first."""
    call, (out, lse), (grad_out, grad_lse) = as_raster(call), results, upstream
    q, k, v, configs = call.q, call.k, call.v, configs_for(call, device)
    saved, (grad_q, grad_k, grad_v) = save(q, k, v, grad_out), map(view, grads)
    factor = scale_or_default(call.scale, q.shape[3])

    programs, problem, scale, shape = lay_out(call, *configs.queries[:2])
    suits = shape.sign == 1 and not call.tile_order
    if suits and support.takes_backward((q, k, v, grad_out), device, backend, fills_half(call)):
        begin, sums, end = plan_dq_accum(saved, (out, lse, grad_lse), grads[0], factor)
        return [begin, plan_hopper_backward(call, saved, (sums, grad_k, grad_v), factor), end]
    forward = view(out), table(lse), table(grad_lse)
    walked = describe_boxes(call, (k, v), shape.key_box, device)
    args: tuple[Any, ...] = (saved, forward, grad_q, factor, *walked, problem, scale, shape)
    first = Launch(tile_query_gradients, programs, args, configs.queries.options)

    programs, problem, scale, shape = lay_out(call._replace(q=k), *configs.keys[:2])
    walked = describe_boxes(call, (q, grad_out), shape.key_box, device)
    group = q.shape[1] // k.shape[1]
    args = (saved, (grad_k, grad_v), factor, group, *walked, problem, scale, shape)
    return [first, Launch(tile_key_gradients, programs, args, configs.keys.options)]
