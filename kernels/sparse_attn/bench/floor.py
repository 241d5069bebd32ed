"""The floor for decoding: a kernel that only streams as many bytes."""

import functools

import torch
import triton
import triton.language as tl

from sparse_attn.bench.timing import Run

SETTINGS = ((1024, 4), (2048, 4), (4096, 8))  # words from each buffer for one program, and warps


@triton.jit
def _read(first, second, sums, words, CHUNK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    a = tl.load(first + index, mask=index < words, other=0)
    b = tl.load(second + index, mask=index < words, other=0)
    tl.store(sums + tl.program_id(0), tl.sum((a ^ b) >> 16, 0))


def read(setting: tuple[int, int], first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Partial checksums of two int32 buffers of one size."""
    chunk, warps = setting
    sums = first.new_empty(triton.cdiv(len(first), chunk))
    _read[(len(sums),)](first, second, sums, len(first), chunk, num_warps=warps)
    return sums


def plain_reads(k: torch.Tensor, v: torch.Tensor, size: int, count: int) -> dict[str, list[Run]]:
    """For each launch setting, `count` reads of `size` bytes from disjoint parts of k and v."""
    words = size // 8
    pairs = list(zip(*(x.flatten().view(torch.int32).split(words)[:count] for x in (k, v))))
    expected = ((pairs[0][0] ^ pairs[0][1]) >> 16).sum()
    for setting in SETTINGS:
        if read(setting, *pairs[0]).sum() != expected:
            raise AssertionError(f"the plain read with setting {setting} missed some bytes")
    return {
        f"plain read/{setting}": [functools.partial(read, setting, *pair) for pair in pairs]
        for setting in SETTINGS
    }
