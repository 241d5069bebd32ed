"""A pipeline: a few stages of shared memory between one producer and its consumers.

Each stage has two barriers. The copy engine completes `full` when the data has landed, and the
consumers complete `free` when all have read it. A barrier's phase flips with each round of stages.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # for a few numbers beside a buffer


class Pipeline(NamedTuple):
    buffers: Any  # [stages, rows, channels]
    full: Any
    free: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Make none that goes unused: its memory would hold other data too, which PTX forbids."""
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def make_pipeline(
    dtype: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr,
    CONSUMERS: gl.constexpr = 2,
):  # fmt: skip
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, SIZE], dtype)
    buffers = gl.allocate_shared_memory(dtype, [STAGES, ROWS, SIZE], LAYOUT)
    return Pipeline(buffers, barriers(STAGES, 1), barriers(STAGES, CONSUMERS))


@gluon.jit
def producer_wait(pipeline, step):
    """Producer: wait until a step's buffer is free, and give its stage."""
    STAGES: gl.constexpr = pipeline.buffers.shape[0]
    mbarrier.wait(pipeline.free.index(step % STAGES), (step // STAGES & 1) ^ 1)  # not in round one
    return step % STAGES


@gluon.jit
def producer_acquire(pipeline, step):
    """Producer: a step's buffer once it is free, and the barrier for its copy."""
    BYTES: gl.constexpr = pipeline.buffers.shape[1] * pipeline.buffers.shape[2] * 2
    stage = producer_wait(pipeline, step)
    mbarrier.expect(pipeline.full.index(stage), BYTES)
    return pipeline.buffers.index(stage), pipeline.full.index(stage)


@gluon.jit
def consumer_wait(pipeline, step):
    """Consumer: wait until a step's buffer is full."""
    STAGES: gl.constexpr = pipeline.buffers.shape[0]
    mbarrier.wait(pipeline.full.index(step % STAGES), step // STAGES & 1)
    return pipeline.buffers.index(step % STAGES)


@gluon.jit
def consumer_release(pipeline, step, is_held=True):
    """Consumer: hand a step's buffer back."""
    mbarrier.arrive(pipeline.free.index(step % pipeline.buffers.shape[0]), pred=is_held)
