"""Install the library as users do, from a wheel and from a git URL, and run the README's example.

They take turns in one new environment outside the checkout, so torch is installed once. The git URL
is that of this clone, so it installs the last commit.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.examples import script

ROOT = Path(__file__).parents[1]
INSPECTION = """
import sys
from importlib import metadata, resources
import triton
import sparse_attn as sa
from sparse_attn.runtime.device import release
from sparse_attn.tiled.hopper.support import TRITON_RELEASES

assert sa.__file__.startswith(sys.prefix), sa.__file__
assert resources.files(sa).joinpath("py.typed").is_file()
about = metadata.metadata("sparse-attn")
assert about["Version"] == sa.__version__
assert {"diffusers", "transformers"} <= set(about.get_all("Provides-Extra"))
needs = [x.partition(">")[0] for x in about.get_all("Requires-Dist") if "extra" not in x]
assert needs == ["packaging", "torch", "triton"], needs
assert release(triton.__version__) in TRITON_RELEASES, "this install lacks the Hopper kernels"
"""


def run(*command: str | Path, folder: Path, **settings: str) -> None:
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"} | settings
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def check(source: str, folder: Path) -> None:
    print(f"installing {source}", flush=True)
    python = folder / "bin/python"
    install = python, "-m", "pip", "install", "--no-compile"
    run(*install, "--constraint", ROOT / "requirements-newest.txt", source, folder=folder)
    run(python, "-c", INSPECTION, folder=folder)
    run(*install, "numpy", folder=folder)  # for Triton's interpreter; a GPU does not need it
    run(python, script(ROOT / "README.md", folder), folder=folder, TRITON_INTERPRET="1")
    run(python, "-m", "pip", "uninstall", "--yes", "sparse-attn", "numpy", folder=folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
        run(sys.executable, "-m", "venv", folder, folder=folder)
        (wheel,) = folder.glob("*.whl")
        for source in (str(wheel), f"git+{ROOT.as_uri()}"):
            check(source, folder)
    print("The wheel and the git URL install, and run the README's example.")


if __name__ == "__main__":
    main()
