import shutil

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tools import chapters, rehearse, stamps


@pytest.fixture
def root(tmp_path):
    shutil.copytree(chapters.ROOT / "kernels", tmp_path / "kernels")
    (tmp_path / "book/results").mkdir(parents=True)
    return tmp_path


def store(root, name, source):
    notebook = new_notebook(cells=[new_markdown_cell("Prose"), new_code_cell(source)])
    notebook.metadata[stamps.KEY] = {"digests": stamps.digests(notebook, root)}
    nbformat.write(notebook, root / f"book/{name}.ipynb")
    return root / f"book/{name}.ipynb"


@pytest.mark.parametrize(
    ("changed", "affected"),
    [
        ("decoding/combine.py", ["decoding"]),
        ("tiled/hopper/pipeline.py", ["video"]),
        ("core/softmax.py", ["decoding", "video"]),
        ("bench/floor.py", []),
    ],
)
def test_a_chapter_goes_stale_with_the_code_that_it_reaches(root, changed, affected):
    store(root, "decoding", "import sparse_attn as sa\nsa.testing.check(sa.decode)")
    store(root, "video", "from sparse_attn import sliding_tile_attention")
    with (root / "kernels/sparse_attn" / changed).open("a") as module:
        module.write("# changed\n")
    assert chapters.stale(root) == dict.fromkeys(affected, [f"kernels/sparse_attn/{changed}"])


def test_cells_count_and_prose_does_not(root):
    path = store(root, "page", "x = 1")
    path.write_text(path.read_text().replace("Prose", "Better prose"))
    assert chapters.stale(root) == {}
    path.write_text(path.read_text().replace("x = 1", "x = 2"))
    assert chapters.stale(root) == {"page": [stamps.CELLS]}


RECORD = "import os; open(os.environ['BOOK_RECORD_TO'] + '/times.json', 'w').write('1')\n"


def test_a_refresh_stores_outputs_timings_and_stamp(root):
    path = store(root, "page", RECORD + "print(6 * 6)")
    path.write_text(path.read_text().replace("6 * 6", "6 * 7"))
    chapters.refresh(path, root)
    assert nbformat.read(path, 4).cells[1].outputs[0].text == "42\n"
    assert (root / "book/results/times.json").read_text() == "1"
    assert chapters.stale(root) == {}


def test_a_failed_run_stores_nothing(root):
    path = store(root, "page", RECORD + "assert False")
    before = path.read_bytes()
    with pytest.raises(CellExecutionError):
        chapters.refresh(path, root)
    assert path.read_bytes() == before
    assert not list((root / "book/results").iterdir())


def test_a_chapter_is_never_refreshed_from_the_interpreter(root, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(SystemExit, match="this process has no GPU"):
        chapters.refresh(store(root, "chapter", "banner()"), root)


@pytest.mark.parametrize(("tool", "command"), [(chapters, ["refresh"]), (rehearse, [])])
def test_a_misspelt_chapter_is_refused_by_name(tool, command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["tool", *command, "split_kv", "split_vk"])
    with pytest.raises(SystemExit, match="2"):
        tool.main()
    assert "no notebook is named split_vk; there are attention_cost" in capsys.readouterr().err
