"""The backward kernel's shared memory, and the products that it starts from there."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sparse_attn.tiled.hopper import releases
from sparse_attn.tiled.hopper.dq_accum import accum_addresses
from sparse_attn.tiled.hopper.layouts import ROWS, operand_layout, product_layout
from sparse_attn.tiled.hopper.pipeline import (
    PLAIN,
    Pipeline,
    barriers,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_wait,
)

BLOCK_N = gl.constexpr(64)  # queries in a step


class BackwardShared(NamedTuple):
    k: Any  # [1, keys, channels]; see `whole`
    v: Any
    queries: Pipeline  # whose barriers also guard the next four
    grad_outs: Any
    log_sums: Any
    deltas: Any
    numbers: Any  # of the queries' sums in dq_accum; -1 for a query that does not count
    exchange: Pipeline  # dlogits, [keys, queries]


@gluon.jit
def make_shared(
    dtype: gl.constexpr, SIZE: gl.constexpr, WARPGROUPS: gl.constexpr, IS_ORDERED: gl.constexpr
):
    KEYS: gl.constexpr = WARPGROUPS * ROWS
    STAGES: gl.constexpr = 3 if WARPGROUPS == 2 else 2  # or two programs would not fit on an SM
    EXCHANGE_STAGES: gl.constexpr = 2 if WARPGROUPS == 2 else 1
    HALVES: gl.constexpr = gl.NVMMASharedLayout(SIZE, 16)  # swizzled within half of the channels
    queries = make_pipeline(dtype, STAGES, BLOCK_N, SIZE, WARPGROUPS)
    EXCHANGE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    exchange = gl.allocate_shared_memory(dtype, [EXCHANGE_STAGES, KEYS, BLOCK_N], EXCHANGE)
    return BackwardShared(
        gl.allocate_shared_memory(dtype, [1, KEYS, SIZE], HALVES),
        gl.allocate_shared_memory(dtype, [1, KEYS, SIZE], queries.buffers.layout),
        queries,
        gl.allocate_shared_memory(dtype, [STAGES, BLOCK_N, SIZE], queries.buffers.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_N], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_N], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES + 1, BLOCK_N], PLAIN),  # dQ may be late
        Pipeline(
            exchange,
            barriers(EXCHANGE_STAGES, WARPGROUPS + 1 if IS_ORDERED else WARPGROUPS),
            barriers(EXCHANGE_STAGES, WARPGROUPS),
        ),
    )


@gluon.constexpr_function
def fours_layout(columns: int) -> gl.DistributedLinearLayout:
    """A product's layout, with its channels in the order of `dq_accum`."""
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
def hold(tile, WARPGROUP: gl.constexpr):
    """A program's keys or values for `start_product`: in registers, where small heads leave room.

    Read from shared memory in every step, they take half of its bandwidth while that product runs.
    """
    if tile.shape[1] > ROWS and tile.shape[2] <= 64:
        return tile.index(0).slice(WARPGROUP * ROWS, ROWS).load(operand_layout(BLOCK_N))
    else:
        return tile


@gluon.jit
def start_product(own, done, columns, WARPGROUP: gl.constexpr):
    """Start the product of this warpgroup's keys or values with a step's queries or dO."""
    blank = gl.full([ROWS, BLOCK_N], 0.0, gl.float32, product_layout(BLOCK_N))
    rows = own if len(own.shape) == 2 else whole(own, done).slice(WARPGROUP * ROWS, ROWS)
    return warpgroup_mma(rows, columns.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def start_grad_q(shared, step, WHICH: gl.constexpr):
    """Start one half of the channels of a step's dQ. That of step -1 is junk."""
    EXCHANGE_STAGES: gl.constexpr = shared.exchange.buffers.shape[0]
    HALF: gl.constexpr = shared.k.shape[2] // 2
    grad_logits = consumer_wait(shared.exchange, step + 2 * EXCHANGE_STAGES).permute((1, 0))
    keys = whole(shared.k, step + 1).slice(WHICH * HALF, HALF, dim=1)
    blank = gl.full([BLOCK_N, HALF], 0.0, gl.float32, product_layout(HALF))
    return warpgroup_mma(grad_logits, keys, blank, use_acc=False, is_async=True)


@gluon.jit
def row_numbers(shared, step):
    """Where a step's dQ goes. That of step -1 goes nowhere."""
    NUMBER_STAGES: gl.constexpr = shared.numbers.shape[0]
    OF_ROWS: gl.constexpr = gl.SliceLayout(1, fours_layout(shared.k.shape[2] // 2))
    numbers = shared.numbers.index((step + NUMBER_STAGES) % NUMBER_STAGES).load(OF_ROWS)
    return gl.where(step >= 0, numbers, -1)


@gluon.jit
def add_grad_q(grad_q, dq_accum, numbers, WHICH: gl.constexpr):
    HALF: gl.constexpr = grad_q.shape[1]
    FOURS: gl.constexpr = fours_layout(HALF)
    grad_q = (
        grad_q.reshape(BLOCK_N, HALF // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(BLOCK_N, HALF)
    )
    places = gl.arange(WHICH * HALF, (WHICH + 1) * HALF, gl.SliceLayout(0, FOURS))
    addresses = accum_addresses(dq_accum, numbers, places)
    grad_q = gl.convert_layout(grad_q, FOURS, assert_trivial=True)
    gl.atomic_add(addresses, grad_q, mask=numbers[:, None] >= 0, sem="relaxed")


@gluon.jit
def add_and_release(
    grad_q, dq_accum, numbers, shared, step, WHICH: gl.constexpr, CONFIG: gl.constexpr
):
    """Add half of a step's dQ, and hand back its stage of the exchange. Step -1 holds none."""
    same_stage = step + shared.exchange.buffers.shape[0]
    if CONFIG.is_ordered:  # the release then also says that every thread has made its adds
        add_grad_q(grad_q, dq_accum, numbers, WHICH)
        releases.barrier()
        consumer_release(shared.exchange, same_stage, step >= 0)
    else:
        consumer_release(shared.exchange, same_stage, step >= 0)
        add_grad_q(grad_q, dq_accum, numbers, WHICH)


@gluon.jit
def add_both_halves(shared, dq_accum, step):
    """All of a step's dQ, for a warpgroup that is alone. The second product hides some adds."""
    first, second = start_grad_q(shared, step, 0), start_grad_q(shared, step, 1)
    numbers = row_numbers(shared, step)
    add_grad_q(warpgroup_mma_wait(1, deps=[first]), dq_accum, numbers, 0)
    add_grad_q(warpgroup_mma_wait(0, deps=[second]), dq_accum, numbers, 1)
    consumer_release(shared.exchange, step)


@gluon.jit
def share_ds(shared, step, grad_logits, WARPGROUP: gl.constexpr):
    """Put this warpgroup's dlogits where the tensor cores of each can read them."""
    stage = producer_wait(shared.exchange, step)
    shared.exchange.buffers.index(stage).slice(WARPGROUP * ROWS, ROWS).store(grad_logits)
    fence_async_shared()
    releases.barrier()
    mbarrier.arrive(shared.exchange.full.index(stage))
