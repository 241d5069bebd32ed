"""Install the library as users do, from a wheel and from a git URL, and run the README's example.

Each goes into a new environment outside the checkout. The git URL is that of this clone, so it
installs the last commit.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.examples import script

ROOT = Path(__file__).parents[1]
INSPECTION = """
import sys
from importlib import metadata, resources
import sparse_attn as sa

assert sa.__file__.startswith(sys.prefix), sa.__file__
assert resources.files(sa).joinpath("py.typed").is_file()
about = metadata.metadata("sparse-attn")
assert about["Version"] == sa.__version__
assert {"diffusers", "transformers"} <= set(about.get_all("Provides-Extra"))
needs = [x.partition(">")[0] for x in about.get_all("Requires-Dist") if "extra" not in x]
assert needs == ["torch", "triton"], needs
"""


def run(*command: str | Path, folder: Path, **settings: str) -> None:
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"} | settings
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def check(source: str) -> None:
    print(f"installing {source}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder, python = Path(name), Path(name, "bin/python")
        run(sys.executable, "-m", "venv", folder, folder=folder)
        install = python, "-m", "pip", "install", "--no-compile"
        run(*install, "--constraint", ROOT / "requirements-newest.txt", source, folder=folder)
        run(python, "-c", INSPECTION, folder=folder)
        run(*install, "numpy", folder=folder)  # for Triton's interpreter; a GPU does not need it
        run(python, script(ROOT / "README.md", folder), folder=folder, TRITON_INTERPRET="1")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        run(sys.executable, "-m", "build", "--outdir", name, ROOT, folder=Path(name))
        (wheel,) = Path(name).glob("*.whl")
        list(pool.map(check, [str(wheel), f"git+{ROOT.as_uri()}"]))
    print("The wheel and the git URL install, and run the README's example.")


if __name__ == "__main__":
    main()
