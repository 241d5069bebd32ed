"""Which queries a program owns and which keys it walks. Every tile kernel uses these helpers.

A *box* is a block of the canvas with power-of-two sides, which fills one tile of registers. A
program owns one box of queries. It walks a *run* of consecutive keys, and the boxes that
cover its window. For video queries the run is the text. For text queries it is every key, and
there is no window.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tensors import entry, load_clamped
from sparse_attn.runtime.checks import Triple

WINDOW_BITS = tl.constexpr(20)  # for each axis of a window that is passed by value
MAX_TILES = tl.constexpr(2**WINDOW_BITS.value - 1)  # on one axis


class Config(NamedTuple):
    """What a tile kernel is compiled for."""

    head_dim: int
    head_dim_v: int
    group: int  # query heads that share a key head
    tile: Triple
    query_box: Triple
    key_box: Triple
    queries: int  # in a query box
    keys: int  # in a key box
    overhangs: bool  # a key box can reach past its window, and needs a mask
    tile_order: bool  # tokens are stored tile by tile
    has_text: bool
    sign: int  # of the scale


class Problem(NamedTuple):
    """The sizes of a call."""

    canvas: tuple[int, ...]
    counts: tuple[int, ...]  # batch rows, query heads, text tokens, valid text tokens
    text_lengths: object  # a Table that overrides the last count, or None
    window_table: object  # a [heads, 3] Table, or None
    packed_windows: tuple[int, ...]  # otherwise one for all heads, or one for each


class Span(NamedTuple):
    """One axis of a program's work, in tokens."""

    query_first: tl.tensor
    query_end: tl.tensor  # the end of the query box's tile
    key_first: tl.tensor
    key_end: tl.tensor
    key_boxes: tl.tensor


class Work(NamedTuple):
    """All that one program needs to know."""

    batch: tl.tensor
    head: tl.tensor
    canvas: Sequence[tl.tensor]
    spans: Sequence[Span]
    is_text: tl.tensor
    text_first: tl.tensor  # the first token of a box of text queries
    tokens: tl.tensor
    run_first: tl.tensor
    run_end: tl.tensor
    run_steps: tl.tensor
    window_steps: tl.tensor


@triton.jit
def query_boxes(size, TILE: tl.constexpr, BOX: tl.constexpr):
    """How many query boxes cover one axis. No box is shared by two tiles."""
    return size // TILE * tl.cdiv(TILE, BOX) + tl.cdiv(size % TILE, BOX)


