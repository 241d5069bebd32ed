"""The start of a decoding program: it waits for the kernel before it, and finds its work."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparse_attn.core.pdl import prefetch
from sparse_attn.core.tensors import entry
from sparse_attn.decoding.scheduler import reassign
from sparse_attn.decoding.work import Work, find_row, has_bad_sizes, locate, own_steps, share


@triton.jit
def prefetch_list(grid, lists, tile, split, CONFIG: tl.constexpr):
    """Warm the L2 cache with this split's first entry of a full list.

    With no counts, `own_steps` needs this same share, and so finds its division done.
    """
    if lists.blocks is not None:
        steps = tl.cdiv(lists.width * CONFIG.block_size, CONFIG.BLOCK_N)
        first, _ = share(steps, split, grid.splits)
        index = tl.minimum(first * CONFIG.BLOCK_N // CONFIG.block_size, lists.width - 1)
        prefetch(entry(lists.blocks, (tile.batch, tile.key_head, tl.maximum(index, 0))))


@triton.jit
def prefetch_pages(grid, cache, tile, split, CONFIG: tl.constexpr):
    """The same for a row's page table, of which each of the row's programs takes a part."""
    if cache.pages is not None:
        width, part = cache.capacity // CONFIG.page_size, split * grid.key_heads + tile.key_head
        each = tl.cdiv(width, grid.splits * grid.key_heads)
        for quarter in tl.static_range(4):
            index = tl.minimum(part * each + quarter * (each // 4), width - 1)
            prefetch(entry(cache.pages.table, (tile.batch, tl.maximum(index, 0))))


@triton.jit
def wait_for_inputs(grid, cache, lists, tile, split, CONFIG: tl.constexpr):
    """With PDL, the kernel before this one may still be writing q or the lists."""
    if CONFIG.uses_pdl:
        prefetch_list(grid, lists, tile, split, CONFIG)
        prefetch_pages(grid, cache, tile, split, CONFIG)
        gdc_wait()
        if grid.splits > 1:  # only for the combine: a large kernel would crowd the emptiest SMs
            gdc_launch_dependents()


@triton.jit
def schedule(grid, cache, lists, CONFIG: tl.constexpr):
    """This program's queries, its batch row of the cache, and its range of steps."""
    tile, split = locate(grid, CONFIG)
    place = tile.batch, tile.tokens * grid.key_heads * CONFIG.group + tile.heads, split
    wait_for_inputs(grid, cache, lists, tile, split, CONFIG)
    splits = grid.splits
    if grid.scheduler is not None:
        tile, split, splits = reassign(grid, cache, lists, tile, split, CONFIG)
    row, window = find_row(grid, cache, tile.batch, CONFIG), (grid.before, grid.after)
    is_bad = has_bad_sizes(cache, lists, tile.batch)
    first, end, listed = own_steps(lists, tile.batch, row, split, splits, CONFIG)
    return Work(tile, row, window, grid.key_heads, split, first, end, listed, is_bad, place)
