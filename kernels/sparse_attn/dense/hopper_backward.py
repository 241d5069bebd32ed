"""Dense attention as a pattern for the Hopper backward kernel.

As in the forward pass, the walk runs backwards, and the descriptor supplies zeros where its last
step overhangs. Here it is over the queries that see a tile of keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_attn.core.softmax import NEG_INF
from sparse_attn.core.tma import plane_number
from sparse_attn.dense.walk import find_tile, in_band, keys_seen, queries_seeing
from sparse_attn.tiled.hopper.backward import run_backward
from sparse_attn.tiled.hopper.copies import copy_box
from sparse_attn.tiled.hopper.registers import afresh, past


class Work(NamedTuple):
    batch: Any
    head: Any
    sequence: Any
    first_key: Any
    first_query: Any
    end_query: Any


@gluon.jit
def columns(work, lanes, CONFIG: gl.constexpr):
    keys, everyone = work.first_key + lanes, keys_seen(work.sequence, 0, 2**30, CONFIG.step)
    seen = (keys >= everyone.first) & (keys < everyone.end)
    return work.sequence.k_base + keys, seen, keys < work.sequence.keys


@gluon.jit
def watchers(work, problem, head, CONFIG: gl.constexpr):
    walk = Work(work.batch, head, work.sequence, work.first_key, work.first_query, work.end_query)
    return walk, (work.end_query - work.first_query + CONFIG.step - 1) // CONFIG.step


@gluon.jit
def corner_of(walk, step, CONFIG: gl.constexpr):
    return walk.end_query - (step + 1) * CONFIG.step


@gluon.jit
def fetch(source, walk, step, slot, barrier, CONFIG: gl.constexpr):
    descriptor, planes = source
    plane = plane_number(planes, walk.batch, walk.head)
    origin = walk.sequence.q_base + walk.first_query
    offset = corner_of(walk, step, CONFIG) - walk.first_query
    copy_box(descriptor, [plane, origin, offset, 0], slot, barrier)


@gluon.jit
def rows(walk, step, lanes, CONFIG: gl.constexpr):
    queries = corner_of(walk, step, CONFIG) + lanes
    return walk.sequence.q_base + queries, queries >= walk.first_query


@gluon.jit
def mask(scores, key_lanes, query_lanes, walk, step, CONFIG: gl.constexpr):
    """A step whose two far corners are inside the band pays only a branch."""
    query, key = corner_of(walk, step, CONFIG), walk.first_key
    is_clean = in_band(walk.sequence, query, key + CONFIG.own - 1)
    if not (is_clean & in_band(walk.sequence, query + CONFIG.step - 1, key)):
        first = afresh(key - walk.sequence.after - query) + (key_lanes & ~8)
        into = past(query_lanes, first) - (key_lanes & 8)[:, None]  # that bit is a constant too
        # One unsigned comparison tests both edges of the band.
        meets = into.to(gl.uint32) <= (walk.sequence.after + walk.sequence.before).to(gl.uint32)
        scores = gl.where(meets, scores, NEG_INF)
    return scores


@gluon.jit
def dense_gradients_hopper(
    q, grad_out, planes, saved, grads, problem, scales, CONFIG: gl.constexpr
):
    sequence, head, first = find_tile(problem, gl.program_id(0), CONFIG.own, False)
    walk = queries_seeing(sequence, first, CONFIG.own, CONFIG.step)
    run_backward(
        ((q, planes[0]), (grad_out, planes[1])), saved, grads,
        Work(sequence.batch, head, sequence, first, walk.first, walk.end), None, scales,
        columns, watchers, fetch, rows, mask, CONFIG.group, CONFIG,
    )  # fmt: skip
