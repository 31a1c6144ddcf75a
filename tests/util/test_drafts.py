"""A file or a folder appears only when it is whole, however its writer ends."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from glowplug._util import drafts
from glowplug._util.drafts import creating_folder, replacing, updating_folder

# Runs the file by its path, since importing the package would import torch.
WRITER = """
import os, pathlib, runpy, sys
module, function, path, number = sys.argv[1:]
with runpy.run_path(module)[function](pathlib.Path(path)) as draft:
    (draft / "part" if draft.is_dir() else draft).write_text("half")
    os.kill(os.getpid(), int(number))
"""


def fill(folder, names):
    for name in names:
        (folder / name).touch()


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("function", ["replacing", "creating_folder"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_nothing_and_still_ends_the_process(tmp_path, function, number):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("a child would inherit that the signal is ignored")
    arguments = [drafts.__file__, function, tmp_path / "new" / "out", str(int(number))]
    done = subprocess.run([sys.executable, "-S", "-c", WRITER, *arguments], capture_output=True)
    assert done.returncode == -number
    assert listing(tmp_path) == []


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(UnicodeError), replacing(path) as draft:
        draft.write_text("\N{SNOWMAN}", encoding="ascii")
    assert (listing(tmp_path), path.read_text()) == (["out"], "old")


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_appears_at_the_end(tmp_path, exists):
    path = tmp_path / "out"
    if exists:
        path.mkdir()
    with creating_folder(path) as draft:
        (draft / "a").write_text("a")
        assert not (path / "a").exists()
    assert listing(tmp_path) == ["out", "out/a"]


def test_a_failed_move_into_an_existing_folder_is_undone(tmp_path, monkeypatch):
    rename, before_failure = Path.rename, []

    def fail_for_the_last(source, target):
        if source.name == "b":
            before_failure.extend(sorted(path.name for path in tmp_path.glob("[abc]")))
            raise OSError("lost")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_for_the_last)
    with pytest.raises(OSError, match="lost"), creating_folder(tmp_path, last="b") as draft:
        fill(draft, "abc")
    assert (before_failure, listing(tmp_path)) == (["a", "c"], [])


@pytest.mark.parametrize("num_moves", range(6))
def test_an_interrupted_update_puts_the_old_files_back(tmp_path, monkeypatch, num_moves):
    old = {name: f"old {name}" for name in ("config", "shard", "stale", "other")}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    rename, moves, seen = Path.rename, itertools.count(), []

    def interrupt(source, target):
        rename(source, target)
        seen.append({path.name: path.read_text() for path in tmp_path.glob("[!.]*")})
        if next(moves) == num_moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt)
    update = updating_folder(tmp_path, last="config", is_stale=lambda name: name == "stale")
    with pytest.raises(KeyboardInterrupt), update as draft:
        fill(draft, ["config", "shard", "added"])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == old
    # Whenever the config is there, the folder is all old or all new.
    new = dict.fromkeys(["config", "shard", "added"], "") | {"other": "old other"}
    assert all(files in (old, new) for files in seen if "config" in files)


def test_an_update_deletes_no_folder(tmp_path):
    (tmp_path / "shard").mkdir()
    fill(tmp_path, ["config", "shard/mine"])
    update = updating_folder(tmp_path, last="config", is_stale=lambda name: False)
    with pytest.raises(ValueError, match="shard: it is a folder"), update as draft:
        fill(draft, ["config", "shard"])
    assert listing(tmp_path) == ["config", "shard", "shard/mine"]


def test_a_folder_with_files_is_refused(tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(ValueError, match="not empty, but holds mine"), creating_folder(tmp_path):
        pass
    with pytest.raises(ValueError, match="not a folder"), creating_folder(tmp_path / "mine"):
        pass


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, lambda *_: None])
def test_the_program_s_own_handler_stays(tmp_path, handler):
    original = signal.signal(signal.SIGTERM, handler)
    try:
        with replacing(tmp_path / "out") as draft:
            draft.touch()
            assert handler is signal.SIG_DFL or signal.getsignal(signal.SIGTERM) is handler
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, original)
