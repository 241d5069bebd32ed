import itertools
import json
import re
from pathlib import Path

import pytest
import torch

import sparse_attn as sa

CANVAS, TILE = (30, 48, 80), (6, 8, 8)
WINDOWS = [[[(5, 6, 10), (5, 6, 10)]], [[(1, 6, 10), (3, 3, 5)]]]
STRATEGY = sa.WindowStrategy(CANVAS, TILE, WINDOWS, [999, 500.5])
VERSION_1 = """{
 "format": "sparse_attn window strategy",
 "version": 1,
 "canvas": [30, 48, 80],
 "tile": [6, 8, 8],
 "timesteps": [999.0, 500.5],
 "windows": [
  [[[5, 6, 10], [5, 6, 10]]],
  [[[1, 6, 10], [3, 3, 5]]]
 ]
}
"""
FASTVIDEO = {"0_0_0": [5, 6, 10], "0_0_1": [5, 6, 10], "1_0_0": [1, 6, 10], "1_0_1": [2, 3, 4]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "strategy.json"


def test_version_1_is_written_and_read(path):
    STRATEGY.save(path)
    assert path.read_text() == VERSION_1
    assert sa.WindowStrategy.load(str(path)) == STRATEGY
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "timesteps"), [("version_1", [999, 500.123456789]), ("version_1_no_timesteps", None)]
)
def test_files_of_the_first_release_open_whole(name, timesteps):
    found = sa.WindowStrategy.load(Path(__file__).parent / "files" / f"{name}.json")
    first = [[(5, 6, 10), (5, 6, 10)], [(5, 6, 10), (2, 4, 6)]]
    second = [[(1, 6, 10), (3, 3, 5)], [(5, 1, 10), (5, 6, 1)]]
    assert found == sa.WindowStrategy(CANVAS, TILE, [first, second], timesteps)


def test_a_file_is_replaced_only_on_request(path):
    path.write_text("kept")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        STRATEGY.save(path)
    assert path.read_text() == "kept"
    STRATEGY.save(path, overwrite=True)
    assert path.read_text() == VERSION_1


def test_density_counts_pairs():
    assert STRATEGY.density == pytest.approx((1 + 1 + 1 / 5 + 45 / 300) / 4)


def test_on_another_canvas_a_whole_axis_stays_whole():
    moved = STRATEGY.on_canvas((33, 45, 32))
    assert moved.windows.flatten(0, 2).tolist() == [[6, 6, 4], [6, 6, 4], [1, 6, 4], [3, 3, 4]]
    assert (moved.canvas, moved.timesteps) == ((33, 45, 32), (999, 500.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "reads version 1, got 2"),
        ({"tile": ...}, 'the key "tile" is missing'),
        ({"version": ...}, 'the key "version" is missing'),
        ({"format": ...}, "from_fastvideo"),
        ({"timestep": [1, 2]}, 'the key "timestep" is not one of'),
        ({"canvas": [30, 48]}, "canvas must be three ints"),
        ({"timesteps": [999]}, "each of 2 steps, got 1"),
        ({"timesteps": [999, "x"]}, "timesteps[1] must be"),
        ({"windows": []}, "windows must be a list of steps"),
        ({"windows": [[[[1, 1, 1]]], [[[1, 0, 1]]]]}, "windows[1][0][0][1] must be at least 1"),
        ({"windows": [[[[1, 1, 1]]], [[[1, 1, 1]] * 2]]}, "windows[1][0] must have 1 heads too"),
    ],
)
def test_a_fault_in_our_file_is_named(path, change, message):
    fields = json.loads(VERSION_1) | change
    path.write_text(json.dumps({key: x for key, x in fields.items() if x is not ...}))
    with pytest.raises(ValueError, match=f"strategy.json.*{re.escape(message)}"):
        sa.WindowStrategy.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_fastvideo_files_as_people_save_them(path, encoding):
    for items in itertools.permutations(FASTVIDEO.items()):
        path.write_text(json.dumps(dict(items), indent=4), encoding, newline="\r\n")
        found = sa.WindowStrategy.from_fastvideo(path, CANVAS)
        assert found == sa.WindowStrategy(CANVAS, TILE, WINDOWS)


