"""The time of a warmup in a new process: from an empty cache, and again from the filled one."""

import copy
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from glowplug.bench.cases import sample_cases
from glowplug.bench.fresh_process import run_child
from glowplug.bench.peers import vllm
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.peers.vllm_source import NOT_FOUND, VllmSource
from glowplug.bench.problems import Operands, make_problem
from glowplug.bench.results import Result, reason
from glowplug.bench.suites import WarmupCase
from glowplug.jit.stub import stubbed_launches
from glowplug.models import read_model
from glowplug.target import Target
from glowplug.tuning.timing import OUT_OF_TIME, US_PER_SECOND, Budget, Timing
from glowplug.warmup.api import warm_up

Json = dict[str, Any]

_CACHED_RUNS = 3
# The capture sizes are the first multiples of this.
_CAPTURE_SIZE_STEP = 8
# The clock starts once torch is imported, which a server pays for in any case.
_OUR_PROGRAM = f"""
import json, sys, time, torch
start = time.perf_counter()
import glowplug, glowplug.backends.triton, triton.compiler
import_seconds = time.perf_counter() - start
from {__name__} import time_warm_up
print(json.dumps(time_warm_up(import_seconds, **json.loads(sys.argv[1]))))
"""
_VLLM_PROGRAM = f"""
import json, sys
from {__name__} import time_vllm_compiles
print(json.dumps(time_vllm_compiles(**json.loads(sys.argv[1]))))
"""
# Every count at which vLLM changes a tile or Triton specialises, up to the default max_tokens.
_VLLM_TOKENS = (*range(1, 18), 32, 33, 64, 65, 96, 97, 128, 129, 512, 513, 1024, 1025, 8192)


def measure_warmup(
    case: WarmupCase, target: Target, on_gpu: bool, vllm_package: Path | None, budget: Budget
) -> Iterator[Result]:
    """Yield the cold result and the cached one, or fewer if the budget runs out first."""
    try:
        cold_reports, cached_reports = _run_warmups(case, None if on_gpu else target.name, budget)
    except Unavailable as error:
        yield Result("warmup", case.label, "cold", failure=reason(error))
        return
    if cold_reports:
        cold = _summarize(case, "cold", cold_reports)
        if not case.variations:
            _add_vllm(cold, case, target, vllm_package, budget)
        yield cold
    if cached_reports:
        yield _summarize(case, "cached", cached_reports)


def _run_warmups(
    case: WarmupCase, target: str | None, budget: Budget
) -> tuple[list[Json], list[Json]]:
    """Return the reports of the cold runs and of the cached ones that ended within the budget."""
    request = {"case_fields": asdict(case), "target": target}
    cold_reports: list[Json] = []
    cached_reports: list[Json] = []
    with suppress(subprocess.TimeoutExpired):
        for repeat in range(case.repeats):
            with TemporaryDirectory(prefix="glowplug-") as cache:
                cold_reports.append(run_child(_OUR_PROGRAM, request, budget, cache))
                if repeat == 0:
                    for _ in range(_CACHED_RUNS):
                        cached_reports.append(run_child(_OUR_PROGRAM, request, budget, cache))
    return cold_reports, cached_reports


def _summarize(case: WarmupCase, size: str, reports: list[Json]) -> Result:
    facts = {
        "binaries": reports[0]["binaries"],
        "compiled": reports[0]["compiled"],
        "cached": reports[0]["cached"],
        "warm_up_seconds": median(report["warm_up_seconds"] for report in reports),
    }
    timing = Timing.of([US_PER_SECOND * report["seconds"] for report in reports])
    return Result("warmup", case.label, size, timing=timing, facts=facts)


def _add_vllm(
    cold: Result, case: WarmupCase, target: Target, package: Path | None, budget: Budget
) -> None:
    """Give `cold` the time that vLLM compiles for, or the reason that there is none."""
    if package is None:
        cold.peers[vllm.NAME] = NOT_FOUND
        return
    request = {"case_fields": asdict(case), "target": asdict(target), "package": str(package)}
    try:
        with TemporaryDirectory(prefix="glowplug-") as cache:
            report = run_child(_VLLM_PROGRAM, request, budget, cache)
    except subprocess.TimeoutExpired:
        cold.peers[vllm.NAME] = OUT_OF_TIME
    except Unavailable as error:
        cold.peers[vllm.NAME] = reason(error)
    else:
        cold.peers[vllm.NAME] = Timing.of([US_PER_SECOND * report["seconds"]])
        cold.notes[vllm.NAME] = f"compile time alone, of {report['binaries']} binaries"


# The rest runs in the new processes.


def time_warm_up(import_seconds: float, case_fields: Json, target: str | None) -> Json:
    """Warm up, and return the report. Its "seconds" include the imports."""
    case = WarmupCase(**case_fields)
    model: str | nn.Module = case.model
    settings = case.settings
    if case.copies is not None:
        # Real layers have their settings built in.
        model, settings = _meta_layers(case, case.copies), {}
    capture_sizes = None
    if case.capture_sizes is not None:
        capture_sizes = [_CAPTURE_SIZE_STEP * (i + 1) for i in range(case.capture_sizes)]
    began = time.perf_counter()
    report = warm_up(
        model, target=target, jobs=case.jobs, cudagraph_capture_sizes=capture_sizes, **settings
    )
    seconds = time.perf_counter() - began
    return report.to_dict() | {"seconds": import_seconds + seconds, "warm_up_seconds": seconds}


def _meta_layers(case: WarmupCase, copies: int) -> nn.ModuleList:
    """Return `copies` layers on the meta device for each layer of the model."""
    layers, operands = nn.ModuleList(), Operands(torch.device("meta"))
    for group in read_model(case.model, **case.settings).layers:
        (one_token,) = sample_cases(group.spec, token_counts=[1])
        layer = make_problem(one_token, operands).layer("auto")
        layers.extend(copy.copy(layer) for _ in range(group.count * copies))
    return layers


def time_vllm_compiles(case_fields: Json, target: Json, package: str) -> Json:
    """Return how many `binaries` vLLM compiles to serve any token count, in how many `seconds`."""
    from triton import knobs

    case, gpu = WarmupCase(**case_fields), Target(**target)
    source = VllmSource(Path(package), gpu)
    operands = Operands(torch.device("meta"))
    model = read_model(case.model, **{**case.settings, "fuse_projections": True})
    compile_times_us: list[float] = []
    knobs.compilation.listener = lambda times, **_: compile_times_us.append(times.total)
    with stubbed_launches(gpu), warnings.catch_warnings(action="ignore"):
        for group in model.layers:
            if vllm.leaves_to_cublas(group.spec):
                continue
            try:
                peer = vllm.peer_for(source, group.spec.op)
                for call_case in sample_cases(group.spec, _VLLM_TOKENS):
                    peer.prepare(make_problem(call_case, operands)).run()
            except Unavailable as error:
                sys.exit(str(error))
    return {"binaries": len(compile_times_us), "seconds": sum(compile_times_us) / US_PER_SECOND}
