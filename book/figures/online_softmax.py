"""Figures for the chapter on online softmax."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from figures.style import BLUE, GREY, ORANGE, PALE, RED, SKY, panels
from sparse_attn.testing import Accuracy


def passes() -> Figure:
    """What three passes read, and what one pass reads, on a scale of bytes."""
    fig, ax = panels(height=2.3)
    steps = 6

    def strip(left: float, row: int, letters: str, colours: Sequence[str], label: str) -> None:
        for i, letter in enumerate(letters * steps):
            x, colour = left + i / steps, colours[i % len(letters)]
            ax.add_patch(Rectangle((x, row), 1 / steps, 0.42, facecolor=colour, edgecolor="white"))
            ink = "black" if colour == SKY else "white"
            ax.text(x + 0.5 / steps, row + 0.2, letter, ha="center", va="center", color=ink)
        right = left + len(letters)
        ax.plot([left + 0.03, right - 0.03], [row + 0.5] * 2, color=GREY, linewidth=1)
        ax.text((left + right) / 2, row + 0.55, label, ha="center", va="bottom")

    strip(0, 1, "K", [RED], "find the largest logit")
    strip(1, 1, "K", [RED], "sum the weights")
    strip(2, 1, "KV", [BLUE, SKY], "average the values")
    strip(0, 0, "KV", [BLUE, SKY], "all three together")
    ax.set(xlim=(0, 4), ylim=(-0.15, 1.85), xlabel="bytes read so far, in units of the size of K")
    ax.set_xticks(range(5))
    ax.set_yticks([0.21, 1.21], ["one pass", "three passes"])
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return fig


def running_state(
    logits: Sequence[float], maxima: Sequence[float], sums: Sequence[float]
) -> Figure:
    """One query's logits, with its maximum and its sum after each of several equal steps."""
    fig, (top, bottom) = panels(2, 1, height=4.2, sharex=True)
    width = len(logits) // len(maxima)
    edges = [width * step - 0.5 for step in range(len(maxima) + 1)]
    for left in edges[1:-1:2]:
        top.axvspan(left, left + width, color=PALE, linewidth=0)
    top.plot(logits, ".", color=GREY, label="logit $x_j$")
    top.stairs(maxima, edges, baseline=None, color=BLUE, linewidth=2, label="maximum $m$")
    top.set(ylabel="logit (natural log units)")
    top.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)

    before = [0.0, *sums[:-1]]
    decays = [0.0, *(math.exp(old - new) for old, new in zip(maxima, maxima[1:]))]
    kept = [total * decay for total, decay in zip(before, decays)]
    added = [total - part for total, part in zip(sums, kept)]
    centres = [left + width / 2 for left in edges[:-1]]
    bottom.bar(centres, kept, 0.7 * width, color=BLUE, label="earlier keys, after the decay")
    bottom.bar(centres, added, 0.7 * width, kept, color=SKY, label="this step's keys")
    for centre, total, decay in list(zip(centres, sums, decays))[1:]:
        bottom.annotate(
            f"decay {decay:.2g}", (centre, total), (0, 3), textcoords="offset points",
            ha="center", color=RED if decay < 1 else GREY,
        )  # fmt: skip
    bottom.set(xlabel="key $j$", ylabel=r"sum of weights $\ell$")
    bottom.set(xlim=(edges[0], edges[-1]), ylim=(0, 1.2 * max(sums)))
    bottom.set_xticks(range(0, len(logits), width))
    bottom.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return fig


def errors(gains: Sequence[int], found: Mapping[str, Sequence[Accuracy]]) -> Figure:
    """The accuracy rule's three numbers against the size of the logits, a panel for each dtype."""
    fig, (axes,) = panels(1, len(found), height=3.2, sharey=True, squeeze=False)
    for ax, (dtype, results) in zip(axes, found.items()):
        ax.loglog(gains, [each.allowed for each in results], "--", color=GREY, label="allowed")
        plain = [each.plain_error for each in results]
        ax.loglog(gains, plain, "s-", color=ORANGE, label="plain PyTorch")
        ax.loglog(gains, [each.error for each in results], "o-", color=BLUE, label="sa.decode")
        ax.set(title=dtype, xlabel="standard deviation of the logits")
        ax.set_xticks(gains, [str(gain) for gain in gains])
        ax.minorticks_off()
    axes[0].set_ylabel("largest absolute error in the output")
    fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return fig


def ladder(measured: Mapping[str, float], predicted: Mapping[str, float]) -> Figure:
    """Measured microseconds as bars, and predicted ones as marks."""
    fig, ax = panels(height=3.1)
    names = list(measured)
    colours = {"plain read": GREY, "sa.decode": BLUE, "SDPA": ORANGE, "stored logits": ORANGE}
    ax.barh(names, list(measured.values()), 0.6, color=[colours.get(name, SKY) for name in names])
    marks = [predicted[name] for name in names]
    ax.plot(marks, names, "|", color="black", markersize=22, mew=2, label="predicted from bytes")
    for name, time in measured.items():
        end = max(time, predicted[name])
        ax.annotate(f"{time:,.0f}", (end, name), (6, 0), textcoords="offset points", va="center")
    ax.set(xlabel="time for one call (µs)", xlim=(0, 1.12 * max(*measured.values(), *marks)))
    ax.invert_yaxis()
    ax.legend(loc="lower right", markerscale=0.6)
    return fig
