import json
import re
import runpy

import nbformat
import pytest

import sparse_attn as sa
from figures.index import headlines
from sparse_attn.integrations import diffusers, transformers, ulysses
from tools.chapters import ROOT, notebooks
from tools.examples import script


@pytest.mark.parametrize("page", ["README", "book/api", "book/which_call", "book/architecture"])
def test_examples_run(page, tmp_path):
    names = runpy.run_path(str(script(ROOT / f"{page}.md", tmp_path)))
    assert names["out"].shape == names["q"].shape
    assert names["out"].isfinite().all()


def test_the_reference_lists_the_public_api():
    listed = re.findall(
        r"\.\. auto(?:function|class):: sparse_attn\.(\S+)", (ROOT / "book/api.md").read_text()
    )
    modules = ("compat", "flash_attn", "testing")
    inside = [f"{module}.{name}" for module in modules for name in getattr(sa, module).__all__]
    for module in (diffusers, transformers, ulysses):
        prefix = module.__name__.removeprefix("sparse_attn.")
        inside += [f"{prefix}.{name}" for name in module.__all__]
    assert sorted([*listed, *modules]) == sorted([*sa.__all__, *inside])


def test_the_readme_has_the_benchmarks_headline_figures():
    report = json.loads((ROOT / "book/results/benchmark.json").read_text())
    for each in headlines(report):
        for speed in re.findall(r"[\d.]+×", f"{each.speed:.2f}× {each.more}"):
            assert speed in (ROOT / "README.md").read_text(), each.kernel


def test_the_bibliography_has_every_source_and_no_other():
    def links(text):
        return set(re.findall(r"\]\((https://[^)]+)\)", text))

    cells = [cell for path in notebooks(ROOT).values() for cell in nbformat.read(path, 4).cells]
    cited = links("".join(cell.source.partition("## Sources")[2] for cell in cells))
    assert cited == links((ROOT / "book/bibliography.md").read_text())
