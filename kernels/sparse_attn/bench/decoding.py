"""Block-sparse decoding, beside the plain read, FlashInfer and dense attention."""

import copy
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse_attn.bench.contest import admit, best_settings
from sparse_attn.bench.floor import plain_reads
from sparse_attn.bench.timing import CALLS_PER_GRAPH, Run, time_graphs
from sparse_attn.ops.decode import decode
from sparse_attn.runtime.device import half_dtype
from sparse_attn.testing import assert_accurate, check, random_blocks, random_qkv, references


class Case(NamedTuple):
    batch: int
    query_heads: int
    key_heads: int
    tokens: int
    blocks: int  # listed for each key head
    block_size: int
    head_size: int = 128

    @property
    def bytes(self) -> int:
        """Of the listed keys and values, in bf16."""
        return self.batch * self.key_heads * self.blocks * self.block_size * self.head_size * 4


CASES = {
    "long": Case(1, 32, 8, 131_072, 205, 64),
    "tiny": Case(1, 32, 2, 131_072, 64, 64),
    "batch": Case(16, 28, 4, 32_768, 52, 64),
    "fine": Case(8, 32, 8, 32_768, 205, 16),
    "wide": Case(64, 32, 8, 16_384, 26, 64),
    "top16": Case(76, 32, 4, 8_192, 16, 64),
}


class Workload:
    """A case's random 16-bit tensors, with disjoint block lists to rotate through."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case = case
        batch, query_heads, key_heads, tokens, blocks, block_size, size = case
        self.q, self.k, self.v = random_qkv(
            (batch, query_heads, size), (batch, tokens, key_heads, size),
            dtype=half_dtype(device), device=device,
        )  # fmt: skip
        self.lengths = torch.full((batch,), tokens, dtype=torch.int32, device=device)
        count = min(tokens // block_size // blocks, CALLS_PER_GRAPH)
        drawn = random_blocks(self.lengths, key_heads, count * blocks, block_size)
        self.lists = [each.sort().values for each in drawn.split(blocks, 2)]
        bias_shape = (batch, query_heads, tokens // block_size)
        self.bias = random_qkv(bias_shape, dtype=torch.float32, device=device, seed=1)[0]

    @property
    def cache(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The first four arguments of `decode`."""
        return self.q, self.k, self.v, self.lengths

    def heads_first(self) -> "Workload":
        """The same numbers, with each head's tokens stored together, as FlashInfer gets them."""
        other = copy.copy(self)
        other.k, other.v = (
            x.transpose(1, 2).contiguous().transpose(1, 2) for x in (self.k, self.v)
        )
        return other

    def shuffled(self) -> "Workload":
        """The same blocks, in an order that makes the kernel look for repeats."""
        other = copy.copy(self)
        order = torch.randperm(self.case.blocks, generator=torch.Generator().manual_seed(0))
        other.lists = [each[..., order.to(each.device)] for each in self.lists]
        return other

    def rotation(self, **options: Any) -> list[Run]:
        """One call of `decode` for each list."""
        options["block_size"] = self.case.block_size
        return [functools.partial(decode, *self.cache, each, **options) for each in self.lists]

    def reads(self) -> dict[str, list[Run]]:
        """Rotations of the plain read of as many bytes, one for each of its launch settings."""
        return plain_reads(self.k, self.v, self.case.bytes, len(self.lists))


def enter_ours(work: Workload, **options: Any) -> tuple[list[Run], float]:
    found = check(decode, *work.cache, work.lists[0], block_size=work.case.block_size, **options)
    return work.rotation(**options), found.error


def enter_flashinfer(work: Workload) -> tuple[list[Run], float]:
    """Key heads fold into the batch and each block is a page. Planning is not timed."""
    import flashinfer

    batch, query_heads, key_heads, _, blocks, block_size, size = work.case
    rows, device = batch * key_heads, work.q.device
    q = work.q.view(rows, query_heads // key_heads, size)
    pages = tuple(x.transpose(1, 2).reshape(-1, 1, block_size, size) for x in (work.k, work.v))
    row = torch.arange(rows + 1, dtype=torch.int32, device=device)
    workspace = torch.zeros(2**27, dtype=torch.uint8, device=device)
    rotation: list[Any] = []
    for listed in work.lists:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend="fa2"
        )
        numbers = listed.view(rows, blocks) + row[:-1, None] * (len(pages[0]) // rows)
        wrapper.plan(
            row * blocks, numbers.flatten(), torch.full_like(row[:-1], block_size),
            q.shape[1], 1, size, block_size, q_data_type=q.dtype,
        )  # fmt: skip
        rotation.append(functools.partial(wrapper.run, q, pages))
    expected = references(decode, *work.cache, work.lists[0], block_size=block_size)
    return rotation, assert_accurate(rotation[0]().view_as(work.q), *expected).error


def enter_dense(work: Workload, backend: SDPBackend) -> tuple[list[Run], float]:
    """PyTorch's attention over every token."""
    q, k, v = work.q[:, :, None], work.k.transpose(1, 2), work.v.transpose(1, 2)

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return [run], assert_accurate(run()[:, :, 0], *references(decode, *work.cache)).error


def dense_entrants(work: Workload) -> dict[str, Any]:
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    return {
        f"dense SDPA/{name}": functools.partial(enter_dense, work, backend)
        for name, backend in backends.items()
    }


def measure(case: Case, skip: Collection[str] = ()) -> dict[str, Any]:
    """A case's description and every contender's result."""
    work = Workload(case)
    entrants = {
        "sparse_attn": lambda: enter_ours(work),
        "sparse_attn, heads first": lambda: enter_ours(work.heads_first()),
        "sparse_attn, biased": lambda: enter_ours(work, block_bias=work.bias),
        "sparse_attn, any order": lambda: enter_ours(work.shuffled()),
        "FlashInfer": lambda: enter_flashinfer(work),
        **dense_entrants(work),
    }
    rotations, results = admit(entrants, skip)
    times = time_graphs(rotations | work.reads())
    return case._asdict() | {"bytes": case.bytes, "kernels": best_settings(results, times)}
