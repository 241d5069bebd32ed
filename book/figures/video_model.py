"""Figures for the chapter on sliding tiles in a video model."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from figures.style import BLUE, GREY, ORANGE, PALE, RED, SKY, cells, grid, legend, panels


def block_work(rest: float, attention: Mapping[str, float]) -> Figure:
    """A bar for each kind of attention, in TFLOP, after the rest of the block."""
    drawn, ax = panels(height=2.3)
    ax.barh(list(attention), rest, color=GREY, label="projections, feed-forward, cross-attention")
    bars = ax.barh(
        list(attention), attention.values(), left=rest, color=BLUE, label="self-attention"
    )
    ax.bar_label(bars, [f"{rest + each:.0f}" for each in attention.values()], padding=3)
    ax.set(xlabel="TFLOP in one block")
    ax.invert_yaxis()
    ax.margins(x=0.06)
    drawn.legend(loc="outside upper center", ncols=2)
    return drawn


def watchers(masks: Mapping[str, Tensor], key: int) -> Figure:
    """masks: [query tile, key tile]. The column of tile `key` is set beside its own window."""
    drawn, axes = panels(1, len(masks), height=3.7, sharey=True)
    for ax, (title, mask) in zip(axes, masks.items()):
        tiles, kinds = len(mask), mask.int().numpy()
        kinds[:, key] *= 2
        cells(ax, kinds, [PALE, SKY, BLUE])
        grid(ax, tiles, tiles, 1, "white", 1.0)
        own = mask[key].nonzero().flatten().tolist()
        corner = (key - 0.5, own[0] - 0.5)
        ax.add_patch(Rectangle(corner, 1, len(own), fill=False, ec=ORANGE, lw=2.5, zorder=3))
        ax.set(title=title, xlabel="key tile", xticks=range(tiles), yticks=range(tiles))
    axes[0].set_ylabel("query tile")
    outline = Patch(fill=False, ec=ORANGE, lw=2.5, label=f"tile {key}'s own window")
    legend(drawn, {"attended": SKY, f"watchers of tile {key}": BLUE}, outline)
    return drawn


def errors(
    found: Tensor, heads: Sequence[str], labels: Sequence[str], chosen: Sequence[int]
) -> Figure:
    """found: [heads, candidates]. `chosen` is each head's column."""
    drawn, ax = panels(height=3.4)
    shown = found.clamp(1e-3, 10).numpy()
    shades = LinearSegmentedColormap.from_list("error", ["white", RED])
    image = ax.imshow(shown, cmap=shades, norm=LogNorm(1e-3, 10), aspect="auto")
    for (row, column), error in np.ndenumerate(found.numpy()):
        text = "< 0.001" if error < 1e-3 else f"{error:#.2g}".rstrip(".")
        ax.text(column, row, text, ha="center", va="center")
    for row, column in enumerate(chosen):
        ax.add_patch(Rectangle((column - 0.47, row - 0.45), 0.94, 0.9, fill=False, ec=BLUE, lw=2.5))
    ax.set_xticks(range(len(labels)), labels)
    ax.set_yticks(range(len(heads)), heads)
    ax.set(xlabel="window in tiles, and its share of the pairs", ylabel="head")
    drawn.colorbar(image, label="relative error")
    return drawn


def hands(deals: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """For each way to deal, the milliseconds of each head on each rank."""
    drawn, axes = panels(1, len(deals), height=3.2, sharey=True)
    for ax, (title, ranks) in zip(axes, deals.items()):
        dearest = max(map(max, ranks))
        for rank, times in enumerate(ranks):
            colours = [ORANGE if each == dearest else BLUE for each in times]
            ax.bar(rank, times, bottom=np.cumsum([0, *times[:-1]]), color=colours, ec="white")
        ax.axhline(max(map(sum, ranks)), color=GREY, linestyle="--", linewidth=1)
        ax.set(title=title, xlabel="rank", xticks=range(len(ranks)))
    axes[0].set_ylabel("modelled time of attention, ms")
    legend(drawn, {"a dense head": ORANGE, "a head with a window": BLUE})
    return drawn
