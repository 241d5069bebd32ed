"""A call of `decode`."""

from typing import NamedTuple

from torch import Tensor

from sparse_attn.core.paging import capacity_of


class Call(NamedTuple):
    """The checked arguments, in the order that the operator takes them."""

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
