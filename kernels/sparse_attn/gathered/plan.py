"""The launches of the gathering kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from sparse_attn.calls import ListCall
from sparse_attn.core.score_mod import make_score_mod, needs_precise_tanh
from sparse_attn.core.softmax import scale_or_default
from sparse_attn.core.tensors import table, view
from sparse_attn.gathered.backward_by_key import backward_by_key, dkv_by_key, prepare_kernel
from sparse_attn.gathered.by_query import dq_by_query, forward_by_query
from sparse_attn.gathered.forward_by_key import forward_by_key, merge_entries
from sparse_attn.gathered.rows import Config
from sparse_attn.gathered.runs import Chunks
from sparse_attn.patterns.block_list_plan import key_blocks, list_attention, list_problem
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.runtime.recording import empty
from sparse_attn.runtime.settings import Settings
from sparse_attn.tiled.plan import Backward, save
from sparse_attn.tiled.settings import AllSettings, tiled_settings

FEW_ROWS = 16  # in a list: the least that tensor cores take. With fewer, go block by block
BY_KEY_BLOCK = 64  # keys: the largest block that the forward pass takes block by block
# Rows for one program that goes block by block. With fewer, the programs that run together need
# fewer queries in L2. But in the backward pass each must add its own dK and dV.
FORWARD_ROWS, BACKWARD_ROWS = 512, 2048
PARTS_BYTES = 2**29  # for the parts of one launch
# For 16-bit heads of up to 128. BLOCK_M is always the rows.
HOPPER = AllSettings(Settings(64, 64, 4, 3), Settings(64, 64, 4, 2), Settings(128, 64, 8, 1))
HOPPER_BY_KEY = Settings(64, 64, 4, 1, 128)  # four programs on an SM hide each other's loads
HOPPER_FEW_ROWS = Settings(16, 32, 1, 3)  # one warp, which needs no barrier


def together(call: ListCall) -> int:
    """The query heads that share both a list and a key head."""
    q, k, _ = call.qkv()
    return 1 if call.blocks.shape[1] > k.shape[1] else q.shape[1] // k.shape[1]


def goes_by_key(call: ListCall) -> bool:
    """Whether the forward pass does, if a tile holds a block. Its parts are rounded to 16 bits."""
    has_few_rows = call.query_block_size * together(call) < FEW_ROWS
    return has_few_rows and call.block_size <= BY_KEY_BLOCK and call.q.element_size() == 2


def _settings(call: ListCall, device: Device) -> AllSettings:
    size, itemsize = max(call.k.shape[-1], call.v.shape[-1]), call.q.element_size()
    if device.is_hopper and itemsize == 2 and size <= 128:
        return HOPPER
    forward, dq, dkv = tiled_settings(device, size, itemsize, True, None)
    return AllSettings(forward, dq, dkv._replace(BLOCK_M=dkv.BLOCK_N, BLOCK_N=dkv.BLOCK_M))


def _forward_settings(call: ListCall, device: Device) -> tuple[Settings, Settings]:
    """For going token by token, and for going block by block."""
    if (settings := _settings(call, device)) is not HOPPER:
        return settings.forward, settings.forward
    has_few_rows = call.query_block_size * together(call) <= FEW_ROWS
    return HOPPER_FEW_ROWS if has_few_rows else settings.forward, HOPPER_BY_KEY


def _configure(call: ListCall, settings: Settings, is_one_list: bool) -> Config:
    """`is_one_list`: a tile's rows all come from one."""
    q, k, v = call.qkv()
    rows = call.query_block_size * together(call)

    def fitted(size: int, most: int) -> int:
        return min(most, max(16, triton.next_power_of_2(size)))

    keys = fitted(call.block_size, settings.BLOCK_N)
    return Config(
        fitted(rows if is_one_list else settings.BLOCK_M, settings.BLOCK_M), keys, k.shape[3],
        v.shape[3], q.shape[1] // k.shape[1], together(call), rows, call.query_block_size,
        call.block_size, triton.cdiv(call.block_size, keys),
        needs_precise_tanh(q.dtype, call.softcap),
    )  # fmt: skip


def _head_sets(call: ListCall) -> int:
    """In one sequence."""
    return call.qkv()[0].shape[1] // together(call)


def _score_mods(call: ListCall) -> tuple[Any, Any]:
    scale, has_bias = scale_or_default(call.scale, call.q.shape[-1]), call.entry_bias is not None
    return make_score_mod(scale, call.softcap, None, has_bias), table(call.entry_bias)