@triton.jit
def window_span(tile, size, window, TILE: tl.constexpr):
    """The tokens that a tile sees on one axis. At a border the window shifts and keeps its size."""
    tiles = tl.cdiv(size, TILE)
    window = tl.minimum(tl.maximum(window, 1), tiles).to(tl.int32)
    first = tl.minimum(tl.maximum(tile - window // 2, 0), tiles - window)
    return first * TILE, tl.minimum((first + window) * TILE, size)


@triton.jit
def axis_span(box, canvas, window, AXIS: tl.constexpr, CONFIG: tl.constexpr):
    """The span on one axis of query box number `box`."""
    TILE: tl.constexpr = CONFIG.tile[AXIS]
    BOX: tl.constexpr = CONFIG.query_box[AXIS]
    tile, within = box // tl.cdiv(TILE, BOX), box % tl.cdiv(TILE, BOX)
    query_end = tl.minimum((tile + 1) * TILE, canvas[AXIS])
    key_first, key_end = window_span(tile, canvas[AXIS], window[AXIS], TILE)
    key_boxes = tl.cdiv(key_end - key_first, CONFIG.key_box[AXIS])
    return Span(tile * TILE + within * BOX, query_end, key_first, key_end, key_boxes)


@triton.jit
def head_window(problem, head):
    """A head's window in tiles, from device memory or from the launch's own arguments."""
    if problem.window_table is not None:
        return [tl.load(entry(problem.window_table, (head, axis))) for axis in (0, 1, 2)]
    else:
        packed = problem.packed_windows[0]
        for other in tl.static_range(1, len(problem.packed_windows)):
            packed = tl.where(head == other, problem.packed_windows[other], packed)
        return [(packed >> WINDOW_BITS * axis) & MAX_TILES for axis in (0, 1, 2)]


@triton.jit
def schedule(program, planes, text_boxes, video_boxes):
    """This program's (batch, head) plane and query box. All text boxes go first.

    They walk every key, so they take longest. Started last, they would run on alone.
    """
    is_text = program < planes * text_boxes
    program = tl.where(is_text, program, program - planes * text_boxes)
    boxes = tl.where(is_text, text_boxes, video_boxes)
    return is_text, program // boxes, program % boxes


@triton.jit
def find_work(problem, program, CONFIG: tl.constexpr):
    """Turn the program's number into its queries, its run and its window."""
    canvas = [size for size in problem.canvas]
    batches, heads, text, valid = [count for count in problem.counts]
    nt, nh, nw = [query_boxes(canvas[a], CONFIG.tile[a], CONFIG.query_box[a]) for a in (0, 1, 2)]
    text_boxes = tl.cdiv(text, CONFIG.queries)
    is_text, plane, box = schedule(program, batches * heads, text_boxes, nt * nh * nw)
    batch, head = plane // heads, plane % heads

    # Time runs fastest, so the programs that run together share their keys in the L2 cache.
    place, window = (box % nt, box // nt % nh, box // (nt * nh)), head_window(problem, head)
    spans = [axis_span(place[a], canvas, window, a, CONFIG) for a in (0, 1, 2)]
    window_steps = spans[0].key_boxes * spans[1].key_boxes * spans[2].key_boxes

    if problem.text_lengths is not None:
        valid = load_clamped(problem.text_lengths, batch, 0, text)
    video = canvas[0] * canvas[1] * canvas[2]
    run_first, run_end = tl.where(is_text, 0, video), video + valid
    return Work(
        batch, head, canvas, spans, is_text, video + box * CONFIG.queries, video + text,
        run_first, run_end, tl.cdiv(run_end - run_first, CONFIG.keys),
        tl.where(is_text, 0, window_steps),
    )  # fmt: skip


@triton.jit
def run_corner(work, step, KEYS: tl.constexpr):
    """The first token of a step of the run.

    Steps are counted back from the run's end, so only the first overhangs, and it overhangs into
    the video. Nothing past the valid text is read, where memory may hold NaN.
    """
    return work.run_end - (work.run_steps - step) * KEYS


@triton.jit
def next_corner(work, corner, BOX: tl.constexpr):
    """The canvas position of the window's next box: three loops made one, like an odometer."""
    _, rows, columns = work.spans
    t, h, w = corner[0], corner[1], corner[2] + BOX[2]
    w_wraps = w >= columns.key_end
    h = tl.where(w_wraps, h + BOX[1], h)
    h_wraps = h >= rows.key_end
    t = tl.where(h_wraps, t + BOX[0], t)
    return t, tl.where(h_wraps, rows.key_first, h), tl.where(w_wraps, columns.key_first, w)


@triton.jit
def box_cells(corner, end, lanes, BOX: tl.constexpr):
    """The canvas position of each lane of a box, and which of them lie before `end`."""
    t = corner[0] + lanes // (BOX[1] * BOX[2])
    h = corner[1] + lanes // BOX[2] % BOX[1]
    w = corner[2] + lanes % BOX[2]
    return (t, h, w), (t < end[0]) & (h < end[1]) & (w < end[2])


@triton.jit
def token_numbers(cells, canvas, CONFIG: tl.constexpr):
    """Where the tokens at these canvas positions are stored."""
    t, h, w = cells
    if CONFIG.tile_order:
        t0, h0, w0 = [cells[a] // CONFIG.tile[a] * CONFIG.tile[a] for a in (0, 1, 2)]
        frames = tl.minimum(canvas[0] - t0, CONFIG.tile[0])  # an edge tile is smaller
        height = tl.minimum(canvas[1] - h0, CONFIG.tile[1])
        width = tl.minimum(canvas[2] - w0, CONFIG.tile[2])
        before = t0 * canvas[1] * canvas[2] + frames * (h0 * canvas[2] + height * w0)
        return before + ((t - t0) * height + h - h0) * width + w - w0
    else:
        return (t * canvas[1] + h) * canvas[2] + w


@triton.jit
def query_tokens(work, lanes, CONFIG: tl.constexpr):
    """The token of each lane of the query box, and which lanes this program owns."""
    corner, end = [s.query_first for s in work.spans], [s.query_end for s in work.spans]
    cells, inside = box_cells(corner, end, lanes, tl.constexpr(CONFIG.query_box))
    text = work.text_first + lanes
    tokens = tl.where(work.is_text, text, token_numbers(cells, work.canvas, CONFIG))
    return tokens, tl.where(work.is_text, text < work.tokens, inside)
