"""Attention as a warp-specialised pipeline, for any pattern of keys.

One warp copies keys and values into shared memory. Two warpgroups own 64 queries each and take
turns on the tensor cores. In its turn, a warpgroup starts this step's q·k product and the step
before's value product; then it does its softmax while the other has its turn.

Programs are persistent (see `jobs`), so one job's first copies overlap the end of the job before.

A pattern is six functions. Its `work` and its `corner`, where a step's keys are, are its own. The
work also has `batch` and `head`.

- `find(problem, job, CONFIG)` gives a job's work, its steps (at least 1) and its first corner;
- `advance(work, corner, step, CONFIG)` gives the corner of the step after this one;
- `fetch_queries(source, work, slot, barrier, CONFIG)` starts the copy of the queries;
- `fetch_keys(source, work, corner, step, slot, barrier, CONFIG)` starts that of keys or values;
- `mask(scores, lanes, problem, work, corner, step, IS_FIRST, CONFIG)` hides what may not be seen,
  where `lanes` are those of the queries and of the keys;
- `rows(work, lanes, CONFIG)` gives each query's token, and whether to write it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sparse_attn.core.softmax import NEG_INF, State, finish, softmax_weights
from sparse_attn.core.tensors import entry, row_starts
from sparse_attn.tiled.hopper import support
from sparse_attn.tiled.hopper.layouts import WIDE, operand_layout, product_layout, row_addresses
from sparse_attn.tiled.hopper.pipeline import (
    barriers,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
)
from sparse_attn.tiled.hopper.registers import uniform
from sparse_attn.tiled.hopper.scheduler import draw, make_board, post, read

ROWS = gl.constexpr(support.QUERIES // 2)
KEYS = gl.constexpr(support.KEYS)
KEY_STAGES, VALUE_STAGES = gl.constexpr(3), gl.constexpr(2)  # a step needs its keys first
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@gluon.jit
def produce(
    sources, rings, board, jobs, problem, find: gl.constexpr, advance: gl.constexpr,
    fetch_queries: gl.constexpr, fetch_keys: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    job, jobs_done, done = gl.program_id(0), 0, 0
    while job < jobs.total:
        work, steps, corner = find(problem, job, CONFIG)
        post(board, rings[0], jobs_done, job)
        slot, barrier = producer_acquire(rings[0], jobs_done)
        fetch_queries(sources[0], work, slot, barrier, CONFIG)
        for step in range(steps):
            for which in gl.static_range(1, 3):  # keys, then values
                step_slot, step_barrier = producer_acquire(rings[which], done + step)
                fetch_keys(sources[which], work, corner, step, step_slot, step_barrier, CONFIG)
            corner = advance(work, corner, step, CONFIG)
        job, jobs_done, done = draw(jobs), jobs_done + 1, done + steps
    post(board, rings[0], jobs_done, job)  # past the last, which stops the consumers
    mbarrier.arrive(rings[0].full.index(0))


@gluon.jit
def consume(
    common, find: gl.constexpr, advance: gl.constexpr, mask: gl.constexpr, rows: gl.constexpr,
    GROUP: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    rings, board, _, jobs, problem, results, _ = common
    job, jobs_done, done = gl.program_id(0), 0, 0
    while job < jobs.total:
        work, steps, corner = find(problem, job, CONFIG)
        done, steps = uniform(done), uniform(steps)
        state = attend(common, jobs_done, done, work, steps, corner, advance, mask, GROUP, CONFIG)
        write(state, results, work, rows, GROUP, CONFIG)
        jobs_done, done = jobs_done + 1, done + steps
        job = read(board, rings[0], jobs_done)


@gluon.jit
def attend(
    common, jobs_done, done, work, steps, corner,
    advance: gl.constexpr, mask: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """One warpgroup's part of one job. The rings have served `done` steps of earlier jobs."""
    rings, _, turns, _, problem, _, scale = common
    q_ring, k_ring, v_ring = rings
    SCORES: gl.constexpr = product_layout(KEYS)
    OUTPUT: gl.constexpr = product_layout(CONFIG.head_dim_v)
    OPERAND: gl.constexpr = operand_layout(CONFIG.head_dim_v)
    own = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    lanes = own, gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    blank = gl.full([ROWS, KEYS], 0.0, gl.float32, SCORES)
    row_max = gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.full([ROWS], 0.0, gl.float32, gl.SliceLayout(1, SCORES))
    acc = gl.full([ROWS, CONFIG.head_dim_v], 0.0, gl.float32, OUTPUT)

    # Queries stay in registers, which leaves shared memory's bandwidth to the keys.
    queries = consumer_wait(q_ring, jobs_done).slice(GROUP * ROWS, ROWS).load(operand_layout(KEYS))
    scores = warpgroup_mma(
        queries, consumer_wait(k_ring, done).permute((1, 0)), blank, use_acc=False
    )
    fence_async_shared()  # orders our reads of the queries before the copy of the next job's
    consumer_release(q_ring, jobs_done)
    consumer_release(k_ring, done)
    scores = mask(scores, lanes, problem, work, corner, 0, True, CONFIG)
    weights, alpha, row_max, row_sum = softmax_weights(row_max, row_sum, scores, scale)
    pending = gl.convert_layout(weights.to(v_ring.slots.dtype), OPERAND)

    for step in range(done + 1, done + steps):
        keys, values = consumer_wait(k_ring, step), consumer_wait(v_ring, step - 1)
        mbarrier.wait(turns.index(GROUP), (step - jobs_done - GROUP) & 1)
        qk = warpgroup_mma(queries, keys.permute((1, 0)), blank, use_acc=False, is_async=True)
        pv = warpgroup_mma(pending, values, acc, is_async=True)
        mbarrier.arrive(turns.index(1 - GROUP))

        scores = warpgroup_mma_wait(1, deps=[qk])
        consumer_release(k_ring, step)
        corner = advance(work, corner, step - done - 1, CONFIG)
        scores = mask(scores, lanes, problem, work, corner, step - done, False, CONFIG)
        weights, alpha, row_max, row_sum = softmax_weights(row_max, row_sum, scores, scale)

        acc, pending = warpgroup_mma_wait(0, deps=[pv, pending])
        consumer_release(v_ring, step - 1)
        pending = gl.convert_layout(weights.to(v_ring.slots.dtype), OPERAND)
        acc *= gl.convert_layout(alpha, gl.SliceLayout(1, OUTPUT))[:, None]

    pv = warpgroup_mma(pending, consumer_wait(v_ring, done + steps - 1), acc, is_async=True)
    acc, pending = warpgroup_mma_wait(0, deps=[pv, pending])
    consumer_release(v_ring, done + steps - 1)
    row_max = gl.convert_layout(row_max, gl.SliceLayout(1, OUTPUT))
    row_sum = gl.convert_layout(row_sum, gl.SliceLayout(1, OUTPUT))
    return State(row_max, row_sum, acc)


