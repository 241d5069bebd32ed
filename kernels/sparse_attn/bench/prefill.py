"""Attention with a list for each query block or each token, beside other kernels for such lists.

Our times include sorting the lists, and transposing them where a pass needs that. A rival's do not.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor

from sparse_attn.bench import prefill_rivals as rivals
from sparse_attn.bench.contest import race
from sparse_attn.bench.timing import Run
from sparse_attn.ops.block_sparse import block_sparse_attention, prepare_blocks
from sparse_attn.ops.select_prefill import select_prefill_blocks
from sparse_attn.runtime.backends import choose
from sparse_attn.runtime.device import Device, describe, half_dtype
from sparse_attn.testing import assert_accurate, random_qkv
from sparse_attn.tiled.hopper.support import has_pipeline

CHECKED = 256  # queries at the end, in the last key head's group


class Case(NamedTuple):
    tokens: int
    query_heads: int
    key_heads: int
    block_size: int
    query_block_size: int
    blocks: int  # in a list
    causal: bool = False
    uneven: bool = False  # lists hold from 1 to twice that many
    head_size: int = 128


def _tenth(tokens: int) -> Case:
    return Case(tokens, 32, 8, 128, 128, max(8, tokens // 1280), causal=True)


CASES = {
    "128-grouped": Case(65_536, 32, 8, 128, 128, 48),
    "128": Case(65_536, 32, 32, 128, 128, 48),
    "128-uneven": Case(65_536, 32, 8, 128, 128, 48, uneven=True),
    "64": Case(32_768, 12, 12, 64, 64, 64),
    "token-32/2": Case(32_768, 32, 2, 64, 1, 16, causal=True),
    "token-32/8": Case(32_768, 32, 8, 64, 1, 16, causal=True),
    **{f"128-causal-{n}K": _tenth(1024 * n) for n in (2, 8, 32, 128, 256)},
}


class Workload:
    """A case's random tensors. A causal list has the first block, the last two, and random ones."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, dtype = case, half_dtype(device)
        shapes = [(1, case.tokens, x, case.head_size) for x in (case.query_heads, case.key_heads)]
        self.qkv = random_qkv(shapes[0], shapes[1], dtype=dtype, device=device)
        self.grad_out = random_qkv(shapes[0], (), dtype=dtype, device=device, seed=1)[0]
        numbers = torch.arange(case.tokens // case.block_size, device=device)
        lasts = torch.arange(0, case.tokens, case.query_block_size, device=device)[:, None]
        own = (lasts + case.query_block_size - 1) // case.block_size
        draw = functools.partial(
            torch.rand, generator=torch.Generator(device).manual_seed(0), device=device
        )
        merits = draw(1, case.key_heads, len(own), len(numbers))
        if case.causal:
            merits = (merits + ((numbers == 0) | (numbers >= own - 1))).masked_fill(
                numbers > own, -1
            )
        best = merits.topk(case.blocks * (1 + case.uneven))
        self.lists = best.indices.int().masked_fill(best.values < 0, -1)
        if case.uneven:
            self.lists.masked_fill_(
                numbers[: 2 * case.blocks] > 2 * case.blocks * draw(*merits.shape[:3], 1), -1
            )
        self.sizes: dict[str, Any] = {
            "block_size": case.block_size,
            "query_block_size": case.query_block_size,
        }

    @property
    def flops(self) -> int:
        """Of the forward pass. Under a causal mask, a query sees half of its own block."""
        case = self.case
        pairs = int((self.lists >= 0).sum()) * case.query_block_size * case.block_size
        pairs -= case.causal * case.key_heads * case.tokens * case.block_size // 2
        return 4 * case.head_size * pairs * case.query_heads // case.key_heads

    def sample(self, x: Tensor) -> Tensor:
        return x.detach()[:, -CHECKED:, -self.case.query_heads // self.case.key_heads :]

    def expected(self, is_dense: bool) -> list[tuple[Tensor, Tensor]]:
        """For the sample's output and its dQ: the reference in float64, and in plain PyTorch."""
        (q, k, v), found = self.qkv, []
        lists = self.lists[:, -1:, -CHECKED // self.case.query_block_size :]
        if is_dense:
            lists = lists.new_ones((*lists.shape[:3], k.shape[1] // self.case.block_size)).bool()
        for dtype in (torch.float64, q.dtype):
            leaf, keys, values = (x.to(dtype) for x in (self.sample(q), k[:, :, -1:], v[:, :, -1:]))
            with choose("torch", dtype):
                out = block_sparse_attention(
                    leaf.requires_grad_(),
                    keys,
                    values,
                    lists,
                    causal=self.case.causal,
                    **self.sizes,
                )
            found.append(
                (
                    out.detach(),
                    *torch.autograd.grad(out, leaf, self.sample(self.grad_out).to(dtype)),
                )
            )
        return list(zip(*found))


def ours(work: Workload, backend: str = "fastest", is_prepared: bool = False) -> rivals.Attend:
    lists = prepare_blocks(work.lists, **work.sizes) if is_prepared else work.lists

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with choose(backend):
            return block_sparse_attention(q, k, v, lists, causal=work.case.causal, **work.sizes)

    return attend


Maker = Callable[[Workload], rivals.Attend]


def contenders(case: Case, device: Device, is_backward: bool = False) -> dict[str, Maker]:
    """Blocks of 64 are timed on both of our back ends, where the device has both."""
    found: dict[str, Maker] = {"sparse_attn": ours}
    if not is_backward:
        found["sparse_attn, prepared lists"] = functools.partial(ours, is_prepared=True)
    if case.query_block_size == 64 and has_pipeline(device):
        found["sparse_attn, portable"] = functools.partial(ours, backend="triton")
    return found | rivals.CONTENDERS


def enter_forward(work: Workload, make: Maker) -> tuple[Run, float]:
    run = functools.partial(make(work), *work.qkv)
    return run, assert_accurate(work.sample(run()), *work.expected(make is rivals.cudnn)[0]).error


def enter_backward(work: Workload, make: Maker) -> tuple[Run, float]:
    leaves = [x.detach().requires_grad_() for x in work.qkv]
    with torch._functorch.config.patch(donated_buffer=False):  # a compiled backward may run again
        out = make(work)(*leaves)

    def run() -> Any:
        if make not in rivals.CONTENDERS.values():
            prepare_blocks(work.lists, **work.sizes)
        return torch.autograd.grad(out, leaves, work.grad_out, retain_graph=True)

    expected = work.expected(make is rivals.cudnn)[1]
    return run, assert_accurate(work.sample(run()[0]), *expected, factor=3).error


def measure(case: Case, skip: Collection[str] = (), is_backward: bool = False) -> dict[str, Any]:
    """A case's description and every contender's result."""
    work, enter = Workload(case), enter_backward if is_backward else enter_forward
    makers = contenders(case, describe(work.lists.device), is_backward)
    entrants: dict[str, Any] = {
        name: functools.partial(enter, work, make) for name, make in makers.items()
    }
    flops = dict.fromkeys(entrants, work.flops)
    flops["dense cuDNN"] = (
        4 * case.head_size * case.query_heads * case.tokens**2 // (1 + case.causal)
    )
    if case.causal and case.query_block_size == 128 and not is_backward:
        choosing = functools.partial(select_prefill_blocks, *work.qkv[:2])
        entrants["sparse_attn, choosing blocks"], flops["sparse_attn, choosing blocks"] = (
            lambda: (choosing, None),
            0,
        )
    flops = {name: 5 * x // 2 if is_backward else x for name, x in flops.items()}
    results = sum(x.nbytes for x in work.qkv[: 3 if is_backward else 1])
    return case._asdict() | {"kernels": race(entrants, skip, flops, results, burst_ms=40)}
