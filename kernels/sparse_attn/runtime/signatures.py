"""A call's signature: all there is to know about its arguments, but for addresses and values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes: Triton compiles a kernel for whether each address is a multiple of this
TENSORS = frozenset({Tensor, torch.nn.Parameter})
SCALARS = frozenset({int, float, bool, str})
Signature = tuple[Any, ...]


def signature_of(args: Sequence[Any]) -> tuple[Signature, list[Tensor], list[int]] | None:
    """The signature, the tensors and their addresses; or None, for an argument of another type."""
    signature: list[Any] = []
    tensors, addresses = [], []
    for x in args:
        if x is None:
            signature.append(None)
        elif (kind := type(x)) in SCALARS:
            signature.append((kind, x))  # 1, 1.0 and True are equal, and not all are accepted
        elif kind in TENSORS and not x.is_neg():
            tensors.append(x)
            addresses.append(address := x.data_ptr())
            signature.append((Tensor, x.shape, x.stride(), x.dtype, address % ALIGNMENT, x.device))
        elif (kind is tuple or kind is list) and (inner := signature_of(x)) and not inner[1]:
            signature.append((kind, inner[0]))
        else:
            return None
    return tuple(signature), tensors, addresses


def devices_of(signature: Signature) -> set[torch.device]:
    return {x[-1] for x in signature if x and x[0] is Tensor}


def stand_ins(signature: Signature) -> list[Any]:
    """Arguments with this signature, in which each tensor is a stand-in with its own storage."""
    return [x and _stand_in(*x) for x in signature]


def _stand_in(kind: type, *facts: Any) -> Any:
    if kind is not Tensor:
        return facts[0] if kind in SCALARS else kind(stand_ins(facts[0]))
    shape, strides, dtype, misalignment, _ = facts
    offset = misalignment // dtype.itemsize
    size = offset + 1 + sum(stride * max(n - 1, 0) for n, stride in zip(shape, strides))
    return torch.empty(size, dtype=dtype, device="meta").as_strided(shape, strides, offset)
