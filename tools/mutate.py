"""Plant each known bug in a copy of the library, and fail if the tests do not notice one."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from sparse_attn.runtime.device import describe
from tools.mutants import MUTANTS, Mutant

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "kernels" / "sparse_attn"
TESTS_FAILED = 1  # pytest's exit status; higher ones mean that it could not run them


def mutated(mutant: Mutant) -> str:
    source = (LIBRARY / mutant.file).read_text()
    if (count := source.count(mutant.right)) != 1:
        raise ValueError(
            f"{mutant.file} must hold {mutant.right!r} once, and holds it {count} times"
        )
    return source.replace(mutant.right, mutant.wrong)


def catcher(mutant: Mutant) -> str | None:
    """The first test that fails or crashes, if one does."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(LIBRARY, Path(folder, LIBRARY.name))
        (copy / mutant.file).write_text(mutated(mutant))
        command = [sys.executable, "-m", "pytest", "-xv", "--tb=no", "-p", "no:cacheprovider"]
        command += ["-o", f"pythonpath={folder} book .", f"tests/{mutant.tests}"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode > TESTS_FAILED:
        raise RuntimeError(f"pytest did not run for {mutant.name!r}:\n{run.stdout}{run.stderr}")
    found = re.findall(r"^tests/\S+::\w+", run.stdout, re.MULTILINE)[-1] if run.returncode else None
    print(f"{mutant.name}: {found or 'NOT NOTICED'}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    parser.add_argument("--only", default="", help="a regular expression for the bugs' names")
    options = parser.parse_args()
    if not (chosen := [x for x in MUTANTS if re.search(options.only, x.name)]):
        parser.error(f"no bug's name matches {options.only!r}")
    if not (torch.cuda.is_available() and describe(torch.device("cuda", 0)).is_hopper):
        for mutant in (x for x in chosen if x.needs_hopper):
            print(f"{mutant.name}: not planted, because it needs a Hopper GPU")
        chosen = [x for x in chosen if not x.needs_hopper]
    with ThreadPoolExecutor(options.jobs) as pool:
        missed = [x.name for x, test in zip(chosen, pool.map(catcher, chosen)) if not test]
    if missed:
        sys.exit(f"The tests missed: {'; '.join(missed)}")
    print(f"The tests caught all {len(chosen)} bugs that were planted.")


if __name__ == "__main__":
    main()
