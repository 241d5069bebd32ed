"""Assisted generation gives what plain greedy decoding gives, at any budget."""

import pytest
import torch

import sparse_attn as sa
from sparse_attn.integrations.transformers import enable
from tests.integrations.tiny_text import SPARSE, THIN, assert_same, generate, prompts, tiny

HEADS = dict(num_attention_heads=4, num_key_value_heads=2)


def drafter(device, kind="llama"):
    """The dense model, whose drafts are right until sparsity changes a token."""
    model = tiny(device, kind, **HEADS)
    model.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    if kind == "gpt_oss":  # under transformers 5.17, its stock attention fails in a draft
        enable(model, budget=1.0)
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", dict(method="minmax")),
        ("llama", dict(method="pooled", recent=0)),
        ("llama", dict(rectify_every=4)),
        ("llama", dict(sparse_prompt=THIN)),
        ("gpt_oss", {}),
    ],
    ids=str,
)
def test_with_a_draft_model(device, kind, options):
    ids, model = prompts(device)[1:], tiny(device, kind, **HEADS)
    stock = generate(model, ids, 14)
    enable(model, **SPARSE | dict(budget=0.6) | options)
    with sa.backend("torch"):
        expected = generate(model, ids, 14)
        assert not torch.equal(expected.sequences, stock.sequences)
        passes = []
        model.register_forward_hook(lambda *_: passes.append(1))
        assert_same(generate(model, ids, 14, assistant_model=drafter(device, kind)), expected)
    assert len(passes) < 14


@pytest.mark.parametrize("has_holes", [False, True])
def test_with_drafts_from_the_prompt_on_the_kernels(device, has_holes):
    ids = prompts(device)[:1, :9].repeat(1, 4)
    ids[:, 10:13] *= not has_holes
    enable(model := tiny(device, **HEADS), **SPARSE)
    with sa.backend("torch"):
        expected = generate(model, ids, 3)
    assert_same(generate(model, ids, 3, prompt_lookup_num_tokens=2), expected)
