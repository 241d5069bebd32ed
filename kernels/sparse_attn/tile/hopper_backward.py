"""Sliding tiles as a pattern for the Hopper backward kernel, on the walk of `tile.backward`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_attn.tile.backward import find_watchers
from sparse_attn.tile.hopper import Source, fetch_keys
from sparse_attn.tile.walk import box_cells, find_work, query_tokens, run_corner, token_numbers
from sparse_attn.tiled.hopper.backward import run_backward


@gluon.jit
def columns(work, lanes, CONFIG: gl.constexpr):
    tokens, owned = query_tokens(work, lanes, CONFIG)
    return tokens, owned & (tokens < work.run_end), owned


@gluon.jit
def watchers(work, problem, head, CONFIG: gl.constexpr):
    walk = find_watchers(work, problem, head, CONFIG)
    return walk, walk.run_steps + walk.window_steps


@gluon.jit
def window_corner(walk, step, BOX: gl.constexpr):
    """The canvas position of a step's box. The run comes before the window."""
    t, h, w = walk.spans
    row, column = (step - walk.run_steps) // w.key_boxes, (step - walk.run_steps) % w.key_boxes
    return (
        t.key_first + row // h.key_boxes * BOX[0],
        h.key_first + row % h.key_boxes * BOX[1],
        w.key_first + column * BOX[2],
    )


@gluon.jit
def fetch(source, walk, step, slot, barrier, CONFIG: gl.constexpr):
    corner = window_corner(walk, step, gl.constexpr(CONFIG.key_box))
    fetch_keys(source, walk, corner, step, slot, barrier, CONFIG)


@gluon.jit
def rows(walk, step, lanes, CONFIG: gl.constexpr):
    BOX: gl.constexpr = CONFIG.key_box
    corner = window_corner(walk, step, BOX)
    cells, live = box_cells(corner, [span.key_end for span in walk.spans], lanes, BOX)
    tokens = token_numbers(cells, walk.canvas, CONFIG)
    if CONFIG.has_text and step < walk.run_steps:
        tokens = run_corner(walk, step, CONFIG.keys) + lanes
        live = tokens >= walk.run_first
    return tokens, live


@gluon.jit
def mask(scores, key_lanes, query_lanes, walk, step, CONFIG: gl.constexpr):
    """Every query that counts sees every key that is seen."""
    return scores


@gluon.jit
def tile_gradients_hopper(
    q_boxes, grad_boxes, q_line, grad_line, planes, saved, grads, problem, scales,
    GROUP: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    sources = Source(q_boxes, q_line, planes[0]), Source(grad_boxes, grad_line, planes[1])
    run_backward(
        sources, saved, grads, find_work(problem, gl.program_id(0), CONFIG), problem, scales,
        columns, watchers, fetch, rows, mask, GROUP, CONFIG,
    )  # fmt: skip
