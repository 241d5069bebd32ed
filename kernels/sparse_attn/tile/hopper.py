"""Sliding tiles as a pattern for the Hopper pipeline."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_attn.core.softmax import NEG_INF
from sparse_attn.core.tma import plane_number
from sparse_attn.tile.walk import box_cells, find_work, next_corner, query_tokens, run_corner
from sparse_attn.tiled.hopper.copies import copy_box
from sparse_attn.tiled.hopper.forward import run_pipeline


class Source(NamedTuple):
    """Two descriptors of one tensor: as a video, and as a line of tokens."""

    boxes: Any
    line: Any
    planes: Any


@gluon.jit
def find(problem, job, CONFIG: gl.constexpr):
    work = find_work(problem, job, CONFIG)
    return work, work.run_steps + work.window_steps, [span.key_first for span in work.spans]


@gluon.jit
def advance(work, corner, step, CONFIG: gl.constexpr):
    """The run comes first, and the window's corner waits for it."""
    moved = next_corner(work, corner, gl.constexpr(CONFIG.key_box))
    return [gl.where(step < work.run_steps, corner[axis], moved[axis]) for axis in (0, 1, 2)]


@gluon.jit
def fetch_queries(source, work, slot, barrier, CONFIG: gl.constexpr):
    plane = plane_number(source.planes, work.batch, work.head)
    if CONFIG.has_text and work.is_text:
        copy_box(source.line, [plane, work.text_first, 0], slot, barrier)
    else:
        t, h, w = [span.query_first for span in work.spans]
        copy_box(source.boxes, [plane, t, h, w, 0], slot, barrier)


@gluon.jit
def fetch_keys(source, work, corner, step, slot, barrier, CONFIG: gl.constexpr):
    plane = plane_number(source.planes, work.batch, work.head // CONFIG.group)
    if CONFIG.has_text and step < work.run_steps:
        copy_box(source.line, [plane, run_corner(work, step, CONFIG.keys), 0], slot, barrier)
    else:
        copy_box(source.boxes, [plane, corner[0], corner[1], corner[2], 0], slot, barrier)


@gluon.jit
def mask_box(scores, lanes, work, corner, BOX: gl.constexpr):
    """Hide the part of a box that is outside the window. A box that is inside pays a branch."""
    room = [work.spans[axis].key_end - corner[axis] for axis in (0, 1, 2)]
    if (room[0] < BOX[0]) | (room[1] < BOX[1]) | (room[2] < BOX[2]):
        scores = gl.where(box_cells((0, 0, 0), room, lanes, BOX)[1][None, :], scores, NEG_INF)
    return scores


@gluon.jit
def mask(scores, lanes, problem, work, corner, step, IS_FIRST: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.sign != 1:
        scores *= CONFIG.sign
    if IS_FIRST and CONFIG.has_text:  # an empty run starts at its end, and hides nothing
        live = run_corner(work, 0, CONFIG.keys) + lanes[1] >= work.run_first
        scores = gl.where(live[None, :], scores, NEG_INF)
    if CONFIG.overhangs and step >= work.run_steps:
        scores = mask_box(scores, lanes[1], work, corner, gl.constexpr(CONFIG.key_box))
    return scores


@gluon.jit
def attend_tiles_hopper(
    jobs, q_boxes, k_boxes, v_boxes, q_line, k_line, v_line, planes, out, lse, problem, scale,
    CONFIG: gl.constexpr,
):  # fmt: skip
    sources = (
        Source(q_boxes, q_line, planes[0]),
        Source(k_boxes, k_line, planes[1]),
        Source(v_boxes, v_line, planes[2]),
    )
    run_pipeline(
        jobs, sources, (out, lse), problem, scale, find, advance, fetch_queries, fetch_keys, mask,
        query_tokens, CONFIG,
    )  # fmt: skip
