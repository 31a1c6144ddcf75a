"""Send the cases of suites to a worker, the most telling first, until the time budget is spent.

The worker runs a `Measurer`, whose methods are named here by strings.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby, product, zip_longest
from typing import Any, NamedTuple

from glowplug._util.schema import convert
from glowplug.bench import generation, launch
from glowplug.bench.cases import Case, Generation, Workload
from glowplug.bench.results import NOT_REACHED, Result
from glowplug.bench.suites import Suite
from glowplug.bench.workers import Worker, WorkerLost
from glowplug.target import Target
from glowplug.tuning.timing import OUT_OF_TIME, Budget, Timing


class Measurement(NamedTuple):
    """A result, and what it belongs to. It is sent again each time that it gains a peer's time.

    case_key: one of `case_keys(suite)`.
    """

    suite: Suite
    case_key: Hashable
    result: Result


def case_keys(suite: Suite) -> Sequence[Hashable]:
    """Return a key for each case: the case itself or, in the warmup suite, its position."""
    return suite.cases or suite.generations or range(len(suite.warmups))


class _Job(NamedTuple):
    suite: Suite
    case: Case


class Dispatcher:
    """`on_ceilings` is given the fields of the card's `Ceilings`, before any kernel is timed."""

    def __init__(
        self,
        worker: Worker,
        budget: Budget,
        target: Target,
        *,
        on_gpu: bool,
        on_ceilings: Callable[[dict[str, Any]], None],
    ) -> None:
        self._worker = worker
        self._budget = budget
        self._target = target
        self._on_gpu = on_gpu
        self._on_ceilings = on_ceilings

    def measure(self, suites: Sequence[Suite]) -> Iterator[Measurement]:
        yield from self._launches([suite for suite in suites if suite.measure == "launch"])
        yield from self._kernels([suite for suite in suites if suite.measure == "device"])
        for suite in suites:
            if suite.measure == "reload":
                yield from self._reloads(suite)
            elif suite.measure == "warmup":
                yield from self._starts(suite)
        for suite in suites:
            for workload, cases in groupby(suite.generations, lambda case: case.workload):
                yield from self._generations(suite, workload, list(cases))

    def _launches(self, suites: Sequence[Suite]) -> Iterator[Measurement]:
        jobs = [_Job(suite, case) for suite in suites for case in suite.cases]
        self._precompile(jobs, max_tokens=_most_tokens(jobs))
        # Stubbed launches need no GPU.
        stubbing = (True, False) if self._on_gpu else (True,)
        for suite, case in jobs:
            for stubbed in stubbing:
                blank = launch.blank_result(case, stubbed)
                for result in self._request("launch", blank, case=case.to_dict(), stubbed=stubbed):
                    yield Measurement(suite, case, result)

    def _kernels(self, suites: Sequence[Suite]) -> Iterator[Measurement]:
        """Time the cases that count towards a goal, and then the others."""
        jobs = _interleave(suites)
        if not jobs or self._budget.spent:
            return
        ceilings = self._worker.call("ceilings")
        self._on_ceilings(ceilings)
        max_tokens = _most_tokens(jobs)
        with_goal = [job for job in jobs if self._has_goal(job)]
        without_goal = [job for job in jobs if not self._has_goal(job)]
        for batch in with_goal, without_goal:
            self._precompile(batch, max_tokens)
            for suite, case in batch:
                results = self._request(
                    "kernel",
                    Result.of("device", case),
                    case=case.to_dict(),
                    ceilings=ceilings,
                    max_tokens=max_tokens,
                )
                for result in results:
                    yield Measurement(suite, case, result)

    def _has_goal(self, job: _Job) -> bool:
        card = self._target.name
        return any(goal.applies_to(card) and goal.covers(job.case) for goal in job.suite.goals)

    def _reloads(self, suite: Suite) -> Iterator[Measurement]:
        for case in suite.cases:
            for result in self._request("reload", Result.of("reload", case), case=case.to_dict()):
                yield Measurement(suite, case, result)

    def _starts(self, suite: Suite) -> Iterator[Measurement]:
        for position, warmup in enumerate(suite.warmups):
            blank = Result("warmup", warmup.label, "cold")
            for result in self._request("warmup", blank, case=asdict(warmup)):
                yield Measurement(suite, position, result)

    def _generations(
        self, suite: Suite, workload: Workload, cases: Sequence[Generation]
    ) -> Iterator[Measurement]:
        """Time a workload in each format, and then once on each peer, for all formats to share.

        Each format's steps with and without dependent launch come last, since no goal needs them.
        """
        workload_fields = asdict(workload)
        results: dict[Generation, Result] = {}
        for case in cases:
            blank = generation.blank_result(case)
            arguments = {"workload": workload_fields, "format_name": case.format}
            for result in self._request("generate", blank, **arguments):
                result.peers = dict.fromkeys(generation.PEERS, NOT_REACHED)
                results[case] = result
                yield Measurement(suite, case, result)
        if all(result.timing is None for result in results.values()):
            return
        for name in generation.EAGER, generation.COMPILED:
            peer = self._time_generation_peer("generation_peer", name, workload=workload_fields)
            for case, result in results.items():
                generation.add_peer(result, name, peer)
                yield Measurement(suite, case, result)
        timed = {case: result for case, result in results.items() if result.timing is not None}
        for (case, result), name in product(timed.items(), generation.LAUNCH_MODES):
            peer = self._time_generation_peer(
                "generation_launch_mode", name, workload=workload_fields, format_name=case.format
            )
            generation.add_peer(result, name, peer)
            yield Measurement(suite, case, result)

    def _time_generation_peer(self, method: str, name: str, **arguments: Any) -> Timing | str:
        """Return a peer's timing, or the reason for none."""
        if self._budget.spent:
            return OUT_OF_TIME
        try:
            answer = self._worker.call(method, name=name, **arguments)
        except WorkerLost as loss:
            return str(loss)
        return answer if isinstance(answer, str) else convert("a peer's timing", answer, Timing)

    def _request(self, method: str, blank: Result, **arguments: Any) -> Iterator[Result]:
        """Yield the results of a method of `Measurer`, unless the budget is spent.

        If the worker process is lost while a peer is being timed, that peer is blamed, and our own
        time stands. If it is lost at any other point, `blank` is yielded as a failure.
        """
        if self._budget.spent:
            return
        latest = blank
        try:
            for fields in self._worker.stream(method, **arguments):
                latest = convert("a worker's result", fields, Result)
                yield latest
        except WorkerLost as loss:
            untimed_peers = [name for name, peer in latest.peers.items() if peer == NOT_REACHED]
            if untimed_peers:
                latest.peers[untimed_peers[0]] = str(loss)
                yield latest
            else:
                blank.failure = str(loss)
                blank.facts["variants"] = loss.variants
                yield blank

    def _precompile(self, jobs: Sequence[_Job], max_tokens: int) -> None:
        """Build the binaries of many cases in parallel, which is quicker than case by case."""
        if not self._on_gpu or not jobs or self._budget.spent:
            return
        cases = [job.case.to_dict() for job in jobs]
        # A compiler that crashes will do so again in the case that needs it, which reports that.
        with suppress(WorkerLost):
            self._worker.call("compile", cases=cases, max_tokens=max_tokens)


def _most_tokens(jobs: Sequence[_Job]) -> int:
    return max((job.case.tokens for job in jobs), default=0)


def _interleave(suites: Sequence[Suite]) -> list[_Job]:
    """Take a layer from each suite in turn, so that a short budget still reaches every suite."""
    layers_of_each_suite = [_jobs_by_layer(suite) for suite in suites]
    jobs: list[_Job] = []
    for layers in zip_longest(*layers_of_each_suite, fillvalue=[]):
        for layer_jobs in layers:
            jobs += layer_jobs
    return jobs


def _jobs_by_layer(suite: Suite) -> list[list[_Job]]:
    layers = []
    for _, cases in groupby(suite.cases, lambda case: case.spec):
        layers.append([_Job(suite, case) for case in cases])
    return layers
