"""Device time of one case: ours and each peer's, each checked before it is timed."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from glowplug.backends.base import Route
from glowplug.bench import faults
from glowplug.bench.cases import Case
from glowplug.bench.machine import Ceilings, Rig
from glowplug.bench.peers.base import Call, Peer, Unavailable
from glowplug.bench.problems import Operands, Problem, make_problem
from glowplug.bench.results import NOT_REACHED, Result, reason
from glowplug.bench.timing import Budget
from glowplug.bench.watcher import watching
from glowplug.layers.base import Layer


def our_call(problem: Problem, layer: Layer) -> Call:
    route = layer.selection.route_for(problem.case.tokens)
    quantized, tolerance = route.activations == "quantized", layer.selection.plan.tolerance
    return Call(partial(layer, *problem.inputs), quantized=quantized, tolerance=tolerance)


def check_answer(problem: Problem, call: Call) -> float:
    """Return the call's relative error, or raise `Unavailable` if that is too large."""
    error = problem.error(call.finish(call.run()), call.quantized)
    allowed = call.tolerance or problem.tolerance(call.quantized)
    if not error <= allowed:
        raise Unavailable(f"wrong answer: relative error {error:.3g}, where {allowed} is allowed")
    return error


def each_peer(
    result: Result, problem: Problem, peers: Iterable[Peer], use: Callable[[str, Call], None]
) -> None:
    """Hand `use` the call of each peer of the problem's op. A failure becomes its reason."""
    for peer in peers:
        if peer.op != problem.spec.op:
            continue
        try:
            with faults.running(peer.name), warnings.catch_warnings(action="ignore"):
                if peer.op != "gemm" and (extra := problem.extra_features()):
                    raise Unavailable(f"it is not timed with {extra}")
                call = peer.prepare(problem)
                use(peer.name, call)
            if call.note:
                result.notes[peer.name] = call.note
        except Exception as error:
            result.peers[peer.name] = reason(error)


class KernelBench:
    def __init__(
        self, rig: Rig, ceilings: Ceilings, peers: list[Peer], backend: str, budget: Budget
    ) -> None:
        self._rig = rig
        self._ceilings = ceilings
        self._peers = peers
        self._backend = backend
        self._budget = budget
        self._operands = Operands(rig.device)

    def measure(self, case: Case) -> Iterator[Result]:
        """Yield the result once our own time is known, and again after each peer."""
        result, timer = Result.of("device", case), self._rig.timer
        try:
            problem = make_problem(case, self._operands)
            layer = problem.layer(self._backend)
            call = our_call(problem, layer)
            with watching(self._rig.runtime) as watcher:
                result.facts |= {"backend": layer.backend, "error": check_answer(problem, call)}
            # Timed launches cannot wait for each other, so a fault there is blamed on them all.
            timed = " and ".join(watcher.launched) or "the layer"
            with faults.running(f"the timing of {timed}", watcher.launched):
                result.timing = timer(call.run)
        except Exception as error:
            result.failure = reason(error)
            yield result
            return
        route = layer.selection.route_for(case.tokens)
        result.facts |= self._shares(problem, route, result.timing.time_us)
        del layer, call
        peers = [peer for peer in self._peers if peer.op == case.spec.op]
        result.peers = {peer.name: NOT_REACHED for peer in peers}
        yield result

        def time_peer(name: str, call: Call) -> None:
            check_answer(problem, call)
            result.peers[name] = timer(call.run)

        for peer in peers:
            if self._budget.spent:
                result.peers[peer.name] = "the time budget ran out"
            else:
                each_peer(result, problem, [peer], time_peer)
            yield result

    def _shares(self, problem: Problem, route: Route, time_us: float) -> dict[str, Any]:
        """A case's limit is the ceiling that it comes closer to."""
        rate = self._ceilings.matmul.get(route.product)
        bandwidth_share = 1e6 * problem.bytes / time_us / self._ceilings.bandwidth
        matmul_share = rate and 1e6 * problem.flops / time_us / rate
        return {
            "activations": route.activations,
            "bytes": problem.bytes,
            "flops": problem.flops,
            "bandwidth_share": bandwidth_share,
            "matmul_share": matmul_share,
            "share": max(bandwidth_share, matmul_share or 0),
            "limit": "matmul" if (matmul_share or 0) > bandwidth_share else "bandwidth",
        }
