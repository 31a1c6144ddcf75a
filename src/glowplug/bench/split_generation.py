"""The generate suite with `--tp`: decode speed and time to first token, on torchrun's ranks.

Every rank runs every case in its own process, with no worker. There are no peers: the figures to
compare with are those of another number of ranks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from glowplug.bench import generation, machine
from glowplug.bench.cases import Generation
from glowplug.bench.machine import BenchGpu
from glowplug.bench.random_checkpoint import random_checkpoint
from glowplug.bench.results import Report, Result, reason
from glowplug.bench.suites import Suite
from glowplug.models.shapes import Settings
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.ranks import RankGroup
from glowplug.parallel.thresholds import thresholds_of
from glowplug.tuning.timing import OUT_OF_TIME, US_PER_SECOND, Budget, Timing
from glowplug.warmup.freeze import freeze

FIRST_TOKEN = "first token"
_TIMED_RUNS = 3


@dataclass(kw_only=True)
class SplitRunner:
    """Runs generate suites on a model that is split over `ranks`, which all call `run`.

    local_rank: this rank's number on its machine.
    on_result: is given each result, once it is in the report.
    """

    ranks: RankGroup
    local_rank: int
    bench_gpu: BenchGpu
    budget: Budget
    backend: str
    expert_parallel: bool | None
    on_result: Callable[[Result], None]

    def run(self, suites: Sequence[Suite], report: Report) -> None:
        """Add the results to `report`. The run goes on after a case that fails on all ranks."""
        cases = [[case.layer, case.workload.size] for s in suites for case in s.generations]
        self.ranks.check_same({"cases": cases})
        # A report that is written meanwhile must not pass for a whole one.
        report.skipped = {suite.name: "the run stopped" for suite in suites}
        for suite in suites:
            num_left = len(suite.generations)
            for results in self._measure_suite(suite):
                num_left -= 1
                for result in results:
                    result.suite = suite.name
                    # Workloads that differ only in their own prompts have the same first tokens.
                    if all(result.id != other.id for other in report.results):
                        report.results.append(result)
                        self.on_result(result)
            del report.skipped[suite.name]
            if num_left:
                cases_left = f"{num_left} of {len(suite.generations)} cases left"
                report.skipped[suite.name] = f"{OUT_OF_TIME} with {cases_left}"

    def _measure_suite(self, suite: Suite) -> Iterator[list[Result]]:
        for workload, cases in groupby(suite.generations, lambda case: case.workload):
            if self._is_out_of_time():
                return
            with random_checkpoint(workload, self.ranks, self.local_rank) as folder:
                for case in cases:
                    if self._is_out_of_time():
                        return
                    yield self._measure_case(case, folder)

    def _is_out_of_time(self) -> bool:
        return any(self.ranks.gather(self.budget.spent))

    def _measure_case(self, case: Generation, folder: Path) -> list[Result]:
        """Return the result for decoding, and unless that has failed, those for first tokens."""
        decoding = self._blank_result("generate", case, case.workload.size)
        results = [decoding]
        try:
            with self.ranks.reporting():
                results += self._load_and_time(decoding, case, folder)
        except Exception as error:
            decoding.timing, decoding.failure = None, reason(error)
        generation.free_memory()
        # If only some ranks have failed, this raises `RankError` on all.
        all_counts = self.ranks.gather([each.facts.get("late_compiles", 0) for each in results])
        for result, counts in zip(results, zip(*all_counts, strict=True), strict=True):
            result.facts["late_compiles"] = sum(counts)
        return results

    def _blank_result(self, measure: str, case: Generation, size: str) -> Result:
        size = f"{size}, tp {self.ranks.size}"
        if self.expert_parallel is not None:
            size += ", whole experts" if self.expert_parallel else ", sliced experts"
        facts = case.facts | {"ranks": self.ranks.size, "expert_parallel": self.expert_parallel}
        return Result(measure, case.layer, size, facts=facts)

    def _load_and_time(self, decoding: Result, case: Generation, folder: Path) -> list[Result]:
        from glowplug import hf

        bandwidth = machine.measure_bandwidth(self.bench_gpu)
        model = hf.load(
            folder,
            quantize=case.format,
            device=self.bench_gpu.device,
            backend=self.backend,
            group=self.ranks.group,
            expert_parallel=self.expert_parallel,
        )
        generation.warm_up_for(
            model,
            case.workload,
            longest_prompt=max(case.workload.prompt_tokens, *case.first_token_prompts),
            progress=None if self.ranks.rank == 0 else False,
        )
        # All ranks must draw the same prompts.
        torch.manual_seed(0)
        generation.check_and_time(decoding, model, case.workload)
        settings = Settings(
            quantize=case.format, tp=self.ranks.size, expert_parallel=self.expert_parallel
        )
        generation.add_bandwidth_share(decoding, case, settings, bandwidth)
        return [self._time_first_token(model, case, tokens) for tokens in case.first_token_prompts]

    def _time_first_token(self, model: Any, case: Generation, prompt_tokens: int) -> Result:
        batch = case.workload.batch

        def run_once() -> float:
            start = time.perf_counter()
            ids = generation.generate(model, batch=batch, prompt_tokens=prompt_tokens, new_tokens=1)
            ids.cpu()
            return US_PER_SECOND * (time.perf_counter() - start)

        result = self._blank_result(FIRST_TOKEN, case, f"batch {batch}, {prompt_tokens}+1")
        with freeze(on_miss="warn") as frozen:
            run_once()
            result.timing = Timing.of([run_once() for _ in range(_TIMED_RUNS)])
        exchange = exchange_of(model)
        thresholds = None if exchange is None else asdict(thresholds_of(exchange, model.device))
        result.facts |= {
            "prompt_tokens": prompt_tokens,
            "new_tokens": 1,
            "tokens_per_second": generation.tokens_per_second(result.timing, batch * prompt_tokens),
            "late_compiles": len(frozen.misses),
            "thresholds": thresholds,
        }
        return result
