"""Three methods of transformers, extended where it has no hook.

transformers tells a registered attention nothing when a model selects it, or when a prompt ends.
A model that has never selected this attention runs each method as before.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from sparse_attn.integrations.transformers.attention import NAME
from sparse_attn.integrations.transformers.switch import follow_config


def patch_transformers() -> None:
    PreTrainedModel.post_init = _after_building(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = _after_choosing(
        PreTrainedModel.set_attn_implementation
    )
    GenerationMixin._prefill = _with_dense_chunks(GenerationMixin._prefill)


def _after_building(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def extended(model: Any) -> None:
        post_init(model)
        follow_config(model, "sdpa")

    return extended


def _after_choosing(choose: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(choose)
    def extended(model: Any, *args: Any, **kwargs: Any) -> None:
        before = model.config._attn_implementation
        choose(model, *args, **kwargs)
        try:
            follow_config(model, before)
        except ValueError:  # the model is not supported
            choose(model, before)
            raise

    return extended


def _with_dense_chunks(prefill: Callable[..., Any]) -> Callable[..., Any]:
    """A prompt's chunk of one token would otherwise look like a decoding step."""

    @functools.wraps(prefill)
    def extended(
        model: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any],
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if model.config._attn_implementation == NAME and generation_config.prefill_chunk_size:
            model_kwargs["is_dense"] = True
        try:
            return prefill(model, input_ids, generation_config, model_kwargs, *args, **kwargs)
        finally:
            model_kwargs.pop("is_dense", None)  # the decoding steps take the same dictionary

    return extended
