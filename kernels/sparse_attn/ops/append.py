"""The operators that write new tokens into a KV cache, and that turn queries to match."""

import torch

from sparse_attn.calls import AppendCall, RotateCall
from sparse_attn.decoding.rotary import plan_rotation
from sparse_attn.ops.score_and_append import plan_append_and_scores
from sparse_attn.reference.append import append_reference, rotate_reference
from sparse_attn.runtime.autograd import no_gradient
from sparse_attn.runtime.operators import Operator
from sparse_attn.runtime.overlap import may_overlap
from sparse_attn.runtime.recording import empty


def append(call: AppendCall) -> None:
    """No gradient passes through it."""
    with torch.no_grad():
        APPEND(call)


def _apart(call: AppendCall) -> AppendCall:
    """The call with new tokens that it cannot write over. Overlapping caches are refused."""
    k, v, new_k, new_v = call.k, call.v, call.new_k, call.new_v
    if may_overlap(k, v):  # harmless if the values are some of the keys' channels, new and old
        offset = v.data_ptr() - k.data_ptr()
        is_same = (offset, new_k.stride()) == (new_v.data_ptr() - new_k.data_ptr(), new_v.stride())
        if not is_same or call.cos is not None:
            raise ValueError("k_cache and v_cache must not share memory when tokens are appended")
    new_k, new_v = [
        x.clone() if may_overlap(k, x) or may_overlap(v, x) else x for x in (new_k, new_v)
    ]
    return call._replace(new_k=new_k, new_v=new_v)


APPEND = Operator(
    "append", AppendCall, plan=plan_append_and_scores, reference=append_reference, prepare=_apart,
    mutates=("k", "v", "ends", "lengths", "overflowed", "extremes", "scores"),
)  # fmt: skip
ROTATE = Operator(
    "rotate", RotateCall, allocate=lambda call: empty(call.q, call.q.shape), results=1,
    plan=plan_rotation, reference=rotate_reference, gradient=no_gradient("the rotary embedding"),
)  # fmt: skip
