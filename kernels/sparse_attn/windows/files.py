"""Strategy files: ours, and FastVideo's."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparse_attn.core import checks
from sparse_attn.core.checks import Triple
from sparse_attn.windows.geometry import rounded_up_to_odd

FORMAT, VERSION = "sparse_attn window strategy", 1
FIELDS = ("canvas", "tile", "timesteps", "windows")
FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def opened(path: FilePath) -> Iterator[dict[str, Any]]:
    """A file's JSON object. A fault that the block finds in it is reported with the file's name."""
    content = Path(path).read_bytes()
    try:
        found = json.loads(content, object_pairs_hook=_without_repeats)
        if not isinstance(found, dict):
            raise ValueError(f"it must hold a JSON object, got a {type(found).__name__}")
        yield found
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f'the key "{key}" stands twice, with different values')
    return found


def own_fields(found: dict[str, Any]) -> dict[str, Any]:
    """The fields of one of our files."""
    if found.get("format") != FORMAT:
        raise ValueError(
            f'its "format" must be "{FORMAT}", got {found.get("format")!r}. '
            "FastVideo's files load with WindowStrategy.from_fastvideo"
        )
    if "version" in found and (found["version"] != VERSION or found["version"] is True):
        raise ValueError(f"this release reads version {VERSION}, got {found['version']!r}")
    for key in ("version", *FIELDS):
        if key not in found:
            raise ValueError(f'the key "{key}" is missing')
    if unknown := sorted(set(found) - {"format", "version", *FIELDS}):
        raise ValueError(f'the key "{unknown[0]}" is not one of {FIELDS}')
    return {key: found[key] for key in FIELDS}


def write(path: FilePath, fields: dict[str, Any], overwrite: bool) -> None:
    """Write one of our files, with a line for each layer. It appears whole or not at all."""
    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: pass overwrite=True to replace it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    heading: dict[str, Any] = {"format": FORMAT, "version": VERSION} | fields
    steps = (",\n   ".join(map(json.dumps, step)) for step in heading.pop("windows"))
    lines = [f' "{key}": {json.dumps(value)}' for key, value in heading.items()]
    lines.append(' "windows": [\n' + ",\n".join(f"  [{step}]" for step in steps) + "\n ]")
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fastvideo_windows(found: dict[str, Any]) -> list[list[list[Triple]]]:
    """[step][layer][head], from keys such as "12_0_3". Even sizes round up, as in its kernels."""
    if found.get("format") == FORMAT:
        raise ValueError("it is one of this library's files, which load with WindowStrategy.load")
    given: dict[tuple[int, ...], Triple] = {}
    for key, window in found.items():
        if not re.fullmatch(r"[0-9]+_[0-9]+_[0-9]+", key):
            raise ValueError(f'a key must be "step_layer_head", such as "0_0_0", got "{key}"')
        t, h, w = rounded_up_to_odd(checks.triple(f'"{key}"', window))
        if given.setdefault(tuple(map(int, key.split("_"))), (t, h, w)) != (t, h, w):
            raise ValueError(f'the key "{key}" repeats another, with a different window')
    steps, layers, heads = [1 + max(numbers) for numbers in zip((0, 0, 0), *given)]

    def window_at(*place: int) -> Triple:
        if place not in given:
            raise ValueError('the key "{}_{}_{}" is missing'.format(*place))
        return given[place]

    return [
        [[window_at(step, layer, head) for head in range(heads)] for layer in range(layers)]
        for step in range(steps)
    ]
