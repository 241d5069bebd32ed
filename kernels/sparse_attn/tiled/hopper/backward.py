"""The backward pass as one warp-specialised kernel, which makes five products and not seven.

A program owns 128 keys, 64 for each of two warpgroups, and two warps copy in the queries that see
them. dK and dV stay in registers. dQ is added to global memory in whatever order the programs run,
so its last bits vary, unless `ordering` fixes that order. It needs the dlogits of both warpgroups,
which they exchange through shared memory; each takes half of its channels, one step late, so that
neither waits for the other.

For blocks of 64, a program has one warpgroup, which takes all of dQ at the end of each step. It has
too few registers to work while its products run, and leaves that to a second program on its SM.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sparse_attn.core.softmax import NEG_INF
from sparse_attn.core.tensors import row_starts
from sparse_attn.tiled.gradients import recompute, through_softmax
from sparse_attn.tiled.hopper import releases
from sparse_attn.tiled.hopper.copies import copy_columns
from sparse_attn.tiled.hopper.dq_accum import accum_number, row_number
from sparse_attn.tiled.hopper.layouts import (
    ROWS,
    WIDE,
    operand_layout,
    product_layout,
    row_addresses,
)
from sparse_attn.tiled.hopper.masks import begin_steps, mask_step
from sparse_attn.tiled.hopper.ordering import Order, keep_order
from sparse_attn.tiled.hopper.pipeline import consumer_release, consumer_wait, producer_wait
from sparse_attn.tiled.hopper.products import (
    BLOCK_N,
    add_and_release,
    add_both_halves,
    hold,
    make_shared,
    row_numbers,
    share_ds,
    start_grad_q,
    start_product,
)
from sparse_attn.tiled.hopper.registers import afresh

CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


@gluon.jit
def tile_and_part(program, CONFIG: gl.constexpr):
    """All tiles take their first part before any takes its second: see `groups`."""
    if CONFIG.parts == 1:
        return program, 0
    else:
        tiles = gl.num_programs(0) // CONFIG.parts
        return program % tiles, program // tiles


@gluon.jit
def produce(shared, saved, work, problem, sources, CONFIG: gl.constexpr):
    """Segment 1 comes first, but programs that keep an order begin with the steps they share."""
    done, part = 0, tile_and_part(gl.program_id(0), CONFIG)[1]
    for member in range(CONFIG.group // CONFIG.parts):
        own = head_work(work, problem, member, CONFIG)
        head = work.head * CONFIG.group + part + member
        if CONFIG.segments == 2 and not CONFIG.is_ordered:
            done = copy_steps(shared, saved, sources, head, own, done, 1, CONFIG)
        done = copy_steps(shared, saved, sources, head, own, done, 0, CONFIG)
        if CONFIG.segments == 2 and CONFIG.is_ordered:
            done = copy_steps(shared, saved, sources, head, own, done, 1, CONFIG)


@gluon.jit
def copy_steps(
    shared, saved, sources, head, work, done, SEGMENT: gl.constexpr, CONFIG: gl.constexpr
):
    steps, cursor = CONFIG.pattern.begin(work, SEGMENT, CONFIG)
    for _step in range(steps):
        copy_step(shared, saved, sources, head, work, cursor, done, SEGMENT, CONFIG)
        done, cursor = done + 1, CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)
    return done


@gluon.jit
def head_work(work, problem, member, CONFIG: gl.constexpr):
    """The program's work for one query head of its group."""
    if CONFIG.parts == 1 and CONFIG.together < CONFIG.group:
        work = CONFIG.pattern.tile(problem, gl.program_id(0), member, CONFIG)
    return work


