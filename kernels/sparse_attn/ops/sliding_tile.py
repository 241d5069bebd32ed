"""`sliding_tile_attention`: the public call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparse_attn.reference.sliding_tile import tile_reference
from sparse_attn.runtime import checks
from sparse_attn.runtime.autocast import in_one_dtype
from sparse_attn.runtime.backends import chosen, require_kernels
from sparse_attn.runtime.checks import Triple
from sparse_attn.tile import operators
from sparse_attn.tile.arguments import check_values, checked_call, heads_first


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    canvas: Triple,
    tile: Triple,
    window_tiles: Triple | Sequence[Triple] | Tensor,
    text_lengths: int | Tensor | None = None,
    order: str = "raster",
    layout: str = "bshd",
    scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention in which each tile of a video sees a window of tiles around it, and the text.

    The first ``T * H * W`` tokens are the video and any others are text. An axis has
    ``n = ceil(size / tile)`` tiles, of which the last may be partial. On each axis, query tile
    ``i`` sees ``w = min(window, n)`` tiles from ``clamp(i - w // 2, 0, n - w)``. A text query,
    padding too, sees the whole video. Every query sees the valid text.

    Gradients flow from the output and the lse to q, k and v. In a tensor, a window below 1 gives
    its head NaN, and a text length out of range its batch row.

    Args:
        q: ``[B, S, Hq, D]``. Query head ``h`` reads key head ``h // (Hq // Hk)``.
        k: ``[B, S, Hk, D]``.
        v: ``[B, S, Hk, Dv]``.
        canvas: ``(T, H, W)``, the video's size in tokens.
        tile: A tile's size in tokens. Those made of 128-token boxes with power-of-two sides,
            such as ``(6, 8, 8)``, waste no work.
        window_tiles: The window's size in tiles: one triple, a list with one for each query head,
            or an ``[Hq, 3]`` tensor on q's device, which may change between replays of a CUDA
            graph.
        text_lengths: How many text tokens are valid: an int, or ``[B]``. The default is all.
        order: ``"raster"`` (frame by frame, row by row) or ``"tile"`` (see :func:`to_tiles`).
            The tokens are read in place, and the output is in the same order.
        layout: ``"bshd"``, or ``"bhsd"`` for tensors with the head axis before the token axis.
        scale: The factor on ``q·k``. The default is ``D ** -0.5``.
        deterministic: Give q's gradient the same bits on every run. On Hopper it is otherwise
            summed in no fixed order, which is faster. ``torch.use_deterministic_algorithms``
            also sets this.
        return_lse: Also return the log-sum-exp of each query's logits.

    Returns:
        The output, in q's shape with V's head size; or ``(out, lse)``, with the lse in fp32 and
        without the last axis.
    """
    checks.option("return_lse", return_lse, (False, True))
    checks.option("deterministic", deterministic, (False, True))
    q, k, v = in_one_dtype(q, k, v)
    call = checked_call(q, k, v, canvas, tile, window_tiles, text_lengths, order, layout, scale)
    if chosen.name == "torch":
        check_values(call)
        out, lse = [heads_first(x, layout).contiguous() for x in tile_reference(call)]
    else:
        require_kernels("q", q, k, v)
        fields = operators.flatten(call, layout)
        out, lse = operators.forward(chosen.name, bool(deterministic), *fields)
    return (out, lse) if return_lse else out
