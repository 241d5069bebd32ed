"""A call for every launch setting that a device can be given, and for each option's own code."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from examples import strided
from sparse_attn.decoding.combine import plan_combine
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch
from sparse_attn.tiled.hopper import support
from tools import launches

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
SIZES = 64, 128, 256  # the head sizes that the tables of settings have
MAIN = "main"  # a call whose name starts so is a common one, whose spills are recorded
WHOLE = 12, 16, 16
ROWS, OFFSETS = torch.zeros(2).int(), torch.zeros(3).int()
PADDED: dict[str, Any] = {"starts": ROWS, "lengths": ROWS}
PACKED: dict[str, Any] = dict(
    layout="thd", cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS, max_seqlen_q=256, max_seqlen_k=256
)
Calls = Iterator[tuple[str, list[Launch]]]


def plain_name(size: int) -> str:
    return MAIN if size <= 128 else "plain"


def dense_calls(device: Device) -> Calls:
    portable = functools.partial(launches.dense_launches, device, "triton")
    light: dict[str, Any] = PADDED | {"softcap": 30.0, "alibi_slopes": torch.empty(4)}
    heavy: dict[str, Any] = light | {"bias": torch.empty(256, 256), "dropout_p": 0.1}
    for size in SIZES:
        yield f"{plain_name(size)} D={size}", portable(device.half_dtype, size)
        yield f"every option D={size}", portable(device.half_dtype, size, **heavy)
        yield f"every option fp32 D={size}", portable(FP32, size, **heavy)
    yield "every light option D=128", portable(device.half_dtype, 128, **light)
    yield "packed, negative scale D=59", portable(FP16, 59, **PACKED, scale=-1.0)
    yield "a bias for each key D=64", portable(FP16, 64, bias=torch.empty(256))


def tile_variants() -> dict[str, dict[str, Any]]:
    on_device = {"window_tiles": torch.ones(2, 3).long(), "text_lengths": torch.ones(1).int()}
    return {
        "whole tiles, no text": {"canvas": WHOLE, "text": 0},
        "tile order": {"canvas": WHOLE, "order": "tile", "window_tiles": [(1, 1, 1), (3, 1, 3)]},
        "tables, a group, negative scale": on_device | {"scale": -1.0, "group": 2},
        "small tiles, Dv=64": {"tile": (2, 4, 4), "value_size": 64, "scale": 0.0},
        "text first": {"text_first": True},
    }


def tile_calls(device: Device) -> Calls:
    portable = functools.partial(launches.tile_launches, device, "triton")
    for size in SIZES:
        yield (
            f"{plain_name(size)} D={size}",
            portable(device.half_dtype, size, canvas=WHOLE, text=0),
        )
        yield f"partial tiles D={size}", portable(device.half_dtype, size)
        yield f"partial tiles fp32 D={size}", portable(FP32, size)
    for size, tile in itertools.product(SIZES[1:], ((6, 8, 8), (4, 4, 4), (1, 2, 3))):
        found = portable(device.half_dtype, size, order="tile", tile=tile)
        yield f"tile order, partial {tile} D={size}", found
    for name, options in list(tile_variants().items())[1:]:
        yield name, portable(FP16, 128, **options)
    yield "partial tiles D=59", portable(FP16, 59)


def hopper_calls(device: Device) -> Calls:
    if not support.has_pipeline(device):
        return
    dense = functools.partial(launches.dense_launches, device, "hopper", BF16)
    tiles = functools.partial(launches.tile_launches, device, "hopper")
    for size in support.HEAD_SIZES:
        yield f"{MAIN} on Hopper, dense D={size}", dense(size)
        yield f"{MAIN} on Hopper, fixed bits D={size}", dense(size, deterministic=True)
        yield f"{MAIN} on Hopper, partial tiles D={size}", tiles(BF16, size)
    yield f"{MAIN} on Hopper, text first D=64", tiles(BF16, 64, text_first=True)
    yield f"{MAIN} on Hopper, partial tiles, no text", tiles(BF16, 128, text=0)
    yield f"{MAIN} on Hopper, dense, no groups", dense(128, group=1)
    yield "on Hopper, capped D=64", dense(64, **PADDED, softcap=30.0)
    yield "on Hopper, padded D=64", dense(64, **PADDED)
    yield "on Hopper, packed", dense(128, **PACKED)
    yield "on Hopper, packed, negative scale", dense(128, **PACKED, scale=-1.0)
    q = torch.empty(1, 300, 2, 128, dtype=BF16)
    operators, call = (strided.ATTEND, strided.ATTEND_BACKWARD), strided.StridedCall(q, q, q, 2)
    yield "on Hopper, the book's strided pattern", launches.both_passes(device, operators, call)
    for name, options in tile_variants().items():
        yield f"on Hopper, {name}", tiles(FP16, 128, **options)


def list_calls(device: Device) -> Calls:
    portable, half = functools.partial(launches.list_launches, device, "triton"), device.half_dtype
    options: dict[str, Any] = PADDED | dict(softcap=30.0, has_lengths=True, heads=(8, 2, 8))
    yield "blocks of 128", portable(half, 128, (128, 128))
    yield "blocks of 64", portable(half, 128, (64, 64))
    yield "bit masks, any sizes D=256", portable(half, 256, (48, 100), has_bits=True, **options)
    yield "packed fp32 D=59", portable(FP32, 59, (128, 32), **PACKED)
    yield "a list a token", portable(half, 128, (64, 1), has_bias=True)
    yield (
        "a list a token, a large group",
        portable(half, 128, (64, 1), (32, 2, 2), deterministic=True),
    )
    yield "a list a token D=256", portable(half, 256, (64, 1), has_bias=True, **options)
    for dtype, size, is_fixed in ((half, 128, False), (half, 256, True), (FP32, 256, True)):
        found = portable(dtype, size, (200, 40), has_bias=True, deterministic=is_fixed, **PACKED)
        yield f"a bias {dtype} D={size}", found
        yield f"scores {dtype} D={size}", launches.block_score_launches(device, dtype, size)
    for width in (16, 128):
        yield f"{width} entries", launches.sort_launches(device, width)
    if support.has_pipeline(device):
        hopper = functools.partial(launches.list_launches, device, "hopper", BF16)
        yield f"{MAIN} on Hopper D=128", hopper(128, (128, 128))
        yield f"{MAIN} on Hopper, a list a head", hopper(128, (128, 128), (8, 2, 8))
        yield f"{MAIN} on Hopper, a long group", hopper(128, (128, 128), tokens=16_384)
        yield f"{MAIN} on Hopper, blocks of 64", hopper(128, (64, 64))
        yield "on Hopper, bit masks", hopper(128, (128, 128), has_bits=True)
        yield "on Hopper, any sizes D=64", hopper(64, (200, 100), has_lengths=True, **PADDED)


def decoding_calls(device: Device) -> Calls:
    decode, half = functools.partial(launches.decode_launches, device), device.half_dtype
    for size, (cache, dtype) in itertools.product(
        SIZES, dict(half=half, fp8=half, fp32=FP32).items()
    ):
        name = plain_name(size) if cache != "fp32" else "plain"
        own = functools.partial(decode, dtype, size, is_fp8=cache == "fp8")
        yield f"{name}, {cache} D={size}", own()
        yield f"a large group, {cache} D={size}", own(128, 16)
        yield f"every option, {cache} D={size}", own(128, 16, True)
    for block_size, has_options in ((None, False), (None, True), (1, True), (8, False), (48, True)):
        found = decode(FP16, 128, 64, block_size, has_options)
        yield f"block_size={block_size} options={has_options}", found
    yield "block_size=2 fp32", decode(FP32, 128, 4, 2, True)
    yield "block_size=2 fp32, no slopes", decode(FP32, 128, 4, 2, True, alibi_slopes=None)
    yield "block_size=1 D=64", decode(FP16, 64, 64, 1, True)
    yield "fp32 queries, fp8 D=256", decode(FP32, 256, 128, 16, True, is_fp8=True)
    yield "D=59", decode(FP16, 59, 7, 256, True)
    for is_fp8 in (False, True):
        crowd = 3 * device.sm_count
        found = decode(half, 128, block_size=None, is_fp8=is_fp8, batch=crowd, num_splits=None)
        yield f"an uneven crowd, fp8={is_fp8}", found
    for count, size in ((2, 1), (8, 128), (16, 59), (32, 128), (100, 256)):
        outs, lses = torch.empty(count, 3, 99, size), torch.empty(count, 3, 99)
        launch = plan_combine(outs, lses, outs[0].half(), lses[0], device.has_pdl)
        yield f"{count} parts D={size}", [launch]


def selection_calls(device: Device) -> Calls:
    half = device.half_dtype
    yield f"{MAIN}, one token", launches.append_launches(device, half, 128, 1)
    yield "many tokens fp32 D=256", launches.append_launches(device, FP32, 256, 9)
    yield "many tokens fp8 D=128", launches.fp8_append_launches(device, 128, 9)
    for parts in (1, 2):
        scores = functools.partial(launches.score_launches, device, parts=parts)
        for size in SIZES:
            yield f"{plain_name(size)}, {parts} parts D={size}", scores(half, size)
        for dtype, size in ((half, 96), (half, 256), (FP32, 59), (FP32, 256)):
            found = scores(dtype, size, group=48, has_options=True)
            yield f"every option, {parts} parts {dtype} D={size}", found
    for size in (128, 256):
        found = launches.score_launches(device, BF16, size, 1, queries=torch.float16)
        yield f"fp16 queries, bf16 summaries D={size}", found[1:2]
    for dtype, size in ((half, 64), (half, 128), (FP32, 256)):
        name = plain_name(size) if dtype == half else "plain"
        yield f"{name}, a step {dtype} D={size}", launches.step_launches(device, dtype, size)
    for blocks in (512, 1024, 2048, 4096, 8192, 16384):
        yield f"{MAIN}, {blocks} blocks", launches.choice_launches(device, blocks)


@functools.cache
def settings(device: Device) -> dict[tuple[str, str], Launch]:
    """Each launch, by the names of its kernel and its call."""
    calls = itertools.chain(
        ((f"{name}, dense", found) for name, found in dense_calls(device)),
        ((f"{name}, tiles", found) for name, found in tile_calls(device)),
        ((f"{name}, lists", found) for name, found in list_calls(device)),
        hopper_calls(device), decoding_calls(device), selection_calls(device),
    )  # fmt: skip
    return {(launch.kernel.__name__, name): launch for name, found in calls for launch in found}
