"""List the chapters whose stored outputs are out of date, or run them again on a GPU."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
import torch
from nbclient import NotebookClient
from traitlets.config import Config

from tools import stamps

ROOT = Path(__file__).resolve().parent.parent


def has_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"


def notebooks(root: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(root.glob("book/*.ipynb"))}


def notebook_name(name: str) -> str:
    """An argument type that takes the name of one of the book's notebooks."""
    known = notebooks(ROOT)
    if name not in known:
        message = f"no notebook is named {name}; there are {', '.join(known)}"
        raise argparse.ArgumentTypeError(message)
    return name


def runs_kernels(notebook: Any) -> bool:
    """A chapter does, and opens by saying where. The benchmarks page only draws stored results."""
    return "banner()" in stamps.code(notebook)


def execute(path: Path, notebook: Any = None, **environment: str) -> Any:
    """The notebook with this machine's outputs. The file is not changed; a failing cell raises.

    A `notebook` is run in place of the file's contents.
    """
    started, notebook = time.monotonic(), notebook or nbformat.read(path, as_version=4)
    print(f"running {path.name}", flush=True)
    with tempfile.TemporaryDirectory() as sockets:  # so that the kernel opens no network port
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
        client = NotebookClient(
            notebook, config=config, timeout=900, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=str(path.parent), env=os.environ | environment)
    print(f"ran {path.name} in {time.monotonic() - started:.0f} s", flush=True)
    return notebook


def stale(root: Path) -> dict[str, list[str]]:
    """The reasons for each notebook that is out of date."""
    stored = {name: nbformat.read(path, as_version=4) for name, path in notebooks(root).items()}
    reasons = {name: stamps.changes(notebook, root) for name, notebook in stored.items()}
    return {name: changed for name, changed in reasons.items() if changed}


def refresh(path: Path, root: Path) -> None:
    """Store a new run's outputs, timings and stamp. If the run fails, nothing is stored."""
    stamp: dict[str, Any] = {}
    if runs_kernels(nbformat.read(path, as_version=4)):
        if not has_gpu():
            sys.exit(f"{path.name} is stored with a GPU's outputs, and this process has no GPU")
        from sparse_attn.bench.report import machine

        stamp["machine"] = machine()
    with tempfile.TemporaryDirectory() as timings:
        notebook = execute(path, BOOK_RECORD_TO=timings)
        for record in Path(timings).iterdir():
            shutil.copyfile(record, root / "book/results" / record.name)
    notebook.metadata[stamps.KEY] = stamp | {"digests": stamps.digests(notebook, root)}
    nbformat.write(notebook, path)


def main() -> None:
    known = notebooks(ROOT)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["stale", "refresh"])
    parser.add_argument(
        "names", nargs="*", type=notebook_name, help="notebooks (default: those out of date)"
    )
    options = parser.parse_args()
    outdated = stale(ROOT)
    names = options.names or list(outdated)
    for name in names:
        if options.command == "refresh":
            refresh(known[name], ROOT)
        else:
            print(f"{name}: {', '.join(outdated.get(name, ['up to date']))}")
    if not names:
        print("Every stored chapter is up to date.")


if __name__ == "__main__":
    main()
