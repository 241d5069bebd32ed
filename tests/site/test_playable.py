"""The figures work from a plain file, by keyboard alone, and print the library's numbers."""

import itertools
import math

import pytest
import torch

import sparse_attn as sa


class Figure:
    def __init__(self, page):
        self.page, self.root = page, page.locator(".playable")

    def press(self, control, *keys):
        self.root.locator(f"[name={control}]").focus()
        for key in keys:
            self.page.keyboard.press(key)

    def set(self, **settings):
        for control, value in settings.items():
            distance = value - int(self.root.locator(f"[name={control}]").input_value())
            self.press(control, *abs(distance) * ["ArrowRight" if distance > 0 else "ArrowLeft"])

    def numbers(self):
        return dict(zip(*(self.root.locator(tag).all_inner_texts() for tag in ("dt", "dd"))))


@pytest.mark.parametrize("name", ["online_softmax", "split_count", "tile_windows"])
def test_the_tab_key_reaches_each_control(visit, name):
    page = visit(name, served=False)
    first, *others = page.locator(".playable :is(input, select)").all()
    first.focus()
    for control in others:
        page.keyboard.press("Tab")
        assert control.evaluate("(x) => x === document.activeElement && x.labels.length === 1")


@pytest.mark.parametrize(("key", "shift"), [("Home", 0), ("End", 1000)])
def test_online_softmax(visit, device, key, shift):
    figure = Figure(visit("online_softmax", served=False))
    logits = shift + torch.tensor([1, 0.5, 2, 1.5, 0.25, 3.5, 2.5, 1, 3, 4.5, 2, 3.75])
    values = torch.tensor([4.0, -2, 1, 6, 3, -1, 5, 0, 2, -3, 7, 1])
    q, k, v = (x.to(device) for x in (torch.ones(1, 1, 1), logits, values))
    cache = k.view(1, -1, 1, 1), v.view(1, -1, 1, 1)
    figure.press("shift", key)
    for read in range(13):
        figure.set(read=read)
        out, lse = sa.decode(q, *cache, torch.tensor([read], device=device), return_lse=True)
        shown = [
            float(x.replace("−∞", "-inf")) for x in figure.numbers().values() if x != "none yet"
        ]
        row_max, *_, row_sum, weighted, shown_out, shown_lse = shown
        assert (shown_out, shown_lse) == pytest.approx((out.item(), lse.item()), abs=1e-3)
        assert row_max == max(logits[:read].tolist(), default=-math.inf)
        if read:
            assert row_sum == pytest.approx(math.exp(lse.item() - row_max), abs=1e-3)
            assert weighted == pytest.approx(row_sum * out.item(), abs=1e-3)


@pytest.mark.parametrize(("choice", "multiprocessors"), [(0, 132), (1, 108), (2, 40)])
def test_waves(visit, choice, multiprocessors):
    figure = Figure(visit("split_count", served=False))
    figure.press("multiprocessors", *choice * ["ArrowDown"])
    for unsplit in (1, 2, 5, 8, 13, 31, 32, 33, 48, 66, 67, 86, 87, 105, 106, 133, 160):
        rule = sa.compat.num_splits_heuristic(unsplit, multiprocessors, 512, 1, 2**20, False, 32)
        figure.set(unsplit=unsplit, splits=rule)
        waves = unsplit * rule / multiprocessors
        programs, whole, efficiency, splits = figure.numbers().values()
        assert (int(programs), int(whole), int(splits)) == (unsplit * rule, math.ceil(waves), rule)
        assert float(efficiency[:-1]) == pytest.approx(100 * waves / math.ceil(waves), abs=0.051)


@pytest.mark.parametrize("window", [(3, 3, 3), (2, 4, 1), (6, 1, 4)], ids=str)
def test_a_window_on_a_canvas(visit, window):
    figure, canvas, tile = Figure(visit("tile_windows", served=False)), (11, 20, 26), (2, 4, 4)
    v = torch.zeros(1, math.prod(canvas), 1, 1, requires_grad=True)
    with sa.backend("torch"):
        out = sa.sliding_tile_attention(
            v.detach(), v.detach(), v, canvas=canvas, tile=tile, window_tiles=window
        ).view(canvas)
    figure.set(**dict(zip(("deep", "high", "wide"), window)))
    for place in itertools.product((0, 2, 5), (1, 4), (0, 3, 6)):
        figure.set(**dict(zip("thw", place)))
        query = out[tuple(i * edge for i, edge in zip(place, tile))]
        seen = torch.autograd.grad(query, v, retain_graph=True)[0].view(canvas).nonzero()
        ends = zip(seen.amin(0).tolist(), seen.amax(0).tolist())
        expected = [f"{first} to {last}" if last > first else str(first) for first, last in ends]
        assert list(figure.numbers().values()) == [*expected, str(len(seen))]
        tiles = len((seen // torch.tensor(tile)).unique(dim=0))
        assert figure.root.locator("rect:is(.counts, .current)").count() == tiles