@pytest.mark.parametrize(
    ("searched", "dense", "canvas"),
    [(CANVAS, [5, 6, 10], (33, 45, 80)), ((18, 48, 80), [3, 6, 10], (21, 45, 80))],
)
def test_fastvideos_dense_steps_stay_dense_on_a_larger_canvas(path, searched, dense, canvas):
    path.write_text(json.dumps({"0_0_0": dense, "1_0_0": [3, 3, 3]}))
    advice = f"from_fastvideo(path, {searched}).on_canvas({canvas})"
    with pytest.raises(ValueError, match=re.escape(advice)):
        sa.WindowStrategy.from_fastvideo(path, canvas)
    moved = sa.WindowStrategy.from_fastvideo(path, searched).on_canvas(canvas)
    assert sa.WindowStrategy(canvas, TILE, moved.windows[:1]).density == 1


def test_a_fastvideo_file_that_fits_its_canvas_loads_as_it_is(path):
    path.write_text(json.dumps({"0_0_0": [6, 6, 10], "1_0_0": [5, 6, 10]}))
    found = sa.WindowStrategy.from_fastvideo(path, (33, 45, 80))
    assert found.windows.flatten(0, 2).tolist() == [[6, 6, 10], [5, 6, 10]]


def test_a_huge_value_gives_a_message_of_a_line(path):
    ours, long = json.loads(VERSION_1), "x" * 10_000
    huge = [{f"0_0_{head}": [5, 6, 10] for head in range(72_000)}, long, 9 * [9 * [9 * [long[:9]]]]]
    contents = [ours | {key: value} for key in ours for value in huge]
    contents += [{"0_0_0": value} for value in huge]
    contents += [{long: 1}, ours | {long: 1}, ours | {"timesteps": [10**400, 1]}]
    for text in [*map(json.dumps, contents), f'{{"{long}": 1, "{long}": 2}}']:
        path.write_text(text)
        with pytest.raises(ValueError) as caught:
            if text.startswith('{"format"'):
                sa.WindowStrategy.load(path)
            else:
                sa.WindowStrategy.from_fastvideo(path, CANVAS)
        assert len(str(caught.value)) < len(str(path)) + 320
    with pytest.raises(ValueError, match="^windows must be a list of steps, got .{,150}$"):
        sa.WindowStrategy(CANVAS, TILE, huge[0])


def test_fastvideo_keys_are_numbers_and_not_text(path):
    windows = {f"{step}_0_0": [1, 1, 2 * step + 1] for step in range(12)}
    path.write_text(json.dumps(windows, sort_keys=True))
    found = sa.WindowStrategy.from_fastvideo(path, (6, 8, 800))
    assert torch.equal(found.windows[:, 0, 0, 2], torch.arange(1, 24, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        ("[1]", "must hold a JSON object"),
        ("{}", '"0_0_0" is missing'),
        ('{"0_0_0": [1, 1, 1], "1_0_1": [1, 1, 1]}', '"0_0_1" is missing'),
        ('{"0_0_0": [1, 1, 1], "0_0_99999999999": [1, 1, 1]}', '"0_0_1" is missing'),
        ('{"0_0": [1, 1, 1]}', 'got "0_0"'),
        ('{"0_0_0": [1, 1]}', '"0_0_0" must be three ints'),
        ('{"0_0_0": null}', '"0_0_0" must be'),
        ('{"0_0_0": [1, 0, 1]}', '"0_0_0"[1] must be at least 1, got 0'),
        ('{"0_0_0": [1, 1.5, 1]}', '"0_0_0"[1] must be an int'),
        ('{"0_0_0": [1, 1, 1], "0_0_0": [3, 1, 1]}', '"0_0_0" stands twice'),
        ('{"0_0_0": [1, 1, 1], "00_0_0": [3, 1, 1]}', '"00_0_0" repeats another'),
        (VERSION_1, "WindowStrategy.load"),
    ],
)
def test_a_fault_in_a_fastvideo_file_is_named(path, text, message):
    path.write_text(text)
    with pytest.raises(ValueError, match=f"strategy.json.*{re.escape(message)}"):
        sa.WindowStrategy.from_fastvideo(path, CANVAS)
