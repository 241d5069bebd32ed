"""Sparse decoding for the Llama and Qwen models of Hugging Face transformers."""

import transformers

from sparse_attn.integrations.transformers.attention import NAME, attention_forward
from sparse_attn.integrations.transformers.patches import patch_transformers
from sparse_attn.integrations.transformers.rows import live_rows
from sparse_attn.integrations.transformers.switch import disable, enable

__all__ = ["disable", "enable"]

transformers.AttentionInterface.register(NAME, attention_forward)
transformers.AttentionMaskInterface.register(NAME, live_rows)
patch_transformers()
