"""Where a cache's tokens are: which of them are live, and on which page."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core import checks
from sparse_attn.core.views import (
    disguise,
    entry,
    is_index,
    is_outside,
    load_clamped,
    reveal,
    table,
)


class Pages(NamedTuple):
    table: Any  # a [batch, pages per row] Table
    pool: int  # how many pages there are, disguised


def pages_of(k: Tensor, page_table: Tensor | None) -> tuple[Pages | None, int]:
    """The kernels' argument `pages`, and the page size that they are compiled for."""
    if page_table is None:
        return None, checks.MAX_TOKENS
    is_whole_row = page_table.shape[1] == 1  # then the size is a length, and must not be compiled
    size = checks.MAX_TOKENS if is_whole_row else max(1, k.shape[1])
    return Pages(table(page_table), *disguise(len(k))), size


def capacity_of(k: Tensor, page_table: Tensor | None) -> int:
    """The most tokens that a row can hold."""
    return k.shape[1] * (1 if page_table is None else page_table.shape[1])


@triton.jit
def live_tokens(lengths, starts, batch, capacity):
    """The row's first live token and how many there are: inside the cache, whatever came."""
    end = load_clamped(lengths, batch, 0, capacity)
    start = 0
    if starts is not None:
        start = load_clamped(starts, batch, 0, end)
    return start, end - start


@triton.jit
def is_bad_row(lengths, starts, batch, capacity):
    """Whether the row's length or start lies outside the cache. Its result is then NaN."""
    is_bad = is_outside(lengths, batch, capacity)
    if starts is not None:
        is_bad |= is_outside(starts, batch, capacity)
    return is_bad


@triton.jit
def page_numbers(pages, batch, tokens, live, PAGE_SIZE: tl.constexpr, ahead=0):
    """The cache's first index: the page so many `ahead` of each token's own, or the batch row."""
    if pages is None:
        return batch
    else:
        slots = tokens.to(tl.uint32) // PAGE_SIZE  # unsigned division takes fewer instructions
        return tl.load(entry(pages.table, (batch, slots.to(tl.int64) + ahead)), mask=live, other=-1)


@triton.jit
def within_page(pages, page, tokens, live, PAGE_SIZE: tl.constexpr):
    """Each token's index on the second axis, and whether it is live and its page exists."""
    if pages is None:
        return tokens, live
    else:
        return tokens.to(tl.uint32) % PAGE_SIZE, live & is_index(page, reveal(pages.pool))


def check_cache(
    k: Any, dtypes: Any, lengths: Any, starts: Any, page_table: Any, batch: int | None = None,
    size: int | None = None, device: torch.device | None = None,
) -> None:  # fmt: skip
    """Check the keys of a cache, and the tensors that say where its tokens are."""
    rows = {"B": batch, "S": None} if page_table is None else {"pages": None, "page size": None}
    checks.tensor("k", k, dtypes, rows | {"Hk": None, "D": size}, device)
    if page_table is not None:
        axes = {"B": batch, "pages per row": None}
        checks.tensor("page_table", page_table, checks.INDICES, axes, k.device)
    checks.integer("k's token count", capacity_of(k, page_table), 0, checks.MAX_TOKENS)
    checks.rows(len(k if page_table is None else page_table), k.device, lengths, starts)


def check_cache_values(
    k: Tensor, lengths: Tensor, starts: Tensor | None, page_table: Tensor | None
) -> None:
    """Refuse a row that leaves the cache, or a live page past the pool. This waits."""
    checks.token_numbers(capacity_of(k, page_table), lengths=lengths, starts=starts)
    if page_table is not None:
        is_live = pages_holding(k, page_table, 0 * lengths if starts is None else starts, lengths)
        wrong = is_live & (page_table >= len(k))
        checks.values("page_table", page_table, wrong, f"below {len(k)}, the pool's size")


def pages_holding(k: Tensor, page_table: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
    """Which entries of the table hold some of a row's tokens from `firsts` to `ends`."""
    edges = k.shape[1] * torch.arange(page_table.shape[1], device=k.device)
    return edges.maximum(firsts[:, None]) < (edges + k.shape[1]).minimum(ends[:, None])


def unpaged(x: Tensor, page_table: Tensor | None) -> tuple[Tensor, Tensor]:
    """For references: a [B, S, ...] cache, and [B, S], whether each token has a page.

    A negative page is a hole. One past the pool holds NaN.
    """
    if page_table is None:
        return x, torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    pool = x if len(x) else x.new_zeros((1, *x.shape[1:]))
    pages = pool[page_table.clamp(0, len(pool) - 1)]
    nan = torch.full((), torch.nan, device=x.device).to(x.dtype)
    pages = torch.where((page_table >= len(x))[..., None, None, None], nan, pages)
    return pages.flatten(1, 2), (page_table >= 0).repeat_interleave(x.shape[1], 1)
