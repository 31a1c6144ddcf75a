import shutil

import pytest
from triton import knobs

import glowplug as gp
from glowplug.jit import compiler
from glowplug.jit.cache import cache_folder

SPEC = gp.GemmSpec(128, 1024, format="fp8_block")


@pytest.fixture
def start(monkeypatch):
    """Warm two binaries with nothing in memory, and return (compiled, cached)."""

    def warm(folder, target="sm120"):
        monkeypatch.setattr(compiler, "_builds", {})
        report = gp.warm_up(SPEC, target=target, max_tokens=1, cache_dir=folder)
        return report.compiled, report.cached

    return warm


def test_a_moved_cache_hits_and_another_architecture_misses(start, tmp_path):
    assert start(tmp_path / "a") == (2, 0)
    assert len(list(tmp_path.rglob("*.cubin"))) == 2
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert start(tmp_path / "b", "rtx5080") == (0, 2)
    assert start(tmp_path / "b", "sm89") == (2, 0)


def test_damage_is_repaired(start, tmp_path):
    start(tmp_path)
    for name in ("sum_splits.cubin", "sum_splits.json", "SHA256.json"):
        path = next(tmp_path.rglob("sum_splits.cubin")).with_name(name)
        path.write_bytes(path.read_bytes()[:-9])
        assert start(tmp_path) == (1, 1)
        assert start(tmp_path) == (0, 2)


def test_an_unwritable_cache_warns_once_and_still_compiles(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="cannot write the cache") as caught:
        assert start(tmp_path / "file" / "cache") == (2, 0)
    assert len(caught) == 1


def test_tritons_own_cache_is_left_alone(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    start(tmp_path / "ours")
    assert not (tmp_path / "triton").exists()
    assert knobs.cache.manager_class is None


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path / "set"))
    assert cache_folder(tmp_path / "given") == tmp_path / "given"
    assert cache_folder() == tmp_path / "set"
    monkeypatch.delenv("GLOWPLUG_CACHE_DIR")
    assert cache_folder() == tmp_path / "glowplug"
