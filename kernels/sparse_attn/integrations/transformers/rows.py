"""Where each batch row's tokens start and end: what this attention takes in place of a mask."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

HOLES = "an attention_mask with holes is not supported: pad on the left, and only there"
SHORT = "the attention_mask must have a column for every token, in the cache and new"
FULL = "the static cache has no room for these tokens: give it a larger max_cache_len"


def require(conditions: dict[str, Tensor | bool]) -> None:
    """Raise the message of a condition that is false. Compiled code asserts it on the device."""
    for message, holds in conditions.items():
        if isinstance(holds, Tensor) and torch.compiler.is_compiling():
            torch._assert_async(holds, message)
        elif not holds:
            raise ValueError(message)


def live_rows(
    batch_size: int, q_length: int, kv_length: int, q_offset: Tensor | int,
    attention_mask: Tensor | None, device: torch.device,
    mask_function: Any = causal_mask_function, **_: Any,
) -> Tensor:  # fmt: skip
    """int32 [B, 1, 1, 2]: each row's start and end, from a [B, S] mask.

    transformers hands any tensor of four axes on to the attention function unchanged.
    """
    if mask_function is not causal_mask_function:
        raise ValueError("only a causal mask is supported: no is_causal=False, window or overlay")
    end = q_offset + q_length
    ends = torch.zeros(batch_size, dtype=torch.int32, device=device) + end
    starts = torch.zeros_like(ends)
    conditions: dict[str, Any] = {FULL: end <= kv_length}
    if attention_mask is not None:
        tokens = torch.arange(attention_mask.shape[1], device=device)
        valid = attention_mask & (tokens < ends[:, None])
        count = valid.sum(1)
        starts = torch.where(count > 0, valid.byte().argmax(1), ends)
        # Padding on the right is harmless until a real token follows it.
        unbroken = (tokens >= starts[:, None]) & (tokens < (starts + count)[:, None])
        conditions |= {SHORT: end <= attention_mask.shape[1], HOLES: (valid == unbroken).all()}
    if isinstance(end, Tensor) and not torch.compiler.is_compiling():  # wait once, not for each
        conditions = dict(zip(conditions, torch.stack([*conditions.values()]).tolist()))
    require(conditions)
    return torch.stack([starts.int(), ends.int()], 1)[:, None, None]


def is_rows(mask: Any) -> bool:
    """Whether `live_rows` made this mask."""
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape[1:] == (1, 1, 2)
