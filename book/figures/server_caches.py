"""Figures for the chapter on KV caches in a server."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, SKY, legend, panels


def pages(page_table: Sequence[Sequence[int]], pool: int) -> Figure:
    """Two rows of a page table, above and below the pool that they point into."""
    figure, axes = panels(height=2.5)

    def cell(x: float, y: float, number: int, colour: str) -> None:
        axes.add_patch(Rectangle((x, y - 0.25), 0.9, 0.5, color=colour))
        shade, text = "white" if colour == BLUE else "black", str(number).replace("-", "−")
        axes.text(x + 0.45, y, text, ha="center", va="center", color=shade)

    for page in range(pool):
        owners = [page in row for row in page_table]
        colour = ORANGE if all(owners) else BLUE if owners[0] else SKY if owners[1] else PALE
        cell(page, 0, page, colour)
    for row, y, colour in zip(page_table, (1.4, -1.4), (BLUE, SKY)):
        for index, page in enumerate(row):
            cell(index + 2, y, page, colour if page >= 0 else PALE)
            if page >= 0:
                ends = (page + 0.45, 0.19 * y), (index + 2.45, 0.81 * y)
                axes.annotate("", *ends, arrowprops={"arrowstyle": "-|>", "color": GREY})
    axes.set_yticks([1.4, 0, -1.4], ["row 0's\ntable", "pages of\nthe pool", "row 1's\ntable"])
    axes.set(xlim=(-0.1, pool), ylim=(-1.8, 1.8), xticks=[])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure


def formats() -> Figure:
    """The bits of the number 3 in two formats, with their fractions lined up."""
    figure, axes = panels(height=1.5)
    colours = {"sign": PALE, "exponent": ORANGE, "fraction": SKY}
    numbers = {"e4m3": ("0", "1000", "100"), "fp16": ("0", "10000", "1000000000")}
    for y, fields in enumerate(numbers.values()):
        bits = [(bit, colour) for field, colour in zip(fields, colours.values()) for bit in field]
        for x, (bit, colour) in enumerate(bits, start=5 - len(fields[1])):
            axes.add_patch(Rectangle((x, y - 0.35), 0.88, 0.7, color=colour))
            axes.text(x + 0.44, y, bit, ha="center", va="center")
    axes.set_yticks([0, 1], list(numbers))
    axes.set(xlim=(-0.1, 16), ylim=(1.5, -0.5), xticks=[])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    legend(figure, colours)
    return figure


def fp8_errors(
    layers: Sequence[int], powers: Sequence[int], errors: torch.Tensor, rounding: float
) -> Figure:
    """[scales, layers] of errors, against the scale as a power of two times the one that fits."""
    figure, axes = panels(height=3.4)
    for layer, error, colour, marker in zip(layers, errors.T, (BLUE, ORANGE, GREEN), "os^"):
        axes.plot(powers, error, color=colour, marker=marker, label=f"layer {layer}")
    axes.axhline(rounding, color="black", linestyle="--", linewidth=1, label="a bf16 KV cache")
    axes.set(xticks=powers, yscale="log", ylabel="error ÷ size of the output")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set_xlabel("log₂ (scale ÷ the scale that just fits)")
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def draft(visible: torch.Tensor, block_size: int) -> Figure:
    """[query tokens, keys] of what each query of a draft sees."""
    figure, axes = panels(height=1.5)
    tokens, keys = visible.shape
    axes.pcolormesh(visible, cmap=ListedColormap([PALE, BLUE]), edgecolor="white", linewidth=0.5)
    axes.vlines(range(0, keys, block_size), 0, tokens, color="black", linewidth=1)
    axes.set_yticks([t + 0.5 for t in range(tokens)], map(str, range(keys - tokens, keys)))
    axes.set_xticks(range(0, keys, block_size))
    axes.set(xlabel="key's position", ylabel="query", ylim=(tokens, 0))
    return figure


def launches(times: Mapping[str, float]) -> Figure:
    figure, axes = panels(height=2.4)
    names = sorted(times)
    colours = [BLUE if "graph" in name else ORANGE for name in names]
    labels = [name.replace(" step", "").replace(", ", ",\n") for name in names]
    bars = axes.barh(labels, [times[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set(xlabel="µs for one layer", xmargin=0.12)
    axes.invert_yaxis()
    return figure


def service(
    turns: Sequence[tuple[Mapping[int, str], Sequence[int], Sequence[int], int]],
    rows: int,
    pool: int,
) -> Figure:
    """Each turn has its rows' requests, the rows that prefill and decode, and the pages held."""
    figure, (above, below) = panels(2, height=3.6, sharex=True, height_ratios=[1, 1.1])
    for turn, (names, prompting, decoding, _) in enumerate(turns):
        for row, name in names.items():
            colour = ORANGE if row in prompting else BLUE if row in decoding else PALE
            above.add_patch(Rectangle((turn - 0.45, row - 0.42), 0.9, 0.84, color=colour))
            shade = "white" if colour == BLUE else "black"
            above.text(turn, row, name, ha="center", va="center", color=shade)
    above.set(ylim=(rows - 0.5, -0.5), yticks=range(rows), ylabel="row")
    above.spines[:].set_visible(False)
    above.tick_params(length=0)
    below.bar(range(len(turns)), [held for *_, held in turns], width=0.9, color=SKY)
    below.axhline(pool, color=GREY, linestyle="--", linewidth=1)
    below.text(len(turns) - 0.5, pool + 1, "the pool", ha="right", va="bottom", color=GREY)
    below.set(xlim=(-0.6, len(turns) - 0.4), xticks=range(0, len(turns), 2), xlabel="turn")
    below.set(ylim=(0, 1.25 * pool), ylabel="pages held")
    legend(figure, {"a chunk": ORANGE, "decoding": BLUE, "waiting": PALE})
    return figure
