"""ReSA's rectification: sparsely decoded tokens run again densely, which rewrites their keys."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn.integrations.transformers.layers import cache_argument, find_cache

ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A decoder's arguments, whether they came by position or by keyword."""
    return dict(zip(ARGUMENTS, args)) | kwargs


@torch.compiler.disable  # it counts on the host, and a compiled step is the same every time
def rectify(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """After the decoder has run: remember a sparse step's inputs, and replay them when due."""
    if (cache := find_cache(args, kwargs)) is None or kwargs["is_dense"]:
        return
    given, keeper, end = by_name(args, kwargs), cache.layers[0], int(cache.get_seq_length())
    if end != keeper.pending_end + 1:
        keeper.pending = ()  # tokens that this model never saw came between them and this one
    keeper.pending += (_inputs(decoder, given, end - 1),)
    keeper.pending_end = end
    for layer in cache.layers:
        layer.note_version()  # a compiled step cannot
    if len(keeper.pending) >= decoder._sparse_attn.rectify_every:
        replay(decoder, cache, given["attention_mask"])


def replay(decoder: Any, cache: Any, rows: Tensor) -> None:
    """Take the waiting tokens out of the cache, and run them again in one dense pass."""
    pending, cache.layers[0].pending = cache.layers[0].pending, ()
    for layer in cache.layers:
        layer.rewind(len(pending))
    again = {name: torch.cat([each[name] for each in pending], 1) for name in pending[0]}
    again |= cache_argument(decoder, cache)
    with torch.no_grad():  # `forward` runs no hook of the decoder's own
        decoder.forward(**again, attention_mask=rows, documents=None, is_dense=True)


@torch.compiler.disable
def rectify_before(decoder: Any, cache: Any, rows: Tensor, tokens: int) -> None:
    """Before a dense pass of so many tokens: replay those that wait, while they are the last."""
    keeper = cache.layers[0]
    if keeper.pending and keeper.pending_end == int(cache.get_seq_length()):
        replay(decoder, cache, rows.minimum(rows[..., 1:] - tokens))
    keeper.pending = ()


@torch.no_grad()
def _inputs(decoder: Any, given: dict[str, Any], index: int) -> dict[str, Tensor]:
    """A step's token in one form, however it was given, so that any steps can be joined."""
    embeds, positions = given.get("inputs_embeds"), given.get("position_ids")
    if embeds is None:
        embeds = decoder.embed_tokens(given["input_ids"])
    if positions is None:
        positions = torch.full((1, 1), index, device=embeds.device)
    positions = positions.expand(len(embeds), 1)
    return {"inputs_embeds": embeds.clone(), "position_ids": positions.clone()}