def _by_query(kernel: Any, call: ListCall, settings: Settings, *tensors: Any) -> Launch:
    config, sets = _configure(call, settings, True), _head_sets(call)
    tiles = call.blocks.shape[2] * triton.cdiv(config.list_rows, config.BLOCK_M)
    args = *tensors, list_problem(call, sets, tiles, False), *_score_mods(call), config
    return Launch(kernel, call.sequences * sets * tiles, args, settings.options)


def _chunks(call: ListCall, config: Config, rows: int, first: int = 0) -> tuple[Chunks, int]:
    """The transposed lists, and the programs that share one chunk of them, `rows` for each."""
    assert call.entries is not None
    count, entries = call.entries.shape[2:]
    share = max(1, rows // config.list_rows)
    sizes = do_not_specialize(count, entries // max(call.blocks.shape[3], 1), share, first)
    return Chunks(call.key_blocks, call.entries, *sizes), triton.cdiv(entries, share)


def plan_forward(call: ListCall, out: Tensor, lse: Tensor, device: Device) -> list[Launch]:
    """The launches that fill `out` and `lse`, which have heads before tokens."""
    qkv, results = tuple(map(view, call.qkv())), (view(out), table(lse))
    by_query, settings = _forward_settings(call, device)
    is_one_piece = call.block_size <= settings.BLOCK_N
    if call.entries is None or not (goes_by_key(call) and is_one_piece and call.blocks.shape[3]):
        return [_by_query(forward_by_query, call, by_query, qkv, results)]

    config, sets = _configure(call, settings, False), _head_sets(call)
    problem, merging = list_problem(call, sets, 1, True), config._replace(BLOCK_M=16)
    total, rows = (
        call.sequences * sets * call.entries.shape[2],
        call.entries.shape[3] * config.list_rows,
    )
    at_once = min(total, max(1, PARTS_BYTES // (rows * (2 * config.head_dim_v + 4))))
    outs, lses = empty(out, (at_once, 1, rows, config.head_dim_v)), empty(lse, (at_once, rows))
    parts, launches = (view(outs), table(lses)), []
    for first in range(0, total, at_once):
        chunks, shares = _chunks(call, config, FORWARD_ROWS, first)
        count = min(at_once, total - first)
        args = qkv, parts, problem, chunks, *_score_mods(call), config
        launches.append(Launch(forward_by_key, count * shares, args, settings.options))
        tiles = triton.cdiv(chunks.query_blocks * config.list_rows, merging.BLOCK_M)
        merged = parts, results, call.blocks, problem, chunks, merging
        launches.append(Launch(merge_entries, count * tiles, merged, {}))
    return launches


def plan_backward(call: ListCall, tensors: Backward, device: Device) -> list[Launch]:
    """The launches that fill the gradients, which are fp32 and start at 0."""
    attention, settings = list_attention(call), _settings(call, device)
    saved, scale = save(attention, tensors.grad_out), attention.factor
    forward = view(tensors.out), table(tensors.lse), table(tensors.grad_lse)
    entry_sums = None if tensors.grad_bias is None else tuple(map(table, tensors.grad_bias))
    grads: Sequence[Any] = *map(view, tensors[4:7]), entry_sums
    config, sets = _configure(call, settings.dkv, False), _head_sets(call)
    chunks, shares = _chunks(call, config, BACKWARD_ROWS)
    rest = list_problem(call, sets, 1, True), chunks, *_score_mods(call), config
    # In fp32 the weights need `finish_queries`. And a product for dQ needs 16 keys.
    if call.deterministic or call.q.dtype == torch.float32 or config.BLOCK_N < 16:
        first = _by_query(
            dq_by_query, call, settings.dq, saved, (forward, grads[0], grads[3], scale)
        )
        kernel, results = dkv_by_key, (*grads[1:3], scale)
        programs = call.sequences * attention.k.shape[1] * key_blocks(call)
    else:
        _, heads, tokens, _ = attention.q.shape
        tiles = attention.programs_over(attention.q, config.BLOCK_M)
        first = Launch(prepare_kernel, tiles, (saved, forward, heads, tokens, config), {})
        kernel, results = backward_by_key, (*grads, scale)
        programs = call.sequences * sets * chunks.per_set * shares
    args = saved, results, *rest
    return [first, Launch(kernel, programs * config.pieces, args, settings.dkv.options)]
