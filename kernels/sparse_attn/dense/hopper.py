"""Dense attention as a pattern for the Hopper pipeline.

The walk runs backwards from the last key that the tile sees. Only the first step then meets the
band's right edge, and no step reads past the live keys. The last step overhangs the first key that
the tile sees, and there the descriptor supplies zeros.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_attn.core.score_mod import apply_score_mod
from sparse_attn.core.softmax import NEG_INF
from sparse_attn.core.tma import plane_number
from sparse_attn.dense.walk import find_tile, keys_seen
from sparse_attn.tiled.hopper.copies import copy_box
from sparse_attn.tiled.hopper.forward import run_pipeline
from sparse_attn.tiled.hopper.registers import past


class Work(NamedTuple):
    batch: Any
    head: Any
    sequence: Any
    first_query: Any
    first_key: Any


@gluon.jit
def find(problem, job, CONFIG: gl.constexpr):
    sequence, head, first = find_tile(problem[0], job, CONFIG.own, True)
    walk = keys_seen(sequence, first, CONFIG.own, CONFIG.step)
    steps = (walk.end - walk.first + CONFIG.step - 1) // CONFIG.step
    work = Work(sequence.batch, head, sequence, first, walk.first)
    return work, gl.maximum(steps, 1), walk.end - CONFIG.step  # with no keys, one step, all hidden


@gluon.jit
def advance(work, corner, step, CONFIG: gl.constexpr):
    return corner - CONFIG.step


@gluon.jit
def fetch_queries(source, work, slot, barrier, CONFIG: gl.constexpr):
    descriptor, plane = source[0], plane_number(source[1], work.batch, work.head)
    copy_box(descriptor, [plane, work.sequence.q_base + work.first_query, 0], slot, barrier)


@gluon.jit
def fetch_keys(source, work, corner, step, slot, barrier, CONFIG: gl.constexpr):
    descriptor, plane = source[0], plane_number(source[1], work.batch, work.head // CONFIG.group)
    origin = work.sequence.k_base + work.first_key
    copy_box(descriptor, [plane, origin, corner - work.first_key, 0], slot, barrier)


@gluon.jit
def mask(scores, lanes, problem, work, corner, step, IS_FIRST: gl.constexpr, CONFIG: gl.constexpr):
    scores = apply_score_mod(scores, problem[1], work.batch, work.head, 0, CONFIG.precise)[0]
    queries = work.first_query + lanes[0]
    if IS_FIRST:
        last = queries + work.sequence.after - corner
        scores = gl.where(past(lanes[1], last) <= 0, scores, NEG_INF)
    if corner < gl.maximum(
        work.first_key, work.first_query + CONFIG.own - 1 - work.sequence.before
    ):
        first = gl.maximum(work.first_key, queries - work.sequence.before) - corner
        scores = gl.where(past(lanes[1], first) >= 0, scores, NEG_INF)
    return scores


@gluon.jit
def query_tokens(work, lanes, CONFIG: gl.constexpr):
    queries = work.first_query + lanes
    return work.sequence.q_base + queries, queries < work.sequence.queries


@gluon.jit
def attend_dense_hopper(jobs, q, k, v, planes, out, lse, problem, score_mod, CONFIG: gl.constexpr):
    run_pipeline(
        jobs, ((q, planes[0]), (k, planes[1]), (v, planes[2])), (out, lse), (problem, score_mod),
        score_mod.outer, find, advance, fetch_queries, fetch_keys, mask, query_tokens, CONFIG,
    )  # fmt: skip