@gluon.jit
def write(state, results, work, rows: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr):
    """Store a warpgroup's rows under a mask, which a TMA store could not apply."""
    out, lse = results
    result, log_sum = finish(state)
    lanes = GROUP * ROWS + gl.arange(0, ROWS, log_sum.type.layout)
    tokens, owned = rows(work, lanes, CONFIG)
    gl.store(entry(lse, (work.batch, work.head, tokens)), log_sum, mask=owned)

    result = gl.convert_layout(result.to(out.data.dtype.element_ty), WIDE)
    tokens, owned = rows(work, GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE)), CONFIG)
    starts = row_starts(out, work.batch, work.head, tokens)
    gl.store(row_addresses(starts, CONFIG.head_dim_v), result, mask=owned[:, None])


@gluon.jit
def run_pipeline(
    jobs, sources, results, problem, scale, find: gl.constexpr, advance: gl.constexpr,
    fetch_queries: gl.constexpr, fetch_keys: gl.constexpr, mask: gl.constexpr, rows: gl.constexpr,
    CONFIG: gl.constexpr,
):  # fmt: skip
    """sources: for q, k and v; results: (out, lse)."""
    dtype: gl.constexpr = results[0].data.dtype.element_ty
    rings = (
        make_pipeline(dtype, 1, 2 * ROWS, CONFIG.head_dim),
        make_pipeline(dtype, KEY_STAGES, KEYS, CONFIG.head_dim),
        make_pipeline(dtype, VALUE_STAGES, KEYS, CONFIG.head_dim_v),
    )
    board = make_board()
    common = rings, board, barriers(2, 1), jobs, problem, results, scale
    gl.warp_specialize(
        [
            (consume, (common, find, advance, mask, rows, 0, CONFIG)),
            (consume, (common, find, advance, mask, rows, 1, CONFIG)),
            (produce, (sources, rings, board, jobs, problem, find, advance, fetch_queries,
                       fetch_keys, CONFIG)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip
