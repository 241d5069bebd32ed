"""Figures for the chapter on reaching the limit on Hopper."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from figures.style import BLUE, GREEN, GREY, ORANGE, PALE, RED, SKY, legend, panels

Span = tuple[str, str, float, float]  # the lane, the kind of work, its start and its length
KINDS = {"q·k": BLUE, "weights·v": SKY, "softmax": ORANGE, "copy": GREEN}


def timelines(schedules: Mapping[str, Sequence[Span]], end: float) -> Figure:
    """Each schedule's lanes, over one that shows when the tensor cores are busy."""
    figure, all_axes = panels(len(schedules), height=1.9 * len(schedules) + 0.5, sharex=True)
    for axes, (title, spans) in zip(all_axes, schedules.items()):
        lanes = [*dict.fromkeys(lane for lane, *_ in spans), "tensor cores"]
        axes.barh(len(lanes) - 1, end, 0.7, color=PALE)
        for lane, kind, start, length in spans:
            places = [lanes.index(lane), len(lanes) - 1][: 1 + ("·" in kind)]
            axes.barh(places, length, 0.7, left=start, color=KINDS[kind], edgecolor="white")
        axes.set_yticks(range(len(lanes)), lanes)
        axes.set(xlim=(0, end), ylim=(len(lanes) - 0.4, -0.6))
        axes.set_title(title, loc="left")
    axes.set_xlabel("time, in products of one warpgroup")
    legend(figure, KINDS | {"idle": PALE})
    return figure


def ring(stages: int, steps: int) -> Figure:
    """The slot of each step, and the phase that its consumer waits for."""
    figure, axes = panels(height=1.9)
    for step in range(steps):
        is_odd = step // stages % 2
        axes.barh(step % stages, 0.92, 0.8, left=step - 0.46, color=ORANGE if is_odd else SKY)
        axes.text(step, step % stages, f"step {step}", ha="center", va="center", fontsize=8.5)
    axes.set_yticks(range(stages), [f"slot {slot}" for slot in range(stages)])
    axes.set(xticks=[], ylim=(stages - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)
    legend(figure, {"waits for parity 0": SKY, "waits for parity 1": ORANGE})
    return figure


def ladder(rates: Mapping[str, float], ceilings: Mapping[str, float]) -> Figure:
    """A bar for each rung's TFLOP/s, and a line for each predicted ceiling."""
    figure, axes = panels(height=1.4 + 0.3 * len(rates))
    colours = [
        BLUE if "library" in name else SKY if name[0].isdigit() else ORANGE for name in rates
    ]
    bars = axes.barh(list(rates), list(rates.values()), color=colours)
    digits = "%.0f" if min(rates.values()) >= 10 else "%.1f"
    for label, colour in zip(axes.bar_label(bars, fmt=digits, label_type="center"), colours):
        label.set_color("white" if colour == BLUE else "black")
    for (name, rate), colour in zip(ceilings.items(), (RED, GREY)):
        axes.axvline(rate, color=colour, linestyle="--", linewidth=1.2, label=name)
    axes.invert_yaxis()
    axes.set_xlabel("TFLOP/s on attended pairs (higher is better)")
    figure.legend(loc="outside lower center", ncols=2)
    return figure
