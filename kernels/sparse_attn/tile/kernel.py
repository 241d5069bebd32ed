"""The portable sliding tile kernel: any GPU, dtype, head size, tile and strides."""

import triton
import triton.language as tl

from sparse_attn.core.numerics import row_products
from sparse_attn.core.softmax import NEG_INF, empty_state, finish, softmax_update
from sparse_attn.core.tensors import entry, load_rows, padded, store_rows
from sparse_attn.core.tma import plane_number
from sparse_attn.tile.walk import (
    box_cells,
    find_work,
    next_corner,
    query_tokens,
    run_corner,
    token_numbers,
)


@triton.jit
def score(queries, keys, SIGN: tl.constexpr):
    """q·k with the sign of the scale, whose size is applied after the row maximum."""
    scores = row_products(queries, keys)
    return scores if SIGN == 1 else scores * SIGN


@triton.jit
def load_box(
    x, boxes, planes, work, corner, tokens, live, SIZE: tl.constexpr, CONFIG: tl.constexpr
):
    """A box of keys or values: one TMA copy where there is a descriptor, else row by row."""
    key_head = work.head // CONFIG.group
    if boxes is None:
        return load_rows(x, work.batch, key_head, tokens, live, SIZE)
    else:
        plane = plane_number(planes, work.batch, key_head)
        box = boxes.load([plane, corner[0], corner[1], corner[2], 0])
        return tl.reshape(box, [CONFIG.keys, padded(SIZE)])


@triton.jit
def attend_tiles(q, k, v, out, lse, k_boxes, v_boxes, planes, problem, scale, CONFIG: tl.constexpr):
    """One program attends from one box of queries to its window and then to its run."""
    work = find_work(problem, tl.program_id(0), CONFIG)
    batch, head, key_head = work.batch, work.head, work.head // CONFIG.group
    rows, owned = query_tokens(work, tl.arange(0, CONFIG.queries), CONFIG)
    queries = load_rows(q, batch, head, rows, owned, CONFIG.head_dim)
    BOX: tl.constexpr = CONFIG.key_box
    lanes = tl.arange(0, CONFIG.keys)
    state = empty_state(CONFIG.queries, padded(CONFIG.head_dim_v))

    corner = [span.key_first for span in work.spans]
    for _step in range(work.window_steps):
        cells, live = box_cells(corner, [s.key_end for s in work.spans], lanes, BOX)
        if not CONFIG.overhangs:
            live = tl.full([CONFIG.keys], True, tl.int1)  # the compiler then drops the masks
        tokens = token_numbers(cells, work.canvas, CONFIG)
        keys = load_box(k, k_boxes, planes[0], work, corner, tokens, live, CONFIG.head_dim, CONFIG)
        values = load_box(
            v, v_boxes, planes[1], work, corner, tokens, live, CONFIG.head_dim_v, CONFIG
        )
        scores = tl.where(live[None, :], score(queries, keys, CONFIG.sign), NEG_INF)
        state = softmax_update(state, scores, scale, values)
        corner = next_corner(work, corner, BOX)

    if CONFIG.has_text:  # in the other order, ptxas makes each product wait for the one before
        for step in range(work.run_steps):
            tokens = run_corner(work, step, CONFIG.keys) + lanes
            live = tokens >= work.run_first
            keys = load_rows(k, batch, key_head, tokens, live, CONFIG.head_dim)
            values = load_rows(v, batch, key_head, tokens, live, CONFIG.head_dim_v)
            scores = tl.where(live[None, :], score(queries, keys, CONFIG.sign), NEG_INF)
            state = softmax_update(state, scores, scale, values)

    result, log_sum = finish(state)
    store_rows(out, batch, head, rows, owned, result, CONFIG.head_dim_v)
    tl.store(entry(lse, (batch, head, rows)), log_sum, mask=owned)
