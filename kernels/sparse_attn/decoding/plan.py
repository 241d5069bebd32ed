"""From checked tensors to the one or two launches that decode them."""

import math

import torch
import triton
import triton.language as tl

from sparse_attn.core.block_lists import fitted_block_size
from sparse_attn.core.fp8 import cache_view, scale_of
from sparse_attn.core.paging import pages_of
from sparse_attn.core.pdl import pdl_options
from sparse_attn.core.score_mod import make_score_mod, needs_precise_tanh
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.core.tensors import View, disguise, table, view
from sparse_attn.decoding.call import Call
from sparse_attn.decoding.combine import plan_combine
from sparse_attn.decoding.kernel import Bias, attend_splits
from sparse_attn.decoding.lists import Lists
from sparse_attn.decoding.scheduler import make_pool
from sparse_attn.decoding.settings import CROWD, CROWDED, LEAN_REGISTERS, decode_settings
from sparse_attn.decoding.splits import choose_splits
from sparse_attn.decoding.walk import Band, Config
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch


def allocate(q: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for the output and the lse."""
    return q.new_empty((*q.shape[:-1], v.shape[3])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def compiled_shape(call: Call, device: Device) -> tuple[Config, dict[str, int]]:
    """What the kernel is compiled for, and the compiler's options."""
    _, tokens, query_heads, head_dim = call.queries.shape
    group, head_dim_v = query_heads // call.k.shape[2], call.v.shape[3]
    itemsize = 4 if call.q.dtype == torch.float32 else call.k.element_size()
    config = decode_settings(device, tokens * group, max(head_dim, head_dim_v), itemsize)
    is_crowded = len(call.q) * call.k.shape[2] > CROWD * device.sm_count
    is_crowded &= not device.is_cramped
    if is_crowded and call.splits is None and (config.rows, head_dim, head_dim_v) == (16, 128, 128):
        config = CROWDED.get(itemsize, config)
    if call.bias is not None:  # it may be loaded ahead for every key, and needs shared memory too
        most = 64 if max(head_dim, head_dim_v) <= 128 else 32
        config = config._replace(BLOCK_N=min(config.BLOCK_N, most))
    if call.blocks is None and call.bias is None:
        block_size = config.BLOCK_N  # nothing depends on it
    else:
        block_size = fitted_block_size(call.block_size, call.capacity)
    if call.bias is not None and call.page_table is not None and block_size % 4:
        # Steps of 16 keys in pieces of 1 or 2 crash Triton 3.6's RemoveLayoutConversions pass.
        config = config._replace(BLOCK_N=max(config.BLOCK_N, 32))
    page_size = pages_of(call.k, call.page_table)[1]
    piece = math.gcd(block_size, config.BLOCK_N)
    run = math.gcd(piece, page_size)
    if call.starts is not None and page_size < call.capacity:
        run = 1  # blocks are counted from the start and pages from 0, so any run could cross
    shape = Config(
        head_dim, head_dim_v, group, config.rows, block_size, page_size, config.BLOCK_N,
        piece, run, needs_precise_tanh(call.q.dtype, call.softcap), device.has_pdl,
    )  # fmt: skip
    options = {"num_warps": config.warps, "num_stages": config.stages}
    is_lean = (itemsize, config.rows, config.warps) == (2, 16, 4) and run >= 16
    if shape.uses_pdl and is_lean and max(head_dim, head_dim_v) <= 128:
        options["maxnreg"] = LEAN_REGISTERS
    return shape, options | pdl_options(shape.uses_pdl)


def band_of(call: Call) -> Band | None:
    """None if the only query sees every live key."""
    tokens = call.queries.shape[1]
    if tokens == 1 and call.left < 0:
        return None
    sides = ((call.left, call.capacity), (call.right, tokens))
    return Band(*disguise(tokens, *(most if side < 0 else min(side, most) for side, most in sides)))


def keys_read(call: Call, shape: Config) -> int:
    """The most keys that one key head's programs step over."""
    if call.blocks is not None:
        return call.blocks.shape[2] * shape.block_size
    return call.capacity if call.left < 0 else min(call.capacity, call.left + call.queries.shape[1])


def run_view(x: torch.Tensor, shape: Config, device: Device) -> View:
    """A cache, with its usual strides compiled in, which makes a run's address cheap."""
    data, (plane, head, token, channel) = cache_view(x, device)
    token_size = x.shape[2] * x.shape[3]
    return View(data, (
        tl.constexpr(plane) if plane == shape.page_size * token_size else plane, head,
        tl.constexpr(token) if token in (x.shape[3], token_size) else token, channel,
    ))  # fmt: skip


def plan(call: Call, out: torch.Tensor, lse: torch.Tensor, device: Device) -> list[Launch]:
    """The launches that fill `out` and `lse`."""
    (batch, tokens, _, head_dim), key_heads = call.queries.shape, call.k.shape[2]
    shape, options = compiled_shape(call, device)
    tiles = triton.cdiv(tokens * shape.group, shape.rows)
    is_uneven = batch > 1 and (call.blocks is None or call.counts is not None)  # or may be
    splits = call.splits or choose_splits(
        batch, key_heads * tiles, keys_read(call, shape), head_size=max(head_dim, shape.head_dim_v),
        dtype=call.k.dtype, uneven=is_uneven, multiprocessors=device.sm_count,
    )  # fmt: skip
    is_dealt = is_uneven and call.splits is None and splits > 1
    pool = make_pool(batch, out.device) if is_dealt else None

    out, lse = out.flatten(1, -2), lse.flatten(1)  # a row for each query token and head
    if splits == 1:
        outs, lses, combine = out[:, :, None], lse[:, :, None], []
    else:  # one batch row's slots follow another's, so that a row can take its neighbours'
        outs = lse.new_empty((lse.shape[1], batch, splits, shape.head_dim_v)).transpose(0, 1)
        lses = lse.new_empty((lse.shape[1], batch, splits)).transpose(0, 1)
        parts = outs.movedim(2, 0), lses.movedim(2, 0)
        combine = [plan_combine(*parts, out, lse, shape.uses_pdl, pool.hands if pool else None)]

    blocks, bias = call.blocks, call.bias
    width = 0 if blocks is None else blocks.shape[2]
    spare = None if blocks is None or call.is_distinct else blocks.new_empty(blocks.shape)
    slopes = None if call.slopes is None else call.slopes.expand(batch, -1)
    scale = scale_or_default(call.scale, head_dim)
    args = (
        view(call.queries.transpose(1, 2)), *(run_view(x, shape, device) for x in (call.k, call.v)),
        view(outs), table(lses), table(call.lengths), table(call.starts),
        Lists(table(blocks), table(call.counts), disguise(width)[0], spare),
        pages_of(call.k, call.page_table)[0],
        scale_of(call.k, call.k_factor, call.k_scales),
        scale_of(call.v, call.v_factor, call.v_scales),
        make_score_mod(scale, call.softcap, slopes, scales_first=True),  # memory is the limit
        None if bias is None else Bias(table(bias), *disguise(bias.shape[2])),
        band_of(call), table(call.sinks), pool, call.capacity, key_heads, splits, shape,
    )  # fmt: skip
    return [Launch(attend_splits, batch * splits * key_heads * tiles, args, options), *combine]
