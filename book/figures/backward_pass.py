"""Figures for the chapter on the backward pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from figures.style import BLUE, GREY, ORANGE, PALE, RED, SKY, legend, panels

TILES = 5  # on each side of the drawn matrix


def _matrix(ax: Any, title: str) -> None:
    for row in range(TILES):
        for column in range(TILES):
            _tile(ax, row, column, PALE)
    ax.text(TILES / 2, -0.2, "tiles of keys", ha="center", va="bottom", color=GREY)
    ax.text(-0.2, TILES / 2, "tiles of queries", ha="right", va="center", color=GREY, rotation=90)
    ax.set(xlim=(-0.9, TILES + 1.9), ylim=(TILES + 2.3, -1), title=title)
    ax.axis("off")


def _tile(ax: Any, row: float, column: float, colour: str) -> None:
    ax.add_patch(Rectangle((column, row), 1, 1, facecolor=colour, edgecolor="white", linewidth=1.5))


def _arrow(ax: Any, start: tuple[float, float], end: tuple[float, float], colour: str) -> None:
    ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": colour, "linewidth": 1.4})


def ownership() -> Figure:
    """Which tiles one program visits and which gradients it writes, in each of three kernels."""
    fig, (atomic, by_key, by_query) = panels(1, 3, height=3.2)
    _matrix(atomic, "One kernel, with atomics\n5 products")
    _matrix(by_key, "Two kernels: keys\n4 products")
    _matrix(by_query, "Two kernels: queries\n3 products")
    margin, own = TILES + 0.5, 1
    for ax in (atomic, by_key):
        for i in range(TILES):
            _tile(ax, i, own, SKY)
            _tile(ax, margin, i, BLUE if i == own else PALE)
        _arrow(ax, (own + 0.5, 0.3), (own + 0.5, margin + 0.1), "black")
        ax.text(TILES / 2, margin + 1.2, "dK and dV", ha="center", va="top")
    for i in range(TILES):
        _tile(atomic, i, margin, RED)
        _arrow(atomic, (own + 0.9, i + 0.5), (margin + 0.1, i + 0.5), RED)
        _tile(by_query, own, i, SKY)
        _tile(by_query, i, margin, BLUE if i == own else PALE)
    _arrow(by_query, (0.3, own + 0.5), (margin + 0.1, own + 0.5), "black")
    for ax in (atomic, by_query):
        ax.text(margin + 0.5, -0.2, "dQ", ha="center", va="bottom")
    legend(
        fig, {"visited by one program": SKY, "written by it alone": BLUE, "added to by all": RED}
    )
    return fig


def memory(peaks: Mapping[str, Sequence[Sequence[int]]], bytes_per_token: int) -> Figure:
    """Each method's (tokens, peak bytes), over the line of the results alone."""
    fig, ax = panels(height=3.1)
    lengths = [tokens for tokens, _ in peaks["sa.attention"]]
    for name, points in peaks.items():
        style, colour = ("o", BLUE) if name == "sa.attention" else ("s-", ORANGE)
        tokens, sizes = zip(*points)
        ax.loglog(tokens, [size / 2**20 for size in sizes], style, color=colour, label=name)
    floor = [bytes_per_token * tokens / 2**20 for tokens in lengths]
    ax.loglog(lengths, floor, "--", color=GREY, zorder=1, label="predicted: O, dQ, dK and dV")
    ax.set(xlabel="sequence length (tokens)", ylabel="peak memory beyond the inputs (MiB)")
    ax.set_xticks(lengths, [f"{tokens:,}" for tokens in lengths])
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.minorticks_off()
    ax.legend(loc="upper left")
    return fig


def ladder(
    measured: Mapping[str, float], predicted: Mapping[str, float], rivals: Iterable[str]
) -> Figure:
    """Measured milliseconds as bars, and predicted ones as marks."""
    fig, ax = panels(height=3.3)
    names = list(measured)
    colours = {name: BLUE for name in names if name.startswith("sa.")}
    colours |= dict.fromkeys(rivals, ORANGE)
    ax.barh(names, list(measured.values()), 0.6, color=[colours.get(name, SKY) for name in names])
    marks = [predicted[name] for name in names]
    label = "predicted from the number of products"
    ax.plot(marks, names, "|", color="black", markersize=20, mew=2, label=label)
    for name, time in measured.items():
        end = max(time, predicted[name])
        ax.annotate(f"{time:.1f}", (end, name), (6, 0), textcoords="offset points", va="center")
    ax.set(xlabel="time for one call (ms)", xlim=(0, 1.1 * max(*measured.values(), *marks)))
    ax.invert_yaxis()
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), markerscale=0.6, borderaxespad=0)
    return fig


def turns(results: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    """For each way to share a bias, the time by default and with deterministic=True."""
    fig, ax = panels(height=2.7)
    for side, (label, colour) in enumerate((("default", SKY), ("deterministic=True", BLUE))):
        places = [row + 0.38 * (side - 0.5) for row in range(len(results))]
        times = [pair[side]["ms"] for pair in results.values()]
        ax.bar_label(ax.barh(places, times, 0.36, color=colour, label=label), fmt="%.1f", padding=4)
    ax.set_yticks(range(len(results)), [f"shared by {name}" for name in results])
    ax.set_xlabel("time for the backward pass (ms)")
    ax.margins(x=0.1)
    ax.invert_yaxis()
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    return fig
