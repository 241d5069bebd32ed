"""FastVideo's sliding tile call."""

import math
from collections.abc import Sequence

from torch import Tensor

from sparse_attn.ops.sliding_tile import sliding_tile_attention
from sparse_attn.runtime import checks
from sparse_attn.window_search.geometry import FASTVIDEO_TILE, rounded_up_to_odd


def sliding_tile_attention_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int | Tensor,
    has_text: bool = True,
    dit_seq_shape: str = "30x48x80",
) -> Tensor:
    """FastVideo's sliding tile attention (arXiv 2502.04507), on any canvas.

    Args:
        q: ``[B, heads, S, D]``, in tile order with tile ``(6, 8, 8)``.
        k: Like q.
        v: Like q.
        window_size: A ``(t, h, w)`` window in tiles for each head. An even size is rounded up to
            the next odd one before it is cut to its axis.
        text_length: How many text tokens are valid.
        has_text: If false, ``text_length`` is ignored and S must be the canvas's size.
        dit_seq_shape: The canvas, spelled ``"TxHxW"``.
    """
    sizes = dit_seq_shape.split("x") if isinstance(dit_seq_shape, str) else []
    if len(sizes) != 3 or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"dit_seq_shape must be 'TxHxW', like '30x48x80', got {dit_seq_shape!r}")
    canvas = checks.triple("dit_seq_shape", [int(size) for size in sizes])
    tokens = None if has_text else math.prod(canvas)
    checks.tensor("q", q, checks.floats(), {"B": None, "heads": None, "S": tokens, "D": None})
    if isinstance(window_size, Tensor):
        windows = window_size + (window_size % 2 == 0) * (window_size > 0)
    elif isinstance(window_size, (list, tuple)) and len(window_size) == q.shape[1]:
        given = [checks.triple(f"window_size[{i}]", each) for i, each in enumerate(window_size)]
        windows = [rounded_up_to_odd(window) for window in given]
    else:
        raise ValueError(
            f"window_size must hold a window for each of the {q.shape[1]} heads, got {window_size}"
        )
    return sliding_tile_attention(
        q, k, v, canvas=canvas, tile=FASTVIDEO_TILE, window_tiles=windows,
        text_lengths=text_length if has_text else None, order="tile", layout="bhsd",
    )  # fmt: skip
