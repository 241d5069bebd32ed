"""A pattern's segments as the one loop of a consumer: first segment 1, and then the bulk.

A consumer's loop is too large to compile twice. It needs the pattern only for its mask.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_attn.core.softmax import NEG_INF


class Steps(NamedTuple):
    edge: Any  # how many segment 1 has
    total: Any
    cursors: Any  # of each segment


@gluon.jit
def begin_steps(work, CONFIG: gl.constexpr):
    bulk, cursor = CONFIG.pattern.begin(work, 0, CONFIG)
    if CONFIG.segments == 1:
        return Steps(0, bulk, (cursor, cursor))
    else:
        edge, edge_cursor = CONFIG.pattern.begin(work, 1, CONFIG)
        return Steps(edge, edge + bulk, (cursor, edge_cursor))


@gluon.jit
def mask_segment(scores, lanes, work, cursor, SEGMENT: gl.constexpr, CONFIG: gl.constexpr):
    """A step that is full pays only a branch."""
    if not CONFIG.pattern.is_full(work, cursor, SEGMENT, CONFIG):
        rows, columns = lanes[0][:, None], lanes[1][None, :]
        visible = CONFIG.pattern.mask(work, cursor, rows, columns, SEGMENT, CONFIG)
        scores = gl.where(visible, scores, NEG_INF)
    return scores, CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)


@gluon.jit
def mask_step(scores, lanes, work, cursors, is_edge, CONFIG: gl.constexpr):
    """A step's masked scores, and the next cursors. lanes: of the rows and of the columns."""
    bulk, edge = cursors
    if CONFIG.segments == 2 and is_edge:
        scores, edge = mask_segment(scores, lanes, work, edge, 1, CONFIG)
    else:
        scores, bulk = mask_segment(scores, lanes, work, bulk, 0, CONFIG)
    return scores, (bulk, edge)
