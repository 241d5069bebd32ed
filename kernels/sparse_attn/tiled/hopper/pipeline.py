"""A ring of shared-memory slots between one producer and two consumers.

Each slot has two barriers. The copy engine completes `full` when the data has landed, and the
consumers complete `free` when both have read it. A barrier's phase flips each time round the ring.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # for a few numbers beside a slot


class Pipeline(NamedTuple):
    slots: Any  # [stages, rows, channels]
    full: Any
    free: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def make_pipeline(
    dtype: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr
):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, SIZE], dtype)
    slots = gl.allocate_shared_memory(dtype, [STAGES, ROWS, SIZE], LAYOUT)
    return Pipeline(slots, barriers(STAGES, 1), barriers(STAGES, 2))


@gluon.jit
def producer_wait(ring, step):
    """Producer: wait until a step's slot is free, and give its stage."""
    STAGES: gl.constexpr = ring.slots.shape[0]
    mbarrier.wait(ring.free.index(step % STAGES), (step // STAGES & 1) ^ 1)  # not in round one
    return step % STAGES


@gluon.jit
def producer_acquire(ring, step):
    """Producer: a step's slot once it is free, and the barrier for its copy."""
    BYTES: gl.constexpr = ring.slots.shape[1] * ring.slots.shape[2] * 2
    stage = producer_wait(ring, step)
    mbarrier.expect(ring.full.index(stage), BYTES)
    return ring.slots.index(stage), ring.full.index(stage)


@gluon.jit
def consumer_wait(ring, step):
    """Consumer: wait until a step's slot is full."""
    STAGES: gl.constexpr = ring.slots.shape[0]
    mbarrier.wait(ring.full.index(step % STAGES), step // STAGES & 1)
    return ring.slots.index(step % STAGES)


@gluon.jit
def consumer_release(ring, step, is_held=True):
    """Consumer: hand a step's slot back."""
    mbarrier.arrive(ring.free.index(step % ring.slots.shape[0]), pred=is_held)
