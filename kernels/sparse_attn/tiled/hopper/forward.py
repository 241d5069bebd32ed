"""The forward pass as a warp-specialised pipeline, for any pattern.

One warp copies keys and values into shared memory. Two warpgroups own 64 queries each. A
warpgroup starts this step's q·k product and the step before's value product together, and does its
softmax while the tensor cores work on the other warpgroup's. (ptxas moves the loop's second wait up
to its first. Holding it back gains nothing.)
For blocks of 64, a program has one such warpgroup, and shares its SM with a second program.

Programs are persistent (see `scheduler`), so one tile's first copies overlap the end of the last.
A tile with no steps takes one all the same, with every key masked.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sparse_attn.core.score_mod import apply_score_mod
from sparse_attn.core.softmax import NEG_INF, State, finish, softmax_weights
from sparse_attn.core.tensors import entry, row_starts
from sparse_attn.tiled.hopper.copies import copy_columns, copy_rows
from sparse_attn.tiled.hopper.layouts import (
    ROWS,
    WIDE,
    operand_layout,
    product_layout,
    row_addresses,
)
from sparse_attn.tiled.hopper.masks import begin_steps, mask_step
from sparse_attn.tiled.hopper.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
)
from sparse_attn.tiled.hopper.registers import uniform
from sparse_attn.tiled.hopper.scheduler import (
    make_shared_index,
    next_tile,
    publish_tile,
    wait_for_tile,
)

KEY_STAGES, VALUE_STAGES = gl.constexpr(3), gl.constexpr(2)  # a step needs its keys first
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


class Shared(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline
    index: Any  # of the next tile


@gluon.jit
def produce(shared, scheduler, problem, sources, CONFIG: gl.constexpr):
    index, tiles_done, done = gl.program_id(0), 0, 0
    while index < scheduler.total:
        work = CONFIG.pattern.tile(problem, index, 0, CONFIG)
        steps = begin_steps(work, CONFIG)
        publish_tile(shared.index, shared.q, tiles_done, index)
        buffer, barrier = producer_acquire(shared.q, tiles_done)
        copy_rows(sources[0], work, buffer, barrier, CONFIG)
        edge_end, end = done + steps.edge, done + gl.maximum(steps.total, 1)
        if CONFIG.segments == 2:
            copy_steps(shared, sources, work, steps.cursors[1], done, edge_end, 1, CONFIG)
        copy_steps(shared, sources, work, steps.cursors[0], edge_end, end, 0, CONFIG)
        index, tiles_done, done = next_tile(scheduler), tiles_done + 1, end
    publish_tile(shared.index, shared.q, tiles_done, index)  # past the last: the consumers stop
    mbarrier.arrive(shared.q.full.index(0))


@gluon.jit
def copy_steps(
    shared, sources, work, cursor, first, end, SEGMENT: gl.constexpr, CONFIG: gl.constexpr
):
    key_head = work.head // CONFIG.group
    for step in range(first, end):
        buffer, barrier = producer_acquire(shared.k, step)
        copy_columns(sources[1], key_head, work, cursor, buffer, barrier, SEGMENT, CONFIG)
        v_buffer, v_barrier = producer_acquire(shared.v, step)
        copy_columns(sources[2], key_head, work, cursor, v_buffer, v_barrier, SEGMENT, CONFIG)
        cursor = CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)


@gluon.jit
def consume(
    shared, scheduler, problem, score_mod, results, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
):
    index, tiles_done, done = gl.program_id(0), 0, 0
    while index < scheduler.total:
        work = CONFIG.pattern.tile(problem, index, 0, CONFIG)
        steps = begin_steps(work, CONFIG)
        done, count = uniform(done), uniform(gl.maximum(steps.total, 1))
        state = attend(shared, (tiles_done, done, count), work, steps, score_mod, WARPGROUP, CONFIG)
        write(state, results, work, WARPGROUP, CONFIG)
        tiles_done, done = tiles_done + 1, done + count
        index = wait_for_tile(shared.index, shared.q, tiles_done)


@gluon.jit
def attend(shared, counts, work, steps, score_mod, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr):
    """One warpgroup's part of one tile, whose `count` steps follow `done` of earlier tiles."""
    tiles_done, done, count = counts
    KEYS: gl.constexpr = CONFIG.BLOCK_N
    SCORES: gl.constexpr = product_layout(KEYS)
    OUTPUT: gl.constexpr = product_layout(CONFIG.head_dim_v)
    OPERAND: gl.constexpr = operand_layout(CONFIG.head_dim_v)
    own = WARPGROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    lanes = own, gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    blank = gl.full([ROWS, KEYS], 0.0, gl.float32, SCORES)
    row_max = gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.full([ROWS], 0.0, gl.float32, gl.SliceLayout(1, SCORES))
    acc = gl.full([ROWS, CONFIG.head_dim_v], 0.0, gl.float32, OUTPUT)

    # Queries stay in registers, which leaves shared memory's bandwidth to the keys.
    queries = consumer_wait(shared.q, tiles_done).slice(WARPGROUP * ROWS, ROWS)
    queries = queries.load(operand_layout(KEYS))
    keys = consumer_wait(shared.k, done)
    scores = warpgroup_mma(queries, keys.permute((1, 0)), blank, use_acc=False)
    fence_async_shared()  # orders our reads of the queries before the copy of the next tile's
    consumer_release(shared.q, tiles_done)
    consumer_release(shared.k, done)
    scores = apply_score_mod(scores, score_mod, work.batch, work.head, 0, CONFIG.precise)[0]
    scores, cursors = mask_step(scores, lanes, work, steps.cursors, steps.edge > 0, CONFIG)
    scores = gl.where(steps.total > 0, scores, NEG_INF)
    weights, alpha, row_max, row_sum = softmax_weights(row_max, row_sum, scores, score_mod.outer)
    pending = gl.convert_layout(weights.to(keys.dtype), OPERAND)

    for step in range(done + 1, done + count):
        step_keys, values = consumer_wait(shared.k, step), consumer_wait(shared.v, step - 1)
        qk = warpgroup_mma(queries, step_keys.permute((1, 0)), blank, use_acc=False, is_async=True)
        pv = warpgroup_mma(pending, values, acc, is_async=True)

        scores = warpgroup_mma_wait(1, deps=[qk])
        consumer_release(shared.k, step)
        scores = apply_score_mod(scores, score_mod, work.batch, work.head, 0, CONFIG.precise)[0]
        scores, cursors = mask_step(scores, lanes, work, cursors, step < done + steps.edge, CONFIG)
        weights, alpha, row_max, row_sum = softmax_weights(
            row_max, row_sum, scores, score_mod.outer
        )

        acc, pending = warpgroup_mma_wait(0, deps=[pv, pending])
        consumer_release(shared.v, step - 1)
        pending = gl.convert_layout(weights.to(values.dtype), OPERAND)
        acc *= gl.convert_layout(alpha, gl.SliceLayout(1, OUTPUT))[:, None]

    pv = warpgroup_mma(pending, consumer_wait(shared.v, done + count - 1), acc, is_async=True)
    acc, pending = warpgroup_mma_wait(0, deps=[pv, pending])
    consumer_release(shared.v, done + count - 1)
    row_max = gl.convert_layout(row_max, gl.SliceLayout(1, OUTPUT))
    return State(row_max, gl.convert_layout(row_sum, gl.SliceLayout(1, OUTPUT)), acc)