@gluon.jit
def copy_step(
    shared, saved, sources, head, work, cursor, done, SEGMENT: gl.constexpr, CONFIG: gl.constexpr
):
    """A step's queries and dO, and three numbers for each. One that is not valid gets no weight."""
    lanes = gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [2], [0]))
    tokens, valid = CONFIG.pattern.columns(work, cursor, lanes, SEGMENT, CONFIG)
    rows = row_number(saved, work.batch, head, tokens).to(gl.int32)
    log_sum = gl.load(saved.log_sums.data + rows, mask=valid, other=-NEG_INF)
    delta = gl.load(saved.deltas.data + rows, mask=valid, other=0.0)
    numbers = gl.where(valid, accum_number(rows, CONFIG.head_dim), -1)
    stage = producer_wait(shared.queries, done)
    shared.log_sums.index(stage).store(log_sum)
    shared.deltas.index(stage).store(delta)
    shared.numbers.index(done % shared.numbers.shape[0]).store(numbers)
    releases.barrier()
    queries, barrier = shared.queries.buffers.index(stage), shared.queries.full.index(stage)
    mbarrier.expect(barrier, 2 * BLOCK_N * CONFIG.head_dim * 2)
    copy_columns(sources[0], head, work, cursor, queries, barrier, SEGMENT, CONFIG)
    grad_out = shared.grad_outs.index(stage)
    copy_columns(sources[1], head, work, cursor, grad_out, barrier, SEGMENT, CONFIG)


@gluon.jit
def consume(shared, saved, work, problem, results, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr):
    dq_accum, dk, dv, scale, factor = results
    SIZE: gl.constexpr = CONFIG.head_dim
    STAGES: gl.constexpr = shared.queries.buffers.shape[0]
    IS_PAIRED: gl.constexpr = CONFIG.BLOCK_M > ROWS  # with a second warpgroup
    SCORES: gl.constexpr = product_layout(BLOCK_N)
    OF_QUERIES: gl.constexpr = gl.SliceLayout(0, SCORES)
    load_keys(shared.k, saved.k, work, WARPGROUP, CONFIG)
    load_keys(shared.v, saved.v, work, WARPGROUP, CONFIG)
    fence_async_shared()
    releases.barrier()
    keys, values = hold(shared.k, WARPGROUP), hold(shared.v, WARPGROUP)

    rows = WARPGROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    lanes = rows, gl.arange(0, BLOCK_N, OF_QUERIES)
    is_seen = CONFIG.pattern.rows(work, rows, CONFIG)[1]
    ceiling = gl.where(is_seen, 0.0, NEG_INF)[:, None]  # on a weight's logarithm
    grad_k = gl.full([ROWS, SIZE], 0.0, gl.float32, product_layout(SIZE))
    grad_v = gl.full([ROWS, SIZE], 0.0, gl.float32, product_layout(SIZE))
    done, members = 0, gl.to_tensor(CONFIG.group // CONFIG.parts)
    if releases.HIDES_TRIP_COUNT:
        members = afresh(members)
    for member in range(members):
        own = head_work(work, problem, member, CONFIG)
        edge_steps, steps, cursors = begin_steps(own, CONFIG)
        first = edge_steps - steps if CONFIG.is_ordered else -edge_steps  # segments meet at 0
        for step in range(first, first + steps):
            queries, stage = consumer_wait(shared.queries, done), done % STAGES
            grad_out = shared.grad_outs.index(stage)
            kq = start_product(keys, done, queries, WARPGROUP)
            if IS_PAIRED:
                vo = start_product(values, done, grad_out, WARPGROUP)

            log_sum = shared.log_sums.index(stage).load(OF_QUERIES)[None, :]
            scores = warpgroup_mma_wait(1 if IS_PAIRED else 0, deps=[kq])
            is_edge = step >= 0 if CONFIG.is_ordered else step < 0
            scores, cursors = mask_step(scores, lanes, own, cursors, is_edge, CONFIG)
            weights = recompute(scores, scale, log_sum, ceiling)
            if not IS_PAIRED:
                vo = warpgroup_mma_wait(0, deps=[start_product(values, done, grad_out, 0)])
            delta = shared.deltas.index(stage).load(OF_QUERIES)[None, :]
            _, grad_logits = through_softmax(weights, warpgroup_mma_wait(0, deps=[vo]), delta, None)
            weights, grad_logits = weights.to(queries.dtype), grad_logits.to(queries.dtype)
            share_ds(shared, done, grad_logits, WARPGROUP)

            weights = gl.convert_layout(weights, operand_layout(SIZE))
            grad_logits = gl.convert_layout(grad_logits, operand_layout(SIZE))
            done = afresh(done)
            stage = done % STAGES
            queries, grad_out = shared.queries.buffers.index(stage), shared.grad_outs.index(stage)
            if IS_PAIRED:
                late = start_grad_q(shared, done - 1, WARPGROUP)
            po = warpgroup_mma(weights, grad_out, grad_v, is_async=True)
            sq = warpgroup_mma(grad_logits, queries, grad_k, is_async=True)
            if IS_PAIRED:
                numbers = row_numbers(shared, done - 1)
                grad_q = warpgroup_mma_wait(2, deps=[late])
                add_and_release(grad_q, dq_accum, numbers, shared, done - 1, WARPGROUP, CONFIG)
            grad_v, grad_k, _, _ = warpgroup_mma_wait(0, deps=[po, sq, weights, grad_logits])
            consumer_release(shared.queries, done)
            if not IS_PAIRED:
                add_both_halves(shared, dq_accum, done)
            done += 1

    if IS_PAIRED:
        grad_q = warpgroup_mma_wait(0, deps=[start_grad_q(shared, done - 1, WARPGROUP)])
        numbers = row_numbers(shared, done - 1)
        add_and_release(grad_q, dq_accum, numbers, shared, done - 1, WARPGROUP, CONFIG)
    index, part = tile_and_part(afresh(gl.program_id(0)), CONFIG)  # anew, which frees registers
    work = CONFIG.pattern.tile(problem, index, part, CONFIG)
    head = work.head * CONFIG.parts + part
    write_keys(dk, grad_k * factor, shared.v, work, head, WARPGROUP, CONFIG)
    write_keys(dv, grad_v, shared.v, work, head, WARPGROUP, CONFIG)


@gluon.jit
def own_addresses(x, work, head, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr):
    lanes = WARPGROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE))
    tokens, valid, is_written = CONFIG.pattern.rows(work, lanes, CONFIG)
    starts = row_starts(x, work.batch, head, tokens)
    return row_addresses(starts, CONFIG.head_dim), valid[:, None], is_written[:, None]


