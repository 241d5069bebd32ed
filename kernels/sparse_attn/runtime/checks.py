"""Argument checks. Each error names the argument, what came and what is accepted."""

import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
import triton

from sparse_attn.runtime.backends import chosen

Triple = tuple[int, int, int]  # a video's axes: (t, h, w)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = torch.float8_e4m3fn
INDICES = (torch.int32, torch.int64)
SWITCH, OFF = "SPARSE_ATTN_CHECK", ("", "0")  # the variable that asks for values to be checked
MAX_HEAD_SIZE = 256
MAX_TOKENS = 2**30  # token numbers are int32 inside kernels, and may overshoot by a block


def floats() -> tuple[torch.dtype, ...]:
    """The floating-point dtypes that the current back end takes."""
    return (*FLOATS, torch.float64) if chosen.name == "torch" else FLOATS


def tensor(
    name: str,
    x: Any,
    dtypes: Sequence[torch.dtype],
    axes: dict[str, int | None] | None = None,
    device: torch.device | None = None,
) -> None:
    """Check a tensor. `axes` maps the name of each axis to its size, or to None for any size."""
    tensors_given(**{name: x})
    if x.dtype not in dtypes:
        accepted = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} must have dtype {accepted}, got {x.dtype}")
    if axes is not None and not _fits(x.shape, list(axes.values())):
        accepted = ", ".join([axis if n is None else f"{axis}={n}" for axis, n in axes.items()])
        raise ValueError(f"{name} must have shape [{accepted}], got {list(x.shape)}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, got {x.device}")


def tensors_given(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")


def _fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    return len(shape) == len(sizes) and all(n is None or n == got for got, n in zip(shape, sizes))


def integer(name: str, x: Any, least: int, most: int | None = None) -> int:
    """Check a whole number from `least` to `most`, and return it as an int."""
    if isinstance(x, bool) or not isinstance(x, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(x).__name__}")
    whole = x if isinstance(x, (int, torch.SymInt)) else int(x)
    if not (_holds(whole >= least) and (most is None or _holds(whole <= most))):
        accepted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {accepted}, got {reprlib.repr(whole)}")
    return whole  # type: ignore[return-value]


def _holds(condition: Any) -> bool:
    """Under torch.compile, a condition on the result of `.item()` is tested when the graph runs."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to import

    if holds := guard_or_true(condition):
        torch._check(condition)
    return holds


def triple(name: str, x: Any, least: int = 1) -> Triple:
    """Check three whole numbers, one for each axis of a video."""
    if not isinstance(x, (tuple, list)):
        raise TypeError(f"{name} must be a tuple of three ints (t, h, w), got {reprlib.repr(x)}")
    if len(x) != 3:
        raise ValueError(f"{name} must be three ints (t, h, w), got {reprlib.repr(x)}")
    t, h, w = [integer(f"{name}[{axis}]", x[axis], least) for axis in range(3)]
    return t, h, w


def option(name: str, x: Any, accepted: tuple[Any, ...]) -> None:
    if isinstance(x, torch.Tensor) or x not in accepted:
        raise ValueError(f"{name} must be one of {accepted}, got {reprlib.repr(x)}")


def optional_number(name: str, x: Any) -> float | None:
    return None if x is None else number(name, x, "a float or None")


def number(name: str, x: Any, accepted: str = "a float") -> float:
    if isinstance(x, bool) or not isinstance(x, numbers.Real):
        raise TypeError(f"{name} must be {accepted}, got {type(x).__name__}")
    if not -math.inf < float(x) < math.inf:
        raise ValueError(f"{name} must be finite, got {x}")
    return float(x)


def softcap(x: Any) -> float | None:
    cap = optional_number("softcap", x)
    if cap is not None and cap <= 0:
        raise ValueError(f"softcap must be positive or None, got {x}")
    return cap


def window(x: Any) -> tuple[int, int]:
    """Check a window, and return its two sides; -1 is open."""
    if x is None:
        return -1, -1
    if not isinstance(x, (tuple, list)) or len(x) != 2:
        raise TypeError(f"window must be (left, right) or None, got {reprlib.repr(x)}")
    left, right = [integer(f"window[{side}]", x[side], -1, 2**63 - 1) for side in (0, 1)]
    return left, right


def slopes(x: Any, batch: int, query_heads: int, device: torch.device) -> None:
    if x is not None:
        tensor("alibi_slopes", x, floats())
        axes: dict[str, int | None] = {"B": batch} if x.ndim > 1 else {}
        tensor("alibi_slopes", x, floats(), axes | {"Hq": query_heads}, device)


def rows(batch: int, device: torch.device, lengths: Any, starts: Any) -> None:
    """Check where each batch row's tokens end, and where they start if that is given."""
    tensor("lengths", lengths, INDICES, {"B": batch}, device)
    if starts is not None:
        tensor("starts", starts, INDICES, {"B": batch}, device)


def queries(q: Any) -> None:
    """Check the queries of a decoding step."""
    tensor("q", q, floats())
    if q.ndim not in (3, 4):
        raise ValueError(f"q must have shape [B, Hq, D] or [B, T, Hq, D], got {list(q.shape)}")
    row_count("q", q)


def row_count(name: str, x: torch.Tensor) -> None:
    """A step's kernels number a batch row's heads of tokens in int32."""
    integer(f"{name}'s tokens times heads", math.prod(x.shape[1:-1]), 0, MAX_TOKENS)


def qkv(q: Any, k: Any, v: Any, layout: str, same_tokens: bool) -> None:
    """Check q, k and v in a layout such as "bshd", whose letters name the axes."""

    def axes(heads: str, channels: str, sizes: Sequence[int | None]) -> dict[str, int | None]:
        names = {"b": "B", "s": "S", "t": "total", "h": heads, "d": channels}
        return {names[letter]: size for letter, size in zip(layout, sizes)}

    tensor("q", q, floats(), axes("Hq", "D", [None] * len(layout)))
    free = "h" if same_tokens else "hst"
    like_q = [None if letter in free else size for letter, size in zip(layout, q.shape)]
    tensor("k", k, [q.dtype], axes("Hk", "D", like_q), q.device)
    tensor("v", v, [q.dtype], axes("Hk", "Dv", [*k.shape[:-1], None]), q.device)
    heads(q, k, v, layout.index("h") - len(layout))


def heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, axis: int) -> None:
    """Check the head counts, which stand on `axis` (counted from the end), and the head sizes."""
    query_heads, key_heads = q.shape[axis], k.shape[axis]
    if key_heads == 0 or query_heads % key_heads:
        raise ValueError(
            f"q's head count must be a multiple of k's, got Hq={query_heads} and Hk={key_heads}"
        )
    for name, x in (("q", q), ("v", v)):
        if not 1 <= x.shape[-1] <= MAX_HEAD_SIZE:
            raise ValueError(
                f"{name} must have a head size from 1 to {MAX_HEAD_SIZE}, got {x.shape[-1]}"
            )


