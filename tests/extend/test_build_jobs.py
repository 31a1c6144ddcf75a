"""A back end with a compiler of its own: scheduled, cached, bundled, pruned and frozen."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from glowplug.extend import (
    BuildJob,
    BuildResult,
    CompileHook,
    EntryStore,
    LoadBinaries,
    report_miss,
)
from tests.extend.backends import Dense, DensePlan

SPECS = [gp.GemmSpec(48, 128), gp.GemmSpec(64, 128), gp.GemmSpec(48, 256)]
COMPILER = SimpleNamespace(version="1", compile=lambda k: f"code for k={k}".encode())

# By K, the code that this process has loaded.
LOADED = {}


class ToyStore(EntryStore):
    backend = "toy"
    prefix = "toy-v1"

    def toolchain(self, arch):
        return {"toy compiler": COMPILER.version}


@dataclass(frozen=True)
class ToyJob(BuildJob):
    store_type = ToyStore
    arch = 120
    k: int

    @property
    def name(self):
        return f"toy[k={self.k}]"

    def key(self):
        return hashlib.sha256(f"{self.name} {COMPILER.version}".encode()).hexdigest()

    def record_name(self):
        return ToyStore.record_name(self.key())

    def build(self, store, wait):
        entry, compiled = store.entry(self.key()), set()
        if entry.read() is None:
            about = {"name": self.name, "arch": self.arch, "toolchain": store.toolchain(self.arch)}
            entry.write({"toy.sm120.bin": COMPILER.compile(self.k)}, about)
            compiled.add(self)
        return BuildResult(binaries={self: self.name}, compiled=compiled)

    def load(self, store):
        if self.k not in LOADED:
            super().load(store)
            LOADED[self.k] = store.entry(self.key()).read()["toy.sm120.bin"]


class ToyPlan(DensePlan):
    def warmup_unit(self, limits, buffers=None):
        load = LoadBinaries(self.runtime, jobs=(ToyJob(self.spec.k),))
        return gp.WarmupUnit(f"toy {self.spec}", self.spec, load)


def _on_compile(result, k):
    report_miss("toy", f"k={k}")


class Toy(Dense):
    store_type = ToyStore

    def compile_hooks(self):
        return [CompileHook(COMPILER, "compile", _on_compile, package="toy")]


@pytest.fixture(autouse=True)
def _registered():
    LOADED.clear()
    gp.register_backend("toy", Toy(ToyPlan))


def warm(folder, **options):
    return gp.warm_up(SPECS, backend="toy", target="sm120", cache_dir=folder, **options)


def counts(report):
    return report.binaries, report.compiled, report.cached


def test_equal_jobs_run_once_and_are_cached(tmp_path):
    assert str(warm(tmp_path, dry_run=True)).endswith("and those of 2 build jobs")
    assert not any(tmp_path.iterdir())
    report = warm(tmp_path)
    assert counts(report) == (2, 2, 0)
    assert [unit.binaries for unit in report.units][1:] == [("toy[k=128]",), ("toy[k=256]",)]
    assert counts(warm(tmp_path)) == (2, 0, 2)


@pytest.mark.parametrize("way", ["scheduler", "on the CPU", "frozen", "direct"])
def test_its_files_are_loaded_however_the_unit_is_run(way, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path / "default"))
    layer = gp.Linear(torch.randn(48, 128), backend="toy")
    if way == "scheduler":
        gp.warm_up(layer.spec, backend="toy", cache_dir=tmp_path / "chosen")
    elif way == "on the CPU":
        gp.warm_up(layer)
    elif way == "frozen":
        with gp.freeze("warn"), pytest.warns(RuntimeWarning, match="late compile of toy"):
            gp.warm_up(layer)
    else:
        layer.b12x_warmup_provider.get_b12x_warmup_unit(layer, [1], None).compile()
    assert LOADED == {128: b"code for k=128"}
    with gp.freeze():
        gp.warm_up(layer)


@pytest.mark.parametrize("name", ["../toy.bin", ".hidden", "entry.json", "a b"])
def test_a_name_that_no_bundle_could_carry_is_not_written(name, tmp_path):
    with pytest.raises(ValueError, match="a file in the cache must be named"):
        ToyStore(tmp_path).entry("0" * 64).write({name: b""}, about={})
    assert not any(tmp_path.iterdir())


def test_export_says_that_it_leaves_out_an_unknown_store(tmp_path, glowplug, monkeypatch):
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    warm(tmp_path / "cache")
    shutil.copytree(tmp_path / "cache" / "toy-v1", tmp_path / "cache" / "other-v1")
    _, _, err = glowplug("cache", "export", tmp_path / "b.zip", "--cache-dir", tmp_path / "cache")
    assert "the folder other-v1 is left out" in err


def test_a_hooked_method_keeps_its_instance(monkeypatch):
    class Compiler:
        def compile(self, k):
            return self, k

    def listener(result, compiler, k):
        report_miss("method", f"k={k}")

    hook, compiler = CompileHook(Compiler, "compile", listener, package="toy"), Compiler()
    monkeypatch.setattr(Toy, "compile_hooks", lambda self: [hook])
    with gp.freeze("warn"), pytest.warns(RuntimeWarning, match="method for the call with k=3"):
        assert compiler.compile(3) == (compiler, 3)


def test_a_failing_job_fails_only_its_units(tmp_path, monkeypatch):
    monkeypatch.setattr(COMPILER, "compile", lambda k: bytes(1 // (k - 128)))
    with pytest.raises(gp.WarmupError, match="ZeroDivisionError") as caught:
        warm(tmp_path)
    assert [unit.error is None for unit in caught.value.report.units] == [False, False, True]


def test_its_files_are_bundled_verified_and_pruned(tmp_path, glowplug, monkeypatch):
    def cache(folder, *arguments):
        return json.loads(glowplug("cache", *arguments, "--cache-dir", folder, "--json")[1])

    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    builder, server, bundle = tmp_path / "builder", tmp_path / "server", tmp_path / "toy.zip"
    warm(builder)
    assert cache(builder, "export", bundle)["binaries"] == 2
    assert cache(server, "import", bundle)["added"] == 2
    assert counts(warm(server)) == (2, 0, 2)
    assert [group["backend"] for group in cache(server, "info")["groups"]] == ["toy"]

    next(server.glob("toy-v1/*/toy.sm120.bin")).write_bytes(b"damaged")
    assert len(cache(server, "verify")["damaged"]) == 1
    assert counts(warm(server)) == (2, 1, 1)

    monkeypatch.setattr(COMPILER, "version", "2")
    with pytest.warns(RuntimeWarning, match="toy compiler was 1 and is 2 here"):
        warm(server)
    assert cache(server, "prune", "--stale")["reasons"] == {"from another toy compiler": 2}
    assert counts(warm(server)) == (2, 0, 2)


def test_freeze_sees_its_compiler_once_however_deeply_nested():
    original = COMPILER.compile
    with gp.freeze() as outer, gp.freeze(), pytest.raises(gp.LateCompileError, match="k=5"):
        COMPILER.compile(5)
    assert len(outer.misses) == 1
    assert COMPILER.compile is original


def test_a_store_cannot_take_another_s_folder():
    class Thief(Dense):
        store_type = type("ThiefStore", (ToyStore,), {"prefix": "v1"})

    with pytest.raises(ValueError, match="has the prefix of triton's"):
        gp.register_backend("thief", Thief())
