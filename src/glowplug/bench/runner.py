"""Run suites within a time budget, the most telling cases first.

On a GPU the measuring is done in a worker process, so a case that breaks CUDA fails alone.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import torch

from glowplug.bench import generation, launch, machine
from glowplug.bench.cases import Case
from glowplug.bench.machine import Rig
from glowplug.bench.measurer import Measurer
from glowplug.bench.peers.vllm_source import package_version
from glowplug.bench.results import NOT_REACHED, Report, Result, reason
from glowplug.bench.suites import Suite
from glowplug.bench.timing import Budget
from glowplug.bench.workers import Worker, WorkerLost, start_worker
from glowplug.target import Target

NO_GPU = "it times kernels on an NVIDIA GPU, and torch finds none"

# A result, with its suite and its case (or the number of its start). A result comes again each
# time that it gains a peer.
Measured = tuple[Suite, object, Result]
# By suite name and case, and then by id.
Results = dict[tuple[str, object], dict[str, Result]]


@dataclass
class Runner:
    """`target` is the rig's or, with no rig, the one that the host suites compile for.

    on_result: is given each result once, before its peers are timed.
    on_progress: is called at each change, with a function that returns the report so far.
    """

    rig: Rig | None
    target: Target
    budget: Budget
    backend: str = "auto"
    vllm_package: Path | None = None
    on_result: Callable[[Result], None] = lambda result: None
    on_progress: Callable[[Callable[[], Report]], None] = lambda report_so_far: None

    def run(self, suites: Sequence[Suite]) -> Report:
        """Ctrl-C or an error ends the run as the budget does: with the results so far."""
        device = machine.describe_device(self.rig.target if self.rig else None)
        report = Report(self.target.name, device, machine.describe_host(), machine.versions())
        if self.vllm_package is not None:
            report.versions["vllm"] = package_version(self.vllm_package)
        done: Results = {}
        why = "the time budget ran out"
        try:
            with closing(self._start_worker()) as worker:
                for suite, item, result in self._measure(worker, suites, report):
                    result.suite = suite.name
                    results = done.setdefault((suite.name, item), {})
                    is_new = result.id not in results
                    results[result.id] = result
                    self.on_progress(lambda: self._fill(report, suites, done, "the run stopped"))
                    if is_new:
                        self.on_result(result)
        except KeyboardInterrupt:
            why = "the run was interrupted"
        except Exception as error:
            why = report.error = f"the run failed ({reason(error)})"
        return self._fill(report, suites, done, why)

    def obstacle(self, suite: Suite) -> str | None:
        """Return the reason that a suite cannot run on this machine at all, if there is one."""
        if suite.measure == "generate":
            return generation.why_not(on_gpu=self.rig is not None)
        return NO_GPU if suite.measure == "device" and self.rig is None else None

    def _start_worker(self) -> Worker:
        left = self.budget.left
        settings = {
            "target": asdict(self.target),
            "backend": self.backend,
            "vllm_package": None if self.vllm_package is None else str(self.vllm_package),
            "deadline": time.monotonic() + left if math.isfinite(left) else None,
        }
        device = torch.device("cpu") if self.rig is None else self.rig.device
        return start_worker(device, Measurer, settings)

    def _fill(self, header: Report, suites: Sequence[Suite], done: Results, why: str) -> Report:
        """Return `header` with the results and the goals. `why` explains any missing cases."""
        report = replace(header, results=[], skipped={}, goals=[])
        for suite in suites:
            cases = suite.cases or suite.generations
            items = cases or range(len(suite.starts))
            found = {item: list(done.get((suite.name, item), {}).values()) for item in items}
            report.results += [result for results in found.values() for result in results]
            if obstacle := self.obstacle(suite):
                report.skipped[suite.name] = obstacle
            elif missing := sum(not results for results in found.values()):
                report.skipped[suite.name] = f"{why} with {missing} of {len(found)} cases left"
            for goal in suite.goals:
                if goal.applies_to(self.target.name if self.rig else ""):
                    covered = [next(iter(found[c]), None) for c in cases if goal.covers(c)]
                    report.goals.append(goal.judge(covered) | {"not_run": covered.count(None)})
        return report

    def _measure(
        self, worker: Worker, suites: Sequence[Suite], report: Report
    ) -> Iterator[Measured]:
        runnable = [suite for suite in suites if not self.obstacle(suite)]
        launches = [(s, case) for s in runnable if s.measure == "launch" for case in s.cases]
        self._compile(worker, [case for _, case in launches])
        for suite, case in launches:
            yield from self._launches(worker, suite, case)
        yield from self._kernels(worker, [s for s in runnable if s.measure == "device"], report)
        for suite in runnable:
            for case in suite.cases if suite.measure == "reload" else ():
                blank = Result.of("reload", case)
                for result in self._ask(worker, blank, "reload", case=case.to_dict()):
                    yield suite, case, result
            for index, start in enumerate(suite.starts):
                blank = Result("warmup", start.label, "cold")
                for result in self._ask(worker, blank, "start", start=asdict(start)):
                    yield suite, index, result
        for suite in runnable:
            yield from self._generations(worker, suite)

    def _ask(
        self, worker: Worker, blank: Result, method: str, **arguments: Any
    ) -> Iterator[Result]:
        """Yield the results of a method of `Measurer`, unless the budget is spent.

        If the process is lost, the peer whose turn it was gets the blame, or else `blank` does.
        """
        if self.budget.spent:
            return
        latest = blank
        try:
            for fields in worker.stream(method, **arguments):
                latest = Result.from_fields(fields)
                yield latest
        except WorkerLost as loss:
            waiting = [name for name, peer in latest.peers.items() if peer == NOT_REACHED]
            if waiting:
                latest.peers[waiting[0]] = str(loss)
                yield latest
            else:
                blank.failure, blank.facts["variants"] = str(loss), loss.variants
                yield blank

    def _compile(self, worker: Worker, cases: Sequence[Case], max_tokens: int = 0) -> None:
        if self.rig is None or not cases or self.budget.spent:
            return
        max_tokens = max(max_tokens, *(case.tokens for case in cases))
        # This only saves time. A compiler that crashes does so again in the case that needs it.
        with suppress(WorkerLost):
            worker.call("compile", cases=[case.to_dict() for case in cases], max_tokens=max_tokens)

    def _launches(self, worker: Worker, suite: Suite, case: Case) -> Iterator[Measured]:
        for stubbed in (True, False) if self.rig is not None else (True,):
            blank = launch.blank_result(case, stubbed)
            for result in self._ask(worker, blank, "launch", case=case.to_dict(), stubbed=stubbed):
                yield suite, case, result

    def _kernels(
        self, worker: Worker, suites: Sequence[Suite], report: Report
    ) -> Iterator[Measured]:
        rounds = self._in_order(suites)
        if not any(rounds) or self.budget.spent:
            return
        ceilings = worker.call("ceilings")
        report.device = {**(report.device or {}), **ceilings}
        max_tokens = max(case.tokens for suite in suites for case in suite.cases)
        shared = {"ceilings": ceilings, "max_tokens": max_tokens}
        for queue in rounds:
            self._compile(worker, [case for _, case in queue], max_tokens)
            for suite, case in queue:
                blank = Result.of("device", case)
                for result in self._ask(worker, blank, "kernel", case=case.to_dict(), **shared):
                    yield suite, case, result

    def _in_order(self, suites: Sequence[Suite]) -> list[list[tuple[Suite, Case]]]:
        """Return the cases of goals, and then the others. Suites take turns, a layer at a time."""
        layers = (
            [[(suite, c) for c in cases] for _, cases in groupby(suite.cases, lambda c: c.spec)]
            for suite in suites
        )
        queue = [
            job for turn in zip_longest(*layers, fillvalue=[]) for jobs in turn for job in jobs
        ]

        def has_goal(suite: Suite, case: Case) -> bool:
            return any(g.applies_to(self.target.name) and g.covers(case) for g in suite.goals)

        with_goals = [job for job in queue if has_goal(*job)]
        return [with_goals, [job for job in queue if not has_goal(*job)]]

    def _generations(self, worker: Worker, suite: Suite) -> Iterator[Measured]:
        """The cases of one workload share their peers, which are timed after them."""
        for workload, cases in groupby(suite.generations, lambda case: case.workload):
            fields, results = asdict(workload), {}
            for case in cases:
                blank = generation.blank_result(case)
                for result in self._ask(
                    worker, blank, "generate", workload=fields, form=case.format
                ):
                    result.peers = dict.fromkeys(generation.PEERS, NOT_REACHED)
                    results[case] = result
                    yield suite, case, result
            if not any(result.timing for result in results.values()):
                continue
            for name in generation.EAGER, generation.COMPILED:
                peer = self._generation_peer(worker, name, fields)
                for case, result in results.items():
                    generation.add_peer(result, name, Result.peer_from_fields(peer))
                    yield suite, case, result

    def _generation_peer(self, worker: Worker, name: str, workload: dict[str, Any]) -> Any:
        if self.budget.spent:
            return "the time budget ran out"
        try:
            return worker.call("generation_peer", name=name, workload=workload)
        except WorkerLost as loss:
            return str(loss)
