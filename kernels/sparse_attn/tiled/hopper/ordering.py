"""Adding to dQ in a fixed order, which gives it the same bits every time.

The programs of one head take the queries in the same order, and each follows the one before it:
it adds a step's dQ only when that one has. One more warp keeps watch, so that no consumer ever
waits on global memory. It is a third party to the exchange, whose stage is full only when this warp
has arrived too, and is free only when the adds have been made.

A program waits only for one with a lower number. An H100 starts programs in the order of their
numbers, so that one already has an SM. CUDA does not promise this order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sparse_attn.tiled.hopper.pipeline import producer_wait

ALL = gl.constexpr(2**31 - 1)


class Order(NamedTuple):
    """A program's progress counts the steps whose adds are made, with a range for each head."""

    progress: Any  # [programs], which starts at 0
    leader: Any  # the program that this one follows, or -1
    steps: Any  # for each query head


@gluon.jit
def keep_order(exchange, order, CONFIG: gl.constexpr):
    own = order.progress + gl.program_id(0)
    allowed = gl.where(order.leader < 0, ALL, 0)
    done, last, before_last = 0, 0, 0  # the progress after each of the last two steps
    for member in range(CONFIG.group):
        first = member * (ALL // CONFIG.group)
        for place in range(first, first + order.steps):
            stage = producer_wait(exchange, done)  # the step before last has left this stage
            gl.atomic_xchg(own, before_last, sem="release")
            while allowed <= place:
                allowed = gl.atomic_add(order.progress + order.leader, 0, sem="acquire")
            mbarrier.arrive(exchange.full.index(stage))
            done, last, before_last = done + 1, place + 1, last
    producer_wait(exchange, done)
    gl.atomic_xchg(own, before_last, sem="release")
    producer_wait(exchange, done + 1)
    gl.atomic_xchg(own, ALL, sem="release")
