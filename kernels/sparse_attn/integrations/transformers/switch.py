"""Turning sparse decoding on and off for a model."""

from typing import Any, NamedTuple

import transformers

from sparse_attn.integrations.transformers.attention import NAME
from sparse_attn.integrations.transformers.hooks import hand_over, prepare
from sparse_attn.integrations.transformers.layers import Settings
from sparse_attn.integrations.transformers.rectification import rectify
from sparse_attn.integrations.transformers.refusals import check_config
from sparse_attn.ops.selection_checks import MIN_BLOCKS, plain_budget
from sparse_attn.runtime import checks
from sparse_attn.runtime.device import release
from sparse_attn.selection.summaries import PARTS

OLDEST = (5, 17)
DEFAULTS = Settings(
    budget=0.1, min_blocks=MIN_BLOCKS, block_size=64, method="minmax", first=1, recent=2,
    dense_layers=2, rectify_every=None,
)  # fmt: skip


class _Undo(NamedTuple):
    implementation: str
    hooks: list[Any]


def enable(
    model: Any,
    *,
    budget: int | float = DEFAULTS.budget,
    min_blocks: int | None = None,
    block_size: int = DEFAULTS.block_size,
    method: str = DEFAULTS.method,
    first: int = DEFAULTS.first,
    recent: int = DEFAULTS.recent,
    dense_layers: int = DEFAULTS.dense_layers,
    rectify_every: int | None = DEFAULTS.rectify_every,
) -> None:
    """Make ``model`` decode sparsely, in place. Calling it again replaces the settings.

    A forward pass of one token for each row selects blocks. A longer one is dense, and so is every
    chunk of a prompt. Packed documents each attend to themselves. The cache is transformers'
    dynamic or static one, and stays usable after :func:`disable`. Sliding windows, other caches,
    masks with holes, ``is_causal=False`` and ``output_attentions`` are refused by name.

    Args:
        model: A Llama, Mistral, Qwen2 or Qwen3 model.
        budget: An int count of blocks, or a float share of each row's.
        min_blocks: Raises the budget to at least so many blocks. The default is 16 for a share,
            and leaves a count as it is.
        block_size: Tokens in a block.
        method: ``"minmax"`` or ``"pooled"``, as in :func:`sparse_attn.summarize_blocks`.
        first: So many blocks at the start of a row are always kept.
        recent: So many blocks at its end are.
        dense_layers: The first so many layers attend to every block. More than the model has is an
            error, except for the default.
        rectify_every: After so many sparse steps, or before a dense pass if that comes sooner, run
            their tokens again densely and replace their keys and values, as ReSA does. The default
            is never.
    """
    _check_model(model)
    checks.option("method", method, tuple(PARTS))
    if rectify_every is not None:
        rectify_every = checks.integer("rectify_every", rectify_every, 2)
    layers = max(model.config.num_hidden_layers, DEFAULTS.dense_layers)
    settings = Settings(
        **plain_budget(budget, min_blocks, first, recent),
        block_size=checks.integer("block_size", block_size, 1, checks.MAX_TOKENS),
        method=method,
        dense_layers=checks.integer("dense_layers", dense_layers, 0, layers),
        rectify_every=rectify_every,
    )

    disable(model)
    model.base_model._sparse_attn = settings
    model.set_attn_implementation(NAME)  # which calls `follow_config`
    if model.config._attn_implementation != NAME:  # transformers only logs a warning
        raise ValueError(f"transformers cannot set the attention of a {type(model).__name__}")


def disable(model: Any) -> None:
    """Give ``model`` back the attention that it had. If it is not enabled, do nothing.

    A model that was loaded with ``attn_implementation="sparse_attn"`` gets ``"sdpa"``.
    """
    decoder = _decoder(model)
    if (undo := vars(decoder).get("_sparse_attn_undo")) is not None:
        _remove_hooks(decoder)
        model.set_attn_implementation(undo.implementation)
    vars(decoder).pop("_sparse_attn", None)


def follow_config(model: Any, before: str) -> None:
    """Add or remove the hooks, to match the attention that the model's config names now.

    The decoder keeps its settings until `disable`, so another attention can be used for a while.
    """
    if model.config._attn_implementation == NAME:
        if not hasattr(model.base_model, "_sparse_attn_undo"):
            _check_model(model)
            _add_hooks(model.base_model, "sdpa" if before == NAME else before)
    elif before == NAME:
        _remove_hooks(model.base_model)


def _add_hooks(decoder: Any, implementation: str) -> None:
    settings = vars(decoder).setdefault("_sparse_attn", DEFAULTS)
    hooks = [decoder.register_forward_pre_hook(prepare, with_kwargs=True)]
    for layer in decoder.layers:
        layer.self_attn._sparse_attn = settings
        hooks.append(layer.self_attn.register_forward_pre_hook(hand_over, with_kwargs=True))
    if settings.rectify_every is not None:
        hooks.append(decoder.register_forward_hook(rectify, with_kwargs=True))
    decoder._sparse_attn_undo = _Undo(implementation, hooks)


def _remove_hooks(decoder: Any) -> None:
    if (undo := vars(decoder).pop("_sparse_attn_undo", None)) is None:
        return
    for hook in undo.hooks:
        hook.remove()
    for layer in decoder.layers:
        vars(layer.self_attn).pop("_sparse_attn", None)


def _decoder(model: Any) -> Any:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    return model.base_model


def _check_model(model: Any) -> None:
    if release(transformers.__version__) < OLDEST:
        raise RuntimeError(f"this needs transformers 5.17 or newer, got {transformers.__version__}")
    _decoder(model)
    check_config(model.config)