@gluon.jit
def write(state, results, work, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr):
    """Store a warpgroup's rows under a mask, which a TMA store could not apply."""
    out, lse = results
    result, log_sum = finish(state)
    result = gl.where(state.row_sum[:, None] == 0.0, 0.0, result)  # a masked value may be NaN
    lanes = WARPGROUP * ROWS + gl.arange(0, ROWS, log_sum.type.layout)
    tokens, _, is_written = CONFIG.pattern.rows(work, lanes, CONFIG)
    gl.store(entry(lse, (work.batch, work.head, tokens)), log_sum, mask=is_written)

    result = gl.convert_layout(result.to(out.data.dtype.element_ty), WIDE)
    lanes = WARPGROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE))
    tokens, _, is_written = CONFIG.pattern.rows(work, lanes, CONFIG)
    starts = row_starts(out, work.batch, work.head, tokens)
    gl.store(row_addresses(starts, CONFIG.head_dim_v), result, mask=is_written[:, None])


@gluon.jit
def forward_hopper(
    q, q_edge, k, k_edge, v, v_edge, steps, results, scheduler, problem, score_mod,
    CONFIG: gl.constexpr,
):  # fmt: skip
    """The first six are descriptors, for segments 0 and 1. A launch cannot hold them in a tuple."""
    sources = (q, q_edge, steps[0]), (k, k_edge, steps[1]), (v, v_edge, steps[2])
    WARPGROUPS: gl.constexpr = CONFIG.BLOCK_M // ROWS
    shared = Shared(
        make_pipeline(q.dtype, 1, CONFIG.BLOCK_M, CONFIG.head_dim, WARPGROUPS),
        make_pipeline(q.dtype, KEY_STAGES, CONFIG.BLOCK_N, CONFIG.head_dim, WARPGROUPS),
        make_pipeline(q.dtype, VALUE_STAGES, CONFIG.BLOCK_N, CONFIG.head_dim_v, WARPGROUPS),
        make_shared_index(),
    )
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (consume, (shared, scheduler, problem, score_mod, results, 0, CONFIG)),
                (consume, (shared, scheduler, problem, score_mod, results, 1, CONFIG)),
                (produce, (shared, scheduler, problem, sources, CONFIG)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (shared, scheduler, problem, score_mod, results, 0, CONFIG)),
                (produce, (shared, scheduler, problem, sources, CONFIG)),
            ],
            [1],
            [PRODUCER_REGISTERS],  # the first consumer always gets the rest
        )
