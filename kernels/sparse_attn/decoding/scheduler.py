"""Dealing splits among batch rows in proportion to their work, which only the device knows.

The grid has `splits` slots for each row. Up to 32 neighbouring rows pool theirs: each keeps one,
and the rest go to the rows with the most steps. Rows of equal length get what they brought.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparse_attn.core.paging import live_tokens
from sparse_attn.core.tensors import disguise, reveal
from sparse_attn.decoding.walk import Tile, own_steps, place_queries

MOST_PEERS = tl.constexpr(32)  # one warp holds them, so the deal needs no barrier
MOST_STEPS = tl.constexpr(2**25)  # counted for one row, so that their sum is an int32


class Pool(NamedTuple):
    hands: Any  # [batch, 2], for the combine: a row's first slot less its own first, and how many
    rows: int  # in the batch; disguised
    peers: int  # rows that pool their slots; disguised


def make_pool(batch: int, device: torch.device) -> Pool:
    peers = triton.cdiv(batch, triton.cdiv(batch, MOST_PEERS.value))
    return Pool(torch.empty(batch, 2, dtype=torch.int32, device=device), *disguise(batch, peers))


@triton.jit
def peer_rows(pool, batch):
    """The first row that pools its slots with this one, how many do, and a row for each lane."""
    first = batch - batch % reveal(pool.peers)
    count = tl.minimum(reveal(pool.rows) - first, reveal(pool.peers))
    return first, count, first + tl.minimum(tl.arange(0, MOST_PEERS), count - 1)


@triton.jit
def deal(steps, peers, slot, splits):
    """Which peer a slot goes to, that peer's first slot, and how many it gets."""
    lanes = tl.arange(0, MOST_PEERS)
    work = tl.where(lanes < peers, tl.minimum(steps, MOST_STEPS) + 1, 0)
    shares = tl.cumsum(work, 0).to(tl.float32) / tl.sum(work, 0).to(tl.float32)
    ends = lanes + 1 + (shares * (peers * (splits - 1)) + 0.5).to(tl.int32)
    is_before = ends <= slot
    first = tl.max(tl.where(is_before, ends, 0), 0)
    end = tl.min(tl.where(is_before, peers * splits, ends), 0)
    return tl.sum(is_before.to(tl.int32), 0), first, end - first


@triton.jit
def find_share(pool, cache, lists, band, tile, split, splits, CONFIG: tl.constexpr):
    """The tile, split and split count that this slot is dealt. cache: (lengths, starts, S)."""
    first_row, peers, rows = peer_rows(pool, tile.batch)
    start, length = live_tokens(cache[0], cache[1], rows, cache[2])
    first, end, _ = own_steps(lists, rows, place_queries(start, length, band), 0, 1, CONFIG)
    slot = (tile.batch - first_row) * splits + split
    peer, first_slot, slots = deal(end - first, peers, slot, splits)
    hand = pool.hands + 2 * (first_row + peer)
    tl.store(hand, first_slot - peer * splits, mask=slot == first_slot)
    tl.store(hand + 1, slots, mask=slot == first_slot)
    dealt = Tile(first_row + peer, tile.key_head, tile.heads, tile.tokens, tile.valid)
    return dealt, slot - first_slot, slots
