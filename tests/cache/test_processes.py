"""The cache under real processes, with real binaries."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import triton
from triton import knobs

import glowplug as gp
from glowplug.cache.folders import cache_folder
from glowplug.jit import compiler
from tests.cache.starts import Start, contents, warm
from tests.support import ROOT, python

WARM = "from tests.cache.starts import warm; print(warm(sys.argv[1]))"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    assert Start(warm, folder).result() == [2, 0]
    return folder


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "cache")


@pytest.fixture
def start(monkeypatch):
    """Warm in this process, with nothing in memory."""

    def again(folder, **options):
        monkeypatch.setattr(compiler, "_builds", {})
        return warm(folder, **options)

    return again


@pytest.mark.triton_version
def test_another_card_hits_and_another_architecture_misses(start, folder):
    assert len(list(folder.rglob("*.cubin"))) == 2
    assert start(folder, target="rtx5080") == [0, 2]
    assert start(folder, target="sm89") == [2, 0]


@pytest.mark.triton_version
def test_another_compiler_misses_and_says_why(start, folder, monkeypatch):
    monkeypatch.setattr(triton, "__version__", triton.__version__ + "1")
    with pytest.warns(
        RuntimeWarning, match=f"again: triton was .* and is {triton.__version__} here"
    ):
        assert start(folder) == [2, 0]


@pytest.mark.triton_version
def test_an_edited_kernel_misses_whatever_its_time(folder, tmp_path):
    for name in "src", "kernels", "warmup":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.pyc"))
    file = tmp_path / "src/glowplug/backends/triton/kernels/gemm.py"
    before, (head, mark, tail) = file.stat(), file.read_text().rpartition("tl.program_id(0)")
    file.write_text(head + mark.replace("(0)", "(0 )") + tail)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = python(
        "-c", f"import sys; sys.path.insert(0, sys.argv[2]); {WARM}", folder, tmp_path / "src"
    )
    assert result.stdout.strip() == "[1, 1]"
    assert "kernel sources was" in result.stderr


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-9],
    "altered": lambda data: data[:-70] + bytes([data[-70] ^ 1]) + data[-69:],
    "nested": lambda data: b"[" * 10**5,
    "missing": None,
}


@pytest.mark.parametrize("name", ["sum_splits.cubin", "sum_splits.json", "entry.json"])
@pytest.mark.triton_version
def test_damage_is_found_and_repaired(start, folder, glowplug, name):
    path, repaired = next(folder.rglob("sum_splits.cubin")).with_name(name), gp.counters()
    for damage in DAMAGE.values():
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        status, _, err = glowplug("cache", "verify", "--cache-dir", folder)
        assert (status, name in err) == (1, True)
        assert start(folder) == [1, 1]
        assert glowplug("cache", "verify", "--cache-dir", folder)[0] == 0
    assert gp.counters()["cache_entries_repaired"] == repaired["cache_entries_repaired"] + 5


@pytest.mark.triton_version
def test_eight_processes_on_one_empty_folder_compile_each_binary_once(tmp_path):
    results = [each.result() for each in [Start(warm, tmp_path) for _ in range(8)]]
    assert [sum(result) for result in results] == [2] * 8
    assert sum(compiled for compiled, _ in results) == 2


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.full)])
def test_the_next_start_succeeds_after_a_kill_at_any_moment(kills, built, tmp_path, glowplug):
    began, generator = time.perf_counter(), random.Random(kills)
    Start(warm, tmp_path / "timed").result()
    seconds, found = time.perf_counter() - began, []
    for number in range(kills):
        folder = tmp_path / str(number)
        Start(warm, folder).kill_after(seconds * (number + generator.random()) / kills)
        found.append(Start(warm, folder).result())
        assert glowplug("cache", "verify", "--cache-dir", folder)[0] == 0
        assert len(list(folder.glob("v1/[0-9a-f]*/*.cubin"))) == 2
    assert [sum(result) for result in found] == [2] * kills
    assert any(compiled for compiled, _ in found), "no kill came in time"


def warm_unprivileged(folder, **options):
    """Permissions do not bind root, so that gives up the capabilities which override them."""
    code = f"import sys; {WARM}; print(warm(sys.argv[1], target='sm89'))"
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (
        os.geteuid() == 0
    )
    if drop and not (shutil.which("setpriv") and not subprocess.run([*drop, "true"]).returncode):
        pytest.skip("root cannot be made to respect permissions here")
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}", **options}
    command = [*drop, sys.executable, "-c", code, folder]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)


@pytest.mark.triton_version
def test_an_imported_cache_serves_read_only_under_another_home(
    folder, glowplug, tmp_path, monkeypatch
):
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    bundle, moved = tmp_path / "bundle.zip", tmp_path / "home" / "elsewhere"
    assert glowplug("cache", "export", bundle, "--cache-dir", folder)[0] == 0
    assert glowplug("cache", "import", bundle, "--cache-dir", moved, "--strict")[0] == 0
    shutil.rmtree(folder)
    before, paths = contents(moved), [moved.parent, *moved.parent.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        result = warm_unprivileged(moved, HOME=str(moved.parent))
    finally:
        for path in paths:
            path.chmod(0o755)
    assert result.stdout.strip() == "[0, 2]\n[2, 0]", result.stderr
    assert result.stderr.count("RuntimeWarning: cannot write the cache") == 1
    assert contents(moved) == before


@pytest.mark.triton_version
def test_a_full_disk_warns_once_and_leaves_no_half_entry(start, tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        Path,
        "write_text",
        lambda p, *a, real=Path.write_text: (full if p.is_relative_to(tmp_path) else real)(p, *a),
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert start(tmp_path) == [2, 0]
    assert ["No space left" in str(warning.message) for warning in caught] == [True]
    assert not list(tmp_path.rglob("*.cubin"))


@pytest.mark.triton_version
def test_a_binary_in_memory_goes_to_a_second_folder_with_no_compile(start, folder, tmp_path):
    start(folder)
    assert warm(tmp_path / "second") == start(tmp_path / "second") == [0, 2]


@pytest.mark.triton_version
def test_tritons_own_cache_is_left_alone(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    assert start(tmp_path / "ours") == [2, 0]
    assert not (tmp_path / "triton").exists()
    assert knobs.cache.manager_class is None


@pytest.mark.triton_version
def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path / "set"))
    assert cache_folder(tmp_path / "given") == tmp_path / "given"
    assert cache_folder() == tmp_path / "set"
    monkeypatch.delenv("GLOWPLUG_CACHE_DIR")
    assert cache_folder() == tmp_path / "glowplug"


@pytest.mark.triton_version
def test_a_race_in_pythons_parser_costs_only_another_try(start, tmp_path, monkeypatch):
    real, errors = compiler._compile, [SystemError("AST constructor recursion depth mismatch")]

    def racing(*arguments):
        if errors:
            raise RuntimeError("at 1:1") from errors.pop()
        return real(*arguments)

    monkeypatch.setattr(compiler, "_compile", racing)
    assert (start(tmp_path, jobs=1), errors) == ([2, 0], [])
