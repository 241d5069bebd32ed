"""Guard bands around every buffer that a kernel is handed: inputs, results and scratch."""

import contextlib
from unittest import mock

import torch

from sparse_attn.runtime import launch
from sparse_attn.runtime.plans import Plan
from sparse_attn.runtime.slots import is_descriptor, with_base

BAND = 64 * 1024  # bytes on each side: a tile of 128 rows at the largest head size
POISON = 0xFF  # NaN in every floating-point dtype, so a stray read spreads


def bytes_of(x):
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


class Quarantine:
    """Copies of one launch's buffers, each between two bands."""

    def __init__(self):
        self.buffers = {}

    def move(self, x):
        if is_descriptor(x):
            return with_base(x, self.move(x.base))
        if not isinstance(x, torch.Tensor):
            return x
        if (key := x.untyped_storage()._cdata) not in self.buffers:
            band = x.new_full((BAND,), POISON, dtype=torch.uint8)
            self.buffers[key] = bytes_of(x), torch.cat([band, bytes_of(x), band])
        offset = BAND // x.element_size() + x.storage_offset()
        return x.new_empty(0).set_(
            self.buffers[key][1].untyped_storage(), offset, x.shape, x.stride()
        )

    def release(self, name):
        for home, guarded in self.buffers.values():
            for side, band in (("before", guarded[:BAND]), ("after", guarded[-BAND:])):
                assert band.eq(POISON).all(), f"{name} wrote {side} a buffer of {len(home)} bytes"
            home.copy_(guarded[BAND:-BAND])


@contextlib.contextmanager
def guarded(*inputs):
    """Run each launch in quarantine. The memory behind `inputs` must not change, gaps included."""
    run, homes = launch.run, [bytes_of(x) for x in inputs if isinstance(x, torch.Tensor)]
    before = [home.clone() for home in homes]

    def run_guarded(launches, device):
        for each in launches:
            quarantine = Quarantine()
            run([each._replace(args=launch.map_leaves(quarantine.move, each.args))], device)
            quarantine.release(each.kernel.__name__)

    with (
        mock.patch.object(Plan, "launch", Plan.launch_tensors),
        mock.patch.object(launch, "run", run_guarded),
    ):
        yield
    assert all(map(torch.equal, homes, before)), "a call wrote to one of its inputs"
