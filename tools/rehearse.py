"""Run the chapters on this GPU as a smaller one would: with its dtype, settings and memory.

Each kernel that a chapter defines is compiled for that GPU too, and must fit its shared memory.
Nothing is stored.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
import torch
import triton
from nbclient.exceptions import CellExecutionError

from sparse_attn.runtime import device
from tools.chapters import ROOT, execute, has_gpu, notebook_name, notebooks
from tools.targets import TARGETS

MEMORY = 14 * 2**30  # what PyTorch can have of a 16 GB card


def pretend(name: str) -> None:
    """Called in the notebook, before its first cell."""
    small = TARGETS[name]
    device.inspect = lambda device: small.device
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, MEMORY / total))

    def compile_for_it(*, src: Any, metadata: dict[str, Any], **_: Any) -> None:
        if src.fn.__module__ == "__main__" and metadata["target"] != small.triton:
            options = {key: metadata[key] for key in ("num_warps", "num_stages")}
            needed = triton.compile(src, small.triton, options).metadata.shared
            if needed > small.device.shared_memory:
                raise RuntimeError(f"{src.name} needs {needed} bytes of shared memory on {name}")

    triton.knobs.compilation.listener = compile_for_it


def fault(path: Path, target: str) -> str | None:
    notebook = nbformat.read(path, as_version=4)
    opening = f"from tools.rehearse import pretend\npretend({target!r})"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(opening))
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    try:
        execute(path, notebook, PYTHONPATH=paths)
    except CellExecutionError as failure:
        print(f"{path.name}: {failure}", flush=True)
        return path.name
    return None


def main() -> None:
    known, smaller = notebooks(ROOT), ["sm_75", "sm_80", "sm_86", "sm_89"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", type=notebook_name, help="notebooks (default: all)")
    parser.add_argument("--target", choices=smaller, default="sm_75")
    parser.add_argument("--jobs", type=int, default=1, help="how many chapters run at once")
    options = parser.parse_args()
    if not has_gpu():
        parser.error("this needs a GPU")
    with ThreadPoolExecutor(options.jobs) as pool:
        faults = pool.map(lambda name: fault(known[name], options.target), options.names or known)
    if failed := [name for name in faults if name]:
        sys.exit(f"These fail as {options.target}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
