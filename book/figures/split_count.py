"""Figures for "How many splits"."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, PURPLE, RED, SKY, panels

# For the three wave rules and choose_splits. The sizes differ so that equal choices nest.
MARKS = ((ORANGE, "s", 13), (PURPLE, "D", 9), (GREEN, "^", 9), (BLUE, "o", 6))


def _mark(axis: Any, points: Mapping[str, tuple[int, float]]) -> None:
    for (name, point), (colour, marker, size) in zip(points.items(), MARKS):
        fill = colour if colour == BLUE else "none"
        axis.plot(*point, marker, color=colour, ms=size, mfc=fill, mew=1.4, label=name)


def waves(units: int, counts: Sequence[int], multiprocessors: int) -> Figure:
    """When each multiprocessor is busy, if it runs one program at a time."""
    drawn, axes = panels(1, len(counts), height=2.9, sharex=True, sharey=True)
    for axis, splits in zip(axes, counts):
        full, tail = divmod(units * splits, multiprocessors)
        for wave, busy in enumerate([multiprocessors] * full + [tail] * (tail > 0)):
            place = {"width": 1 / splits, "bottom": 0, "align": "edge", "edgecolor": "white"}
            axis.bar(wave / splits, multiprocessors, color=PALE, **place)
            axis.bar(wave / splits, busy, color=BLUE if wave < full else SKY, **place)
        if tail:
            axis.text((full + 0.5) / splits, tail + 2, str(tail), ha="center", size="small")
        name = "1 split" if splits == 1 else f"{splits} splits"
        axis.set_title(f"{name}\ntime {(full + (tail > 0)) / splits:.2f}")
        axis.set(xlim=(0, 1), ylim=(0, 1.1 * multiprocessors))
        axis.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    axes[0].set(ylabel="busy multiprocessors", yticks=np.linspace(0, multiprocessors, 5))
    drawn.supxlabel("time (one unsplit program = 1)", fontsize="medium")
    return drawn


def efficiencies(
    curves: Mapping[int, Sequence[float]], choices: Mapping[int, Mapping[str, int]]
) -> Figure:
    """Efficiency from one split up, and each rule's choice. Both are keyed by B · Hk."""
    drawn, axes = panels(len(curves), height=4.0, sharex=True)
    for axis, (units, curve) in zip(axes, curves.items()):
        percent = 100 * np.asarray(curve)
        axis.plot(range(1, len(curve) + 1), percent, ".-", color=GREY, linewidth=0.8)
        for level in (85, 95):
            axis.axhline(level, color=GREY, linewidth=0.6, linestyle=":")
        _mark(axis, {name: (n, percent[n - 1]) for name, n in choices[units].items()})
        axis.set(ylabel="efficiency (%)", ylim=(0, 108), yticks=[0, 50, 85, 95])
        axis.set_title(f"{units} lists", loc="left")
    axes[-1].set(xlabel="splits", xlim=(0, None))
    drawn.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return drawn


def staircases(
    programs: Sequence[int], times: Mapping[str, Sequence[float]], multiprocessors: int
) -> Figure:
    """Each kernel's microseconds against its programs, beside what whole waves would take."""
    drawn, axes = panels(1, len(times), height=3.2, sharex=True)
    edges = np.arange(0, programs[-1] + 1, multiprocessors)
    for axis, (name, values) in zip(axes, times.items()):
        stairs = values[programs.index(multiprocessors)] * np.arange(1, len(edges))
        label = "whole waves, each as long as the first"
        axis.stairs(stairs, edges, baseline=None, color=ORANGE, linewidth=1.5, label=label)
        axis.plot(programs, values, "o", color=BLUE, markersize=4, label="measured")
        axis.set(xlabel="programs", ylabel="time for one call (µs)", xticks=edges, ylim=(0, None))
        axis.set_title(name, loc="left")
    drawn.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return drawn


def sweeps(shapes: Sequence[Mapping[str, Any]]) -> Figure:
    """Time against the split count, three shapes to a row, with the model and the choices."""
    rows = len(shapes) // 3
    drawn, axes = panels(rows, 3, height=0.9 + 2.1 * rows, squeeze=False)
    for axis, shape in zip(axes.flat, shapes):
        times, model = shape["times"], shape["model"]
        axis.plot(list(times), list(times.values()), ".-", color=GREY, lw=0.9, label="measured")
        axis.plot(list(model), list(model.values()), "--", color=SKY, label="model", zorder=1)
        if "read" in shape:
            axis.axhline(shape["read"], color=GREY, linewidth=1, linestyle=":", label="plain read")
        points = {name: (n, times[n]) for name, n in shape["choices"].items()}
        _mark(axis, points | {"choose_splits": (points["choose_splits"][0], shape["default"])})
        best, worst = min(times.values()), max(times[n] for n in shape["choices"].values())
        axis.set_xscale("log", base=2)
        ticks = [n for n in (4 if max(times) > 32 else 2) ** np.arange(8) if n <= max(times)]
        axis.set_xticks(ticks, [str(n) for n in ticks])
        axis.xaxis.set_minor_locator(NullLocator())
        axis.margins(x=0.1)
        axis.set_ylim(0, max(1.8 * best, 1.2 * worst))
        axis.set_title(shape["label"], loc="left")
    for axis in axes[-1]:
        axis.set_xlabel("splits")
    for axis in axes[:, 0]:
        axis.set_ylabel("time for one call (µs)")
    drawn.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return drawn


def losses(groups: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """A row for each shape: the best count, and each chooser's count and loss."""
    sizes = [len(shapes) for shapes in groups.values()]
    drawn, axes = panels(len(groups), height=1.2 + 0.19 * sum(sizes), height_ratios=sizes)
    shades = LinearSegmentedColormap.from_list("loss", ["white", RED])
    for axis, (title, shapes) in zip(axes, groups.items()):
        names = list(shapes[0]["choices"])
        grid = [[0, *(100 * shape["losses"][name] for name in names)] for shape in shapes]
        image = axis.imshow(grid, cmap=shades, vmin=0, vmax=30, aspect="auto")
        for row, shape in enumerate(shapes):
            best = min(shape["times"], key=shape["times"].get)
            cells = [(best, f"{shape['times'][best]:.1f} µs")]
            cells += [(shape["choices"][name], f"+{shape['losses'][name]:.0%}") for name in names]
            for column, (count, cost) in enumerate(cells):
                axis.text(column - 0.2, row, f"{count}:", ha="right", va="center", size="small")
                axis.text(column + 0.42, row, cost, ha="right", va="center", size="small")
        axis.set_xticks(range(len(names) + 1), ["best", *names], size="small")
        axis.set_yticks(range(len(shapes)), [shape["label"] for shape in shapes], size="small")
        axis.tick_params(length=0, labeltop=True, labelbottom=False)
        axis.spines[:].set_visible(False)
        axis.set_title(title, loc="left", weight="bold")
    drawn.colorbar(image, ax=axes, extend="max", shrink=0.4, label="loss (% over the best time)")
    return drawn
