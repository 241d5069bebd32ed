"""Figures for the chapter on sparse decoding in a real model."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, RED, SKY, panels

STYLES = list(zip((BLUE, GREEN, SKY, ORANGE, RED), "oDs^v"))


def rectification(prompt: int, every: int, steps: int) -> Figure:
    """The cache after each step, coloured by how each token's key was made."""
    figure, axes = panels(height=2.9)
    for step in range(steps + 1):
        exact = prompt + step // every * every
        colours = [GREY] * prompt + [BLUE] * (exact - prompt) + [ORANGE] * (step % every)
        axes.barh(step, 0.92, 0.8, left=range(len(colours)), color=colours)
    names = {"the prompt: dense": GREY, "decoded sparsely": ORANGE, "run again densely": BLUE}
    handles = [Patch(color=colour, label=name) for name, colour in names.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3)
    axes.set(xlabel="token in the cache", ylabel="steps taken", yticks=range(steps + 1))
    axes.set_xticks(range(0, prompt + steps + 1, 2))
    axes.invert_yaxis()
    return figure


def quality(report: Mapping[str, Any]) -> Figure:
    """Loss, divergence and pass keys found, against the budget."""
    figure, all_axes = panels(1, 3, height=3.5)
    budgets, dense = report["budgets"], report["dense"]
    for (name, runs), (colour, marker) in zip(report["sparse"].items(), STYLES):
        rows = [(run["loss"], run["divergence"], sum(run["found"])) for run in runs]
        for axes, values in zip(all_axes, zip(*rows)):
            axes.plot(budgets, values, color=colour, marker=marker, markersize=4, label=name)
    for axes, level in ((all_axes[0], dense["loss"]), (all_axes[2], sum(dense["found"]))):
        axes.axhline(level, color="black", linestyle="--", linewidth=1, label="dense")
    labels = "loss, nats a token", "divergence from dense, nats", "pass keys found"
    for axes, label in zip(all_axes, labels):
        axes.set(xlabel="budget (blocks)", ylabel=label, xscale="log")
        axes.set_xticks(budgets, map(str, budgets))
        axes.set_xticks([], minor=True)
    all_axes[1].set_yscale("log")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def crossing(
    lengths: Sequence[int], times: Mapping[str, Sequence[float]], weights: float
) -> Figure:
    """One layer's attention against the context, beside the time to read its weights."""
    figure, axes = panels(height=3.1)
    for (name, each), colour in zip(times.items(), (ORANGE, BLUE)):
        axes.plot(lengths, each, color=colour, marker="o", label=name)
    axes.axhspan(0, weights, color=PALE, label="less than reading the layer's weights")
    axes.set(xscale="log", xlabel="tokens of context", ylabel="microseconds for one layer")
    axes.set_xticks(lengths, [f"{n // 1024}K" for n in lengths])
    axes.set_xticks([], minor=True)
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=3)
    return figure
