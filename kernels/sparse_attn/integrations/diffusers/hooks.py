"""Putting processors and hooks into a transformer, and taking them out."""

from collections.abc import Collection
from typing import Any, Protocol

import torch
from torch import Tensor

from sparse_attn.core.checks import Triple
from sparse_attn.integrations import ulysses
from sparse_attn.integrations.diffusers.models import parts_of
from sparse_attn.integrations.diffusers.passes import Layer, Rotary, Video, rotary_for

ATTRIBUTE = "_sparse_attn"


class Policy(Protocol):
    """Decides how each pass attends."""

    dense_layers: Collection[int]
    is_sharded: bool
    needs_timestep: bool

    def begin(self, canvas: Triple, device: torch.device) -> Video: ...

    def at_timestep(self, video: Video, timestep: float, is_training: bool) -> None: ...


class Hooks:
    """A policy at work in a model. The hooks are methods, so a deep copy gets its own."""

    def __init__(self, model: Any, policy: Policy) -> None:
        self.model, self.policy, self.parts = model, policy, parts_of(model)
        self.stock: list[Any] = []
        self.handles: list[Any] = []
        self.refuse_context_parallelism()
        for number, attention in enumerate(self.parts.attentions):
            kind = type(attention.processor)
            if kind is not self.parts.processor and kind.__name__ != self.parts.stock_processor:
                raise ValueError(
                    f"layer {number} must have the processor {self.parts.stock_processor}, got "
                    f"{kind.__name__}, whose work would be lost"
                )

    def refuse_context_parallelism(self) -> None:
        if getattr(self.model, "_parallel_config", None) is not None:
            raise ValueError(
                "diffusers' enable_parallelism is not supported: pass a group to enable instead"
            )

    def put_in(self) -> None:
        take_out(self.model)
        parts, policy = self.parts, self.policy
        self.stock = [attention.processor for attention in parts.attentions]
        for number, attention in enumerate(parts.attentions):
            attention.set_processor(parts.processor(number, number in policy.dense_layers))
        self.handles = [self.model.rope.register_forward_hook(self.begin)]
        if policy.needs_timestep:
            self.handles.append(parts.timestep_reader.register_forward_pre_hook(self.read_timestep))
        if policy.is_sharded:
            self.handles += [each.register_forward_pre_hook(self.shard) for each in parts.blocks]
            self.handles.append(parts.blocks[-1].register_forward_hook(self.gather))
        setattr(self.model, ATTRIBUTE, self)

    def begin(self, rope: Any, args: tuple[Tensor], tables: tuple[Tensor, Tensor]) -> Rotary:
        """The rotary module runs first, and is given the latent: [B, channels, frames, H, W]."""
        self.refuse_context_parallelism()
        t, h, w = [size // patch for size, patch in zip(args[0].shape[2:], self.parts.patch)]
        self.video = video = self.policy.begin((t, h, w), args[0].device)
        if video.ranks is not None:
            video.ranks.check_same("the latent", args[0])
        for number, attention in enumerate(self.parts.attentions):
            if not isinstance(layer := attention.processor, Layer):
                raise ValueError(
                    f"layer {number}'s processor was replaced after enable: call disable first"
                )
            if isinstance(video.windows, Tensor) and layer.index.device != video.windows.device:
                with torch.inference_mode(False):
                    layer.index = layer.index.to(video.windows.device)
        return rotary_for(video, *tables)

    @torch.compiler.disable
    def read_timestep(self, module: Any, args: tuple[Tensor, ...]) -> None:
        is_training = self.model.training and torch.is_grad_enabled()
        self.policy.at_timestep(self.video, float(args[0].max()), is_training)

    def shard(self, block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        own, sharded = args[self.parts.rotary_place].video.ranks.own, list(args)
        if block is self.parts.blocks[0]:
            sharded[0] = args[0][:, own]
        self.parts.shard_arguments(sharded, own)
        return tuple(sharded)

    def gather(self, block: Any, args: tuple[Any, ...], out: Any) -> Any:
        video = args[self.parts.rotary_place].video
        if isinstance(out, Tensor):
            return ulysses.gather(out, video.canvas, group=video.ranks.group)
        return self.gather(block, args, out[0]), out[1]


def take_out(model: Any) -> Hooks | None:
    """Restore the model, and return the hooks that it had."""
    parts = parts_of(model)
    if (hooks := vars(model).pop(ATTRIBUTE, None)) is not None:
        for handle in hooks.handles:
            handle.remove()
        for attention, processor in zip(parts.attentions, hooks.stock):
            if isinstance(attention.processor, Layer):
                attention.set_processor(processor)
    return hooks
