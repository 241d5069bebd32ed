"""Putting processors and hooks into a transformer, and taking them out."""

from collections.abc import Collection
from typing import Any, Protocol

import torch
from torch import Tensor

from sparse_attn.integrations import ulysses
from sparse_attn.integrations.diffusers.listener import Listener, hooks_on
from sparse_attn.integrations.diffusers.models import parts_of
from sparse_attn.integrations.diffusers.passes import Layer, Rotary, Video, rotary_for
from sparse_attn.integrations.diffusers.steps import Pass
from sparse_attn.runtime.checks import Triple

ATTRIBUTE = "_sparse_attn"
# The hooks by which FirstBlockCache and SeaCache skip blocks, going by what the tokens hold.
CONTENT_CACHES = ("fbc_leader_block_hook", "sea_cache_leader_block")


class Policy(Protocol):
    """Decides how each pass attends."""

    dense_layers: Collection[int]
    is_sharded: bool
    needs_timestep: bool

    def begin(self, canvas: Triple, device: torch.device) -> Video: ...

    def at_timestep(self, video: Video, now: Pass) -> None: ...

    def end_video(self) -> None: ...


class Hooks:
    """A policy at work in a model. The hooks are methods, so a deep copy gets its own."""

    def __init__(self, model: Any, policy: Policy) -> None:
        self.model, self.policy, self.parts = model, policy, parts_of(model)
        self.handles: list[Any] = []
        self.refuse_unsafe_parallelism()
        for number, attention in enumerate(self.parts.attentions):
            kind = type(attention.processor)
            if kind is not self.parts.processor and kind.__name__ != self.parts.stock_processor:
                raise ValueError(
                    f"layer {number} must have the processor {self.parts.stock_processor}, got "
                    f"{kind.__name__}, whose work would be lost"
                )

    def refuse_unsafe_parallelism(self) -> None:
        if getattr(self.model, "_parallel_config", None) is not None:
            raise ValueError(
                "diffusers' enable_parallelism is not supported: pass a group to enable instead"
            )
        if self.policy.is_sharded:
            for name in hooks_on(self.parts.blocks[0]):
                if name in CONTENT_CACHES:
                    raise ValueError(
                        f"a group cannot be used with the cache hook {name}: each rank would skip "
                        "blocks by its own tokens. Call model.disable_cache()"
                    )

    def put_in(self) -> None:
        take_out(self.model)
        parts, policy = self.parts, self.policy
        for number, attention in enumerate(parts.attentions):
            stock = attention.processor
            stock = stock.stock if isinstance(stock, Layer) else stock  # taken from another model
            attention.set_processor(parts.processor(number, number in policy.dense_layers, stock))
        self.handles = [self.model.rope.register_forward_hook(self.begin)]
        if policy.is_sharded:
            self.handles += [x.register_forward_pre_hook(self.compare) for x in parts.input_readers]
            self.handles += [each.register_forward_pre_hook(self.shard) for each in parts.blocks]
            self.handles.append(parts.blocks[-1].register_forward_hook(self.gather))
        if policy.needs_timestep:
            policy.end_video()
            self.listener = Listener(self.model, policy.end_video)
            reader = parts.timestep_reader
            hook = reader.register_forward_pre_hook(self.read_timestep, with_kwargs=True)
            self.handles += [self.listener, hook]
        setattr(self.model, ATTRIBUTE, self)

    def begin(self, rope: Any, args: tuple[Tensor], tables: tuple[Tensor, Tensor]) -> Rotary:
        """The rotary module runs first, and is given the latent: [B, channels, frames, H, W]."""
        self.refuse_unsafe_parallelism()
        t, h, w = [size // patch for size, patch in zip(args[0].shape[2:], self.parts.patch)]
        self.video = video = self.policy.begin((t, h, w), args[0].device)
        if video.ranks is not None:
            video.ranks.check_close("the latent", args[0])
        if self.policy.needs_timestep:
            self.latents = args[0].detach()
        tables_on = [each.device for each in video.windows if isinstance(each, Tensor)]
        for number, attention in enumerate(self.parts.attentions):
            if not isinstance(layer := attention.processor, Layer):
                raise ValueError(
                    f"layer {number}'s processor was replaced after enable: call disable first"
                )
            if tables_on and layer.index.device != tables_on[0]:
                with torch.inference_mode(False):
                    layer.index = layer.index.to(tables_on[0])
        return rotary_for(video, *tables)

    @torch.compiler.disable
    def read_timestep(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        timestep, tokens = args[0].detach(), kwargs.get("timestep_seq_len") or 1
        timesteps = timestep.reshape(-1, tokens).amax(1).tolist()
        channels = self.model.config.out_channels  # any further ones hold a condition
        latent = self.latents[:1, :channels].to(torch.float32, copy=True)
        del self.latents
        is_training = self.model.training and torch.is_grad_enabled()
        now = Pass(timestep, timesteps, latent, is_training, self.listener.step_index)
        self.policy.at_timestep(self.video, now)

    @torch.compiler.disable
    def compare(self, module: Any, args: tuple[Any, ...]) -> None:
        """Ranks with different prompts or timesteps would each make a part of another video."""
        ranks, name = self.video.ranks, "the text, the timestep and every other input"
        assert ranks is not None
        tensors = [x for x in args if isinstance(x, Tensor)]
        # One number for each sample, such as the timestep, comes from no sum that could round.
        exact = [x.tolist() if x.ndim < 2 or not x.is_floating_point() else None for x in tensors]
        ranks.check_equal(name, exact, tensors[0].device)
        for x, numbers in zip(tensors, exact):
            if numbers is None:
                ranks.check_close(name, x)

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
        for attention in parts.attentions:
            if isinstance(attention.processor, Layer):
                attention.set_processor(attention.processor.stock)
    return hooks
