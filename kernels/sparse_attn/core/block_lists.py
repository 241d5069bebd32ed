"""What selection and decoding agree on about block numbers."""

from typing import Any

import torch
import triton
import triton.language as tl

from sparse_attn.runtime import checks

DEFAULT_BLOCK_SIZE = 64
# A list's NaN: selection writes it where it could not choose, and decoding then gives NaN.
NO_CHOICE = tl.constexpr(-0x7FC00000)


def with_block_size(block_size: int, x: Any, lengths: Any) -> Any:
    """Scores or lists with their block size as an attribute. The lengths are given it too."""
    if torch.compiler.is_compiling():  # which sets attributes only on an operator's single result
        x = x.view_as(x)
    else:
        lengths.block_size = block_size
    x.block_size = block_size
    return x


def block_size_of(x: Any, lengths: Any, given: Any) -> int:
    """The block size of scores or lists.

    A tensor that was copied or computed from ours has lost its own. The lengths then show whether
    the default would be a guess.
    """
    own = getattr(x, "block_size", None)
    if given is not None:
        size = checks.integer("block_size", given, 1, checks.MAX_TOKENS)
        if own is not None and own != size:
            raise ValueError(f"block_size must be {own}, as in the summaries, got {size}")
        return size
    last = getattr(lengths, "block_size", DEFAULT_BLOCK_SIZE)
    if x is not None and own is None and last != DEFAULT_BLOCK_SIZE:
        raise ValueError(f"block_size must be given: these lengths were used with blocks of {last}")
    return DEFAULT_BLOCK_SIZE if own is None else own


def fitted_block_size(block_size: int, capacity: int) -> int:
    """A block that is far larger than the cache holds no more tokens, and would take more steps."""
    return min(block_size, triton.next_power_of_2(max(capacity, 256)))
