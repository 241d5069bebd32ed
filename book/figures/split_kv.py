"""Figures for "Split-KV and the combine"."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from figures.style import BLUE, GREY, ORANGE, PALE, PURPLE, RED, SKY, panels


def occupancy(key_heads: int, tokens: int, splits: int, multiprocessors: int) -> Figure:
    """A cache cut into programs, beside the multiprocessors that those programs occupy."""
    drawn, axes = panels(2, 2, height=4.2, width_ratios=[2.6, 1])
    for (cache, chip), count in zip(axes, (1, splits)):
        programs, width = key_heads * count, tokens / count
        for head in range(key_heads):
            spans = [(split * width, width) for split in range(count)]
            cache.broken_barh(spans, (head - 0.5, 1), color=BLUE, edgecolor="white", linewidth=1.5)
        cache.set(xlim=(0, tokens), ylim=(key_heads - 0.5, -0.5), ylabel="key head")
        cache.set(xticks=np.linspace(0, tokens, 5), yticks=range(key_heads))
        cache.xaxis.set_major_formatter("{x:,.0f}")
        name = "One split" if count == 1 else f"{count} splits"
        cache.set_title(f"{name}: {programs} programs of {width:,.0f} tokens", loc="left")
        rows, columns = np.divmod(np.arange(multiprocessors), 12)
        colours = [BLUE if each < programs else PALE for each in range(multiprocessors)]
        chip.bar(columns, 0.8, width=0.8, bottom=rows, color=colours)
        chip.set_title(f"{min(programs, multiprocessors)} of {multiprocessors} multiprocessors")
        chip.invert_yaxis()
        chip.set_axis_off()
    axes[1, 0].set_xlabel("position in the cache (tokens)")
    return drawn


def reweighting(logits: ArrayLike) -> Figure:
    """Keys' weights inside their splits, and in the whole row. logits: [splits, keys]."""
    powers = np.exp(np.asarray(logits))
    sums = powers.sum(1)
    top = (powers / sums[:, None]).max()
    tokens = np.arange(powers.size).reshape(powers.shape)
    drawn, (inside, overall) = panels(2, height=3.9, sharex=True, sharey=True)
    for split, (own, total) in enumerate(zip(tokens, sums)):
        colour = (BLUE, SKY)[split % 2]
        inside.bar(own, powers[split] / total, color=colour)
        overall.bar(own, powers[split] / sums.sum(), color=colour)
        inside.text(own.mean(), 1.1 * top, f"lse$_{split}$ = {np.log(total):.2f}", ha="center")
        overall.text(own.mean(), 1.1 * top, f"$w_{split}$ = {total / sums.sum():.2f}", ha="center")
        for axis in (inside, overall) if split else ():
            axis.axvline(own[0] - 0.5, color=GREY, linewidth=0.8, linestyle=":")
    inside.set_title("Before the combine: the weights of each split sum to 1", loc="left")
    overall.set_title("After it: the weights of the whole row sum to 1", loc="left")
    inside.set(ylabel="weight of the key", ylim=(0, 1.25 * top), xlim=(-0.7, powers.size - 0.3))
    overall.set(ylabel="weight of the key", xlabel="position in the cache (tokens)")
    overall.set_xticks(tokens[:, 0])
    return drawn


def rounding(counts: Sequence[int], errors: Mapping[str, Sequence[float]]) -> Figure:
    """Relative error against the split count, for each way of keeping the parts."""
    drawn, axis = panels(height=3.1)
    for (name, values), colour, marker in zip(errors.items(), (BLUE, ORANGE, PURPLE, RED), "os^D"):
        axis.plot(counts, 100 * np.asarray(values), color=colour, marker=marker, label=name)
    axis.set_xscale("log", base=2)
    axis.set_xticks(counts, [str(count) for count in counts])
    axis.set(xlabel="splits", ylabel="RMS error (% of the RMS output)", ylim=(0, None))
    drawn.legend(loc="outside upper center", ncols=2)
    return drawn


def ladder(times: Mapping[str, float], predicted: float) -> Figure:
    """Microseconds for each version of the kernel, against the time that its bytes should take."""
    drawn, axis = panels(height=3.3)
    colours = [BLUE if name.startswith("sa.decode") else SKY for name in times]
    bars = axis.barh(list(times), list(times.values()), color=colours, height=0.65)
    axis.bar_label(bars, fmt="%.1f", padding=3)
    axis.axvline(predicted, color=GREY, linestyle="--", linewidth=1, label="bytes ÷ bandwidth")
    axis.set(xlabel="time for one call (µs)", xlim=(0, 1.12 * max(times.values())))
    axis.invert_yaxis()
    axis.legend(loc="lower right")
    return drawn


def filling(
    programs: Sequence[int], rates: Mapping[str, Sequence[float]], alone: float, bandwidth: float
) -> Figure:
    """Read rates against the programs of an unsplit call. All rates are in bytes a microsecond."""
    drawn, axis = panels(height=3.1)
    smooth = np.geomspace(programs[0], programs[-1], 200)
    model = np.minimum(smooth * alone, bandwidth) / 1e6
    axis.axhline(bandwidth / 1e6, color=GREY, linewidth=1, label="plain read")
    axis.plot(smooth, model, color=ORANGE, linestyle="--", label="one split, predicted")
    for (name, values), colour, marker in zip(rates.items(), (ORANGE, BLUE), "so"):
        axis.plot(programs, np.asarray(values) / 1e6, marker, color=colour, label=name)
    axis.set_xscale("log", base=2)
    axis.set_xticks(programs, [str(count) for count in programs])
    axis.set(xlabel="B · Hk (programs, with one split)", ylabel="cache read (TB/s)", ylim=(0, None))
    axis.legend(loc="lower right")
    return drawn
