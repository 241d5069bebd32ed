"""A call of `attention`, and its tensors as every kernel sees them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sparse_attn.core.softmax import scale_or_default


class Call(NamedTuple):
    """The checked arguments, in the order that the operators take them."""

    inputs: Sequence[Tensor]  # [q, k, v], or packed on the third axis from the end: [q, kv], [qkv]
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

    @property
    def sequences(self) -> int:
        return len(self.inputs[0]) if self.q_offsets is None else len(self.q_offsets) - 1

    def planes(self, x: Tensor) -> Tensor:
        """A tensor in the call's layout, as a [batch, head, token, ...] view.

        Packed sequences all see the whole token axis: their batch stride is 0.
        """
        if self.layout == "thd":
            x = x.transpose(0, 1)
            return x.expand(self.sequences, *x.shape)
        return x.transpose(1, 2) if self.layout == "bshd" else x

    def qkv(self) -> list[Tensor]:
        return [self.planes(x) for x in unpack(self.inputs)]

    def factor(self) -> float:
        return scale_or_default(self.scale, self.inputs[0].shape[-1])


def unpack(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Views of q, k and v, or of their gradients."""
    return list(inputs) if len(inputs) == 3 else [*inputs[:-1], *inputs[-1].unbind(-3)]
