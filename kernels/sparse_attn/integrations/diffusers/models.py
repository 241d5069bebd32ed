"""What differs between Wan and HunyuanVideo: where their parts are, and how they project."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from sparse_attn.integrations.diffusers.passes import Layer, Rotary
from sparse_attn.runtime.checks import Triple
from sparse_attn.runtime.device import release

OLDEST = (0, 43)


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Turn each pair of neighbouring channels of [B, tokens, heads, D]."""
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], rotary.cos, rotary.sin
    turned = (even * cos - odd * sin).to(x.dtype), (even * sin + odd * cos).to(x.dtype)
    return torch.stack(turned, -1).flatten(-2)


class WanProcessor(Layer):
    """Self-attention over the video. The text has a cross-attention of its own, which stays."""

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: None, attention_mask: None,
        rotary_emb: Rotary,
    ) -> Tensor:  # fmt: skip
        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = [project(hidden_states) for project in (attn.to_q, attn.to_k, attn.to_v)]
        q, k, v = [x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v)]
        out = rotary_emb.video.attend(self, rotate(q, rotary_emb), rotate(k, rotary_emb), v)
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))


class HunyuanProcessor(Layer):
    """Joint attention. A dual block has separate weights for the text, and a single one has not."""

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor,
        attention_mask: Tensor, image_rotary_emb: Rotary,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        def project(x: Tensor, weights: tuple[Any, ...]) -> list[Tensor]:
            q, k, v = [each(x).unflatten(2, (attn.heads, -1)) for each in weights[:3]]
            return [q, k, v] if weights[3] is None else [weights[3](q), weights[4](k), v]

        weights = attn.to_q, attn.to_k, attn.to_v, attn.norm_q, attn.norm_k
        q, k, v = project(hidden_states, weights)
        video_qkv = rotate(q, image_rotary_emb), rotate(k, image_rotary_emb), v
        if is_dual := attn.add_q_proj is not None:
            norms = attn.norm_added_q, attn.norm_added_k
            weights = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, *norms
        q, k, v = [torch.cat(x, 1) for x in zip(video_qkv, project(encoder_hidden_states, weights))]

        sizes = [hidden_states.shape[1], encoder_hidden_states.shape[1]]
        lengths = attention_mask[:, 0, 0, -sizes[1] :].sum(1)  # the model's mask has no holes
        out = image_rotary_emb.video.attend(self, q, k, v, sizes[1], lengths)
        video, text = out.flatten(2).split(sizes, 1)
        if is_dual:
            return attn.to_out[1](attn.to_out[0](video)), attn.to_add_out(text)
        return video, text


def shard_wan(args: list[Any], own: slice) -> None:
    if args[2].ndim == 4:  # Wan 2.2 can have a timestep for each token
        args[2] = args[2][:, own]


def shard_hunyuan(args: list[Any], own: slice) -> None:
    args[6] = min(max(args[6], own.start), own.stop) - own.start  # tokens of the first frame


class Parts(NamedTuple):
    """The parts of a transformer that the integration touches."""

    blocks: list[Any]
    attentions: list[Any]
    timestep_reader: Any  # a module whose first argument is the timestep
    input_readers: list[Any]  # modules whose arguments are all the inputs but the latent
    patch: Triple
    stock_processor: str
    processor: type[Layer]
    rotary_place: int  # among a block's arguments
    shard_arguments: Callable[[list[Any], slice], None]  # those of a block that count tokens


def parts_of(model: Any) -> Parts:
    if release(diffusers.__version__) < OLDEST:
        raise RuntimeError(f"this needs diffusers 0.43 or newer, got {diffusers.__version__}")
    if isinstance(model, diffusers.WanTransformer3DModel):
        return Parts(
            list(model.blocks), [block.attn1 for block in model.blocks], model.condition_embedder,
            [model.condition_embedder], model.config.patch_size, "WanAttnProcessor", WanProcessor,
            3, shard_wan,
        )  # fmt: skip
    if isinstance(model, diffusers.HunyuanVideoTransformer3DModel):
        blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
        patch = model.config.patch_size_t, model.config.patch_size, model.config.patch_size
        return Parts(
            blocks, [block.attn for block in blocks], model.time_text_embed,
            [model.time_text_embed, model.context_embedder], patch,
            "HunyuanVideoAttnProcessor2_0", HunyuanProcessor, 4, shard_hunyuan,
        )  # fmt: skip
    raise TypeError(
        "model must be a WanTransformer3DModel or a HunyuanVideoTransformer3DModel, such as a "
        f"pipeline's .transformer, and not yet wrapped or compiled; got {type(model).__name__}"
    )
