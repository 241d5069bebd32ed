"""The split scheduler: splits go to batch rows by their work, which only the device knows.

The grid has `splits` programs for each row. Up to 32 neighbouring rows share theirs: each keeps
one, and the rest go to the rows with the most steps. Rows of equal length get what they brought.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.decoding.work import Tile, find_row, own_steps
from sparse_attn.runtime.launch import do_not_specialize
from sparse_attn.runtime.recording import empty

MOST_PEERS = tl.constexpr(32)  # one warp holds them, so sharing needs no barrier
MOST_STEPS = tl.constexpr(2**25)  # counted for one row, so that their sum is an int32


class SplitScheduler(NamedTuple):
    split_offsets: Any  # [batch, 2], for the combine: how far a row's splits moved, and their count
    rows: int  # in the batch
    peers: int  # rows that share their splits


def split_scheduler(batch: int, like: Tensor) -> SplitScheduler:
    peers = triton.cdiv(batch, triton.cdiv(batch, MOST_PEERS.value))
    return SplitScheduler(empty(like, (batch, 2), torch.int32), *do_not_specialize(batch, peers))


@triton.jit
def peer_rows(scheduler, batch):
    """The first row that shares its splits with this one, how many do, and a row for each lane."""
    first = batch - batch % scheduler.peers
    count = tl.minimum(scheduler.rows - first, scheduler.peers)
    return first, count, first + tl.minimum(tl.arange(0, MOST_PEERS), count - 1)


@triton.jit
def assign_split(steps, peers, index, splits):
    """Which peer gets the shared split `index`, that peer's first split, and how many it gets."""
    lanes = tl.arange(0, MOST_PEERS)
    work = tl.where(lanes < peers, tl.minimum(steps, MOST_STEPS) + 1, 0)
    shares = tl.cumsum(work, 0).to(tl.float32) / tl.sum(work, 0).to(tl.float32)
    ends = lanes + 1 + (shares * (peers * (splits - 1)) + 0.5).to(tl.int32)
    is_before = ends <= index
    first = tl.max(tl.where(is_before, ends, 0), 0)
    end = tl.min(tl.where(is_before, peers * splits, ends), 0)
    return tl.sum(is_before.to(tl.int32), 0), first, end - first


@triton.jit
def reassign(grid, cache, lists, tile, split, CONFIG: tl.constexpr):
    """The tile, split and split count that this program gets. Its row may not be its own."""
    first_row, peers, rows = peer_rows(grid.scheduler, tile.batch)
    first, end, _ = own_steps(lists, rows, find_row(grid, cache, rows, CONFIG), 0, 1, CONFIG)
    index = (tile.batch - first_row) * grid.splits + split
    peer, first_index, splits = assign_split(end - first, peers, index, grid.splits)
    record = grid.scheduler.split_offsets + 2 * (first_row + peer)
    tl.store(record, first_index - peer * grid.splits, mask=index == first_index)
    tl.store(record + 1, splits, mask=index == first_index)
    assigned = Tile(first_row + peer, tile.key_head, tile.heads, tile.tokens, tile.valid)
    return assigned, index - first_index, splits
