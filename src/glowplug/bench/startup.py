"""Start-up time, in new processes: from an empty cache, and again from the filled one."""

import copy
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from glowplug.bench.cases import sample_cases
from glowplug.bench.peers import vllm
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.peers.vllm_source import NOT_FOUND, VllmSource
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.results import Result, reason
from glowplug.bench.suites import Start
from glowplug.bench.timing import Budget, Timing
from glowplug.jit.stub import stubbed_launches
from glowplug.models import read_model
from glowplug.ops import GemmSpec
from glowplug.target import Target
from glowplug.warmup.api import warm_up

_CACHED_RUNS = 3
# The clock starts once torch is imported, which a server pays for in any case.
_OURS = """
import json, sys, time, torch
start = time.perf_counter()
import glowplug, glowplug.backends.triton, triton.compiler
imports = time.perf_counter() - start
from glowplug.bench.startup import time_warm_up
print(json.dumps(time_warm_up(imports, **json.loads(sys.argv[1]))))
"""
_THEIRS = f"import sys, {__name__} as this; this.compile_vllm(sys.argv[1])"
# Every count at which vLLM changes a tile or Triton specialises, up to the default max_tokens.
_VLLM_TOKENS = (*range(1, 18), 32, 33, 64, 65, 96, 97, 128, 129, 512, 513, 1024, 1025, 8192)


def run_child(
    program: str, request: dict[str, Any], budget: Budget, cache: str | None = None
) -> dict[str, Any]:
    """Return the JSON on the last line of a new process, which is killed when the budget ends."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if cache is not None:
        variables |= {
            "GLOWPLUG_CACHE_DIR": cache,
            "TRITON_CACHE_DIR": os.path.join(cache, "triton"),
        }
    done = subprocess.run(
        [sys.executable, "-P", "-c", program, json.dumps(request)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=min(max(budget.left, 0), 3600),
    )
    if done.returncode:
        raise Unavailable((done.stderr.strip() or f"status {done.returncode}").splitlines()[-1])
    return json.loads(done.stdout.splitlines()[-1])


def time_warm_up(imports: float, target: str | None, **fields: Any) -> dict[str, Any]:
    """Return a warmup's report, whose seconds count the `imports`. Run in a process of its own."""
    start = Start(**fields)
    model: Any = start.model
    if start.copies:
        model, operands = nn.ModuleList(), Operands(torch.device("meta"))
        for group in read_model(start.model, **start.settings).layers:
            layer = make_problem(sample_cases(group.spec, [1])[0], operands).layer("auto")
            model.extend(copy.copy(layer) for _ in range(group.count * start.copies))
    sizes = range(8, 8 * (start.capture_sizes or 0) + 1, 8)
    began = time.perf_counter()
    report = warm_up(
        model, target=target, jobs=start.jobs, cudagraph_capture_sizes=sizes or None,
        **({} if start.copies else start.settings),
    )  # fmt: skip
    seconds = time.perf_counter() - began
    return report.to_dict() | {"seconds": imports + seconds, "warm_up_seconds": seconds}


def measure_start(
    start: Start, target: Target, on_gpu: bool, vllm_package: Path | None, budget: Budget
) -> Iterator[Result]:
    """Yield the cold result and the cached one, or nothing if the budget runs out first."""
    request = {"target": None if on_gpu else target.name, **asdict(start)}
    cold, cached = (Result("warmup", start.label, size) for size in ("cold", "cached"))
    runs: dict[str, list[dict[str, Any]]] = {"cold": [], "cached": []}
    try:
        for repeat in range(start.repeats):
            with TemporaryDirectory(prefix="glowplug-") as cache:
                runs["cold"].append(run_child(_OURS, request, budget, cache))
                for _ in range(0 if repeat else _CACHED_RUNS):
                    runs["cached"].append(run_child(_OURS, request, budget, cache))
    except subprocess.TimeoutExpired:
        pass
    except Unavailable as error:
        cold.failure = reason(error)
        yield cold
        return
    for result in cold, cached:
        if reports := runs[result.size]:
            result.timing = Timing.of([1e6 * report["seconds"] for report in reports])
            result.facts = {key: reports[0][key] for key in ("binaries", "compiled", "cached")}
            result.facts["warm_up_seconds"] = median(r["warm_up_seconds"] for r in reports)
            if result is cold and not start.variations:
                _add_vllm(cold, start, target, vllm_package, budget)
            yield result


def _add_vllm(
    cold: Result, start: Start, target: Target, package: Path | None, budget: Budget
) -> None:
    request = {**asdict(start), "target": asdict(target), "package": str(package)}
    try:
        if package is None:
            raise Unavailable(NOT_FOUND)
        with TemporaryDirectory(prefix="glowplug-") as cache:
            theirs = run_child(_THEIRS, request, budget, cache)
        cold.peers[vllm.NAME] = Timing.of([1e6 * theirs["seconds"]])
        cold.notes[vllm.NAME] = f"compile time alone, of {theirs['binaries']} binaries"
    except subprocess.TimeoutExpired:
        cold.peers[vllm.NAME] = "the time budget ran out"
    except Unavailable as error:
        cold.peers[vllm.NAME] = reason(error)


def compile_vllm(request_json: str) -> None:
    """Print what vLLM compiles to serve a model at any token count. Run in a process of its own."""
    from triton import knobs

    request, times_us = json.loads(request_json), []
    target, operands = Target(**request["target"]), Operands(torch.device("meta"))
    peers = {peer.op: peer for peer in vllm.peers(VllmSource(Path(request["package"]), target))}
    model = read_model(request["model"], **{**request["settings"], "fuse_projections": True})
    knobs.compilation.listener = lambda times, **_: times_us.append(times.total)
    with stubbed_launches(target), warnings.catch_warnings(action="ignore"):
        for spec in (group.spec for group in model.layers):
            if isinstance(spec, GemmSpec) and spec.format == "bf16":
                continue
            for case in sample_cases(spec, _VLLM_TOKENS):
                try:
                    peers[spec.op].prepare(make_problem(case, operands)).run()
                except Unavailable as error:
                    sys.exit(str(error))
    print(json.dumps({"binaries": len(times_us), "seconds": sum(times_us) / 1e6}))
