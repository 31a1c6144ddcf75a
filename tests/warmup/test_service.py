"""Warmup in the background, across ranks, and from what traffic has missed."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import glowplug as gp
from glowplug._util import resources
from glowplug.jit import compiler
from glowplug.jit.guard import report_miss
from glowplug.jit.isolation import load_with_host_code
from glowplug.models import read_model
from glowplug.ops.limits import Limits
from glowplug.warmup.sharing import assign
from tests.cache.starts import SPEC, Start
from tests.samples import Block, block_inputs
from tests.support import ROOT, triton_compiles
from tests.warmup.sweep import empty

OPTIONS = {"target": "sm120", "max_tokens": 1}


@pytest.fixture
def gate(monkeypatch):
    """Each binary is noted as it is begun, and then waits for the gate to open."""
    gate, real = threading.Event(), compiler._obtain
    gate.begun = []

    def held(binary, *arguments):
        gate.begun.append(binary)
        assert gate.wait(120)
        return real(binary, *arguments)

    monkeypatch.setattr(compiler, "_builds", {})
    monkeypatch.setattr(compiler, "_obtain", held)
    yield gate
    gate.set()


def until(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def test_a_handle_reports_and_decode_goes_first(gate):
    with gp.offline("sm120"):
        handle = gp.start_warm_up(SPEC, jobs=1)
    with pytest.raises(TimeoutError, match="0% done"):
        handle.wait(0.05)
    assert (handle.ready, handle.done, handle.progress) == (False, False, 0)
    gate.set()
    report = handle.wait()
    assert (handle.ready, handle.progress, report.target) == (True, 1, "sm120")
    assert set(gate.begun[:2]) == set(gp.select(SPEC, "sm120").plan.binaries(Limits(1)))
    assert len(gate.begun) == report.binaries > 2


def test_a_call_waits_for_the_binary_that_is_under_way(gate, tmp_path):
    with gp.offline("sm120"), triton_compiles() as events:
        layer = gp.Linear(gp.quantize(empty(128, 1024), "fp8_block"))
        handle = gp.start_warm_up(layer, max_tokens=1, jobs=1, cache_dir=tmp_path)
        until(lambda: gate.begun)
        threading.Timer(0.2, gate.set).start()
        layer(empty(1, 1024))
        handle.wait()
    assert sorted(events) == [("gemm", False), ("quantize_weight", False), ("sum_splits", False)]
    assert len(list(tmp_path.rglob("*.cubin"))) == 3


def test_awaiting_cancelling_and_failing(gate):
    async def serve():
        handle = gp.start_warm_up(SPEC, jobs=1, **OPTIONS)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.05)
        until(lambda: gate.begun)
        handle.cancel()
        with pytest.raises(CancelledError):
            await handle
        assert (handle.done, handle.ready, len(gate.begun)) == (True, False, 1)
        gate.set()
        assert (await gp.start_warm_up(SPEC, **OPTIONS)).binaries == len(gate.begun) == 3
        with pytest.raises(gp.WarmupError, match="mine: ZeroDivisionError"):
            await gp.start_warm_up(gp.B12xWarmupUnit("mine", 1, lambda: 1 / 0))

    asyncio.run(serve())
    with pytest.raises(ValueError, match="max_tokens"):
        gp.start_warm_up(SPEC, max_tokens=0)


def test_ctrl_c_stops_promptly_and_keeps_what_is_finished(tmp_path, glowplug):
    command = sys.executable, "-m", "glowplug", "warmup", "--cache-dir", tmp_path, "--jobs", "1"
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    with subprocess.Popen(
        command,
        env=variables,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("[1/"))
        process.send_signal(signal.SIGINT)
        assert process.wait(2) == 130
        assert "Traceback" not in process.stderr.read()
    status, out, _ = glowplug("cache", "verify", "--cache-dir", tmp_path, "--json")
    assert (status, 1 <= json.loads(out)["entries"] < 10) == (0, True)


@pytest.mark.parametrize(
    ("membership", "files", "jobs"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"memory.max": f"{3 * 2**29}", "memory.stat": f"file 9\nanon {2**29}"}, 2),
        ("0::/", {"memory.max": "1", "memory.stat": "anon 5", "cpu.max": ""}, 1),
        (
            "3:cpu,cpuacct:/gone",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": f"{2**29}", "memory/memory.stat": "total_rss 0"},
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_the_jobs_fit_the_container(membership, files, jobs, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    assert resources.default_jobs() == jobs


def as_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=200), 2, rank)
    options = {**OPTIONS, "cache_dir": folder / str(rank), "group": dist.group.WORLD}
    specs = [SPEC, gp.GemmSpec(128, 1024, format="fp8_block", dtype=torch.float16)]
    # The caller's own collectives go on beside a warmup in the background.
    if rank:
        dist.barrier()
    handle = gp.start_warm_up(specs, **options)
    if not rank:
        dist.barrier()
    first = handle.wait()
    # The second rank starts afresh, with a cache that it cannot write.
    if rank:
        compiler._builds.clear()
    second = gp.warm_up(specs, **options | {"cache_dir": folder / ("store/x" if rank else "0")})
    counts = [[report.compiled, report.received, report.binaries] for report in (first, second)]
    errors, unit = [], gp.B12xWarmupUnit("mine", 1, lambda: 1 / (1 - rank))
    compiler._builds.clear()
    if rank:
        compiler._compile = lambda *_: [][0]
    fresh = gp.GemmSpec(128, 1024, format="fp8_channel"), gp.GemmSpec(128, 1024, format="nvfp4")
    for model, more in (
        (unit, {}),
        ("nothing" if rank else unit, {}),
        (unit, {"jobs": rank}),
        (fresh, {}),
    ):
        try:
            gp.warm_up(model, **options, **more)
        except (ValueError, gp.WarmupError) as error:
            errors.append(str(error))
    return counts, errors


def test_two_ranks_split_the_work_and_share_every_failure(tmp_path):
    ranks = [
        Start(as_rank, r, tmp_path, environment={"GLOWPLUG_B12X": "0", "GLOO_SOCKET_IFNAME": "lo"})
        for r in range(2)
    ]
    (counts, errors), (other_counts, other_errors) = (rank.result() for rank in ranks)
    assert (counts, other_counts) == ([[2, 3, 5], [0, 0, 5]], [[3, 2, 5], [0, 5, 5]])
    assert all(len(list((tmp_path / str(rank)).rglob("*.cubin"))) >= 5 for rank in range(2))
    causes = (
        "mine on rank 1: RuntimeError: ZeroDivision",
        "rank 1: 'nothing'",
        "jobs must",
        "IndexError",
    )
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 4
    assert "rank 0: jobs must" in other_errors[2]
    assert len(other_errors) == 4


def test_work_goes_to_ranks_that_have_it_or_want_it():
    offers = [{"a": [9, 0], "b": [5, 0], "c": [4, 0], "d": [7, 0]}] * 2 + [
        {"d": [7, 1], "e": [1, 0]}
    ]
    assert assign(offers) == {"a": 0, "b": 1, "c": 1, "d": 2, "e": 2}


def test_misses_become_a_profile_that_spares_the_next_start(tmp_path, monkeypatch):
    path, calls = tmp_path / "misses.toml", [[(1, 900)], [(40, 40), (1, 7)]]

    def start(sequences):
        monkeypatch.setattr(compiler, "_builds", {})
        target = gp.Target(f"start {time.monotonic()}", 120, 170, 101376)
        with gp.offline(target):
            block = Block(device="meta")
            if path.exists():
                gp.warm_up(path, dtype="float16", tp=2)
            late = gp.counters()["late_compiles"]
            with gp.freeze(on_miss="warn") as frozen:
                for each in sequences:
                    block(*block_inputs(each, "meta"))
        assert gp.counters()["late_compiles"] == late + len(frozen.misses)
        return len(frozen.misses), frozen.save_profile(path)

    assert (start([]), path.exists()) == ((0, 0), False)
    with pytest.warns(RuntimeWarning, match="late compile"):
        assert [start(calls[:1])[0] > 0, start(calls[1:])[0] > 0] == [True, True]
    assert start(calls) == (0, 3)
    assert read_model(path).limits == Limits(41, (), 2, 960)
    with gp.freeze() as frozen, pytest.raises(ValueError, match="is a model's profile"):
        frozen.save_profile(ROOT / "warmup" / "llama-3.1-8b.toml")


def test_a_dry_run_lists_what_a_warmup_builds(glowplug, tmp_path):
    flags = "warmup", "--target", "sm120", "--max-tokens", 1
    with triton_compiles() as events:
        plan = json.loads(glowplug(*flags, "--dry-run", "--json", "--cache-dir", tmp_path)[1])
        assert "scratch bytes" in glowplug(*flags, "--dry-run")[1]
    assert (events, list(tmp_path.iterdir()), plan["compiled"] + plan["cached"]) == ([], [], 0)
    done = json.loads(glowplug(*flags, "--json")[1])
    assert all(plan[key] == done[key] > 0 for key in ("units", "binaries", "scratch_bytes"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": ""}, "has no C compiler"),
        ({"CC": "/no/cc"}, "has no C compiler"),
        ({"CC": "false"}, "failed with status 1"),
    ],
)
def test_a_missing_c_compiler_is_named(variables, message, tmp_path, monkeypatch):
    from triton.runtime import build

    monkeypatch.delenv("CC", raising=False)
    for name, value in (variables | {"TRITON_CACHE_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    forget = getattr(getattr(build, "_find_compiler", None), "cache_clear", lambda: None)
    forget()
    with pytest.raises(RuntimeError, match=f"host code on the machine that serves.*{message}"):
        load_with_host_code(lambda: build.compile_module_from_src("int x;", "probe"))
    forget()


def test_a_later_freeze_is_not_about_the_background(gate):
    def compile_late():
        assert gate.wait(60)
        report_miss("a kernel", "warmup")

    handle = gp.start_warm_up(gp.B12xWarmupUnit("mine", 1, compile_late))
    with gp.freeze() as frozen:
        gate.set()
        handle.wait()
    assert frozen.misses == []
