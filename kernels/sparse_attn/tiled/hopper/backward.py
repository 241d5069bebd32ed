"""The backward pass as one warp-specialised kernel, which makes five products and not seven.

A program owns 128 keys, 64 for each of two warpgroups, and two warps copy in the queries that see
them. dK and dV stay in registers. dQ is added to global memory in whatever order the programs run,
so its last bits vary. It needs the dlogits of both warpgroups, which they trade through shared
memory; each takes half of its channels, one step late, so that neither waits for the other.

A pattern is five functions. Its `work` has `batch` and `head`, which is a key head:

- `columns(work, lanes, CONFIG)` gives each key's token, whether it is seen and whether to write it;
- `watchers(work, problem, head, CONFIG)` gives the walk of one query head, and its count of steps;
- `fetch(source, walk, step, slot, barrier, CONFIG)` starts the copy of a step's queries or dO;
- `rows(walk, step, lanes, CONFIG)` gives each of those queries' token, and whether it counts;
- `mask(scores, key_lanes, query_lanes, walk, step, CONFIG)` hides the pairs that do not meet.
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

from sparse_attn.core.softmax import NEG_INF
from sparse_attn.core.tensors import row_starts
from sparse_attn.tiled.gradients import recompute, through_softmax
from sparse_attn.tiled.hopper import releases, support
from sparse_attn.tiled.hopper.dq_accum import row_number
from sparse_attn.tiled.hopper.layouts import WIDE, operand_layout, product_layout, row_addresses
from sparse_attn.tiled.hopper.pipeline import (
    PLAIN,
    Pipeline,
    barriers,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_wait,
)
from sparse_attn.tiled.hopper.registers import afresh

OWN = gl.constexpr(support.KEYS // 2)  # keys of one warpgroup
STEP = gl.constexpr(support.BACKWARD_QUERIES)
STAGES, TRADE_STAGES = gl.constexpr(3), gl.constexpr(2)
NUMBER_STAGES = gl.constexpr(STAGES.value + 1)  # dQ is one step late
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class Shared(NamedTuple):
    k: Any  # [1, keys, channels]; see `whole`
    v: Any
    queries: Pipeline  # whose barriers also guard the next four
    grad_outs: Any
    log_sums: Any
    deltas: Any
    numbers: Any  # of the queries' rows in the sums; -1 for a query that does not count
    trades: Pipeline  # dlogits, [keys, queries]


@gluon.jit
def make_shared(dtype: gl.constexpr, SIZE: gl.constexpr):
    HALVES: gl.constexpr = gl.NVMMASharedLayout(SIZE, 16)  # swizzled within half of the channels
    queries = make_pipeline(dtype, STAGES, STEP, SIZE)
    TRADE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    trades = gl.allocate_shared_memory(dtype, [TRADE_STAGES, 2 * OWN, STEP], TRADE)
    return Shared(
        gl.allocate_shared_memory(dtype, [1, 2 * OWN, SIZE], HALVES),
        gl.allocate_shared_memory(dtype, [1, 2 * OWN, SIZE], queries.slots.layout),
        queries,
        gl.allocate_shared_memory(dtype, [STAGES, STEP, SIZE], queries.slots.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, STEP], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, STEP], PLAIN),
        gl.allocate_shared_memory(gl.int32, [NUMBER_STAGES, STEP], PLAIN),
        Pipeline(trades, barriers(TRADE_STAGES, 2), barriers(TRADE_STAGES, 2)),
    )


@gluon.jit
def produce(
    sources, shared, saved, work, problem, watchers: gl.constexpr, fetch: gl.constexpr,
    rows: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    lanes, done = gl.arange(0, STEP, gl.BlockedLayout([1], [32], [2], [0])), 0
    for head in range(work.head * GROUP, (work.head + 1) * GROUP):
        walk, steps = watchers(work, problem, head, CONFIG)
        for step in range(steps):
            tokens, valid = rows(walk, step, lanes, CONFIG)
            numbers = row_number(saved, work.batch, head, tokens).to(gl.int32)  # 2**31: 512 GiB
            log_sum = gl.load(saved.log_sums.data + numbers, mask=valid, other=-NEG_INF)
            delta = gl.load(saved.deltas.data + numbers, mask=valid, other=0.0)
            stage = producer_wait(shared.queries, done)
            shared.log_sums.index(stage).store(log_sum)
            shared.deltas.index(stage).store(delta)
            shared.numbers.index(done % NUMBER_STAGES).store(gl.where(valid, numbers, -1))
            releases.barrier()
            barrier = shared.queries.full.index(stage)
            mbarrier.expect(barrier, 2 * STEP * CONFIG.head_dim * 2)
            fetch(sources[0], walk, step, shared.queries.slots.index(stage), barrier, CONFIG)
            fetch(sources[1], walk, step, shared.grad_outs.index(stage), barrier, CONFIG)
            done += 1


@gluon.constexpr_function
def fours_layout(columns: int) -> gl.DistributedLinearLayout:
    """A product's layout, with its channels in the order of `sums`."""
    beyond = [[0, 1 << power] for power in range(4, columns.bit_length() - 1)]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    registers = [[0, 1], [0, 2], [8, 0], *beyond]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def whole(tile, done):
    """The one tile of a buffer, at an index that is 0 but seems to change with the steps done.

    The compiler would otherwise keep the addresses of its 24 pieces in registers, and spill.
    """
    return tile.index(done >> 31)


