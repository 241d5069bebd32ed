"""Tiny language models with random weights, and ways to run them."""

import torch
import transformers

SIZES = dict(vocab_size=97, hidden_size=32, intermediate_size=32, num_hidden_layers=2, head_dim=16)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, initializer_range=0.4)
SIZES |= dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
EXPERTS = dict(num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32)
KINDS = {
    "llama": {},
    "mistral": dict(sliding_window=None),
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": EXPERTS | dict(shared_expert_intermediate_size=32),
    "qwen3_moe": EXPERTS,
}
FULL = dict(budget=1.0, block_size=4, dense_layers=0)
SPARSE = dict(budget=0.4, min_blocks=0, block_size=4, recent=1, dense_layers=0)


def tiny(device, kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def prompts(device):
    """Two prompts, the second with 7 tokens of padding."""
    ids = torch.randint(1, 97, (2, 38), generator=torch.Generator().manual_seed(1))
    ids[1, :7] = 0
    return ids.to(device)


def generate(model, ids, tokens=4, **options):
    torch.manual_seed(0)
    options = dict(attention_mask=(ids > 0).long(), suppress_tokens=[0]) | options
    options.setdefault("disable_compile", True)
    return model.generate(
        ids, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options
    )


def assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=2e-4)


@torch.no_grad()
def feed(model, cache, ids, first, end=None):
    """The last logits of tokens `first` to `end`, in one pass."""
    mask = ids[:, :end] > 0
    positions = (mask.cumsum(1) - 1)[:, first:]
    return model(ids[:, first:end], mask, positions, cache).logits[:, -1]
