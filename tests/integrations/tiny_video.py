"""The real classes of diffusers, built tiny with random weights, and inputs for them."""

import math

import diffusers
import torch

HEADS, LAYERS, TEXT = 3, 2, 7
KINDS = ["wan", "hunyuan"]
VARIANTS = [*KINDS, "wan, a timestep for each token", "hunyuan, token_replace"]


def make_model(kind, device="cpu", layers=LAYERS):
    torch.manual_seed(0)
    sizes = dict(num_attention_heads=HEADS, attention_head_dim=16, in_channels=4, out_channels=4)
    if kind.startswith("wan"):
        model = diffusers.WanTransformer3DModel(
            **sizes, text_dim=8, freq_dim=8, ffn_dim=16, num_layers=layers, rope_max_seq_len=64
        )
    else:
        model = diffusers.HunyuanVideoTransformer3DModel(
            **sizes, num_layers=1, num_single_layers=1, num_refiner_layers=1, mlp_ratio=1.0,
            text_embed_dim=8, pooled_projection_dim=8, rope_axes_dim=(4, 6, 6),
            image_condition_type="token_replace" if "token_replace" in kind else None,
        )  # fmt: skip
    for name, weight in model.named_parameters():
        if "norm" in name and weight.ndim == 1:  # as ones, one norm could stand in for another
            weight.data.uniform_(0.5, 2.0)
    return model.to(device).eval()


def make_inputs(kind, canvas, device="cpu", timestep=500.0):
    """A batch of two, whose texts differ in length."""
    generator = torch.Generator().manual_seed(1)
    inputs = dict(
        hidden_states=torch.randn(
            2, 4, canvas[0], 2 * canvas[1], 2 * canvas[2], generator=generator
        ),
        encoder_hidden_states=torch.randn(2, TEXT, 8, generator=generator),
        timestep=torch.full((2,), timestep),
    )
    if "each token" in kind:
        inputs["timestep"] = torch.linspace(0, timestep, math.prod(canvas)).expand(2, -1)
    if kind.startswith("hunyuan"):
        inputs["encoder_attention_mask"] = torch.arange(TEXT) < torch.tensor([[TEXT], [2]])
        inputs["pooled_projections"] = torch.randn(2, 8, generator=generator)
        inputs["guidance"] = torch.full((2,), 6000.0)
    return {name: x.to(device) for name, x in inputs.items()}


def output_and_gradients(model, inputs):
    """By name: the output, and the gradients of the latent and of each weight."""
    latent = inputs["hidden_states"].clone().requires_grad_()
    out = model(**inputs | {"hidden_states": latent}).sample
    leaves = {"latent": latent} | dict(model.named_parameters())
    upstream = torch.arange(out.numel()).sin().view_as(out).to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    return {"out": out.detach()} | dict(zip(leaves, grads))


def assert_same(found, expected):
    """Equal but for fp32 rounding, measured against each tensor's largest entry."""
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        error, largest = (found[name] - x).abs().max().item(), x.abs().max().item()
        assert error <= 2e-5 * max(largest, 1.0), f"{name} is off by {error} of {largest}"


def make_video(kind, model, canvas, steps=3, seed=0, **options):
    """The latent from a real pipeline's denoising loop, with guidance."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(1, *shape, generator=generator).to(model.device)

    options |= dict(prompt_embeds=draw(TEXT, 8), negative_prompt_embeds=draw(TEXT, 8))
    parts = dict(transformer=model, vae=None, tokenizer=None, text_encoder=None)
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    if kind == "wan":
        pipeline = diffusers.WanPipeline(**parts)
    else:
        pipeline = diffusers.HunyuanVideoPipeline(**parts, tokenizer_2=None, text_encoder_2=None)
        options["true_cfg_scale"] = 2.0
        for prefix, valid in (("", 5), ("negative_", 1)):
            options[f"{prefix}pooled_prompt_embeds"] = draw(8)
            mask = torch.arange(TEXT, device=model.device)[None] < valid
            options[f"{prefix}prompt_attention_mask"] = mask
    pipeline.set_progress_bar_config(disable=True)
    size = dict(num_frames=4 * canvas[0] - 3, height=16 * canvas[1], width=16 * canvas[2])
    options |= dict(num_inference_steps=steps, generator=generator, output_type="latent")
    return pipeline(**options, **size).frames
