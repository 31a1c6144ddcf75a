"""Run benchmark suites within a time budget, and gather their results in a report.

On a GPU the measuring is done in a worker process, so a case that breaks CUDA fails alone.
`dispatch.py` decides the order of the cases.
"""

import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from glowplug.bench import generation, machine
from glowplug.bench.cases import Case, Generation
from glowplug.bench.dispatch import Dispatcher, Measurement, case_keys
from glowplug.bench.goals import Goal
from glowplug.bench.machine import BenchGpu
from glowplug.bench.measurer import Measurer
from glowplug.bench.peers.vllm_source import package_version
from glowplug.bench.result_file import ResultFile
from glowplug.bench.results import Report, Result, reason
from glowplug.bench.suites import Suite
from glowplug.bench.workers import Worker, start_worker
from glowplug.target import Target
from glowplug.tuning.timing import OUT_OF_TIME, Budget

logger = logging.getLogger(__name__)

NO_GPU = "it times kernels on an NVIDIA GPU, and torch finds none"


@dataclass
class _Progress:
    """What a run has measured so far. `header` is its report without any results."""

    header: Report
    suites: Sequence[Suite]
    # By the suite's name and the case's key, and then by id: a case can have several results.
    _results: dict[tuple[str, Hashable], dict[str, Result]] = field(default_factory=dict)

    def add(self, measurement: Measurement) -> bool:
        """Keep a result in place of any earlier form of it. Return whether it is the first."""
        suite, case_key, result = measurement
        result.suite = suite.name
        results_by_id = self._results.setdefault((suite.name, case_key), {})
        is_new = result.id not in results_by_id
        results_by_id[result.id] = result
        return is_new

    def results_of(self, suite: Suite, case_key: Hashable) -> list[Result]:
        return list(self._results.get((suite.name, case_key), {}).values())

    def judge(self, suite: Suite, goal: Goal) -> dict[str, Any]:
        """Return a goal's verdict, with the number of its cases that were not run."""
        cases: Sequence[Case | Generation] = suite.cases or suite.generations
        first_results: list[Result | None] = []
        for case in cases:
            if goal.covers(case):
                results = self.results_of(suite, case)
                first_results.append(results[0] if results else None)
        return {**goal.judge(first_results), "not_run": first_results.count(None)}


def empty_report(bench_gpu: BenchGpu | None, target: Target, vllm_package: Path | None) -> Report:
    """Return a report that describes the machine, and has no results yet."""
    versions = machine.versions()
    if vllm_package is not None:
        versions["vllm"] = package_version(vllm_package)
    return Report(
        target=target.name,
        device=machine.describe_device(None if bench_gpu is None else bench_gpu.target),
        host=machine.describe_host(),
        versions=versions,
    )


@dataclass(kw_only=True)
class Runner:
    """Runs suites on `bench_gpu`, which is None on a machine without a GPU.

    target: that GPU or, with none, the one that the host's suites compile for.
    result_file: is rewritten as results arrive.
    on_result: is given each result once, before its peers are timed.
    """

    bench_gpu: BenchGpu | None
    target: Target
    budget: Budget
    backend: str
    vllm_package: Path | None
    result_file: ResultFile
    on_result: Callable[[Result], None]

    def run(self, suites: Sequence[Suite]) -> Report:
        """Ctrl-C or an error ends the run as the budget does: with the results so far."""
        progress = _Progress(empty_report(self.bench_gpu, self.target, self.vllm_package), suites)
        why_incomplete = OUT_OF_TIME
        try:
            with closing(self._start_worker()) as worker:
                self._measure(worker, progress)
        except KeyboardInterrupt:
            why_incomplete = "the run was interrupted"
        except Exception as error:
            logger.debug("The benchmark run failed", exc_info=True)
            why_incomplete = f"the run failed ({reason(error)})"
            progress.header.error = why_incomplete
        return self._report(progress, why_incomplete)

    def why_impossible(self, suite: Suite) -> str | None:
        """Return the reason that a suite cannot run on this machine at all, if there is one."""
        if suite.measure == "generate":
            return generation.why_cannot_run(on_gpu=self.bench_gpu is not None)
        if suite.measure == "device" and self.bench_gpu is None:
            return NO_GPU
        return None

    def _start_worker(self) -> Worker:
        seconds_left = self.budget.left
        settings = {
            "target": asdict(self.target),
            "backend": self.backend,
            "vllm_package": None if self.vllm_package is None else str(self.vllm_package),
            "deadline": time.monotonic() + seconds_left if math.isfinite(seconds_left) else None,
        }
        device = torch.device("cpu") if self.bench_gpu is None else self.bench_gpu.device
        return start_worker(device, Measurer, settings)

    def _measure(self, worker: Worker, progress: _Progress) -> None:
        def report_so_far() -> dict[str, Any]:
            return self._report(progress, why_incomplete="the run stopped").to_dict()

        def note_ceilings(ceilings: dict[str, Any]) -> None:
            assert progress.header.device is not None
            progress.header.device.update(ceilings)

        dispatcher = Dispatcher(
            worker,
            self.budget,
            self.target,
            on_gpu=self.bench_gpu is not None,
            on_ceilings=note_ceilings,
        )
        runnable = [suite for suite in progress.suites if self.why_impossible(suite) is None]
        for measurement in dispatcher.measure(runnable):
            is_new = progress.add(measurement)
            self.result_file.update(report_so_far)
            if is_new:
                self.on_result(measurement.result)

    def _report(self, progress: _Progress, why_incomplete: str) -> Report:
        """Return the results in the suites' own order. `why_incomplete` explains missing cases."""
        report = replace(progress.header, results=[], skipped={}, goals=[])
        card = "" if self.bench_gpu is None else self.target.name
        for suite in progress.suites:
            keys = case_keys(suite)
            missing = 0
            for key in keys:
                results = progress.results_of(suite, key)
                report.results += results
                if not results:
                    missing += 1

            why_impossible = self.why_impossible(suite)
            if why_impossible is not None:
                report.skipped[suite.name] = why_impossible
            elif missing:
                cases_left = f"{missing} of {len(keys)} cases left"
                report.skipped[suite.name] = f"{why_incomplete} with {cases_left}"

            for goal in suite.goals:
                if goal.applies_to(card):
                    report.goals.append(progress.judge(suite, goal))
        return report
