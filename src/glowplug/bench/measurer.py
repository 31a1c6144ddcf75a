"""The benchmark's work on the device, one case a call. `runner.py` calls it through a worker."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from glowplug.bench import faults, generation, launch, machine
from glowplug.bench.cases import Case, Generation, Workload
from glowplug.bench.kernels import KernelBench
from glowplug.bench.peers import all_peers, vllm
from glowplug.bench.peers.vllm_source import VllmSource
from glowplug.bench.precompile import precompile
from glowplug.bench.reload import measure_reloads
from glowplug.bench.suites import WarmupCase
from glowplug.bench.warmup_time import measure_warmup
from glowplug.ops import Spec
from glowplug.ops.limits import Limits
from glowplug.target import Target
from glowplug.tuning.timing import Budget, Timing
from glowplug.warmup import WarmupError
from glowplug.warmup.api import warm_up

Json = dict[str, Any]
# A budget must be positive, so one whose deadline has passed gets this.
_SPENT_BUDGET_SECONDS = 1e-9


def _budget_until(deadline: float | None) -> Budget:
    if deadline is None:
        return Budget(None)
    return Budget(max(deadline - time.monotonic(), _SPENT_BUDGET_SECONDS))


class Measurer:
    """Has a method for each kind of measurement. All of them take and return JSON values.

    Cases arrive as `Case.to_dict` gives them, and results leave as `dataclasses.asdict` does.

    Args:
        target: The fields of the `Target` that measurements without a GPU compile for.
        backend: The back end of our layers, or "auto".
        vllm_package: The folder of vLLM's package, if there is one.
        deadline: The end of the budget on the monotonic clock, which all processes share.
    """

    def __init__(
        self, target: Json, backend: str, vllm_package: str | None, deadline: float | None
    ) -> None:
        self._bench_gpu = machine.find_bench_gpu()
        self._device = torch.device("cpu") if self._bench_gpu is None else self._bench_gpu.device
        self._target = Target(**target)
        self._backend = backend
        self._vllm_package = None if vllm_package is None else Path(vllm_package)
        self._budget = _budget_until(deadline)
        self._kernel_bench: KernelBench | None = None
        self._warmed: set[Spec] = set()

    def compile(self, cases: list[Json], max_tokens: int) -> None:
        """Build the binaries of all the cases in parallel."""
        assert self._bench_gpu is not None
        specs = [Case.from_dict(case).spec for case in cases]
        precompile(specs, self._bench_gpu.runtime, self._backend, Limits(max_tokens), progress=None)

    def ceilings(self) -> Json:
        """Measure the GPU's bandwidth and matmul rates."""
        assert self._bench_gpu is not None
        return asdict(machine.measure_ceilings(self._bench_gpu))

    def kernel(self, case: Json, ceilings: Json, max_tokens: int) -> Iterator[Json]:
        """Measure device time. Yield the result once ours is known, and again after each peer."""
        assert self._bench_gpu is not None
        if self._kernel_bench is None:
            self._kernel_bench = KernelBench(
                bench_gpu=self._bench_gpu,
                ceilings=machine.Ceilings(**ceilings),
                peers=all_peers(self._bench_gpu.target, self._vllm_package),
                backend=self._backend,
                budget=self._budget,
            )
        parsed_case = Case.from_dict(case)
        self._warm_up_once(parsed_case.spec, max_tokens)
        return map(asdict, self._kernel_bench.measure(parsed_case))

    def _warm_up_once(self, spec: Spec, max_tokens: int) -> None:
        """A back end that fails its check at warmup gives way to the next, as in a server."""
        if spec in self._warmed:
            return
        self._warmed.add(spec)
        # What fails in the warmup fails again in the case, which reports it.
        with faults.running("the layer's warmup"), suppress(WarmupError, ValueError):
            warm_up([spec], max_tokens=max_tokens, backend=self._backend, progress=False)

    def launch(self, case: Json, stubbed: bool) -> Json:
        """Measure the host time of a call, with Triton's launcher stubbed or real."""
        # Loaded afresh, since Triton would keep a stubbed kernel for the next caller.
        peers = vllm.peers(VllmSource(self._vllm_package, self._target))
        if stubbed:
            return asdict(launch.measure_stubbed(Case.from_dict(case), self._target, peers))
        return asdict(launch.measure_real(Case.from_dict(case), self._device, peers))

    def reload(self, case: Json) -> Iterator[Json]:
        """Measure reloads of a model's weights."""
        return map(asdict, measure_reloads(Case.from_dict(case), self._device, self._target))

    def warmup(self, case: Json) -> Iterator[Json]:
        """Measure a warmup, cold and cached."""
        results = measure_warmup(
            WarmupCase(**case),
            target=self._target,
            on_gpu=self._bench_gpu is not None,
            vllm_package=self._vllm_package,
            budget=self._budget,
        )
        return map(asdict, results)

    def generate(self, workload: Json, format_name: str) -> Json:
        """Measure the decode steps of a model whose weights have this format."""
        assert self._bench_gpu is not None
        case = Generation(Workload(**workload), format=format_name)
        bandwidth = machine.measure_bandwidth(self._bench_gpu)
        return asdict(generation.measure_generation(case, self._device, self._backend, bandwidth))

    def generation_launch_mode(self, name: str, workload: Json, format_name: str) -> Json | str:
        """Return the step time with dependent launch on or off, or why there is none."""
        case = Generation(Workload(**workload), format=format_name)
        peer = generation.time_launch_mode(name, case, self._device, self._backend)
        return asdict(peer) if isinstance(peer, Timing) else peer

    def generation_peer(self, name: str, workload: Json) -> Json | str:
        """Return the step time of stock transformers, or the reason that there is none."""
        peer = generation.time_peer(name, Workload(**workload), self._device, self._budget)
        return asdict(peer) if isinstance(peer, Timing) else peer
