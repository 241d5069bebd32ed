"""Figures for the chapter on training the router."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, PURPLE, SKY, cells, grid, legend, panels


def staircase() -> Figure:
    """The three-block example's loss, against the first block's score."""
    drawn, axis = panels(height=2.7)
    for strength, colour, label in ((0.0, ORANGE, "no bias"), (0.25, BLUE, "strength 0.25")):
        for ends, listed in (((-3, -1), [1, 2]), ((-1, 3), [0, 1])):
            first = np.linspace(*ends, 50)
            weights = np.exp(strength * np.stack([first, 0 * first, 0 * first - 1])[listed])
            output = np.array([1, 5, 4])[listed] @ weights / weights.sum(0)
            (line,) = axis.plot(first, (output - 4.5) ** 2 / 2, color=colour, lw=3.5 - 7 * strength)
        line.set_label(label)
    axis.axvline(-1, color=GREY, linestyle=":")
    axis.set(xlabel="block 0's score", ylabel="loss")
    axis.legend(loc="upper left", handlelength=1)
    return drawn


def two_ways(lists: Sequence[Sequence[int]]) -> Figure:
    """One program's share of the entries, token by token and block by block."""
    drawn, axes = panels(1, 2, height=3.3, sharey=True)
    listed = np.zeros((len(lists), np.max(lists) + 1), int)
    np.put_along_axis(listed, np.array(lists), 1, 1)
    shares: dict[str, Any] = {"Token by token": np.s_[3], "Block by block": np.s_[:, 0]}
    for axis, (title, share) in zip(axes, shares.items()):
        shown = listed.copy()
        shown[share] *= 2
        cells(axis, shown, [PALE, SKY, BLUE], aspect="auto")
        grid(axis, len(listed), listed.shape[1], 1, "white", 2)
        axis.set(title=title, xlabel="key block", xticks=range(listed.shape[1]))
    axes[0].set(ylabel="token", yticks=[])
    legend(drawn, {"listed": SKY, "one program's work": BLUE})
    return drawn


def times(microseconds: Mapping[str, Mapping[str, float]]) -> Figure:
    drawn, axis = panels(height=2.5)
    for shift, kind, colour in ((-0.2, "sparse", BLUE), (0.2, "dense", ORANGE)):
        took = [each[kind] / 1000 for each in microseconds.values()]
        bars = axis.barh(np.arange(len(took)) + shift, took, 0.38, color=colour)
        axis.bar_label(bars, fmt="%.2f", padding=3)
    axis.set_yticks(range(len(microseconds)), [f"{heads}\nheads" for heads in microseconds])
    axis.set_xlabel("time, ms")
    axis.margins(x=0.15)
    axis.invert_yaxis()
    legend(drawn, {"a list for each token": BLUE, "dense": ORANGE})
    return drawn


def task() -> Figure:
    """A short text of facts and fillers, and one question."""
    drawn, axis = panels(height=1.9)
    words = ["·", "C", "·", "·", "B", "·", "A", "·", "D", "B?"]
    for token, (word, value) in enumerate(zip(words, "294173580 ")):
        left = token + token // 3 * 0.35
        colour = ORANGE if "B" in word else PALE if word == "·" else SKY
        for bottom, text in ((1, word), (0, value)):
            axis.add_patch(Rectangle((left, bottom), 1, 1, facecolor=colour, edgecolor="white"))
            axis.text(left + 0.5, bottom + 0.47, text, ha="center", va="center")
    arrow = {"arrowstyle": "->", "color": GREY, "connectionstyle": "arc3,rad=0.25"}
    axis.annotate("", (4.85, 2.05), (10.55, 2.05), arrowprops=arrow)
    axis.text(7.7, 3.1, "the answer is 7", ha="center")
    for height, label in ((1.47, "word"), (0.47, "value")):
        axis.text(-0.2, height, label, ha="right", va="center")
    axis.set(xlim=(-1.5, 11.2), ylim=(-0.1, 3.7))
    axis.axis("off")
    legend(drawn, {"filler": PALE, "fact": SKY, "asked for": ORANGE})
    return drawn


def learning(curves: Mapping[str, Sequence[Sequence[float]]], every: int, chance: float) -> Figure:
    """Mean accuracy through training, and each seed's at the end. A curve is [tests, seeds]."""
    drawn, (above, below) = panels(2, height=5.6, height_ratios=[3, 2])
    styles = zip((ORANGE, PURPLE, BLUE, GREEN, GREY), ("-", "--", "-", "-", "-."))
    for row, ((name, curve), (colour, line)) in enumerate(zip(curves.items(), styles)):
        tests = np.array(curve)
        above.plot(every * np.arange(len(tests)), tests.mean(1), line, color=colour, label=name)
        below.plot(tests[-1], row + np.linspace(-0.2, 0.2, tests.shape[1]), ".", color=colour)
    above.axhline(chance, color=GREY, linestyle=":")
    above.set(xlabel="updates", ylabel="accuracy", ylim=(0, 1.02))
    above.yaxis.set_major_formatter(PercentFormatter(1))
    below.set_yticks(range(len(curves)), list(curves))
    below.set_xlabel("final accuracy")
    below.locator_params(axis="x", nbins=4)
    below.xaxis.set_major_formatter(PercentFormatter(1))
    below.invert_yaxis()
    drawn.legend(*above.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return drawn