def can_wait(x: torch.Tensor) -> bool:
    """Whether the host can read x: not while torch.compile traces, or a CUDA graph is captured."""
    if torch.compiler.is_compiling():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def is_switched_on() -> bool:
    return triton.knobs.getenv(SWITCH, "") not in OFF  # os.environ is slower


def values_wanted(x: torch.Tensor) -> bool:
    """Whether SPARSE_ATTN_CHECK asks for device tensors to be read, and they can be."""
    return not torch.compiler.is_compiling() and is_switched_on() and can_wait(x) and not x.is_meta


def values(name: str, x: torch.Tensor, wrong: torch.Tensor, accepted: str) -> None:
    """Refuse the first entry of `x` where `wrong` is set. This waits for the device."""
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        raise ValueError(f"{name}{index} must be {accepted}, got {x[tuple(index)].item()}")


def finite(**tensors: torch.Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            values(name, x, ~x.isfinite(), "finite")


def logits(name: str, x: torch.Tensor | None, where: torch.Tensor | bool = True) -> None:
    if x is not None:
        values(name, x, where & ~(x < math.inf), "finite or -inf")


def token_numbers(tokens: int, **tensors: torch.Tensor | None) -> None:
    """Refuse an entry of these lengths or offsets that lies outside `tokens` tokens."""
    for name, x in tensors.items():
        if x is not None:
            values(name, x, (x < 0) | (x > tokens), f"from 0 to {tokens}")


def plain(x: Any) -> Any:
    """Numbers that came as tensors or tuples, at any depth, as plain numbers and lists."""
    if isinstance(x, (tuple, list)):
        return [plain(each) for each in x]
    return x.tolist() if isinstance(x, torch.Tensor) else x
