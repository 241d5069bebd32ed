"""From a checked call to the one or two launches that decode it."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import DecodeCall
from sparse_attn.core.block_lists import fitted_block_size
from sparse_attn.core.fp8 import cache_view, scale_of
from sparse_attn.core.paging import pages_of
from sparse_attn.core.pdl import pdl_options
from sparse_attn.core.score_mod import make_score_mod, needs_precise_tanh
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.core.tensors import View, table, view
from sparse_attn.decoding.combine import plan_combine
from sparse_attn.decoding.kernel import DecodeScoreMod, decode_kernel
from sparse_attn.decoding.lists import Lists
from sparse_attn.decoding.scheduler import split_scheduler
from sparse_attn.decoding.settings import CROWD, CROWDED, LEAN_REGISTERS, decode_settings
from sparse_attn.decoding.splits import choose_splits
from sparse_attn.decoding.work import Cache, Config, Grid
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import DoNotSpecialize, Launch
from sparse_attn.runtime.recording import empty
from sparse_attn.runtime.settings import Settings


def choose_settings(call: DecodeCall, device: Device) -> Settings:
    _, tokens, query_heads, head_dim = call.queries.shape
    queries, head_dim_v = tokens * query_heads // call.k.shape[2], call.v.shape[3]
    itemsize = 4 if call.q.dtype == torch.float32 else call.k.element_size()
    settings = decode_settings(device, queries, max(head_dim, head_dim_v), itemsize)
    is_crowded = len(call.q) * call.k.shape[2] > CROWD * device.sm_count and not device.is_cramped
    is_common = (settings.BLOCK_M, head_dim, head_dim_v) == (16, 128, 128)
    if is_crowded and is_common and call.splits is None:
        settings = CROWDED.get(itemsize, settings)
    if call.bias is not None:  # it may be loaded ahead for every key, and needs shared memory too
        keys = min(settings.BLOCK_N, 64 if max(head_dim, head_dim_v) <= 128 else 32)
        if call.page_table is not None and call.block_size % 4:
            # Steps of 16 keys in pieces of 1 or 2 crash Triton 3.6's RemoveLayoutConversions pass.
            keys = max(keys, 32)
        settings = settings._replace(BLOCK_N=keys)
    return settings


def configure(call: DecodeCall, device: Device) -> tuple[Config, dict[str, int]]:
    """What the kernel is compiled for, and the compiler's options."""
    _, tokens, query_heads, head_dim = call.queries.shape
    settings, page_size = choose_settings(call, device), pages_of(call.k, call.page_table)[1]
    if call.blocks is None and call.bias is None:
        block_size = settings.BLOCK_N  # nothing depends on it
    else:
        block_size = fitted_block_size(call.block_size, call.capacity)
    piece = math.gcd(block_size, settings.BLOCK_N)
    run = math.gcd(piece, page_size)
    if call.starts is not None and page_size < call.capacity:
        run = 1  # blocks are counted from the start and pages from 0, so any run could cross
    config = Config(
        head_dim, call.v.shape[3], query_heads // call.k.shape[2], settings.BLOCK_M,
        settings.BLOCK_N, block_size, page_size, piece, run, tokens > 1 or call.left >= 0,
        needs_precise_tanh(call.q.dtype, call.softcap), device.has_pdl,
    )  # fmt: skip
    is_lean = (call.k.element_size(), settings.BLOCK_M, settings.warps) == (2, 16, 4) and run >= 16
    fits_three = device.has_large_memory and max(head_dim, config.head_dim_v) <= 128  # on an SM
    if device.has_pdl and is_lean and fits_three:
        settings = settings._replace(registers=LEAN_REGISTERS)
    elif call.k.element_size() == 1 and device.capability in (80, 120) and head_dim <= 64:
        settings = settings._replace(registers=255)  # ptxas would stop at 168, and spill
    return config, settings.options | pdl_options(device.has_pdl)


def keys_read(call: DecodeCall, config: Config) -> int:
    """The most keys that one key head's programs step over."""
    if call.blocks is not None:
        return call.blocks.shape[2] * config.block_size
    return call.capacity if call.left < 0 else min(call.capacity, call.left + call.queries.shape[1])


