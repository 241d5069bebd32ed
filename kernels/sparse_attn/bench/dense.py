"""Dense attention, forward and backward, beside FlashAttention-4 and PyTorch's back ends."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse_attn.bench.contest import OURS, Unavailable, race
from sparse_attn.bench.timing import Run
from sparse_attn.ops.attention import attention
from sparse_attn.runtime.backends import choose
from sparse_attn.runtime.device import half_dtype
from sparse_attn.testing import assert_accurate, random_qkv, references

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
RIVALS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA flash": SDPBackend.FLASH_ATTENTION}


class Case(NamedTuple):
    lengths: tuple[int, ...]  # of each sequence; if they differ, the batch is packed
    causal: bool
    heads: int = 16
    head_size: int = 128

    @property
    def is_packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def flops(self) -> int:
        """Of the forward pass's two products. The backward pass is credited with five."""
        pairs = sum(n * (n + 1) // 2 if self.causal else n * n for n in self.lengths)
        return 4 * self.head_size * self.heads * pairs


UNEVEN = (311, 9_215, 1_870, 4_096, 77, 6_502, 733, 2_961, 12_044, 1_209, 548, 3_434)
CASES = {
    name + "-causal" * causal: Case(lengths, causal, head_size=size)
    for name, lengths, size in (
        ("8K", 2 * (8192,), 128),
        ("8K-D64", 2 * (8192,), 64),
        ("1K", 128 * (1024,), 128),
        ("32K", (32_768,), 128),
        ("packed", UNEVEN, 128),
    )
    for causal in (False, True)
}


class Workload:
    """A case's random 16-bit tensors: [B, S, heads, D], or [total, heads, D] if it is packed."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, lengths = case, case.lengths
        self.options: dict[str, Any] = {"causal": case.causal}
        tokens: tuple[int, ...] = (len(lengths), lengths[0])
        if case.is_packed:
            tokens = (sum(lengths),)
            ends = torch.tensor([0, *itertools.accumulate(lengths)], device=device).int()
            self.options |= {"layout": "thd", "cu_seqlens_q": ends, "cu_seqlens_k": ends}
            self.options |= {"max_seqlen_q": max(lengths), "max_seqlen_k": max(lengths)}
        shape = (*tokens, case.heads, case.head_size)
        self.qkv = random_qkv(shape, dtype=half_dtype(device), device=device)
        self.grad_out = random_qkv(shape, (), dtype=half_dtype(device), device=device, seed=1)[0]

    def sample(self, x: Tensor) -> Tensor:
        """The last head of the last sequence, which is what gets checked."""
        return x.detach().reshape(1, -1, *x.shape[-2:])[:, -self.case.lengths[-1] :, -1:]

    @functools.cached_property
    def expected_out(self) -> tuple[Tensor, Tensor]:
        return references(attention, *map(self.sample, self.qkv), causal=self.case.causal)

    @functools.cached_property
    def expected_grads(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        found = []
        for dtype in (torch.float64, self.grad_out.dtype):
            leaves = [self.sample(x).to(dtype).requires_grad_() for x in self.qkv]
            with choose("torch", dtype):
                out = attention(*leaves, causal=self.case.causal)
            found.append(torch.autograd.grad(out, leaves, self.sample(self.grad_out).to(dtype)))
        return found[0], found[1]


def ours(work: Workload, backend: str, deterministic: bool = False) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with choose(backend):
            return attention(q, k, v, **work.options, deterministic=deterministic)

    return attend


def sdpa(work: Workload, backend: SDPBackend) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=work.case.causal
            )
        return out.transpose(1, 2)

    def attend_packed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if backend != SDPBackend.FLASH_ATTENTION:
            raise Unavailable("not run: varlen_attn, PyTorch's call for packed batches, uses flash")
        from torch.nn.attention.varlen import varlen_attn

        ends, longest = work.options["cu_seqlens_q"], max(work.case.lengths)
        window = (-1, 0 if work.case.causal else -1)
        out: Any = varlen_attn(q, k, v, ends, ends, longest, longest, window_size=window)
        return out

    return attend_packed if work.case.is_packed else attend


def flash_attention_4(work: Workload, deterministic: bool) -> Attend:
    options = {name: x for name, x in work.options.items() if name != "layout"}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

        call = flash_attn_varlen_func if work.case.is_packed else flash_attn_func
        return call(q, k, v, **options, deterministic=deterministic)[0]

    return attend


def enter_forward(work: Workload, attend: Attend) -> tuple[Run, float]:
    run = functools.partial(attend, *work.qkv)
    return run, assert_accurate(work.sample(run()), *work.expected_out).error


def enter_backward(work: Workload, attend: Attend) -> tuple[Run, float]:
    """Only the backward pass is timed."""
    leaves = [x.detach().requires_grad_() for x in work.qkv]
    out = attend(*leaves)
    run = functools.partial(torch.autograd.grad, out, leaves, work.grad_out, retain_graph=True)
    triples = zip(map(work.sample, run()), *work.expected_grads)
    return run, max(assert_accurate(*each, factor=3).error for each in triples)


def measure_forward(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """A case's description and every contender's result."""
    return _measure(case, skip, enter_forward, case.flops, 2 * case.head_size + 4)


def measure_backward(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """The same for the backward pass."""
    return _measure(case, skip, enter_backward, 5 * case.flops // 2, 6 * case.head_size)


def _measure(
    case: Case, skip: Collection[str], enter: Callable[[Workload, Attend], tuple[Run, float]],
    flops: int, result_bytes: int,
) -> dict[str, Any]:  # fmt: skip
    work = Workload(case)
    calls = {name: ours(work, backend) for name, backend in OURS.items()}
    calls |= {name: sdpa(work, backend) for name, backend in RIVALS.items()}
    calls["FlashAttention-4"] = flash_attention_4(work, deterministic=False)
    if enter is enter_backward:
        calls["sparse_attn, deterministic"] = ours(work, "fastest", deterministic=True)
        calls["FlashAttention-4, deterministic"] = flash_attention_4(work, deterministic=True)
    entrants = {name: functools.partial(enter, work, attend) for name, attend in calls.items()}
    results = result_bytes * case.heads * sum(case.lengths)
    found = race(entrants, skip, dict.fromkeys(calls, flops), results, burst_ms=40)
    return case._asdict() | {"kernels": found}
