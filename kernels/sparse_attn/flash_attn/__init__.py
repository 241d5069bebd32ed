"""FlashAttention-2's functions, with its arguments and results, on our kernels.

Replace ``from flash_attn import ...`` by ``from sparse_attn.flash_attn import ...``. The meanings
are those of :func:`sparse_attn.attention`, whose names the error messages use. With
``return_attn_probs=True`` a training function gives ``(out, lse, S_dmask)``:

- ``lse`` is ``[B, Hq, Sq]``, or ``[Hq, total]`` for packed sequences, and ``+inf`` for a query
  that sees no key.
- ``S_dmask`` is empty without dropout. Otherwise it is ``[B, Hq, Sq, Sk]``, with both lengths
  rounded up to a multiple of 128, and holds ``exp(logit - the row's maximum)``, negative where
  dropped. It is for tests: PyTorch computes it, in memory that is quadratic in the length.

As in flash-attn, a ``softcap`` up to 0 is off, and a side of ``window_size`` that is negative or
as long as the keys is open. One result differs: with ALiBi and ``causal=True``, flash-attn leaves
out of its lse a term that is the same for all of a query's keys, and ours is the true lse.

``S_dmask``, and a ``window_size`` that is a tensor, read values on the host. Leave them out of CUDA
graphs and ``torch.compile``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_attn.flash_attn.conventions import flash_lse, flash_softcap, flash_window
from sparse_attn.flash_attn.kvcache import flash_attn_with_kvcache
from sparse_attn.flash_attn.pages import packed_copies
from sparse_attn.flash_attn.weights import signed_weights
from sparse_attn.ops.attention import ATTEND, seeded
from sparse_attn.ops.attention_checks import checked_attention
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import in_one_dtype
from sparse_attn.runtime.plans import planned
from sparse_attn.runtime.recording import needs_values

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
Window = Sequence[int] | Tensor


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """q is ``[B, Sq, Hq, D]``; k and v are ``[B, Sk, Hk, D]``."""
    return _attend(
        [q, k, v], None, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """kv is ``[B, Sk, 2, Hk, D]``. Its gradient is written in that shape, with no copy."""
    return _attend(
        [q, kv], None, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """qkv is ``[B, S, 3, H, D]``. Its gradient is written in that shape, with no copy."""
    return _attend(
        [qkv], None, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """q is ``[total, Hq, D]``; k and v are ``[total, Hk, D]``.

    With a ``block_table``, k and v are ``[pages, page size, Hk, D]``. A negative page is a hole.
    The pages are first copied into packed tensors. An eager call waits for the device to learn
    their size, and raises ``RuntimeError`` for a sequence that outgrows the table or the pool. In
    a CUDA graph or under ``torch.compile``, the copies hold ``B * max_seqlen_k`` tokens, and a
    sequence that outgrows those, the table or the pool gives NaN.
    """
    key_bias = None
    if block_table is not None:
        k, v, key_bias = packed_copies(k, v, block_table, cu_seqlens_k, max_seqlen_k)
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(
        [q, k, v], packing, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, key_bias,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor,
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """q is ``[total, Hq, D]`` and kv is ``[total, 2, Hk, D]``."""
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(
        [q, kv], packing, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """qkv is ``[total, 3, H, D]``."""
    packing = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(
        [qkv], packing, dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _attend(
    inputs: list[Tensor], packing: tuple[Any, ...] | None, dropout_p: float, scale: float | None,
    causal: bool, window: Window, softcap: float, slopes: Tensor | None, deterministic: bool,
    return_attn_probs: bool, key_bias: Tensor | None = None,
) -> Any:  # fmt: skip
    if len(inputs) < 3:
        name, count = ("qkv", 3) if len(inputs) == 1 else ("kv", 2)
        axes: dict[str, int | None] = {"total": None} if packing else {"B": None, "S": None}
        checks.tensor(name, inputs[-1], checks.floats(), axes | {name: count, "H": None, "D": None})
    else:
        checks.tensors_given(k=inputs[1], v=inputs[2])
    cu_q, cu_k, longest_q, longest_k = packing or [None] * 4
    if not (return_attn_probs and dropout_p):  # they are only hints, and not worth a wait
        longest_q = len(inputs[0]) if isinstance(longest_q, Tensor) else longest_q
        longest_k = len(inputs[-1]) if isinstance(longest_k, Tensor) else longest_k
    return _planned(
        key_bias, return_attn_probs, *[*in_one_dtype(*inputs), None, None][:3],
        "thd" if packing else "bshd", causal, flash_window(window), scale, None, slopes,
        flash_softcap(softcap), dropout_p, cu_q, cu_k, checks.plain(longest_q),
        checks.plain(longest_k), None, None, deterministic,
    )  # fmt: skip


@planned
def _planned(key_bias: Tensor | None, return_attn_probs: bool, *args: Any) -> Any:
    call = checked_attention(*args)
    if call.right > 0 and call.longest_q > call.longest_k and call.right >= call.longest_k:
        call = call._replace(right=-1)  # with fewer queries, or on the left, it hides nothing
    call = seeded(call._replace(bias=key_bias))
    if return_attn_probs:
        needs_values()
    out, lse = ATTEND(call)
    if not return_attn_probs:
        return out
    if not call.dropout_p:
        return out, flash_lse(lse), out.new_empty(0)
    weights = signed_weights(call)
    padding = (0, -weights.shape[3] % 128, 0, -weights.shape[2] % 128)
    return out, flash_lse(lse), torch.nn.functional.pad(weights, padding)
