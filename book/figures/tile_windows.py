"""Figures for the chapter on 3D tile windows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from figures.style import BLUE, GREY, ORANGE, PALE, RED, SKY, cells, grid, legend, panels


def block_maps(maps: Mapping[str, Tensor], full: int) -> Figure:
    """maps: the attended pairs in each block, of which a full block has `full`."""
    drawn, axes = panels(1, len(maps), height=3.2, sharey=True)
    for ax, (title, pairs) in zip(axes, maps.items()):
        cells(ax, (pairs > 0).int() + (pairs == full).int(), [PALE, RED, BLUE])
        ax.set(title=title, xlabel="group of keys")
    axes[0].set_ylabel("group of queries")
    legend(drawn, {"empty: skipped": PALE, "mixed: computed and masked": RED, "full": BLUE})
    return drawn


def borders(masks: Mapping[str, Tensor]) -> Figure:
    """masks: which key tiles each query tile sees, on one axis."""
    drawn, axes = panels(1, len(masks), height=3.3, sharey=True)
    for ax, (title, mask) in zip(axes, masks.items()):
        tiles = len(mask)
        cells(ax, mask.int().numpy() + np.eye(tiles), [PALE, SKY, BLUE])
        grid(ax, tiles, tiles, 1, "white", 1.0)
        ax.set(title=title, xlabel="key tile", xticks=range(tiles), yticks=range(tiles))
    axes[0].set_ylabel("query tile")
    legend(drawn, {"the query's own tile": BLUE, "the rest of its window": SKY})
    return drawn


def layouts(height: int, width: int, side: int, tile_order: Tensor) -> Figure:
    """A whole and a partial tile in a frame, and where each order stores their tokens."""
    frame, last = np.zeros((height, width)), height // side * side
    frame[:side, side : 2 * side], frame[last:, :side] = 1, 2
    drawn, axes = panels(2, 2, height=3.3, width_ratios=[1, 1.7])
    left = drawn.add_subplot(axes[0, 0].get_gridspec()[:, 0])
    for ax in axes[:, 0]:
        ax.remove()
    colours = [PALE, BLUE, ORANGE]
    cells(left, frame, colours, aspect="auto")
    grid(left, height, width, 1, "white", 0.6)
    grid(left, height, width, side, GREY, 1.2)
    hatched: dict[str, Any] = {"facecolor": "white", "edgecolor": RED, "hatch": "////"}
    left.add_patch(Rectangle((-0.5, height - 0.5), side, last + side - height, **hatched))
    left.set(title="One frame", xlabel="column", ylabel="row", ylim=(last + side - 0.4, -0.5))
    left.set(xticks=range(0, width, side), yticks=range(0, last + side, side))
    stored = {"Raster order": frame.flatten(), "Tile order": frame.flatten()[tile_order.numpy()]}
    for ax, (title, line) in zip(axes[:, 1], stored.items()):
        cells(ax, line[None], colours, aspect=len(line) / 9)
        ax.set(title=title, xlabel="place in memory (tokens)", yticks=[])
        ax.spines["left"].set_visible(False)
    overhang = Patch(label="the box's overhang", **hatched)
    legend(drawn, {"a whole tile": BLUE, "a partial tile": ORANGE}, overhang)
    return drawn


def timelines(runs: Mapping[str, Sequence[tuple[int, int, int]]]) -> Figure:
    """runs: (multiprocessor, start, steps) for each program. The longest are the text's."""
    drawn, axes = panels(len(runs), 1, height=3.9, sharex=True)
    for ax, (title, programs) in zip(axes, runs.items()):
        places, starts, steps = np.array(programs).T
        colours = [ORANGE if each == steps.max() else BLUE for each in steps]
        ax.barh(places, steps - 8, 1.0, starts, color=colours, linewidth=0)
        ax.set(title=title, ylabel="multiprocessor", facecolor=PALE, ylim=(-0.5, max(places) + 0.5))
    axes[-1].set_xlabel("time (steps)")
    legend(drawn, {"video programs": BLUE, "text programs": ORANGE, "idle": PALE})
    return drawn


def sweep(
    shares: Mapping[str, float], times: Mapping[str, Sequence[float]], dense_ms: float
) -> Figure:
    """shares: of all pairs, for each window; times: milliseconds for each back end and window."""
    drawn, ax = panels(height=3.3)
    percent = [100 * share for share in shares.values()]
    end = 1.08 * max(percent)
    ax.plot([0, end], [0, dense_ms * end / 100], "--", color=GREY, label="predicted")
    for (name, each), colour, marker in zip(times.items(), (BLUE, SKY), "os"):
        ax.plot(percent, each, marker, color=colour, label=name)
    for name, x, *ys in zip(shares, percent, *times.values()):
        ax.annotate(name, (x, max(ys)), (0, 8), textcoords="offset points", ha="center")
    ax.margins(y=0.12)
    ax.set(xlabel="attended pairs (% of all pairs)", ylabel="time (ms)", xlim=(-1.5, end))
    ax.set_ylim(bottom=0)
    ax.legend(loc="upper left")
    return drawn
