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
from glowplug.bench.startup import measure_start
from glowplug.bench.suites import Start
from glowplug.bench.timing import Budget, Timing
from glowplug.ops import Spec
from glowplug.ops.limits import Limits
from glowplug.target import Target
from glowplug.warmup import WarmupError
from glowplug.warmup.api import warm_up

Json = dict[str, Any]


class Measurer:
    """Cases arrive as `Case.to_dict` gives them, and results leave as `asdict` does.

    deadline: the end of the budget on the monotonic clock, which all processes share.
    """

    def __init__(
        self, target: Json, backend: str, vllm_package: str | None, deadline: float | None
    ) -> None:
        self._rig = machine.find_rig()
        self._device = torch.device("cpu") if self._rig is None else self._rig.device
        self._target = Target(**target)
        self._backend = backend
        self._vllm = None if vllm_package is None else Path(vllm_package)
        self._budget = Budget(None if deadline is None else max(deadline - time.monotonic(), 1e-9))
        self._bench: KernelBench | None = None
        self._warmed: set[Spec] = set()

    def compile(self, cases: list[Json], max_tokens: int) -> None:
        assert self._rig is not None
        specs = [Case.from_dict(case).spec for case in cases]
        precompile(specs, self._rig.runtime, self._backend, Limits(max_tokens), progress=None)

    def ceilings(self) -> Json:
        assert self._rig is not None
        return asdict(machine.measure_ceilings(self._rig))

    def kernel(self, case: Json, ceilings: Json, max_tokens: int) -> Iterator[Json]:
        """Yield the result once our time is known, and again after each peer."""
        assert self._rig is not None
        if self._bench is None:
            peers, rates = all_peers(self._rig.target, self._vllm), machine.Ceilings(**ceilings)
            self._bench = KernelBench(self._rig, rates, peers, self._backend, self._budget)
        chosen = Case.from_dict(case)
        if chosen.spec not in self._warmed:
            self._warmed.add(chosen.spec)
            # A back end that fails its trial gives way to the next here, as it would in a server.
            with faults.running("the layer's warmup"), suppress(WarmupError, ValueError):
                warm_up([chosen.spec], max_tokens=max_tokens, backend=self._backend, progress=False)
        return map(asdict, self._bench.measure(chosen))

    def launch(self, case: Json, stubbed: bool) -> Json:
        # Loaded afresh, since Triton would keep a stubbed kernel for the next caller.
        peers = vllm.peers(VllmSource(self._vllm, self._target))
        if stubbed:
            return asdict(launch.measure_stubbed(Case.from_dict(case), self._target, peers))
        return asdict(launch.measure_real(Case.from_dict(case), self._device, peers))

    def reload(self, case: Json) -> Iterator[Json]:
        return map(asdict, measure_reloads(Case.from_dict(case), self._device, self._target))

    def start(self, start: Json) -> Iterator[Json]:
        on_gpu = self._rig is not None
        results = measure_start(Start(**start), self._target, on_gpu, self._vllm, self._budget)
        return map(asdict, results)

    def generate(self, workload: Json, form: str) -> Json:
        case = Generation(Workload(**workload), form)
        return asdict(generation.measure_generation(case, self._device, self._backend))

    def generation_peer(self, name: str, workload: Json) -> Json | str:
        peer = generation.time_peer(name, Workload(**workload), self._device, self._budget)
        return asdict(peer) if isinstance(peer, Timing) else peer
