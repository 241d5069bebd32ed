"""Under `torch.autocast`, layers hand attention a mixture of fp32 and 16-bit tensors."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn.runtime.checks import FLOATS


def _is_cast(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in FLOATS and torch.is_autocast_enabled(x.device.type)


def in_one_dtype(*inputs: Any) -> list[Any]:
    """q, k and v in autocast's dtype, as SDPA has them, unless they share a 16-bit one."""
    dtypes = [getattr(x, "dtype", None) for x in inputs]
    is_shared = dtypes[0] != torch.float32 and dtypes.count(dtypes[0]) == len(dtypes)
    if is_shared or not all(map(_is_cast, inputs)):
        return list(inputs)
    return [x.to(torch.get_autocast_dtype(x.device.type)) for x in inputs]


def like_cache(x: Any, cache: Any) -> Any:
    """A step's queries, keys or values in the dtype of the cache, which is too large to cast."""
    differs = getattr(x, "dtype", None) != getattr(cache, "dtype", None)
    return x.to(cache.dtype) if differs and _is_cast(x) and _is_cast(cache) else x
