"""Where flash-attn spells an argument or a result in another way than the library does."""

import math
import numbers
from typing import Any

from torch import Tensor

from sparse_attn.runtime import checks


def flash_lse(lse: Tensor) -> Tensor:
    """As flash-attn gives it: heads before tokens, and +inf for a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous()


def flash_softcap(softcap: Any) -> Any:
    """flash-attn turns it off with any number up to 0."""
    return None if isinstance(softcap, numbers.Real) and softcap <= 0 else softcap


def flash_window(window: Any, keys: int | None = None) -> Any:
    """flash-attn opens a side that is negative, or as long as the `keys`."""

    def is_open(side: Any) -> bool:
        return isinstance(side, numbers.Integral) and (
            side < 0 or (keys is not None and int(side) >= keys)
        )

    sides = checks.plain(window)
    return [-1 if is_open(side) else side for side in sides] if isinstance(sides, list) else sides
