"""`attention`: the public call and its operator."""

from typing import Any

from torch import Tensor

from sparse_attn.calls import AttentionCall
from sparse_attn.core.dropout import draw_seed
from sparse_attn.ops.attention_checks import check_attention_values, checked_attention
from sparse_attn.ops.sinks import check_sinks, with_sinks
from sparse_attn.ops.tiled import attention_operators
from sparse_attn.patterns.dense_plan import dense_attention, guard_dense
from sparse_attn.reference.dense import dense_reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import in_one_dtype
from sparse_attn.runtime.plans import planned


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    causal: bool = False,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Exact attention, forward and backward, in memory that grows linearly with length.

    Query ``i`` stands at key ``p = i + Sk - Sq``, so the last query is at the last key. The order
    is: scale, softcap, bias and ALiBi, mask, softmax, dropout. Gradients flow from the output and
    the lse, to q, k, v, the bias and the sinks.

    A batch row whose length or start lies outside the keys gives NaN. Packed rows give NaN from the
    first sequence whose offsets fall, pass the tensor's end or do not begin at 0.

    Args:
        q: ``[B, Sq, Hq, D]``. Query head ``h`` reads key head ``h // (Hq // Hk)``.
        k: ``[B, Sk, Hk, D]``.
        v: ``[B, Sk, Hk, Dv]``.
        layout: ``"bshd"``; ``"bhsd"``, with heads before tokens; or ``"thd"``, with no batch axis
            and the sequences packed end to end. ``"thd"`` takes no ``bias``, ``starts`` or
            ``lengths``, and its rows after the last sequence give 0.
        causal: Keep the keys ``j <= p``.
        window: ``(left, right)`` keeps ``p - left <= j <= p + right``; -1 leaves a side open.
        scale: The factor on ``q·k``. The default is ``D ** -0.5``.
        bias: Added to the logits; it broadcasts to ``[B, Hq, Sq, Sk]``. ``-inf`` hides a key, and
            so does anything below about -2e38. Prefer that to a large finite number: a row that
            has one for every key loses its logits to rounding.
        alibi_slopes: ``[Hq]`` or ``[B, Hq]``; adds ``-slope * |p - j|``. It has no gradient.
        softcap: ``c`` turns a scaled logit ``s`` into ``c * tanh(s / c)``.
        sinks: ``[Hq]``, one more logit for each head, which takes weight and has no value. It is
            not scaled or capped, and is part of the lse.
        dropout_p: The chance that a weight is dropped. The draw comes from torch's generator.
        cu_seqlens_q: For ``"thd"``: ``[B + 1]``, where each sequence's queries begin.
        cu_seqlens_k: The same for keys.
        max_seqlen_q: For ``"thd"``: the most queries in a sequence. It guides the choice of
            kernel, and a wrong value costs only time.
        max_seqlen_k: The same for keys.
        starts: ``[B]``; keys before it are padding. The default is 0.
        lengths: ``[B]``; keys from it on are padding, and it stands for ``Sk``.
        deterministic: Give every gradient the same bits on every run. Otherwise two are summed
            in no fixed order, which is usually faster: q's on Hopper, and that of a bias that
            batch rows or heads share. ``torch.use_deterministic_algorithms`` also sets this.
        return_lse: Also return the log-sum-exp of each query's logits, before dropout.

    Returns:
        The output, in q's shape with V's head size; or ``(out, lse)``, with the lse in fp32 and
        without the last axis. A query that sees no key gives 0 and zero gradients, and its lse is
        ``-inf`` or its sink.
    """
    arguments: Any = (
        *in_one_dtype(q, k, v), layout, causal, window, scale, bias, alibi_slopes, softcap,
        dropout_p, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, starts, lengths,
        deterministic,
    )  # fmt: skip
    if sinks is None:
        return _attention(*arguments, return_lse)
    checks.option("return_lse", return_lse, (False, True))
    checks.tensors_given(q=q, k=k, v=v)
    check_sinks(sinks, checked_attention(*arguments).q, layout)
    out, lse = _attention(*arguments, True)
    out, lse = with_sinks(out, lse, sinks, layout)
    return (out, lse) if return_lse else out


@planned
def _attention(q: Any, k: Any, v: Any, *options: Any) -> Any:
    checks.option("return_lse", options[-1], (False, True))
    checks.tensors_given(q=q, k=k, v=v)  # with no k or v, the call would take q to hold them
    results = ATTEND(seeded(checked_attention(q, k, v, *options[:-1])))
    return results if options[-1] else results[0]


def seeded(call: AttentionCall) -> AttentionCall:
    """The call with a fresh seed, if it has dropout."""
    return call._replace(seed=draw_seed(call.q.device)) if call.dropout_p else call


ATTEND, ATTEND_BACKWARD = attention_operators(
    "attention", AttentionCall, dense_attention, guard_dense,
    reference=dense_reference, check_values=check_attention_values,
)  # fmt: skip
