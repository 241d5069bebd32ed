"""Figures for the chapter on the full dense kernel."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from figures.style import BLUE, ORANGE, PALE, SKY, legend, panels

KINDS = {"skipped": PALE, "clean": BLUE, "masked": ORANGE}  # numbered in this order


def _tiles(ax: Any, kinds: Tensor, queries: int, keys: int, tile: int, title: str) -> None:
    rows, columns = (torch.arange(n + 1) * tile for n in kinds.shape)
    colours = ListedColormap(list(KINDS.values()))
    ax.pcolormesh(columns, rows, kinds, cmap=colours, vmin=0, vmax=2, edgecolor="white", lw=0.6)
    ax.set(xlim=(0, keys), ylim=(queries, 0), aspect="equal", title=title, xlabel="key $j$")
    ax.set(xticks=range(0, keys + 1, 4 * tile), yticks=range(0, queries + 1, 4 * tile))
    ax.spines[:].set_visible(False)


def _label_tiles(fig: Figure) -> None:
    fig.axes[0].set_ylabel("query $i$")
    legend(fig, KINDS)


def three_ways(tokens: int, tile: int) -> Figure:
    """The tiles of square causal attention, on each rung of the ladder."""
    fig, axes = panels(1, 3, height=3.0, sharey=True)
    ones = torch.ones(tokens // tile, tokens // tile)
    ways = {
        "mask everything": 2 * ones,
        "skip tiles": 2 * ones.tril(),
        "no mask on clean tiles": ones.tril() + torch.eye(len(ones)),
    }
    for ax, (title, kinds) in zip(axes, ways.items()):
        _tiles(ax, kinds, tokens, tokens, tile, title)
        ax.axline((0, 0), slope=1, color="black", linewidth=1.2)
    _label_tiles(fig)
    return fig


def walks(kinds: Mapping[str, Tensor], bands: Mapping[str, Sequence[int]], tile: int) -> Figure:
    """Recorded walks, each under the edges of its band: (queries, keys, left, right)."""
    fig, axes = panels(1, len(bands), height=3.3, width_ratios=[band[1] for band in bands.values()])
    for ax, (name, (queries, keys, left, right)) in zip(axes, bands.items()):
        title = f"{name}\n$S_q$ = {queries}, $S_k$ = {keys}"
        _tiles(ax, kinds[name], queries, keys, tile, title)
        for edge in [right] + [-left] * (left < keys):
            ax.axline((keys + edge, queries), slope=1, color="black", linewidth=1.2)
        ax.set_anchor("N")
    _label_tiles(fig)
    return fig


def layouts(planes: Mapping[str, Tensor], ends: Sequence[int]) -> Figure:
    """Where each token lies, from [batch, head, token, channel] views of a range of offsets."""
    fig, ax = panels(height=2.7)
    for row, (layout, x) in enumerate(planes.items()):
        for batch, head in itertools.product(range(x.shape[0]), range(x.shape[1])):
            own = slice(*ends[batch : batch + 2]) if layout == "thd" else slice(None)
            colour = BLUE if (batch, head) == (1, 0) else SKY if batch else PALE
            for token, offset in enumerate(x[batch, head, own, 0].tolist()):
                corner, size = (offset, row - 0.42), x.shape[3]
                ax.add_patch(Rectangle(corner, size, 0.84, facecolor=colour, edgecolor="white"))
                ax.text(
                    offset + size / 2, row, f"seq {batch}\nhead {head}\ntoken {token}",
                    ha="center", va="center", size=8, color="white" if colour == BLUE else "black",
                )  # fmt: skip
    end = max(int(x.max()) for x in planes.values()) + 1
    ax.set(xlim=(0, end), ylim=(len(planes) - 0.5, -0.5), xlabel="offset in memory (elements)")
    ax.set_xticks(range(0, end + 1, 32))
    ax.set_yticks(range(len(planes)), list(planes))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return fig


def dropout(weights: Mapping[str, Tensor]) -> Figure:
    """Square causal matrices of weights, with the zeros on or under the diagonal marked."""
    fig, axes = panels(1, len(weights), height=2.8, sharey=True)
    for ax, (title, x) in zip(axes, weights.items()):
        image = ax.imshow(x, cmap="Blues", norm=LogNorm(3e-4, 1), interpolation="nearest")
        dropped = torch.where((x == 0).tril(), 1.0, torch.nan)
        ax.imshow(dropped, cmap=ListedColormap([ORANGE]), interpolation="nearest")
        ticks = range(0, len(x), 16)
        ax.set(title=title, xlabel="key $j$", xticks=ticks, yticks=ticks)
    axes[0].set_ylabel("query $i$")
    fig.colorbar(image, ax=axes, label="weight $p_{ij}$", shrink=0.75)
    legend(fig, {"dropped": ORANGE})
    return fig


def ladder(measured: Mapping[str, float], predicted: Mapping[str, float], rival: str) -> Figure:
    """Measured milliseconds as bars, and predicted ones as marks."""
    fig, ax = panels(height=3.1)
    names = list(measured)
    colours = [ORANGE if n == rival else BLUE if n.startswith("sa.") else SKY for n in names]
    ax.barh(names, list(measured.values()), 0.6, color=colours)
    marks = [predicted[name] for name in names]
    ax.plot(marks, names, "|", color="black", markersize=22, mew=2, label="predicted from tiles")
    for name, time in measured.items():
        end = max(time, predicted[name])
        ax.annotate(f"{time:.2f}", (end, name), (6, 0), textcoords="offset points", va="center")
    ax.set(xlabel="time for one call (ms)", xlim=(0, 1.12 * max(*measured.values(), *marks)))
    ax.invert_yaxis()
    ax.legend(loc="lower right", markerscale=0.6)
    return fig
