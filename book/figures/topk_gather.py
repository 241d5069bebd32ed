"""Figures for the chapter on top-k gathering."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, RED, SKY, panels

Curves = Sequence[Sequence[float]]  # one for each layer
RULES: dict[str, dict[str, Any]] = {
    "oracle": {"color": GREY, "linestyle": "--", "zorder": 3},
    "pooled + first": {"color": BLUE, "marker": "o", "markersize": 4},
    "pooled": {"color": SKY, "marker": "o", "markersize": 4},
    "recent + first": {"color": ORANGE, "linestyle": ":", "marker": "x", "markersize": 5},
    "recent": {"color": RED, "linestyle": ":", "marker": "+", "markersize": 6},
}


def mass_by_block(layers: Sequence[int], mass: Curves, local: int) -> Figure:
    """Each block's share of the attention, with the first and the local blocks picked out."""
    drawn, axes = panels(1, len(layers), height=2.7, sharey=True)
    for axis, layer, shares in zip(axes, layers, mass):
        last = len(shares) - local
        axis.bar(0, shares[0], 1.4, color=ORANGE, label="first block")
        axis.bar(range(1, last), shares[1:last], 1, color=SKY, label="other blocks")
        axis.bar(range(last, len(shares)), shares[last:], 1, color=BLUE, label="last two blocks")
        axis.set(title=f"Layer {layer}", xlabel="block number", yscale="log", ylim=(1e-5, 1))
    axes[0].set_ylabel("mass (share of the weight)")
    drawn.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return drawn


def kept_curves(
    layers: Sequence[int],
    counts: Sequence[int],
    kept: Mapping[str, Curves],
    errors: Mapping[str, Curves],
) -> Figure:
    """Mass kept, above, and the output's error, below, for each rule and layer."""
    drawn, axes = panels(2, len(layers), height=5.0, sharex=True, sharey="row")
    for column, layer in enumerate(layers):
        above, below = axes[:, column]
        for rule, style in RULES.items():
            above.plot(counts, kept[rule][column], label=rule, **style)
            below.plot(counts, errors[rule][column], **style)
        above.set(title=f"Layer {layer}", ylim=(0.3, 1.03))
        below.set(xlabel="blocks kept, $n$", xscale="log", yscale="log")
        ticks = [count for count in counts if count.bit_count() == 1]
        below.set_xticks(ticks, map(str, ticks))
        below.set_xticks([], minor=True)
    axes[0, 0].set_ylabel("mass kept")
    axes[0, 0].yaxis.set_major_formatter(PercentFormatter(1))
    axes[1, 0].set_ylabel("error ÷ size of the dense output")
    drawn.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return drawn


def bias_effect(
    layers: Sequence[int], strengths: Sequence[float], changes: Curves, rounding: float
) -> Figure:
    """How far a bias moves the output, beside the rounding of that output."""
    drawn, axis = panels(height=2.8)
    for layer, change, colour in zip(layers, changes, (BLUE, ORANGE, GREEN)):
        axis.loglog(strengths, change, "o-", color=colour, markersize=4, label=f"layer {layer}")
    axis.axhline(rounding, color=GREY, linestyle="--")
    axis.text(strengths[0], rounding * 1.5, "rounding to fp16", color=GREY)
    axis.set(xlabel="strength λ of the bias", ylabel="change ÷ size of the output")
    axis.legend(loc="lower right")
    return drawn


def line_of_blocks(listed: Sequence[int], length: int, block_size: int, step: int) -> Figure:
    """A list's blocks laid end to end and cut into steps, and the cache that they point into."""
    drawn, axis = panels(height=2.7)

    def block(left: int, bottom: float, live: int, colour: str, label: str) -> None:
        axis.add_patch(Rectangle((left, bottom), block_size, 1, color=PALE, linewidth=0))
        axis.add_patch(Rectangle((left, bottom), live, 1, color=colour, linewidth=0))
        axis.add_patch(Rectangle((left, bottom), block_size, 1, fill=False, edgecolor=GREY))
        axis.text(left + block_size / 2, bottom + 0.5, label, ha="center", va="center")

    def live_in(number: int) -> int:
        return max(0, min(block_size, length - number * block_size)) if number >= 0 else 0

    count = length // block_size + 2
    for number in range(count):
        colour = SKY if number in listed else "white"
        block(number * block_size, 0, live_in(number), colour, str(number))
    for slot, number in enumerate(listed):
        block(slot * block_size, 3, live_in(number), SKY, str(number).replace("-", "−"))
        if live_in(number):
            start, end = ((slot + 0.5) * block_size, 3), ((number + 0.5) * block_size, 1)
            axis.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": BLUE})
    for index, left in enumerate(range(0, len(listed) * block_size, step)):
        ends = [left + 1, left + 1, left + step - 1, left + step - 1]
        axis.plot(ends, [4.15, 4.3, 4.3, 4.15], color=GREY, linewidth=1)
        axis.text(left + step / 2, 4.45, f"step {index}: {step} keys", ha="center")
    axis.plot([length, length], [-0.3, 1.3], color=RED)
    axis.text(length, -0.45, f"length: {length} tokens", color=RED, ha="center", va="top")
    axis.text(-4, 3.5, "block list", ha="right", va="center")
    axis.text(-4, 0.5, "cache", ha="right", va="center")
    axis.set(xlim=(-1.2 * block_size, count * block_size + 2), ylim=(-1, 5))
    axis.axis("off")
    return drawn


def loop_times(cases: Mapping[str, Mapping[str, Any]]) -> Figure:
    """For each case, each kernel's time on full lists and on lists that are half padding."""
    drawn, axes = panels(1, len(cases), height=3.2, sharey=True)
    for axis, (name, case) in zip(axes, cases.items()):
        kernels = list(case["full"])
        for lists, shift, colour in (("full", -0.2, BLUE), ("half padding", 0.2, SKY)):
            places = [place + shift for place in range(len(kernels))]
            times = [case[lists][kernel] for kernel in kernels]
            bars = axis.barh(places, times, 0.38, color=colour, label=f"lists: {lists}")
            axis.bar_label(bars, fmt="%.0f", padding=3, bbox={"color": "white", "pad": 0.5})
        axis.axvline(case["read"], color=GREY, linestyle="--", zorder=0, label="plain read, full")
        axis.set_yticks(range(len(kernels)), kernels)
        axis.set_title(f"{name}: {case['lists']} lists of {case['width']} blocks")
        axis.set_xlabel("time for one call (µs)")
        axis.margins(x=0.12)
    axes[0].invert_yaxis()
    drawn.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return drawn
