"""From a step's number to its keys and values: list entries, then pages, then addresses.

Each of those loads needs the one before it. So the cursor reads the list two steps ahead and the
page table one, and Triton can then load keys ahead as it would from plain addresses.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.core.fp8 import widen
from sparse_attn.core.paging import page_numbers, within_page
from sparse_attn.core.tensors import is_index, padded, row_starts
from sparse_attn.decoding.lists import own_list, read_entries
from sparse_attn.runtime.checks import MAX_TOKENS

NOWHERE = tl.constexpr(MAX_TOKENS)  # a token that is past every row's length
UNKNOWN = tl.constexpr(MAX_TOKENS + MAX_TOKENS // 2)  # the same, for an entry of NO_CHOICE


class Cursor(NamedTuple):
    firsts: tl.tensor  # the first token of each of the next step's runs
    page: tl.tensor  # and its page
    upcoming: tl.tensor  # the block numbers of the step after that
    is_bad: tl.tensor  # for each run: whether any step so far could not read it


class Tokens(NamedTuple):
    """The keys of one step."""

    firsts: tl.tensor  # of each run
    positions: tl.tensor  # [BLOCK_N], as are the rest
    valid: tl.tensor
    page: tl.tensor  # the cache's two indices of each key's run
    offset: tl.tensor


@triton.jit
def positions(step, SIZE: tl.constexpr, CONFIG: tl.constexpr):
    """Where each SIZE keys of a step start, on the line of listed blocks."""
    starts = tl.arange(0, CONFIG.BLOCK_N // SIZE) * SIZE
    return (step * CONFIG.BLOCK_N + starts).to(tl.uint32)  # cheaper to divide


@triton.jit
def own_entries(lists, work, CONFIG: tl.constexpr):
    """The list for this program's steps, with no block in it that came before."""
    if lists.blocks is None:
        return 0  # nothing will read it
    else:
        first = work.first * CONFIG.BLOCK_N // CONFIG.block_size
        end = tl.minimum(tl.cdiv(work.end * CONFIG.BLOCK_N, CONFIG.block_size), work.listed)
        return own_list(lists, work.tile.batch, work.tile.key_head, work.key_heads, first, end)


@triton.jit
def block_numbers(lists, entries, step, CONFIG: tl.constexpr):
    """The list's entry for each piece of a step; -1 past the program's last."""
    indices = (positions(step, CONFIG.piece, CONFIG) // CONFIG.block_size).to(tl.int32)
    if lists.blocks is None:
        return indices
    else:
        return read_entries(entries, indices)


@triton.jit
def spread(x, TIMES: tl.constexpr):
    """Each entry so many times: from pieces to their runs, or from runs to their keys."""
    if TIMES == 1:
        return x
    else:
        return tl.reshape(tl.broadcast_to(x[:, None], [x.shape[0], TIMES]), [x.shape[0] * TIMES])


@triton.jit
def find_runs(numbers, pages, work, step, CONFIG: tl.constexpr):
    """Each run's first token, which is NOWHERE or beyond if it has none, and its page."""
    # Test the number before multiplying it: junk could wrap around to a valid token.
    exists = is_index(numbers, tl.cdiv(work.row.length, CONFIG.block_size))
    offsets = (positions(step, CONFIG.piece, CONFIG) % CONFIG.block_size).to(tl.int32)
    missing = tl.where(numbers == NO_CHOICE, UNKNOWN, NOWHERE)
    pieces = tl.where(exists, numbers.to(tl.int32) * CONFIG.block_size + offsets, missing)
    within = tl.arange(0, CONFIG.BLOCK_N // CONFIG.run) * CONFIG.run % CONFIG.piece
    origins = spread(pieces, CONFIG.piece // CONFIG.run)
    firsts = origins + within
    if CONFIG.run == CONFIG.page_size:  # a piece's pages are side by side in the table: one address
        tokens, ahead = work.row.start + origins, within // CONFIG.run
    else:
        tokens, ahead = work.row.start + firsts, 0
    valid = firsts < work.row.length
    return firsts, page_numbers(pages, work.tile.batch, tokens, valid, CONFIG.page_size, ahead)


@triton.jit
def bad_runs(firsts, page, pages, row, CONFIG: tl.constexpr):
    """The runs that a query should see and cannot: not chosen, or on a page past the pool."""
    is_bad = firsts >= UNKNOWN
    if pages is not None:
        is_bad |= (page >= pages.pool) & (firsts + CONFIG.run > row.oldest)
    return is_bad


@triton.jit
def gather_tokens(firsts, page, pages, row, CONFIG: tl.constexpr):
    """From a step's runs to each of its keys."""
    offset, exists = within_page(pages, page, row.start + firsts, True, CONFIG.page_size)
    origins = firsts
    if pages is not None:
        origins, page = tl.where(exists, firsts, NOWHERE), spread(page, CONFIG.run)
    tokens = spread(origins, CONFIG.run) + tl.arange(0, CONFIG.BLOCK_N) % CONFIG.run
    valid = tokens < row.length
    if CONFIG.has_window:
        valid &= tokens >= row.oldest
    return Tokens(firsts, tokens, valid, page, spread(offset, CONFIG.run))


@triton.jit
def begin(cache, lists, work, CONFIG: tl.constexpr):
    """The program's list, and the cursor before its first step."""
    entries = own_entries(lists, work, CONFIG)
    numbers = block_numbers(lists, entries, work.first, CONFIG)
    upcoming = block_numbers(lists, entries, work.first + 1, CONFIG)
    firsts, page = find_runs(numbers, cache.pages, work, work.first, CONFIG)
    return entries, Cursor(firsts, page, upcoming, tl.full(firsts.shape, False, tl.int1))


@triton.jit
def advance(cursor, entries, cache, lists, work, step, CONFIG: tl.constexpr):
    """This step's tokens, and the cursor for the next."""
    tokens = gather_tokens(cursor.firsts, cursor.page, cache.pages, work.row, CONFIG)
    is_bad = cursor.is_bad | bad_runs(cursor.firsts, cursor.page, cache.pages, work.row, CONFIG)
    firsts, page = find_runs(cursor.upcoming, cache.pages, work, step + 1, CONFIG)
    upcoming = block_numbers(lists, entries, step + 2, CONFIG)
    return tokens, Cursor(firsts, page, upcoming, is_bad)


@triton.jit
def load_runs(x, head, tokens, SIZE: tl.constexpr, CONFIG: tl.constexpr):
    """A step's keys or values. The keys of a run share the 64-bit products of its address."""
    within = (tl.arange(0, CONFIG.BLOCK_N) % CONFIG.run)[:, None].to(tl.int64)
    channels = tl.arange(0, padded(SIZE))[None, :].to(tl.int64)
    offsets = within * x.strides[2] + channels * x.strides[3]
    addresses = row_starts(x, tokens.page, head, tokens.offset)[:, None] + offsets
    return tl.load(addresses, mask=tokens.valid[:, None] & (channels < SIZE), other=0.0)


@triton.jit
def load_kv(cache, work, tokens, dtype: tl.constexpr, CONFIG: tl.constexpr):
    """A step's keys and values in `dtype`, with zeros for those that are not valid."""
    keys = load_runs(cache.k, work.tile.key_head, tokens, CONFIG.head_dim, CONFIG)
    values = load_runs(cache.v, work.tile.key_head, tokens, CONFIG.head_dim_v, CONFIG)
    return widen(keys, dtype), widen(values, dtype)
