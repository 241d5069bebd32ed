"""The checks on a call of `attention`."""

from typing import Any

import torch

from sparse_attn.calls import AttentionCall, unpack
from sparse_attn.runtime import checks
from sparse_attn.runtime.backends import chosen

# A window's edges are sums of a few token numbers, in int32.
MAX_DENSE_TOKENS = 2**28


def checked_attention(
    q: Any, k: Any, v: Any, layout: str = "bshd", causal: bool = False, window: Any = None,
    scale: Any = None, bias: Any = None, alibi_slopes: Any = None, softcap: Any = None,
    dropout_p: Any = 0.0, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None,
    max_seqlen_q: Any = None, max_seqlen_k: Any = None, starts: Any = None, lengths: Any = None,
    deterministic: bool = False,
) -> AttentionCall:  # fmt: skip
    """Check all that the host knows about the arguments. The call has no dropout seed yet."""
    checks.option("layout", layout, ("bshd", "bhsd", "thd"))
    checks.option("causal", causal, (False, True))
    checks.option("deterministic", deterministic, (False, True))
    given = q, k, v
    q, k, v = unpack(*given)
    checks.qkv(q, k, v, layout, same_tokens=False)
    token_axis = layout.replace("t", "s").index("s")
    longest = [
        checks.integer(f"{name}'s token count", x.shape[token_axis], 0, MAX_DENSE_TOKENS)
        for name, x in (("q", q), ("k", k))
    ]
    packing = {
        "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k,
    }  # fmt: skip
    if layout == "thd":
        _refuse({"bias": bias, "starts": starts, "lengths": lengths}, layout)
        longest = _check_packing(packing, q.device)
    else:
        _refuse(packing, layout)

    left, right = checks.window(window)
    softcap, probability = checks.softcap(softcap), checks.number("dropout_p", dropout_p)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    call = AttentionCall(
        *given, bias, alibi_slopes, cu_seqlens_q, cu_seqlens_k, starts, lengths, None,
        layout, left, 0 if causal else right, checks.optional_number("scale", scale), softcap,
        probability, longest[0], longest[1], bool(deterministic), chosen.name,
    )  # fmt: skip
    _check_tables(call)
    return call


def _refuse(arguments: dict[str, Any], layout: str) -> None:
    for name, x in arguments.items():
        if x is not None:
            raise ValueError(f"{name} must be None with layout={layout!r}")


def _check_packing(packing: dict[str, Any], device: torch.device) -> list[int]:
    for name, x in packing.items():
        if x is None:
            raise ValueError(f"{name} must be given with layout='thd', got None")
    offsets = packing["cu_seqlens_q"]
    checks.tensor("cu_seqlens_q", offsets, checks.INDICES, {"B + 1": None}, device)
    size = checks.integer("cu_seqlens_q's size", offsets.shape[0], 1, MAX_DENSE_TOKENS)
    checks.tensor("cu_seqlens_k", packing["cu_seqlens_k"], checks.INDICES, {"B + 1": size}, device)
    return [checks.integer(name, packing[name], 0) for name in ("max_seqlen_q", "max_seqlen_k")]


def _check_tables(call: AttentionCall) -> None:
    q, k, _ = call.qkv()
    batch, heads, queries, _ = q.shape
    for name, x in (("starts", call.starts), ("lengths", call.lengths)):
        if x is not None:
            checks.tensor(name, x, checks.INDICES, {"B": batch}, q.device)
    checks.slopes(call.slopes, batch, heads, q.device)
    if call.bias is not None:
        checks.tensor("bias", call.bias, checks.floats(), device=q.device)
        whole, given = [batch, heads, queries, k.shape[2]], list(call.bias.shape)
        if len(given) > 4 or any(n != 1 and n != size for n, size in zip(given[::-1], whole[::-1])):
            raise ValueError(f"bias must broadcast to [B, Hq, Sq, Sk] = {whole}, got {given}")


def check_attention_values(call: AttentionCall) -> None:
    q, k, _ = call.qkv()
    checks.token_numbers(k.shape[2], lengths=call.lengths, starts=call.starts)
    checks.token_numbers(q.shape[2], cu_seqlens_q=call.q_offsets)
    checks.token_numbers(k.shape[2], cu_seqlens_k=call.k_offsets)
    for side, x, most in (
        ("q", call.q_offsets, call.longest_q),
        ("k", call.k_offsets, call.longest_k),
    ):
        if x is not None:
            checks.values(f"cu_seqlens_{side}", x, x[:1] != 0, "0")
            sizes = x.diff(prepend=x[:1])
            accepted = f"above the entry before it by 0 to max_seqlen_{side}={most}"
            checks.values(f"cu_seqlens_{side}", x, (sizes < 0) | (sizes > most), accepted)
    checks.logits("bias", call.bias)
    checks.finite(alibi_slopes=call.slopes)
