"""The device time of one case: ours and each peer's, each checked before it is timed."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from glowplug.backends.base import Route
from glowplug.backends.choices import TRITON, VENDOR
from glowplug.bench import faults
from glowplug.bench.cases import Case
from glowplug.bench.machine import BenchGpu, Ceilings
from glowplug.bench.observed import ObservedCall
from glowplug.bench.peers.base import Call, Peer, Unavailable, need_plain_op, peers_of_op
from glowplug.bench.problems import Operands, Problem, make_problem
from glowplug.bench.results import NOT_REACHED, OWN_KERNEL, Result, reason
from glowplug.bench.watcher import watching
from glowplug.layers.base import Layer
from glowplug.tuning.answers import why_wrong
from glowplug.tuning.timing import OUT_OF_TIME, US_PER_SECOND, Budget, Timing


def our_call(problem: Problem, layer: Layer) -> Call:
    """Return the call of one of our layers on the problem's inputs."""
    return Call(
        run=partial(layer, *problem.inputs),
        quantized=layer.selection.route_for(problem.case.tokens).activations == "quantized",
        tolerance=layer.selection.plan.tolerance,
    )


def check_answer(problem: Problem, call: Call, failure: str = "wrong answer") -> float:
    """Run the call and return its relative error, or raise `Unavailable` if that is too large."""
    output = call.finish(call.run())
    error = problem.error(output, call.quantized)
    allowed = call.tolerance or problem.tolerance(call.quantized)
    if how_far_off := why_wrong(error, allowed):
        raise Unavailable(f"{failure}: {how_far_off}")
    return error


def _our_triton_call(problem: Problem) -> Call:
    call = our_call(problem, problem.layer(TRITON))
    return replace(call, note="goals count this time where the layer takes the vendor route")


def run_peer(
    peer: Peer, problem: Problem, result: Result, use: Callable[[str, Call], None]
) -> None:
    """Hand `use` the peer's name and call. If either step fails, `result` gets the reason."""
    try:
        with faults.running(peer.name), warnings.catch_warnings(action="ignore"):
            need_plain_op(problem)
            call = peer.prepare(problem)
            use(peer.name, call)
    except Exception as error:
        result.peers[peer.name] = reason(error)
        return
    if call.note:
        result.notes[peer.name] = call.note


class KernelBench:
    """Measures the cases of the suites whose `measure` is "device"."""

    def __init__(
        self,
        bench_gpu: BenchGpu,
        ceilings: Ceilings,
        peers: list[Peer],
        backend: str,
        budget: Budget,
    ) -> None:
        self._bench_gpu = bench_gpu
        self._ceilings = ceilings
        self._peers = peers
        self._backend = backend
        self._budget = budget
        self._operands = Operands(bench_gpu.device)

    def measure(self, case: Case) -> Iterator[Result]:
        """Yield the result once our own time is known, and again after each peer."""
        result = Result.of("device", case)
        try:
            problem = make_problem(case, self._operands)
            self._time_our_layer(problem, result)
        except Exception as error:
            result.failure = reason(error)
            yield result
            return
        peers = peers_of_op(self._peers, case.spec.op)
        if result.facts["kernel"] == VENDOR:
            peers = [Peer(OWN_KERNEL, case.spec.op, _our_triton_call), *peers]
        result.peers = {peer.name: NOT_REACHED for peer in peers}
        yield result
        for peer in peers:
            self._time_peer(peer, problem, result)
            yield result

    def _time_our_layer(self, problem: Problem, result: Result) -> None:
        layer = problem.layer(self._backend)
        call = our_call(problem, layer)
        observed = ObservedCall(call, self._bench_gpu.runtime)
        call = replace(call, run=observed)
        with watching(self._bench_gpu.runtime) as watcher:
            result.facts |= {"backend": layer.backend, "error": check_answer(problem, call)}
        # Timed launches cannot wait for each other, so a fault there is blamed on them all.
        launched = " and ".join(watcher.launched) if watcher.launched else "the layer"
        with faults.running(f"the timing of {launched}", watcher.launched):
            timing = self._bench_gpu.timer(call.run)
        as_timed = replace(call, run=lambda: observed.output)
        check_answer(problem, as_timed, failure="wrong answer in a CUDA graph")

        selection, tokens = layer.selection, problem.case.tokens
        result.timing = timing
        result.facts |= {
            "kernel": observed.kernel(selection, tokens),
            "tuned": bool(selection.measured),
            **self._shares_of_ceilings(problem, selection.route_for(tokens), timing),
        }

    def _time_peer(self, peer: Peer, problem: Problem, result: Result) -> None:
        def check_and_time(name: str, call: Call) -> None:
            check_answer(problem, call)
            result.peers[name] = self._bench_gpu.timer(call.run)

        if self._budget.spent:
            result.peers[peer.name] = OUT_OF_TIME
        else:
            run_peer(peer, problem, result, check_and_time)

    def _shares_of_ceilings(self, problem: Problem, route: Route, timing: Timing) -> dict[str, Any]:
        """Compare a time with the GPU's bandwidth and matmul rate. The nearer one is the limit."""
        bytes_per_second = US_PER_SECOND * problem.bytes / timing.time_us
        flops_per_second = US_PER_SECOND * problem.flops / timing.time_us
        bandwidth_share = bytes_per_second / self._ceilings.bandwidth
        matmul_rate = self._ceilings.matmul.get(route.product)
        matmul_share = None if matmul_rate is None else flops_per_second / matmul_rate
        if matmul_share is not None and matmul_share > bandwidth_share:
            limit, share = "matmul", matmul_share
        else:
            limit, share = "bandwidth", bandwidth_share
        return {
            "activations": route.activations,
            "bytes": problem.bytes,
            "flops": problem.flops,
            "bandwidth_share": bandwidth_share,
            "matmul_share": matmul_share,
            "share": share,
            "limit": limit,
        }
