"""Run suites within a time budget, the most telling cases first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import groupby, zip_longest
from pathlib import Path

import torch

from glowplug.bench import generation, launch, machine
from glowplug.bench.cases import Case
from glowplug.bench.kernels import KernelBench
from glowplug.bench.machine import Rig
from glowplug.bench.peers import all_peers, vllm
from glowplug.bench.peers.vllm_source import VllmSource, package_version
from glowplug.bench.reload import measure_reloads
from glowplug.bench.results import Report, Result, reason
from glowplug.bench.startup import measure_start
from glowplug.bench.suites import Suite
from glowplug.bench.timing import Budget
from glowplug.startup import warm_up
from glowplug.target import Target
from glowplug.warmup import WarmupError

NO_GPU = "it times kernels on an NVIDIA GPU, and torch finds none"


@dataclass
class Runner:
    """`target` is the rig's or, with no rig, the one that the host suites compile for."""

    rig: Rig | None
    target: Target
    budget: Budget
    backend: str = "auto"
    vllm_package: Path | None = None
    on_result: Callable[[Result], None] = lambda result: None

    def run(self, suites: Sequence[Suite]) -> Report:
        """Ctrl-C or an error ends the run as the budget does: with the results so far."""
        device = machine.describe_device(self.rig.target if self.rig else None)
        report = Report(self.target.name, device, machine.describe_host(), machine.versions())
        if self.vllm_package is not None:
            report.versions["vllm"] = package_version(self.vllm_package)
        done: dict[tuple[str, object], list[Result]] = {}
        why = "the time budget ran out"
        try:
            for suite, item, result in self._measure(suites, report):
                result.suite = suite.name
                done.setdefault((suite.name, item), []).append(result)
                self.on_result(result)
        except KeyboardInterrupt:
            why = "the run was interrupted"
        except Exception as error:
            why = report.error = f"the run failed ({reason(error)})"
        for suite in suites:
            cases = suite.cases or suite.generations
            items = cases or range(len(suite.starts))
            found = {item: done.get((suite.name, item), []) for item in items}
            report.results += [result for results in found.values() for result in results]
            if obstacle := self._obstacle(suite):
                report.skipped[suite.name] = obstacle
            elif missing := sum(not results for results in found.values()):
                report.skipped[suite.name] = f"{why} with {missing} of {len(found)} cases left"
            for goal in suite.goals:
                if goal.applies_to(self.target.name if self.rig else ""):
                    covered = (found[case] for case in cases if goal.covers(case))
                    report.goals.append(goal.judge(next(iter(some), None) for some in covered))
        return report

    def _obstacle(self, suite: Suite) -> str | None:
        if suite.measure == "generate":
            return generation.why_not(on_gpu=self.rig is not None)
        return NO_GPU if suite.measure == "device" and self.rig is None else None

    def _measure(
        self, suites: Sequence[Suite], report: Report
    ) -> Iterator[tuple[Suite, object, Result]]:
        for suite in suites:
            if suite.measure == "launch":
                yield from self._launches(suite)
        queue = self._in_order([suite for suite in suites if suite.measure == "device"])
        if self.rig is not None and queue and not self.budget.spent:
            yield from self._on_device(self.rig, queue, report)
        device = torch.device("cpu") if self.rig is None else self.rig.device
        for suite in suites:
            for case in suite.cases if suite.measure == "reload" else ():
                for result in (
                    () if self.budget.spent else measure_reloads(case, device, self.target)
                ):
                    yield suite, case, result
            for index, start in enumerate(suite.starts):
                setting = self.target, self.rig is not None, self.vllm_package, self.budget
                for result in () if self.budget.spent else measure_start(start, *setting):
                    yield suite, index, result
        for suite in suites:
            if suite.generations and not self._obstacle(suite):
                runs = suite.generations, device, self.backend, self.budget
                for run, result in generation.measure_generations(*runs):
                    yield suite, run, result

    def _in_order(self, suites: Sequence[Suite]) -> list[tuple[Suite, Case]]:
        """Put the cases of goals first. Suites take turns, a layer at a time."""
        layers = (
            [[(suite, c) for c in cases] for _, cases in groupby(suite.cases, lambda c: c.spec)]
            for suite in suites
        )
        queue = [
            job for turn in zip_longest(*layers, fillvalue=[]) for jobs in turn for job in jobs
        ]

        def has_goal(suite: Suite, case: Case) -> bool:
            return any(g.applies_to(self.target.name) and g.covers(case) for g in suite.goals)

        return sorted(queue, key=lambda job: not has_goal(*job))

    def _on_device(
        self, rig: Rig, queue: list[tuple[Suite, Case]], report: Report
    ) -> Iterator[tuple[Suite, Case, Result]]:
        ceilings = machine.measure_ceilings(rig)
        report.device = {**(report.device or {}), **asdict(ceilings)}
        # Only to compile in parallel. A case that cannot be built says why when its turn comes.
        with suppress(WarmupError, ValueError):
            specs = dict.fromkeys(case.spec for _, case in queue)
            warm_up(list(specs), max_tokens=max(c.tokens for _, c in queue), backend=self.backend)
        peers = all_peers(rig.target, self.vllm_package)
        bench = KernelBench(rig, ceilings, peers, self.backend, self.budget)
        for suite, case in queue:
            if not self.budget.spent:
                yield suite, case, bench.measure(case)

    def _launches(self, suite: Suite) -> Iterator[tuple[Suite, Case, Result]]:
        def peers() -> list:
            # Loaded afresh, since Triton would keep a stubbed kernel for the next caller.
            return vllm.peers(VllmSource(self.vllm_package, self.target))

        for case in suite.cases:
            if not self.budget.spent:
                yield suite, case, launch.measure_stubbed(case, self.target, peers())
            if self.rig is not None and not self.budget.spent:
                yield suite, case, launch.measure_real(case, self.rig.device, peers())
