"""The short way through an eager `decode` that differs from an earlier one only in addresses."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.decoding.call import Call
from sparse_attn.decoding.plan import allocate, plan
from sparse_attn.runtime.device import describe
from sparse_attn.runtime.launch import MAX_PROGRAMS
from sparse_attn.runtime.replay import Recording, guard

MOST_KEYS = 1024  # a cache that is sliced anew for each token makes a key for each
MOST_ALIKE = 8  # recordings under one key


class Repeat(NamedTuple):
    fits: Callable[..., bool]
    recording: Recording
    shape: tuple[int, ...] | None  # of the output; None if it is laid out as q is
    return_lse: bool


known: dict[Hashable, list[Repeat]] = {}


def replay(key: Hashable, tensors: list[Tensor]) -> Any:
    """The result of the call, or None if no recording fits it."""
    for fits, recording, shape, return_lse in known.get(key, ()):
        if fits(*tensors):
            q, addresses = tensors[0], [*map(Tensor.data_ptr, tensors)]
            if math.gcd(*addresses) % 16:  # the kernels were compiled for aligned tensors
                return None
            out = torch.empty_like(q) if shape is None else q.new_empty(shape)
            addresses.append(out.data_ptr())
            if return_lse:
                lse = q.new_empty(out.shape[:-1], dtype=torch.float32)
                addresses.append(lse.data_ptr())
            recording.run(addresses)
            return (out, lse) if return_lse else out
    return None


def record(key: Hashable, tensors: list[Tensor], call: Call, return_lse: bool) -> None:
    """Record a checked call, if its tensors are aligned and apart, on the current device."""
    q, addresses = call.q, [x.data_ptr() for x in tensors]
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    is_plain = all(x.numel() for x in tensors) and len(set(addresses)) == len(addresses)
    if is_tracked or not is_plain or math.gcd(*addresses) % 16:
        return
    if q.device.index != torch.cuda.current_device():
        return
    out, lse = allocate(q, call.v)
    launches = plan(call, out, lse, describe(q.device))
    if any(launch.programs > MAX_PROGRAMS for launch in launches):
        return
    addresses += [out.data_ptr(), lse.data_ptr()][: 1 + return_lse]  # else the lse is scratch
    shape = None if (out.shape, out.stride()) == (q.shape, q.stride()) else tuple(out.shape)
    repeat = Repeat(guard(tensors), Recording(launches, addresses, q.device), shape, return_lse)
    if len(known) >= MOST_KEYS:
        known.clear()
    known[key] = [repeat, *known.get(key, ())][:MOST_ALIKE]
