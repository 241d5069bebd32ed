"""The front page's cards: each kernel's mask, and its speed in the stored benchmark."""

import html
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from figures.style import BLUE

SIDE = 12  # blocks on each side of a mask


class Headline(NamedTuple):
    kernel: str
    speed: float
    against: str
    more: str
    sees: Callable[[int, int], bool]  # whether a row of the mask has a column


def speed_up(case: dict[str, Any], rival: str) -> float:
    return case["kernels"][rival]["microseconds"] / case["kernels"]["sparse_attn"]["microseconds"]


def headlines(report: dict[str, Any]) -> list[Headline]:
    forward, backward = (speed_up(report[x]["8K-causal"], "cuDNN") for x in ("forward", "backward"))
    decoding = statistics.geometric_mean(
        speed_up(x, "FlashInfer") for x in report["decode"].values()
    )
    tiles = report["tiles"]["18x48x80"]
    kittens = speed_up(tiles, "ThunderKittens, bare kernel")

    def is_near(i: int, j: int, count: int, window: int) -> bool:
        return 0 <= j - min(max(i - window // 2, 0), count - window) < window

    return [
        Headline(
            "Dense attention", forward, "cuDNN's speed, causal at 8K tokens",
            f"Backward: {backward:.2f}×", lambda i, j: j <= i,
        ),
        Headline(
            "Sparse decoding", speed_up(report["step"]["long"], "dense SDPA"),
            "dense decoding's speed, choosing a tenth of 128K tokens",
            f"Given the blocks: {decoding:.2f}× FlashInfer's",
            lambda i, j: j in (0, SIDE - 1, 1 + 7 * i % 10),
        ),
        Headline(
            "Sliding tiles", speed_up(tiles, "dense cuDNN"),
            "dense attention's speed, with windows that hold 15% of a video",
            f"{kittens:.2f}× ThunderKittens' kernel, on the same windows",
            lambda i, j: is_near(i // 4, j // 4, 3, 1) and is_near(i % 4, j % 4, 4, 3),
        ),
    ]  # fmt: skip


def card(headline: Headline) -> str:
    cells = "".join(
        f'<rect x="{j}" y="{i}" width=".85" height=".85" '
        f'fill="{BLUE if headline.sees(i, j) else "#8884"}"/>'
        for i in range(SIDE)
        for j in range(SIDE)
    )
    label = f"{headline.kernel}: the blocks of keys that are read"
    return (
        f'<div><svg viewBox="0 0 {SIDE} {SIDE}" width="52" role="img" aria-label="{label}">'
        f"{cells}</svg><b>{headline.kernel}</b> <strong>{headline.speed:.2f}×</strong>"
        f"<p>{html.escape(headline.against)}. {html.escape(headline.more)}.</p></div>"
    )


def cards(report: dict[str, Any]) -> str:
    return f'<div class="cards">{"".join(map(card, headlines(report)))}</div>'
