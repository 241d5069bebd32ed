"""Sliding tiles' two backward kernels. The arithmetic is in `core.gradients`.

The first takes the forward pass's walk. The second takes it with the roles swapped: a program owns
a box of keys, and walks the queries that see them. So in its `Work` and `Config`, what is named for
queries describes the keys that it owns, and what is named for keys describes the queries.
"""

import triton
import triton.language as tl

from sparse_attn.core.softmax import NEG_INF
from sparse_attn.core.tensors import load_rows, padded, store_rows
from sparse_attn.tile.kernel import load_box, score
from sparse_attn.tile.walk import (
    Span,
    Work,
    box_cells,
    find_work,
    head_window,
    next_corner,
    query_tokens,
    run_corner,
    token_numbers,
)
from sparse_attn.tiled.gradients import (
    Queries,
    finish_queries,
    key_step,
    load_queries,
    prepare_queries,
    query_step,
)


@triton.jit
def visit_box(first, second, boxes, planes, work, corner, CONFIG: tl.constexpr):
    """The box at `corner`: its tokens, which of them count, and its rows of two tensors."""
    ends = [span.key_end for span in work.spans]
    cells, live = box_cells(corner, ends, tl.arange(0, CONFIG.keys), tl.constexpr(CONFIG.key_box))
    if not CONFIG.overhangs:
        live = tl.full([CONFIG.keys], True, tl.int1)
    tokens = token_numbers(cells, work.canvas, CONFIG)
    one = load_box(first, boxes[0], planes[0], work, corner, tokens, live, CONFIG.head_dim, CONFIG)
    two = load_box(
        second, boxes[1], planes[1], work, corner, tokens, live, CONFIG.head_dim_v, CONFIG
    )
    return tokens, live, one, two


@triton.jit
def add_keys(sums, queries, keys, values, live, scale, SIGN: tl.constexpr):
    logits = tl.where(live[None, :], score(queries.rows, keys, SIGN), NEG_INF)
    return query_step(sums[0], sums[1], queries, keys, values, logits, scale, 1.0, None)


@triton.jit
def tile_query_gradients(
    saved, results, grad_q, factor, k_boxes, v_boxes, planes, problem, scale, CONFIG: tl.constexpr
):
    """One program sums dQ for a box of queries. This runs first."""
    work = find_work(problem, tl.program_id(0), CONFIG)
    batch, head, key_head = work.batch, work.head, work.head // CONFIG.group
    rows, owned = query_tokens(work, tl.arange(0, CONFIG.queries), CONFIG)
    queries = prepare_queries(saved, results, batch, head, rows, owned, CONFIG)
    sums = (
        tl.full([CONFIG.queries, padded(CONFIG.head_dim)], 0.0, tl.float32),
        tl.full([CONFIG.queries], 0.0, tl.float32),
    )

    corner = [span.key_first for span in work.spans]
    for _step in range(work.window_steps):
        _, live, keys, values = visit_box(
            saved.k, saved.v, (k_boxes, v_boxes), planes, work, corner, CONFIG
        )
        sums = add_keys(sums, queries, keys, values, live, scale, CONFIG.sign)
        corner = next_corner(work, corner, tl.constexpr(CONFIG.key_box))
    if CONFIG.has_text:
        for step in range(work.run_steps):
            tokens = run_corner(work, step, CONFIG.keys) + tl.arange(0, CONFIG.keys)
            live = tokens >= work.run_first
            keys = load_rows(saved.k, batch, key_head, tokens, live, CONFIG.head_dim)
            values = load_rows(saved.v, batch, key_head, tokens, live, CONFIG.head_dim_v)
            sums = add_keys(sums, queries, keys, values, live, scale, CONFIG.sign)

    total = finish_queries(saved, sums[0], sums[1], batch, head, rows, owned)
    store_rows(grad_q, batch, head, rows, owned, total * factor, CONFIG.head_dim)


