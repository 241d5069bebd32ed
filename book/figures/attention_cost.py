"""Figures for the chapter on what attention costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from figures.style import BLUE, GREY, ORANGE, PALE, SKY, legend, panels


def pairs() -> Figure:
    """The query-key pairs that prefill, decoding and sparse decoding compute."""
    tokens, block, listed = 24, 4, (0, 3, 5)
    fig, axes = panels(1, 3, height=3.5, sharey=True)
    query, key = np.indices((tokens, tokens))
    newest = query == tokens - 1
    cases = {
        "Prefill": key <= query,
        "Decoding": newest,
        "Sparse decoding": newest & np.isin(key // block, listed),
    }
    for ax, (name, computed) in zip(axes, cases.items()):
        colours = ListedColormap([PALE, BLUE])
        ax.pcolormesh(computed, cmap=colours, edgecolor="white", linewidth=0.3)
        title = f"{name}\n{computed.sum()} pairs, {computed.any(0).sum()} keys read"
        ax.set(title=title, xlabel="key $j$", ylim=(tokens, 0), aspect="equal")
        ax.set_xticks(range(0, tokens + 1, block))
        ax.set_yticks(range(0, tokens + 1, block))
        ax.spines[:].set_visible(False)
    axes[0].set_ylabel("query $i$")
    legend(fig, {"computed": BLUE, "not computed": PALE})
    return fig


def programs(numbers: Sequence[int], count: int, chunk: int, sums: Sequence[int]) -> Figure:
    """Memory, the tile that each program loads from it, and the sum that each stores."""
    fig, ax = panels(height=2.5)

    def cell(left: float, row: int, number: int, colour: str) -> None:
        ax.add_patch(Rectangle((left, row - 0.22), 1, 0.44, facecolor=colour, edgecolor="white"))
        ink = "white" if colour == BLUE else "black"
        ax.text(left + 0.5, row, str(number), ha="center", va="center", color=ink)

    for program, total in enumerate(sums):
        first, colour = program * chunk, (BLUE, SKY)[program % 2]
        for offset in range(first, first + chunk):
            live = offset < count
            cell(offset, 0, numbers[offset], colour if live else PALE)
            cell(offset, 1, numbers[offset] if live else 0, colour if live else ORANGE)
            if live:
                ends = (offset + 0.5, 0.76), (offset + 0.5, 0.24)
                ax.annotate("", *ends, arrowprops={"arrowstyle": "->", "color": GREY})
        middle = first + chunk / 2
        ax.plot([first + 0.1, first + chunk - 0.1], [1.3, 1.3], color=GREY, linewidth=1)
        ax.text(middle, 1.52, f"program {program}", ha="center", va="center")
        cell(middle - 0.5, 2, total, colour)
    end = len(sums) * chunk
    ax.text((count + end) / 2, 0.5, "masked", ha="center", va="center", color=GREY)
    ax.set(xlim=(0, end), ylim=(2.3, -0.3), xlabel="offset from the address x (elements)")
    ax.set_xticks(np.arange(end) + 0.5, [str(offset) for offset in range(end)])
    ax.set_yticks(range(3), ["x, in memory", "tiles, on the chip", "sums, in memory"])
    ax.xaxis.tick_top()
    ax.xaxis.set_label_position("top")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return fig


def roofline(
    bandwidth: float, peak: float, points: Sequence[tuple[str, int, float, float]]
) -> Figure:
    """Ceilings in TB/s and TFLOP/s. A point is (call, queries for each key, intensity, TFLOP/s)."""
    fig, ax = panels(height=3.9)
    ridge, left, right = peak / bandwidth, 2.0, 4096.0
    ax.loglog([left, ridge, right], [left * bandwidth, peak, peak], color=GREY)
    ax.axvline(ridge, color=PALE, zorder=0)
    ax.text(1.08 * ridge, 1.2 * left * bandwidth, f"ridge: {ridge:.0f}", color=GREY)
    ax.text(right, 1.12 * peak, f"matrix product: {peak:.0f} TFLOP/s", ha="right", color=GREY)
    ax.text(24, 30 * bandwidth, f"plain read: {bandwidth:.2f} TB/s", ha="right", color=GREY)
    looks: dict[str, dict[str, Any]] = {
        "sa.decode": {"marker": "D", "color": SKY},
        "sa.attention": {"marker": "o", "color": BLUE, "markersize": 5},
        "SDPA": {"marker": "s", "color": ORANGE, "markersize": 11, "fillstyle": "none"},
    }
    for name, look in looks.items():
        own = [(intensity, rate) for call, _, intensity, rate in points if call == name]
        ax.plot(*zip(*own), linestyle="none", label=name, **look)
    for queries in {point[1] for point in points}:
        lowest = min((intensity, rate) for _, n, intensity, rate in points if n == queries)
        ax.annotate(f"{queries:,}", lowest, (3, -17), textcoords="offset points", ha="center")
    ax.set(xlabel="intensity (FLOPs a byte)", ylabel="speed (TFLOP/s)")
    slowest = min(left * bandwidth, *(0.6 * point[3] for point in points))
    ax.set(xlim=(left, right), ylim=(slowest, 1.8 * peak))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.legend(loc="upper left")
    return fig


def speed_ups(
    model: Callable[[float, float], float], shares: Mapping[str, float], found: tuple[int, float]
) -> Figure:
    """`model(tokens, share)` for each share of attention's cost that is left, and one point."""
    fig, ax = panels(height=3.4)
    tokens = np.geomspace(2**12, 2**22, 100)
    for (label, share), colour in zip(shares.items(), (GREY, BLUE, SKY)):
        curve = [model(each, share) for each in tokens]
        ax.plot(tokens, curve, "-" if share else "--", color=colour, label=label)
    ax.plot(*found, "o", color=ORANGE, label="from the measured layer, keeping a tenth")
    ax.set_xscale("log", base=2)
    ax.set(xlim=(tokens[0], tokens[-1]), ylim=(0, 10))
    ax.set(xlabel="cached tokens in the batch, $B S$", ylabel="speed-up of the whole model (×)")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.set_xticks([4**power for power in range(6, 12)])
    ax.set_yticks([1, 2, 4, 6, 8, 10])
    ax.grid(axis="y", color=PALE)
    ax.legend(loc="upper left", frameon=True, edgecolor="white", framealpha=1)
    return fig
