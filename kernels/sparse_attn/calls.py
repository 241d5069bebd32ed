"""The checked arguments of each operator. A plan and a reference start from the same one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from sparse_attn.core.paging import capacity_of


def unpack(q: Tensor, k: Tensor | None, v: Tensor | None) -> list[Tensor]:
    """Views of q, k and v, or of their gradients.

    With no v, or no k either, the last tensor holds them too, on its third axis from the end.
    """
    if k is None:
        return list(q.unbind(-3))
    return [q, *k.unbind(-3)] if v is None else [q, k, v]


def _heads_first(x: Tensor, layout: str) -> Tensor:
    return x.transpose(1, 2) if layout == "bshd" else x


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor | None  # see `unpack`
    v: Tensor | None
    bias: Tensor | None
    slopes: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    starts: Tensor | None
    lengths: Tensor | None
    seed: Tensor | None
    layout: str
    left: int  # -1 is open
    right: int
    scale: float | None
    softcap: float | None
    dropout_p: float
    longest_q: int
    longest_k: int
    deterministic: bool
    backend: str

    @property
    def sequences(self) -> int:
        return len(self.q) if self.q_offsets is None else len(self.q_offsets) - 1

    def heads_first(self, x: Tensor) -> Tensor:
        """A tensor in the call's layout, as a [batch, head, token, ...] view.

        Packed sequences all see the whole token axis: their batch stride is 0.
        """
        if self.layout == "thd":
            x = x.transpose(0, 1)
            return x.expand(self.sequences, *x.shape)
        return _heads_first(x, self.layout)

    def qkv(self) -> list[Tensor]:
        return [self.heads_first(x) for x in unpack(self.q, self.k, self.v)]


class ListCall(NamedTuple):
    """Attention with a list of key blocks for each query block. `prefill.lists` prepares them."""

    q: Tensor
    k: Tensor
    v: Tensor
    entry_bias: Tensor | None  # [B, Hq, Mq, n], in the order of `blocks`
    blocks: Tensor  # [B or 1, Hl, Mq, n]
    counts: Tensor
    masks: Tensor | None
    bits: Tensor | None
    block_lengths: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    starts: Tensor | None
    lengths: Tensor | None
    layout: str
    block_size: int
    query_block_size: int
    causal: bool
    scale: float | None
    softcap: float | None
    longest_q: int
    longest_k: int
    deterministic: bool
    backend: str
    key_blocks: Tensor | None = None  # the transposed lists, if they will be needed
    query_blocks: Tensor | None = None
    entries: Tensor | None = None
    key_masks: Tensor | None = None
    bounds: Tensor | None = None

    @property
    def sequences(self) -> int:
        return len(self.q) if self.q_offsets is None else len(self.q_offsets) - 1

    def heads_first(self, x: Tensor) -> Tensor:
        return AttentionCall.heads_first(cast(AttentionCall, self), x)

    def qkv(self) -> list[Tensor]:
        return [self.heads_first(x) for x in (self.q, self.k, self.v)]


class SortCall(NamedTuple):
    blocks: Tensor  # [B, Hl, Mq, n]


class BlockScoreCall(NamedTuple):
    q: Tensor  # [B, Hq, tokens, D]
    pooled: Tensor  # [B, Hk, Mk, D]
    spans: Tensor  # [B, Mq, 3]: a query block's first and end token, and the key blocks it sees
    scale: float


class TileCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    window_table: Tensor | None  # [Hq, 3]
    length_table: Tensor | None  # [B]
    window_sizes: Sequence[int]  # with no table: a triple for all heads or for each, end to end
    text_length: int  # with no table
    canvas: Sequence[int]
    tile: Sequence[int]
    tile_order: bool
    text_first: bool
    layout: str
    scale: float | None
    deterministic: bool
    backend: str

    @property
    def windows(self) -> Any:
        """The table, or a list of triples."""
        sizes = self.window_sizes
        listed = [tuple(sizes[i : i + 3]) for i in range(0, len(sizes), 3)]
        return listed if self.window_table is None else self.window_table

    @property
    def text(self) -> int:
        return self.q.shape[self.layout.index("s")] - math.prod(self.canvas)

    def heads_first(self, x: Tensor) -> Tensor:
        return _heads_first(x, self.layout)

    def qkv(self) -> list[Tensor]:
        return [self.heads_first(x) for x in (self.q, self.k, self.v)]


class DecodeCall(NamedTuple):
    q: Tensor  # [B, Hq, D] or [B, T, Hq, D]
    k: Tensor
    v: Tensor
    lengths: Tensor
    starts: Tensor | None = None
    blocks: Tensor | None = None
    bias: Tensor | None = None
    block_size: int = 64
    scale: float | None = None
    splits: int | None = None
    counts: Tensor | None = None
    page_table: Tensor | None = None
    k_factor: float = 1.0
    k_scales: Tensor | None = None
    v_factor: float = 1.0
    v_scales: Tensor | None = None
    left: int = -1  # -1 is open
    right: int = 0
    slopes: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    is_distinct: bool = False  # the lists come straight from selection, and repeat no block

    @property
    def capacity(self) -> int:
        return capacity_of(self.k, self.page_table)

    @property
    def queries(self) -> Tensor:
        """q as [B, T, Hq, D]."""
        return self.q if self.q.ndim == 4 else self.q[:, None]


class MergeCall(NamedTuple):
    outs: Tensor  # [n, ..., D]
    lses: Tensor


class AppendCall(NamedTuple):
    k: Tensor  # the cache
    v: Tensor
    new_k: Tensor  # [B, T, Hk, D]; if they are fp8, they are stored as they are
    new_v: Tensor
    ends: Tensor  # [B], gets the new lengths; -1 for a row that loses a token
    positions: Tensor | None = None  # [B], where the tokens go. Or these two keep track of that:
    lengths: Tensor | None = None  # advanced in place, while an end of -1 stays so
    overflowed: Tensor | None = None  # [B], set for a row that loses a token
    counts: Tensor | None = None  # [B], how many of the T are real
    starts: Tensor | None = None
    page_table: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    extremes: Tensor | None = None  # min/max summaries, which take in a single new token
    block_size: int = 1
    scores: Tensor | None = None  # which the same launch fills from `extremes`, for these two:
    q: Tensor | None = None
    scale: float = 1.0

    @property
    def before(self) -> Tensor:
        """Each row's length before the append."""
        return cast(Tensor, self.lengths if self.positions is None else self.positions)


class RotateCall(NamedTuple):
    q: Tensor  # [B, T, H, D], whose token t turns to the position lengths + pace * t
    lengths: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool
    pace: int


class SummarizeCall(NamedTuple):
    k: Tensor
    data: Tensor  # the summaries
    covered: Tensor | None
    block_size: int
    lengths: Tensor
    starts: Tensor | None
    page_table: Tensor | None
    k_factor: float
    k_scales: Tensor | None
    new_tokens: int


class ScoreCall(NamedTuple):
    q: Tensor  # [B, T, Hq, D]
    data: Tensor
    covered: Tensor | None
    block_size: int
    lengths: Tensor
    starts: Tensor | None
    scale: float


class TopCall(NamedTuple):
    scores: Tensor
    block_size: int
    lengths: Tensor
    starts: Tensor | None
    budget: Sequence[int]  # the fields of a `Budget`


class CentreCall(NamedTuple):
    logits: Tensor  # [B, Hq, m], of the pooled keys
    lists: Tensor
    block_size: int
    lengths: Tensor
    starts: Tensor | None
    budget: Sequence[int]
    strength: float
