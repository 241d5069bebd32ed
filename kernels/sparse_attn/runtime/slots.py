"""Naming each tensor in a recorded launch by its *slot*: the argument or buffer that it views."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.runtime.launch import Launch, map_leaves
from sparse_attn.runtime.recording import CannotRecord


def byte_offset(x: Tensor) -> int:
    return int(x.storage_offset()) * x.element_size()


def is_descriptor(x: Any) -> bool:
    """Whether x is a TMA descriptor, Triton's or Gluon's."""
    return hasattr(x, "block_shape")


def tensors_in(x: Any) -> list[Tensor]:
    """All that a launch's arguments hold, at any depth."""
    if isinstance(x, tuple):
        return [tensor for each in x for tensor in tensors_in(each)]
    return [x.base] if is_descriptor(x) else [x] if isinstance(x, Tensor) else []


def with_base(descriptor: Any, base: Any) -> Any:
    """A copy. `copy.copy` would take as long as a launch."""
    changed = object.__new__(type(descriptor))
    vars(changed).update(vars(descriptor), base=base)
    return changed


class Slots:
    def __init__(self, stand_ins: Sequence[Tensor]) -> None:
        self.stand_ins = stand_ins
        self.storages = [x.untyped_storage() for x in stand_ins]

    def locate(self, x: Tensor) -> tuple[int, int]:
        """The slot that x is a view of, and how many bytes into it x starts."""
        for slot, storage in enumerate(self.storages):
            if x.untyped_storage() is storage:
                return slot, byte_offset(x) - byte_offset(self.stand_ins[slot])
        raise CannotRecord  # PyTorch computed it

    def bind(self, launch: Launch, tensors: Sequence[Tensor]) -> Launch:
        """The launch with the same views of real tensors, one for each slot."""

        def bound(x: Any) -> Any:
            if is_descriptor(x):
                return with_base(x, bound(x.base))
            if not isinstance(x, Tensor):
                return x
            slot, offset = self.locate(x)
            real = tensors[slot]
            first = (byte_offset(real) + offset) // x.element_size()
            view = torch.empty(0, dtype=x.dtype, device=real.device)
            return view.set_(real.untyped_storage(), first, x.shape, x.stride())

        return launch._replace(args=map_leaves(bound, launch.args))
