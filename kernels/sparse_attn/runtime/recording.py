"""Recording a call: it runs on stand-ins for its tensors, and its launches are only written down.

A stand-in is a tensor on PyTorch's "meta" device. It has a shape, strides and an offset, and no
memory, so a recording can neither read a value nor change one.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch


class CannotRecord(Exception):
    """The call does something besides allocating, taking views and launching."""


class Recording(NamedTuple):
    device: Device  # that the launches are planned for
    launches: list[Launch]
    buffers: list[Tensor]  # from `empty`
    written: list[Tensor]  # that an operator changes in place


class _Current(threading.local):
    def __init__(self) -> None:
        self.recording: Recording | None = None


current = _Current()


@contextlib.contextmanager
def record(device: Device) -> Iterator[Recording]:
    current.recording = recording = Recording(device, [], [], [])
    try:
        yield recording
    finally:
        current.recording = None


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A new buffer. A plan can make these again, and no tensor that PyTorch has computed."""
    buffer = like.new_empty(shape, dtype=dtype)
    if current.recording is not None:
        current.recording.buffers.append(buffer)
    return buffer


def needs_values() -> None:
    """Say that the host is about to read a tensor, which a recording cannot."""
    if current.recording is not None:
        raise CannotRecord
