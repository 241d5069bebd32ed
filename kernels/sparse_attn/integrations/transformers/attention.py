"""What transformers calls in place of its own attention function."""

import os
from typing import Any

import torch
from torch import Tensor

from sparse_attn.integrations.transformers.packing import Documents
from sparse_attn.integrations.transformers.refusals import check_options
from sparse_attn.ops.attention import attention
from sparse_attn.ops.decode import DECODE, decode
from sparse_attn.ops.decode_checks import checked_decode
from sparse_attn.ops.select import select
from sparse_attn.ops.selection_checks import contents
from sparse_attn.runtime.plans import planned

NAME = "sparse_attn"
FEW_TOKENS, LONG_CACHE = 64, 4096  # the dense kernel would have too few programs for such a call


def attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor,
    scaling: float | None = None, dropout: float = 0.0, cache_layer: Any = None,
    documents: Documents | None = None, is_dense: bool = False, deterministic: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From [B, heads, tokens, D] after the rotary embedding, to [B, tokens, Hq, D]."""
    if not hasattr(module, "_sparse_attn"):
        raise ValueError(
            f"this model's config names {NAME!r} but the model is not enabled, perhaps because "
            "another model shares the config: call enable, or give it a config of its own"
        )
    check_options(options, [module])
    if deterministic is None:
        deterministic = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    training = {"dropout_p": dropout, "deterministic": deterministic}
    q, k, v = [x.to(value.dtype).transpose(1, 2) for x in (query, key, value)]  # under autocast
    if documents is not None:
        return attend_packed(q, k, v, documents.offsets, scaling, training), None
    starts, ends = attention_mask[:, 0, 0].unbind(1)
    return attend(module, q, k, v, starts, ends, cache_layer, is_dense, scaling, training), None


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, cache_layer: Any,
    is_dense: bool, scale: float | None, training: dict[str, Any],
) -> Tensor:  # fmt: skip
    """q is [B, tokens, Hq, D], and k and v are the layer's whole KV cache, [B, S, Hk, D]."""
    settings, tokens = module._sparse_attn, q.shape[1]
    shared: dict[str, Any] = {"starts": starts, "scale": scale}

    if cache_layer is not None and module.layer_idx >= settings.dense_layers:
        summaries = cache_layer.summarize(settings, starts, ends, tokens)
        if not is_dense:
            if training["dropout_p"]:
                raise ValueError("attention_dropout is not supported in decoding: call eval()")
            choice = settings.budget, settings.min_blocks, settings.first, settings.recent
            k, v = cache_layer.whole(k, v)
            return attend_best(q, k, v, starts, ends, scale, *contents(summaries), *choice)

    is_short = tokens == 1 or (tokens <= FEW_TOKENS and k.shape[1] >= LONG_CACHE)
    if is_short and not (training["dropout_p"] or torch.is_grad_enabled()):
        k, v = (k, v) if cache_layer is None else cache_layer.whole(k, v)
        return decode(q, k, v, ends, **shared)
    return attention(q, k, v, causal=True, lengths=ends, **shared, **training)


@planned
def attend_best(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, scale: float | None,
    summaries: Tensor, covered: Tensor, block_size: int, *budget: Any,
) -> Tensor:  # fmt: skip
    """Choose blocks, and attend to them."""
    blocks, counts, _ = select(q, summaries, covered, block_size, ends, starts, scale, *budget)
    call = checked_decode(q, k, v, ends, blocks, block_size, None, counts, scale, starts=starts)
    return DECODE(call._replace(is_distinct=True))[0]


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, scale: float | None, training: dict[str, Any]
) -> Tensor:
    """Each document attends to itself. Any keys past the new tokens are a static cache's room."""
    batch, tokens = q.shape[:2]
    q, k, v = (x[:, :tokens].flatten(0, 1) for x in (q, k, v))
    out = attention(
        q, k, v, layout="thd", causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets,
        max_seqlen_q=len(q), max_seqlen_k=len(q), scale=scale, **training,
    )  # fmt: skip
    return out.unflatten(0, (batch, tokens))
