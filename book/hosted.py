"""Make a hosted notebook, such as Colab's, ready for a chapter. The chapter's first cell runs this.

The library is imported from the clone. Packages that are missing are installed, with the host's
torch and Triton held at their versions.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from importlib import invalidate_caches, metadata
from pathlib import Path

from packaging.requirements import Requirement

BOOK = Path(__file__).resolve().parent
PROJECT = tomllib.loads((BOOK.parent / "pyproject.toml").read_text())["project"]
KEPT = "torch", "triton"


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def is_met(requirement: Requirement) -> bool:
    version = installed(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def missing(extras: tuple[str, ...]) -> list[str]:
    """What must be installed. It raises if that would replace the host's torch or Triton."""
    wanted = [*PROJECT["dependencies"], "matplotlib", "numpy"]
    wanted += [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    unmet = [each for each in map(Requirement, wanted) if not is_met(each)]
    for each in unmet:
        if each.name in KEPT and (version := installed(each.name)):
            raise RuntimeError(
                f"the book needs {each}, and this host has {version}: choose a newer runtime"
            )
    return [str(each) for each in unmet]


def prepare(*extras: str) -> None:
    """`extras` are the library's optional dependencies that the chapter uses."""
    if wanted := missing(extras):
        print(f"Installing {', '.join(wanted)}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            pins = Path(folder, "constraints.txt")
            pins.write_text("".join(f"{x}=={installed(x)}\n" for x in KEPT if installed(x)))
            command = [sys.executable, "-m", "pip", "install", "--constraint", str(pins), *wanted]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"pip failed:\n{done.stderr}")
        invalidate_caches()
    os.chdir(BOOK)
    sys.path[:0] = [str(BOOK), str(BOOK.parent / "kernels")]
