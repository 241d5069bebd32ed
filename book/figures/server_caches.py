"""Figures for the chapter on caches in a server."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, SKY, panels


def pages(page_table: Sequence[Sequence[int]], pool: int) -> Figure:
    """Two rows of a page table, above and below the pool that they point into."""
    figure, axes = panels(height=2.7)

    def cell(x: float, y: float, text: object, colour: str) -> None:
        axes.add_patch(Rectangle((x, y - 0.25), 0.94, 0.5, color=colour))
        shade = "white" if colour == BLUE else "black"
        axes.text(x + 0.47, y, str(text), ha="center", va="center", color=shade)

    for page in range(pool):
        owners = [page in row for row in page_table]
        colour = ORANGE if all(owners) else BLUE if owners[0] else SKY if owners[1] else PALE
        cell(page, 0, f"page {page}", colour)
    for row, y, colour in zip(page_table, (1.4, -1.4), (BLUE, SKY)):
        for slot, page in enumerate(row):
            cell(slot + 2, y, page, colour if page >= 0 else PALE)
            if page >= 0:
                ends = (page + 0.47, 0.19 * y), (slot + 2.47, 0.81 * y)
                axes.annotate("", *ends, arrowprops={"arrowstyle": "-|>", "color": GREY})
    axes.set_yticks([1.4, 0, -1.4], ["row 0's table", "the pool", "row 1's table"])
    axes.set(xlim=(-0.1, pool), ylim=(-1.8, 1.8), xticks=[])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure


def fp8_errors(
    layers: Sequence[int], powers: Sequence[int], errors: torch.Tensor, rounding: float
) -> Figure:
    """[scales, layers] of errors, against the scale as a power of two times the snug one."""
    figure, axes = panels(height=3.0)
    for layer, error, colour, marker in zip(layers, errors.T, (BLUE, ORANGE, GREEN), "os^"):
        axes.plot(powers, error, color=colour, marker=marker, label=f"layer {layer}")
    axes.axhline(rounding, color="black", linestyle="--", linewidth=1, label="a bf16 cache")
    axes.set(xticks=powers, yscale="log", ylabel="error ÷ size of the output")
    axes.set_xlabel("log₂ of the scale ÷ the one that just fits (left: clipped, right: underflow)")
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def draft(visible: torch.Tensor, block_size: int) -> Figure:
    """[query tokens, keys] of what each query of a draft sees."""
    figure, axes = panels(height=1.3)
    tokens, keys = visible.shape
    axes.pcolormesh(visible, cmap=ListedColormap([PALE, BLUE]), edgecolor="white", linewidth=0.5)
    axes.vlines(range(0, keys, block_size), 0, tokens, color="black", linewidth=1)
    axes.set_yticks([t + 0.5 for t in range(tokens)], map(str, range(keys - tokens, keys)))
    axes.set_xticks(range(0, keys, block_size))
    axes.set(xlabel="key", ylabel="query", ylim=(tokens, 0), aspect="equal")
    return figure


def launches(times: Mapping[str, float]) -> Figure:
    figure, axes = panels(height=1.9)
    colours = [BLUE if "graph" in name else ORANGE for name in times]
    axes.bar_label(axes.barh(list(times), times.values(), color=colours), fmt="%.0f", padding=3)
    axes.set(xlabel="microseconds for a step", xmargin=0.08)
    axes.invert_yaxis()
    return figure