def make_grid(call: DecodeCall, config: Config, device: Device) -> tuple[int, Grid]:
    """The number of programs, and the kernel's `grid`."""
    (batch, tokens, _, _), key_heads = call.queries.shape, call.k.shape[2]
    tiles = key_heads * triton.cdiv(tokens * config.group, config.BLOCK_M)
    is_uneven = batch > 1 and (call.blocks is None or call.counts is not None)  # or may be
    splits = call.splits or choose_splits(
        batch, tiles, keys_read(call, config), head_size=max(config.head_dim, config.head_dim_v),
        dtype=call.k.dtype, uneven=is_uneven, multiprocessors=device.sm_count,
    )  # fmt: skip
    is_shared = is_uneven and call.splits is None and splits > 1
    sides = (call.left, call.capacity), (call.right, tokens)
    window = [most if side < 0 else min(side, most) for side, most in sides]
    grid = Grid(
        DoNotSpecialize(key_heads), DoNotSpecialize(splits),
        DoNotSpecialize(tokens) if config.has_window else 1, DoNotSpecialize(window[0]),
        DoNotSpecialize(window[1]), split_scheduler(batch, call.q) if is_shared else None,
    )  # fmt: skip
    return batch * splits * tiles, grid


def run_view(x: Tensor, config: Config, device: Device) -> View:
    """A cache, with its usual strides compiled in, which makes a run's address cheap."""
    data, (page, head, token, channel) = cache_view(x, device)
    token_size = x.shape[2] * x.shape[3]
    return View(data, (
        tl.constexpr(page) if page == config.page_size * token_size else page, head,
        tl.constexpr(token) if token in (x.shape[3], token_size) else token, channel,
    ))  # fmt: skip


def make_cache(call: DecodeCall, config: Config, device: Device) -> Cache:
    return Cache(
        run_view(call.k, config, device), run_view(call.v, config, device),
        table(call.lengths), table(call.starts), pages_of(call.k, call.page_table)[0],
        scale_of(call.k, call.k_factor, call.k_scales),
        scale_of(call.v, call.v_factor, call.v_scales), DoNotSpecialize(call.capacity),
    )  # fmt: skip


def make_lists(call: DecodeCall) -> Lists:
    blocks = call.blocks
    spare = None if blocks is None or call.is_distinct else empty(blocks, blocks.shape)
    width = DoNotSpecialize(0 if blocks is None else blocks.shape[2])
    return Lists(table(blocks), table(call.counts), width, spare)


def decode_score_mod(call: DecodeCall) -> DecodeScoreMod:
    slopes = None if call.slopes is None else call.slopes.expand(len(call.q), -1)
    scale = scale_or_default(call.scale, call.q.shape[-1])
    common = make_score_mod(scale, call.softcap, slopes, scales_first=True)  # memory is the limit
    width = DoNotSpecialize(0 if call.bias is None else call.bias.shape[2])
    return DecodeScoreMod(common, table(call.bias), width, table(call.sinks))


def plan_decode(call: DecodeCall, results: Sequence[Tensor], device: Device) -> list[Launch]:
    """The launches that fill the output and the lse."""
    out, lse = results
    if not out.numel():
        return []
    config, options = configure(call, device)
    programs, grid = make_grid(call, config, device)
    out, lse = out.flatten(1, -2), lse.flatten(1)  # a row for each query token and head
    if grid.splits == 1:
        outs, lses, combine = out[:, :, None], lse[:, :, None], []
    else:  # one batch row's splits follow another's, so that a row can take its neighbours'
        shape = lse.shape[1], len(lse), int(grid.splits)
        outs, lses = (empty(lse, x).transpose(0, 1) for x in ((*shape, out.shape[2]), shape))
        offsets = grid.scheduler.split_offsets if grid.scheduler else None
        parts = outs.movedim(2, 0), lses.movedim(2, 0)
        combine = [plan_combine(*parts, out, lse, config.uses_pdl, offsets)]
    args = (
        view(call.queries.transpose(1, 2)), make_cache(call, config, device), make_lists(call),
        decode_score_mod(call), (view(outs), table(lses)), grid, config,
    )  # fmt: skip
    return [Launch(decode_kernel, programs, args, options), *combine]
