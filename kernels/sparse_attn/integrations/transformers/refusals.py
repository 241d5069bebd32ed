"""What a stock attention path would honour and this one cannot. Each is refused by name."""

from typing import Any

from sparse_attn.runtime import checks

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
UNSUPPORTED = (
    *("output_attentions", "sliding_window", "softcap", "s_aux", "position_bias", "head_mask"),
    *("block_table", "k_cache", "v_cache", "cache_seqlens"),  # flash-attention's paged cache
)


def check_config(config: Any) -> None:
    checks.option("the model's type", config.model_type, MODEL_TYPES)
    if config.output_attentions:
        raise ValueError("a config with output_attentions is not supported")
    if not getattr(config, "is_causal", True):
        raise ValueError("a config with is_causal=False is not supported")
    window = getattr(config, "sliding_window", None)
    if window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        raise ValueError(f"a model with a sliding_window is not supported, got {window}")


def check_options(options: dict[str, Any], modules: list[Any]) -> None:
    """Check a call's keyword arguments, and the attention modules that will get them."""
    for name in UNSUPPORTED:
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"{name} is not supported")
    if options.get("is_causal") is not None:  # it overrides the modules' own
        is_causal = options["is_causal"]
    else:
        is_causal = all(module.is_causal for module in modules)
    if not is_causal:
        raise ValueError("is_causal=False is not supported, as an argument or in a module")
