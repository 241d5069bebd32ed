"""What runs before the decoder, once for each pass, and before each of its attention modules."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn.integrations.transformers.attention import NAME
from sparse_attn.integrations.transformers.layers import find_cache, own_layer
from sparse_attn.integrations.transformers.packing import Documents, find_documents, may_be_packed
from sparse_attn.integrations.transformers.rectification import by_name, rectify_before
from sparse_attn.integrations.transformers.refusals import check_config, check_options
from sparse_attn.integrations.transformers.rows import is_rows, live_rows, require

PACKED_LATER = "packed documents must be the first tokens in a cache (a dynamic one, if compiled)"
AFTER_PACKED = "a cache that holds packed documents cannot be continued"


def prepare(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Check a pass before it changes the cache, and work out what all its layers share."""
    if decoder.config._attn_implementation != NAME:
        raise ValueError(
            f"the attention was set to {decoder.config._attn_implementation!r} after enable, "
            "perhaps through a config that another model shares: call enable or disable again"
        )
    check_config(decoder.config)
    check_options(kwargs, [layer.self_attn for layer in decoder.layers])
    given, cache = by_name(args, kwargs), find_cache(args, kwargs)
    inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    (batch, tokens), device = inputs.shape[:2], inputs.device

    past: Tensor | int = 0
    capacity = tokens
    if cache is not None:
        layer = own_layer(cache, 0)
        require({AFTER_PACKED: layer.is_continuable})
        past, capacity = layer.get_seq_length(), layer.get_mask_sizes(tokens)[0]
        past = past.to(device) if isinstance(past, Tensor) else past

    mask = _checked_mask(given.get("attention_mask"), device)
    rows = mask if is_rows(mask) else live_rows(batch, tokens, capacity, past, mask, device)
    documents = None
    if may_be_packed(given, tokens):
        columns = past + torch.arange(tokens, device=device)
        valid = columns >= rows[:, 0, 0, :1]  # [B, tokens]
        if mask is not None and mask.ndim == 2:
            valid = valid & mask[:, columns]
        splits_at_jumps = mask is None and cache is None and not _makes_cache(decoder, given)
        documents = _placed(find_documents(given, valid, splits_at_jumps), past)

    is_dense = kwargs.get("is_dense", False) or tokens > 1
    if decoder._sparse_attn.rectify_every is not None and cache is not None and is_dense:
        rectify_before(decoder, cache, rows, tokens)
    kwargs = kwargs | {"documents": documents, "is_dense": is_dense}
    if len(args) > 1:
        return (args[0], rows, *args[2:]), kwargs
    return args, kwargs | {"attention_mask": rows}


def _checked_mask(mask: Any, device: torch.device) -> Any:
    """None, a bool [B, S] mask, or the rows that `generate` has made for a static cache."""
    if isinstance(mask, dict):  # one for each type of layer
        mask = mask["full_attention"]
    if mask is None or is_rows(mask):
        return mask
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError("a prepared attention_mask is not supported: pass a [B, S] one, or None")
    return mask.to(device, torch.bool)


def _makes_cache(decoder: Any, given: dict[str, Any]) -> bool:
    if decoder.gradient_checkpointing and decoder.training:
        return False
    return decoder.config.use_cache if given.get("use_cache") is None else given["use_cache"]


def _placed(documents: Documents | None, past: Tensor | int) -> Documents | None:
    """The documents, if the cache is known to be empty. Otherwise each row must be one."""
    is_known = not (isinstance(past, Tensor) and torch.compiler.is_compiling())
    if documents is None or (is_known and past == 0):
        return documents
    require({PACKED_LATER: ~documents.is_packed})
    return None


def hand_over(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Before an attention module runs: pass its layer of the cache on to `attend`."""
    if "documents" not in kwargs:
        raise ValueError("call the decoder itself: its forward method and its layers skip a hook")
    if (cache := find_cache(args, kwargs)) is None:
        return None
    layer = own_layer(cache, module.layer_idx)
    if kwargs["documents"] is not None:
        layer.is_continuable = ~kwargs["documents"].is_packed
    return args, kwargs | {"cache_layer": layer}
