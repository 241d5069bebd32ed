"""A persistent grid: one program on each multiprocessor takes jobs until there are none left.

The producer draws each job's number from a counter in global memory, and posts it on a board in
shared memory. The board belongs to the one slot of the queries' ring, and shares its barriers.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.tiled.hopper import releases
from sparse_attn.tiled.hopper.pipeline import PLAIN, consumer_wait, producer_wait
from sparse_attn.tiled.hopper.support import OPTIONS


class Jobs(NamedTuple):
    drawn: Any  # a counter that starts at 0
    total: int


def persistent(
    kernel: Any, count: int, args: tuple[Any, ...], like: torch.Tensor, device: Device
) -> Launch:
    """The launch of a kernel whose first argument is its `count` jobs."""
    jobs = Jobs(like.new_zeros(1, dtype=torch.int32), *do_not_specialize(count))
    return Launch(kernel, min(count, device.sm_count), (jobs, *args), OPTIONS)


@gluon.jit
def make_board():
    return gl.allocate_shared_memory(gl.int32, [1], PLAIN)


@gluon.jit
def draw(jobs):
    """A program's first job is its own number. The counter deals out the others."""
    return gl.num_programs(0) + gl.atomic_add(jobs.drawn, 1, sem="relaxed")


@gluon.jit
def post(board, ring, turn, job):
    """Producer: consumers see this when the ring's slot is next full."""
    producer_wait(ring, turn)
    board.store(gl.full([1], job, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    releases.barrier()


@gluon.jit
def read(board, ring, turn):
    """Consumer: wait for the next job."""
    consumer_wait(ring, turn)
    return gl.max(board.load(gl.BlockedLayout([1], [32], [4], [0])), 0)
