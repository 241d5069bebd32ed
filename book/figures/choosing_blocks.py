"""Figures for the chapter on choosing blocks."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from figures.style import BLUE, GREY, ORANGE, PALE, SKY, panels


def box(keys: torch.Tensor, query: torch.Tensor) -> Figure:
    """Keys of two channels, their box, and where three of its points fall along a query."""
    figure, axes = panels(height=3.4)
    low, high = keys.aminmax(dim=0)
    size = (high - low).tolist()
    axes.add_patch(Rectangle((low[0].item(), low[1].item()), size[0], size[1], color=PALE))
    axes.scatter(*keys.T, color=GREY, s=16, zorder=2, label="the block's keys")
    points = {
        "the mean key": (keys.mean(0), SKY),
        "the best key": (keys[(keys @ query).argmax()], BLUE),
        "the best corner": (torch.where(query > 0, high, low), ORANGE),
    }
    across = torch.stack([-query[1], query[0]]) * 9
    for name, (point, colour) in points.items():
        label = f"{name}: q·k = {point @ query:.1f}"
        axes.scatter(*point, color=colour, s=60, zorder=3, label=label)
        axes.plot(*torch.stack([point - across, point + across]).T, color=colour, linewidth=1)
    axes.annotate("", query.tolist(), (0, 0), arrowprops={"arrowstyle": "-|>", "color": "black"})
    axes.text(query[0].item() / 2, query[1].item() / 2 + 0.1, "q")
    axes.set(xlim=(-0.5, 5), ylim=(-1, 3), xlabel="channel 0", ylabel="channel 1", aspect="equal")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def looseness(layers: Sequence[int], best: torch.Tensor, bounds: torch.Tensor) -> Figure:
    """[layers, blocks] of true largest logits, against their bounds."""
    figure, all_axes = panels(1, len(layers), height=2.9, sharey=True)
    for axes, layer, x, y in zip(all_axes, layers, best, bounds):
        axes.scatter(x, y, s=6, color=BLUE, label="a block")
        ends = [x.min(), x.max()]
        axes.plot(ends, ends, color="black", linestyle="--", linewidth=1, label="an exact bound")
        axes.set(title=f"Layer {layer}", xlabel="the block's largest logit")
    all_axes[0].set_ylabel("its bound")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def recalls(
    layers: Sequence[int], budgets: Sequence[int], found: Mapping[str, torch.Tensor]
) -> Figure:
    """Each scorer's [layers, budgets] of recall."""
    figure, all_axes = panels(1, len(layers), height=3.1, sharey=True)
    for column, (axes, layer) in enumerate(zip(all_axes, layers)):
        for (name, recall), colour, marker in zip(found.items(), (BLUE, SKY, ORANGE, GREY), "os^."):
            axes.plot(budgets, recall[column], color=colour, marker=marker, label=name)
        axes.set(title=f"Layer {layer}", xlabel="blocks chosen", xscale="log", ylim=(0, 1))
        axes.set_xticks(budgets, map(str, budgets))
        axes.set_xticks([], minor=True)
    all_axes[0].set_ylabel("recall of the true top blocks")
    all_axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def bisection(scores: torch.Tensor, rounds: Sequence[tuple[float, float, int]]) -> Figure:
    """Each round's interval and count, under the scores."""
    figure, axes = panels(height=3.0)
    axes.plot(scores, 0 * scores, "|", color=GREY, markersize=12)
    for number, (low, high, count) in enumerate(rounds, 1):
        axes.plot([low, high], [number] * 2, color=SKY, linewidth=5, solid_capstyle="butt")
        axes.plot((low + high) / 2, number, "o", color=BLUE, markersize=5)
        axes.annotate(f"  {count} reach it", (high, number), va="center", fontsize=8.5)
    axes.set_yticks(range(len(rounds) + 1), ["scores", *map(str, range(1, len(rounds) + 1))])
    axes.set(xlabel="score", ylabel="round", ylim=(len(rounds) + 0.6, -0.7), xmargin=0.15)
    return figure


def stages(times: Mapping[str, Mapping[str, float]]) -> Figure:
    """For each case, a bar of the stages end to end, and a mark for the whole step."""
    figure, axes = panels(height=2.4)
    colours = {"append": GREY, "score": SKY, "top": ORANGE, "attend": BLUE}
    left = [0.0] * len(times)
    for stage, colour in colours.items():
        widths = [each[stage] for each in times.values()]
        axes.barh(list(times), widths, left=left, color=colour, label=stage)
        left = [a + b for a, b in zip(left, widths)]
    whole = [each["whole step"] for each in times.values()]
    axes.plot(whole, list(times), "|", color="black", markersize=26, label="whole step")
    axes.set(xlabel="microseconds")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=5, markerscale=0.4)
    return figure
