"""`save` never costs its user a good file."""

import os
import stat
from unittest import mock

import pytest

import sparse_attn as sa


@pytest.fixture
def strategy():
    return sa.WindowStrategy((30, 48, 80), (6, 8, 8), [[[(5, 6, 10)]], [[(3, 3, 3)]]], [999, 500])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "strategy.json").write_text("kept")
    return tmp_path / "strategy.json"


def is_untouched(path):
    return path.read_text() == "kept" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("windows", lambda x: x[:1]),  # and two timesteps
        ("windows", lambda x: x[0]),
        ("windows", lambda x: x[:0]),
        ("windows", lambda x: x - 3),
        ("windows", lambda x: x / 2),
        ("canvas", lambda x: (6, 8, 8)),  # loading would cut the windows
        ("timesteps", lambda x: [999, float("nan")]),
    ],
)
def test_what_would_not_load_as_it_is_is_refused(strategy, path, name, change):
    setattr(strategy, name, change(getattr(strategy, name)))
    with pytest.raises(ValueError, match="cannot save"):
        strategy.save(path, overwrite=True)
    assert is_untouched(path)


def test_a_sound_change_is_saved(strategy, path):
    strategy.windows, strategy.timesteps = strategy.windows[1:], strategy.timesteps[1:]
    strategy.save(path, overwrite=True)
    assert sa.WindowStrategy.load(path) == strategy


@pytest.mark.parametrize("is_dangling", [False, True])
def test_a_link_is_followed(strategy, path, is_dangling):
    (link := path.with_name("link.json")).symlink_to(path.name)
    if is_dangling:
        path.unlink()
    strategy.save(link, overwrite=not is_dangling)
    assert link.is_symlink() and sa.WindowStrategy.load(path) == strategy


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_permissions_are_kept(strategy, path, mode):
    path.chmod(mode)
    strategy.save(path, overwrite=True)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_read_only_file_is_kept(strategy, path):
    path.chmod(0o444)
    if os.access(path, os.W_OK):
        pytest.skip("root may write any file")
    with pytest.raises(PermissionError, match="read-only"):
        strategy.save(path, overwrite=True)
    assert is_untouched(path)


def test_only_a_regular_file_is_replaced(strategy, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not a regular file"):
        strategy.save(pipe, overwrite=True)
    assert pipe.is_fifo()


def test_a_full_disk_leaves_the_old_file(strategy, path):
    with mock.patch("os.fsync", side_effect=OSError("No space left")), pytest.raises(OSError):
        strategy.save(path, overwrite=True)
    assert is_untouched(path)


def test_a_file_that_appears_meanwhile_is_kept(strategy, path):
    path.unlink()
    with mock.patch("os.fsync", lambda _: path.write_text("kept")), pytest.raises(FileExistsError):
        strategy.save(path)
    assert is_untouched(path)