@gluon.jit
def load_keys(tile, x, work, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr):
    """Under a mask, which a TMA copy could not apply: keys that no query sees may hold NaN."""
    addresses, valid, _ = own_addresses(x, work, work.head, WARPGROUP, CONFIG)
    tile.index(0).slice(WARPGROUP * ROWS, ROWS).store(gl.load(addresses, mask=valid, other=0.0))


@gluon.jit
def write_keys(x, grad, spare, work, head, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr):
    """Through `spare` shared memory, so that each thread writes 16 bytes at a time."""
    addresses, _, is_written = own_addresses(x, work, head, WARPGROUP, CONFIG)
    buffer = spare.index(0).slice(WARPGROUP * ROWS, ROWS)
    releases.barrier()
    buffer.store(grad.to(buffer.dtype))
    releases.barrier()
    gl.store(addresses, buffer.load(WIDE), mask=is_written)


@gluon.jit
def backward_hopper(
    q, q_edge, do, do_edge, saved, results, problem, progress, CONFIG: gl.constexpr
):
    """results: dq_accum, dK, dV, and the scale in base 2 and as given. progress: or None."""
    sources = (q, q_edge, saved.q.batch_head_steps), (do, do_edge, saved.grad_out.batch_head_steps)
    index, part = tile_and_part(gl.program_id(0), CONFIG)
    work = CONFIG.pattern.tile(problem, index, part, CONFIG)
    WARPGROUPS: gl.constexpr = CONFIG.BLOCK_M // ROWS
    shared = make_shared(q.dtype, CONFIG.head_dim, WARPGROUPS, CONFIG.is_ordered)
    if CONFIG.is_ordered:
        leader = CONFIG.pattern.leader(problem, index, work, CONFIG)
        order = Order(progress, leader, begin_steps(work, CONFIG).total)
        gl.warp_specialize(
            [
                (consume, (shared, saved, work, problem, results, 0, CONFIG)),
                (consume, (shared, saved, work, problem, results, 1, CONFIG)),
                (produce, (shared, saved, work, problem, sources, CONFIG)),
                (keep_order, (shared.exchange, order, CONFIG)),
            ],
            [4, 2, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    elif WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (consume, (shared, saved, work, problem, results, 0, CONFIG)),
                (consume, (shared, saved, work, problem, results, 1, CONFIG)),
                (produce, (shared, saved, work, problem, sources, CONFIG)),
            ],
            [4, 2],  # a thread for each query: with two each, the producer spills
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (shared, saved, work, problem, results, 0, CONFIG)),
                (produce, (shared, saved, work, problem, sources, CONFIG)),
            ],
            [2],
            [PRODUCER_REGISTERS],  # the first consumer always gets the rest
        )
