"""Time the library beside the floor and each rival that is installed."""

import argparse
import collections
import datetime
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from sparse_attn.bench import (
    block,
    caches,
    decoding,
    dense,
    first_token,
    generation,
    host,
    overhead,
    prefill,
    ragged,
    releases,
    report,
    shapes,
    sizes,
    steps,
    tile_gradients,
    tiles,
    top,
    video,
)
from sparse_attn.runtime.device import INTERPRETED

SUITES: dict[str, tuple[Any, Any]] = {
    "decode": (decoding.CASES, decoding.measure),
    "caches": (decoding.CASES, caches.measure),
    "step": (steps.CASES, steps.measure),
    "tiles": (video.CASES, tiles.measure),
    "forward": (dense.CASES, dense.measure_forward),
    "backward": (dense.CASES, dense.measure_backward),
    "generate": (generation.CASES, generation.measure),
    "tiles_backward": (tile_gradients.CASES, tile_gradients.measure),
    "block": (block.CASES, block.measure),
    "ragged": (ragged.CASES, ragged.measure),
    "host": (host.CASES, host.measure),
    "overhead": (overhead.CASES, overhead.measure),
    "prefill": (prefill.CASES, prefill.measure),
    "prefill_backward": (prefill.CASES, functools.partial(prefill.measure, is_backward=True)),
    "first_token": (first_token.CASES, first_token.measure),
    "top": (top.CASES, top.measure),
    "shapes": (shapes.CASES, shapes.measure),
    "sizes": (sizes.CASES, sizes.measure),
    "releases": (releases.CASES, releases.measure),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    names = [*SUITES, *{name: None for cases, _ in SUITES.values() for name in cases}]
    default = Path(f"bench-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    parser = argparse.ArgumentParser(prog="python -m sparse_attn.bench", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=list(SUITES), help="suites or cases to run")
    add("--skip", nargs="+", default=[], metavar="WORD", help="leave out kernels with this word")
    add(
        "--tritons", nargs="+", type=Path, default=[], metavar="FOLDER",
        help="other releases of Triton for the suite `releases`, each from `pip install --target`",
    )  # fmt: skip
    add("--runs", type=int, default=1, help="repeat it all so often, and keep the median times")
    add("--json", type=Path, default=default, help="where to write (default: bench-TIME.json)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="replace that file if it exists")
    add("--update", action="store_true", help="replace only these cases in that file")
    options = parser.parse_args(argv)
    if options.json.is_dir() or not os.access(options.json.parent, os.W_OK):
        parser.error(f"--json must be a file in a folder that can be written, got {options.json}")
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, got {options.runs}")
    for folder in options.tritons:
        if not (folder / "triton").is_dir():
            parser.error(f"--tritons must name folders that hold a package triton, got {folder}")
    if options.update:
        try:
            stored = report.read(options.json)
        except (OSError, ValueError) as error:
            parser.error(f"cannot update {options.json}: {error}")
    elif options.json.exists() and not options.overwrite:
        parser.error(f"{options.json} exists: pass --overwrite or --update, or another --json")
    if INTERPRETED or not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and TRITON_INTERPRET unset")
    if options.update and (changed := report.differences(stored["machine"])):
        parser.error(f"cannot update {options.json}, which was measured with another {changed}")
    return options


def chosen_cases(options: argparse.Namespace) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """The suite and the name of each, and the call that measures it."""
    for suite, (cases, measure) in SUITES.items():
        if suite == "releases":
            if not options.tritons:
                continue
            measure = functools.partial(measure, folders=options.tritons)
        for name, case in cases.items():
            if {suite, name} & set(options.only):
                yield suite, name, functools.partial(measure, case, options.skip)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    machine = report.machine() | report.rival_versions()
    found: dict[str, Any] = {"format": report.FORMAT, "machine": machine}
    found |= {suite: {} for suite in SUITES}
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    partial = Path(f"{options.json}.{os.getpid()}.partial")  # outlives a rival's crash
    runs = collections.defaultdict(list)
    for suite, name, measure in options.runs * list(chosen_cases(options)):
        try:
            runs[suite, name].append(measure())
        except torch.OutOfMemoryError:
            print(f"\n{name}: left out, because it does not fit in this GPU's memory")
        else:
            own = runs[suite, name]
            found[suite][name] = report.median_of(own) if len(own) > 1 else own[0]
            print(f"\n{suite}\n" + report.text(suite, name, found[suite][name]), flush=True)
        partial.write_text(json.dumps(found, indent=1) + "\n")
        torch.compiler.reset()  # or after eight shapes, FlexAttention would run uncompiled
        torch.cuda.empty_cache()
    if options.update:
        merged = report.updated(report.read(options.json), found)
        partial.write_text(json.dumps(merged, indent=1) + "\n")
    partial.replace(options.json)
    print(f"\nwrote {options.json}")


if __name__ == "__main__":
    main()