@triton.jit
def watcher_span(tile, size, window, TILE: tl.constexpr):
    """The tokens whose windows hold a tile, on one axis: the inverse of `window_span`.

    The tiles of the first window are seen from the border, and so are those of the last.
    """
    tiles = tl.cdiv(size, TILE)
    window = tl.minimum(tl.maximum(window, 1), tiles).to(tl.int32)
    first = tl.where(tile < window, 0, tile - (window - 1) // 2)
    end = tl.where(tile >= tiles - window, tiles, tile + window // 2 + 1)
    return first * TILE, tl.minimum(end * TILE, size)


@triton.jit
def axis_watchers(work, window, AXIS: tl.constexpr, CONFIG: tl.constexpr):
    TILE: tl.constexpr = CONFIG.tile[AXIS]
    own = work.spans[AXIS]
    first, end = watcher_span(own.query_first // TILE, work.canvas[AXIS], window[AXIS], TILE)
    boxes = tl.cdiv(end - first, CONFIG.key_box[AXIS])
    return Span(own.query_first, own.query_end, first, end, boxes)


@triton.jit
def find_watchers(work, problem, head, CONFIG: tl.constexpr):
    """The walk over the queries of one head that see this program's keys.

    Its run goes on through the padding, whose queries attend too. Only padded keys have no run.
    """
    window = head_window(problem, head)
    spans = [axis_watchers(work, window, a, CONFIG) for a in (0, 1, 2)]
    window_steps = spans[0].key_boxes * spans[1].key_boxes * spans[2].key_boxes
    is_padding = work.is_text & (work.text_first >= work.run_end)
    run_steps = tl.where(is_padding, 0, tl.cdiv(work.tokens - work.run_first, CONFIG.keys))
    return Work(
        work.batch, head, work.canvas, spans, work.is_text, work.text_first, work.tokens,
        work.run_first, work.tokens, run_steps, tl.where(work.is_text, 0, window_steps),
    )  # fmt: skip


@triton.jit
def add_queries(sums, keys, values, queries, scale, SIGN: tl.constexpr):
    logits = score(keys, queries.rows, SIGN)
    grad_k, grad_v, _ = key_step(sums[0], sums[1], queries, values, logits, scale, 1.0, None)
    return grad_k, grad_v


@triton.jit
def box_queries(saved, boxes, planes, walk, corner, CONFIG: tl.constexpr):
    """A box of queries. Those outside the walk get no weights, from a `log_sum` of +inf."""
    tokens, live, rows, grad_out = visit_box(
        saved.q, saved.grad_out, boxes, planes, walk, corner, CONFIG
    )
    found = load_queries(saved, walk.batch, walk.head, tokens, live, CONFIG)  # its rows are dropped
    return Queries(rows, grad_out, tl.where(live, found.log_sum, -NEG_INF), found.delta, found.norm)


@triton.jit
def tile_key_gradients(
    saved, grads, factor, GROUP: tl.constexpr, q_boxes, grad_boxes, planes, problem, scale,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """One program sums dK and dV for a box of keys, over the query heads of its group."""
    work = find_work(problem, tl.program_id(0), CONFIG)
    batch, key_head = work.batch, work.head
    columns, owned = query_tokens(work, tl.arange(0, CONFIG.queries), CONFIG)
    seen = owned & (columns < work.run_end)
    keys = load_rows(saved.k, batch, key_head, columns, seen, CONFIG.head_dim)
    values = load_rows(saved.v, batch, key_head, columns, seen, CONFIG.head_dim_v)
    sums = (
        tl.full([CONFIG.queries, padded(CONFIG.head_dim)], 0.0, tl.float32),
        tl.full([CONFIG.queries, padded(CONFIG.head_dim_v)], 0.0, tl.float32),
    )

    for member in range(GROUP):  # each has a window of its own
        walk = find_watchers(work, problem, key_head * GROUP + member, CONFIG)
        corner = [span.key_first for span in walk.spans]
        for _step in range(walk.window_steps):
            queries = box_queries(saved, (q_boxes, grad_boxes), planes, walk, corner, CONFIG)
            sums = add_queries(sums, keys, values, queries, scale, CONFIG.sign)
            corner = next_corner(walk, corner, tl.constexpr(CONFIG.key_box))
        if CONFIG.has_text:
            for step in range(walk.run_steps):
                rows = run_corner(walk, step, CONFIG.keys) + tl.arange(0, CONFIG.keys)
                queries = load_queries(
                    saved, batch, walk.head, rows, rows >= walk.run_first, CONFIG
                )
                sums = add_queries(sums, keys, values, queries, scale, CONFIG.sign)

    # Padded keys were zeros, and drew a gradient that is not theirs.
    grad_k, grad_v = [tl.where(seen[:, None], grad, 0.0) for grad in (sums[0] * factor, sums[1])]
    store_rows(grads[0], batch, key_head, columns, owned, grad_k, CONFIG.head_dim)
    store_rows(grads[1], batch, key_head, columns, owned, grad_v, CONFIG.head_dim_v)