@gluon.jit
def start_product(own, done, walked, SIDE: gl.constexpr):
    """Start the product of this warpgroup's keys or values with a step's queries or dO."""
    blank = gl.full([OWN, STEP], 0.0, gl.float32, product_layout(STEP))
    rows = whole(own, done).slice(SIDE * OWN, OWN)
    return warpgroup_mma(rows, walked.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def start_grad_q(shared, step, SIDE: gl.constexpr):
    """Start this warpgroup's half of a step's dQ. That of step -1 is junk."""
    HALF: gl.constexpr = shared.k.shape[2] // 2
    grad_logits = consumer_wait(shared.trades, step + 2 * TRADE_STAGES).permute((1, 0))
    keys = whole(shared.k, step + 1).slice(SIDE * HALF, HALF, dim=1)
    blank = gl.full([STEP, HALF], 0.0, gl.float32, product_layout(HALF))
    return warpgroup_mma(grad_logits, keys, blank, use_acc=False, is_async=True)


@gluon.jit
def row_numbers(shared, step):
    """Where a step's dQ goes. That of step -1 goes nowhere."""
    OF_ROWS: gl.constexpr = gl.SliceLayout(1, fours_layout(shared.k.shape[2] // 2))
    numbers = shared.numbers.index((step + NUMBER_STAGES) % NUMBER_STAGES).load(OF_ROWS)
    return gl.where(step >= 0, numbers, -1)


@gluon.jit
def add_grad_q(grad_q, sums, numbers, SIDE: gl.constexpr):
    HALF: gl.constexpr = grad_q.shape[1]
    FOURS: gl.constexpr = fours_layout(HALF)
    grad_q = grad_q.reshape(STEP, HALF // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(STEP, HALF)
    starts = sums + numbers.to(gl.int64) * (2 * HALF) + SIDE * HALF
    channels = gl.arange(0, HALF, gl.SliceLayout(0, FOURS))[None, :]
    addresses = starts[:, None] + channels % 16 + channels // 16 * 16  # kept apart, as in `past`
    grad_q = gl.convert_layout(grad_q, FOURS, assert_trivial=True)
    gl.atomic_add(addresses, grad_q, mask=numbers[:, None] >= 0, sem="relaxed")


@gluon.jit
def trade(shared, step, grad_logits, SIDE: gl.constexpr):
    """Put this warpgroup's dlogits where the tensor cores of both can read them."""
    stage = producer_wait(shared.trades, step)
    shared.trades.slots.index(stage).slice(SIDE * OWN, OWN).store(grad_logits)
    fence_async_shared()
    releases.barrier()
    mbarrier.arrive(shared.trades.full.index(stage))


@gluon.jit
def consume(
    common, columns: gl.constexpr, watchers: gl.constexpr, mask: gl.constexpr,
    GROUP: gl.constexpr, SIDE: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    shared, saved, grads, work, problem, scales = common
    SIZE: gl.constexpr = CONFIG.head_dim
    SCORES: gl.constexpr = product_layout(STEP)
    OF_QUERIES: gl.constexpr = gl.SliceLayout(0, SCORES)
    sums, scale = grads[0], scales[0]
    load_keys(shared.k, saved.k, work, columns, SIDE, CONFIG)
    load_keys(shared.v, saved.v, work, columns, SIDE, CONFIG)
    fence_async_shared()
    releases.barrier()

    own = SIDE * OWN + gl.arange(0, OWN, gl.SliceLayout(1, SCORES))
    lanes = gl.arange(0, STEP, OF_QUERIES)
    ceiling = gl.where(columns(work, own, CONFIG)[1], 0.0, NEG_INF)[:, None]  # hides unseen keys
    grad_k = gl.full([OWN, SIZE], 0.0, gl.float32, product_layout(SIZE))
    grad_v = gl.full([OWN, SIZE], 0.0, gl.float32, product_layout(SIZE))
    done = 0
    for member in range(GROUP):
        walk, steps = watchers(work, problem, work.head * GROUP + member, CONFIG)
        for step in range(steps):
            queries, stage = consumer_wait(shared.queries, done), done % STAGES
            grad_out = shared.grad_outs.index(stage)
            kq = start_product(shared.k, done, queries, SIDE)
            vo = start_product(shared.v, done, grad_out, SIDE)

            log_sum = shared.log_sums.index(stage).load(OF_QUERIES)[None, :]
            scores = mask(warpgroup_mma_wait(1, deps=[kq]), own, lanes, walk, step, CONFIG)
            weights = recompute(scores, scale, log_sum, ceiling)
            delta = shared.deltas.index(stage).load(OF_QUERIES)[None, :]
            _, grad_logits = through_softmax(weights, warpgroup_mma_wait(0, deps=[vo]), delta, None)
            weights, grad_logits = weights.to(queries.dtype), grad_logits.to(queries.dtype)
            trade(shared, done, grad_logits, SIDE)

            weights = gl.convert_layout(weights, operand_layout(SIZE))
            grad_logits = gl.convert_layout(grad_logits, operand_layout(SIZE))
            done, stage = afresh(done), afresh(stage)
            queries, grad_out = shared.queries.slots.index(stage), shared.grad_outs.index(stage)
            late = start_grad_q(shared, done - 1, SIDE)
            po = warpgroup_mma(weights, grad_out, grad_v, is_async=True)
            sq = warpgroup_mma(grad_logits, queries, grad_k, is_async=True)
            numbers = row_numbers(shared, done - 1)
            grad_q = warpgroup_mma_wait(2, deps=[late])
            consumer_release(shared.trades, done + TRADE_STAGES - 1, done > 0)
            add_grad_q(grad_q, sums, numbers, SIDE)
            grad_v, grad_k, _, _ = warpgroup_mma_wait(0, deps=[po, sq, weights, grad_logits])
            consumer_release(shared.queries, done)
            done += 1

    grad_q = warpgroup_mma_wait(0, deps=[start_grad_q(shared, done - 1, SIDE)])
    add_grad_q(grad_q, sums, row_numbers(shared, done - 1), SIDE)
    write_keys(grads[1], grad_k * scales[1], shared.v, work, columns, SIDE, CONFIG)
    write_keys(grads[2], grad_v, shared.v, work, columns, SIDE, CONFIG)


@gluon.jit
def own_addresses(x, work, columns: gl.constexpr, SIDE: gl.constexpr, CONFIG: gl.constexpr):
    lanes = SIDE * OWN + gl.arange(0, OWN, gl.SliceLayout(1, WIDE))
    tokens, seen, written = columns(work, lanes, CONFIG)
    starts = row_starts(x, work.batch, work.head, tokens)
    return row_addresses(starts, CONFIG.head_dim), seen[:, None], written[:, None]


@gluon.jit
def load_keys(tile, x, work, columns: gl.constexpr, SIDE: gl.constexpr, CONFIG: gl.constexpr):
    """Under a mask, which a TMA copy could not apply: keys that no query sees may hold NaN."""
    addresses, seen, _ = own_addresses(x, work, columns, SIDE, CONFIG)
    tile.index(0).slice(SIDE * OWN, OWN).store(gl.load(addresses, mask=seen, other=0.0))


@gluon.jit
def write_keys(
    x, grad, spare, work, columns: gl.constexpr, SIDE: gl.constexpr, CONFIG: gl.constexpr
):
    """Through `spare` shared memory, so that each thread writes 16 bytes at a time."""
    addresses, _, written = own_addresses(x, work, columns, SIDE, CONFIG)
    slot = spare.index(0).slice(SIDE * OWN, OWN)
    releases.barrier()
    slot.store(grad.to(slot.dtype))
    releases.barrier()
    gl.store(addresses, slot.load(WIDE), mask=written)


@gluon.jit
def run_backward(
    sources, saved, grads, work, problem, scales, columns: gl.constexpr, watchers: gl.constexpr,
    fetch: gl.constexpr, rows: gl.constexpr, mask: gl.constexpr, GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
):  # fmt: skip
    """sources: for q and dO; grads: (dQ's sums, dK, dV); scales: (in base 2, natural)."""
    shared = make_shared(saved.k.data.dtype.element_ty, CONFIG.head_dim)
    common = shared, saved, grads, work, problem, scales
    gl.warp_specialize(
        [
            (consume, (common, columns, watchers, mask, GROUP, 0, CONFIG)),
            (consume, (common, columns, watchers, mask, GROUP, 1, CONFIG)),
            (
                produce,
                (sources, shared, saved, work, problem, watchers, fetch, rows, GROUP, CONFIG),
            ),
        ],
        [4, 2],  # a thread for each query: with two each, the producer spills
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
