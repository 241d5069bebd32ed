"""A list is a set: of the entries that name one block, only the first counts.

Each program settles this for its own entries, before its loop. A list in rising order, as
selection makes them, has no repeats, and one pass shows that. In any other, each entry is compared
with all those before it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.numerics import any_of
from sparse_attn.core.tensors import entry

PASS = tl.constexpr(256)  # entries that are tested for their order at once
OWN, EARLIER = tl.constexpr(32), tl.constexpr(64)  # entries that are compared at once


class Lists(NamedTuple):
    blocks: Any  # a [batch, key head, width] Table, or None for every block
    counts: Any  # a [batch] Table of how many entries to read, or None for all
    width: int
    spare: Any  # room for the lists without their repeats; None if they are known to have none


class Entries(NamedTuple):
    """One key head's list, as one program reads it."""

    address: tl.tensor
    stride: tl.tensor
    end: tl.tensor  # of the program's own entries


@triton.jit
def read_entries(own, indices):
    """-1 for an index past the end."""
    return tl.load(
        own.address + indices.to(tl.int64) * own.stride, mask=indices < own.end, other=-1
    )


@triton.jit
def out_of_order(own, first):
    """[PASS]: whether each block fails to be above the entry before it. Padding may follow it."""
    indices = first + tl.arange(0, PASS)
    before, after = read_entries(own, indices), read_entries(own, indices + 1)
    return (after >= 0) & ((before < 0) | (before >= after))


@triton.jit
def is_rising(own):
    falls = out_of_order(own, 0)  # outside the loop, so that its loads overlap those before them
    for first in range(PASS, own.end - 1, PASS):
        falls |= out_of_order(own, first)
    return not any_of(falls)


@triton.jit
def copy_without_repeats(own, first, copy):
    """Copy the entries from `first` on, with -1 for each repeat. Gives whether there was one."""
    found = tl.full([OWN], False, tl.int1)
    for chunk in range(first, own.end, OWN):
        indices = chunk + tl.arange(0, OWN)
        numbers = read_entries(own, indices)
        matches = tl.full([OWN, EARLIER], False, tl.int1)
        for other in range(0, tl.minimum(chunk + OWN, own.end), EARLIER):
            earlier = other + tl.arange(0, EARLIER)[None, :]
            matches |= (read_entries(own, earlier) == numbers[:, None]) & (
                earlier < indices[:, None]
            )
        is_repeat = (tl.max(matches.to(tl.int32), 1) > 0) & (numbers >= 0)
        tl.store(copy + indices, tl.where(is_repeat, -1, numbers), mask=indices < own.end)
        found |= is_repeat
    return any_of(found)


@triton.jit
def own_list(lists, batch, key_head, key_heads, first, end):
    """The list in which a program reads its entries, from `first` to `end`."""
    address = entry(lists.blocks, (batch, key_head))
    stride = tl.cast(lists.blocks.strides[2], tl.int64)
    if lists.spare is not None:
        own, has_repeats = Entries(address, stride, end), False
        copy = lists.spare + (batch.to(tl.int64) * key_heads + key_head) * lists.width
        if not is_rising(own):
            has_repeats = copy_without_repeats(own, first, copy)
            tl.debug_barrier()  # each warp reads what the others have written
        # As integers, because AMD's compiler cannot choose between the pointers of two tensors.
        chosen = tl.where(has_repeats, copy.to(tl.int64), address.to(tl.int64))
        address, stride = chosen.to(address.dtype), tl.where(has_repeats, 1, stride)
    return Entries(address, stride, end)
