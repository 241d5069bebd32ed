"""Figures for the chapter on sliding tiles in a video model."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, SKY, cells, grid, legend, panels


def layer_work(rest: float, attention: Mapping[str, float]) -> Figure:
    """A bar for each kind of attention, in TFLOP, after the rest of the layer."""
    drawn, ax = panels(height=2.1)
    ax.barh(list(attention), rest, color=GREY)
    bars = ax.barh(list(attention), attention.values(), left=rest, color=BLUE)
    ax.bar_label(bars, [f"{rest + each:.0f}" for each in attention.values()], padding=3)
    ax.set(xlabel="TFLOP in one layer")
    ax.invert_yaxis()
    ax.margins(x=0.12)
    legend(drawn, {"the rest": GREY, "self-attention": BLUE})
    return drawn


def inverse_windows(masks: Mapping[str, Tensor], key: int) -> Figure:
    """masks: [query tile, key tile]. The column of tile `key` is set beside its own window."""
    drawn, axes = panels(1, len(masks), height=3.4, sharey=True)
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
    legend(drawn, {"attended": SKY, f"tiles that see tile {key}": BLUE}, outline, columns=2)
    return drawn


def errors(
    found: Tensor, heads: Sequence[str], labels: Sequence[str], chosen: Sequence[int], budget: float
) -> Figure:
    """found: [heads, candidates]. `chosen` is each head's candidate."""
    drawn, axes = panels(len(heads), 1, height=6.2, sharex=True, sharey=True)
    for ax, head, row, pick in zip(axes, heads, found.clamp(min=1e-3).tolist(), chosen):
        ax.axhline(budget, color=ORANGE, linestyle="--", linewidth=1.2, label="error budget")
        ax.plot(row, "o", color=GREY, label="candidate")
        ax.plot(pick, row[pick], "D", color=BLUE, markersize=8, label="chosen")
        ax.set(yscale="log", ylim=(2e-4, 15))
        ax.set_title(f"Head: {head}", loc="left")
    axes[-1].set_yticks([1e-3, 1], ["0.001", "1"])
    axes[-1].minorticks_off()
    axes[-1].set_xticks(range(len(labels)), labels)
    axes[-1].set_xlabel("window in tiles, and its density")
    axes[len(heads) // 2].set_ylabel("relative error")
    drawn.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return drawn


def exchange(ranks: int) -> Figure:
    """Which rank holds each piece of a [tokens, heads] tensor, before and after an all-to-all."""
    drawn, axes = panels(1, 2, height=2.6)
    by_tokens = np.arange(ranks)[:, None].repeat(ranks, 1)
    held = {"Outside attention": by_tokens, "In attention": by_tokens.T}
    for ax, (title, owners) in zip(axes, held.items()):
        cells(ax, owners, [SKY, ORANGE, GREEN][:ranks])
        grid(ax, ranks, ranks, 1, "white", 2.0)
        for (row, column), rank in np.ndenumerate(owners):
            ax.text(column, row, f"rank {rank}", ha="center", va="center")
        ax.set(title=title, xlabel="heads", ylabel="tokens", xticks=[], yticks=[])
    return drawn


def loads(assignments: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """For each way to assign the heads, the milliseconds of each head on each rank."""
    drawn, axes = panels(1, len(assignments), height=3.2, sharey=True)
    for ax, (title, ranks) in zip(axes, assignments.items()):
        dearest = max(map(max, ranks))
        for rank, times in enumerate(ranks):
            colours = [ORANGE if each == dearest else BLUE for each in times]
            ax.bar(rank, times, bottom=np.cumsum([0, *times[:-1]]), color=colours, ec="white")
        ax.axhline(max(map(sum, ranks)), color=GREY, linestyle="--", linewidth=1)
        ax.set(title=title, xlabel="rank", xticks=range(len(ranks)))
    axes[0].set_ylabel("modelled time (ms)")
    legend(drawn, {"a dense head": ORANGE, "a head with a window": BLUE})
    return drawn


def text_orders(masks: Mapping[str, Tensor], text: int) -> Figure:
    """masks: [query, key]. In every one, the first `text` tokens are really the text."""
    drawn, axes = panels(1, len(masks), height=3.0, sharey=True)
    for ax, (title, mask) in zip(axes, masks.items()):
        cells(ax, mask.int().numpy(), [PALE, BLUE])
        ax.axhline(text - 0.5, color=ORANGE, linewidth=1.5)
        ax.axvline(text - 0.5, color=ORANGE, linewidth=1.5)
        ax.set(title=title, xlabel="key")
    axes[0].set_ylabel("query")
    legend(drawn, {"attended": BLUE, "the text's end": ORANGE})
    return drawn


def schedules(timesteps: Mapping[str, Sequence[float]], dense: int, threshold: float) -> Figure:
    """Each schedule's timesteps, with the first `dense` steps and a timestep marked."""
    drawn, ax = panels(height=3.3)
    ax.axvspan(-0.5, dense - 0.5, color=PALE, label=f"the first {dense} steps")
    for (name, each), colour in zip(timesteps.items(), (GREEN, BLUE)):
        ax.plot(each, ".", color=colour, label=name)
    ax.axhline(threshold, color=ORANGE, linestyle="--", label=f"timestep {threshold:g}")
    ax.set(xlabel="denoising step", ylabel="timestep")
    drawn.legend(loc="outside lower center", ncols=2)
    return drawn
