"""`glowplug check`: compare back ends with the float32 references, on this machine.

Each op says which specs and sizes to check, and `block_check.py` those of the fused block. On a
GPU the cases run in a worker process, so one that breaks CUDA fails alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from glowplug._util.checks import check_choice, check_dtype, dtype_name
from glowplug.backends import backend_names, get_backend
from glowplug.backends.base import Backend, Plan
from glowplug.bench import block_check, faults, races
from glowplug.bench.block_check import BLOCK_OP, BlockCase, BlockProblem
from glowplug.bench.cases import Case
from glowplug.bench.kernels import check_answer, our_call
from glowplug.bench.peers.base import Call
from glowplug.bench.precompile import precompile
from glowplug.bench.problems import Operands, Problem, make_problem
from glowplug.bench.results import reason
from glowplug.bench.watcher import watching
from glowplug.bench.workers import LocalWorker, Worker, WorkerLost, start_worker
from glowplug.decoder.planning import select_block
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer
from glowplug.ops import OPS, Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits
from glowplug.selection import Selection, select_on
from glowplug.warmup import WarmupError
from glowplug.warmup.api import warm_up

Json = dict[str, Any]
# Stands for the layer or the size in an outcome that concerns all of them.
_ANY = "any"
# A plan that lists no routes is checked at a decode size, and at one past a tile of 128 rows.
_TOKEN_COUNTS_WITHOUT_ROUTES = (1, 130)


@dataclass(frozen=True)
class Outcome:
    """The result of checking one call of one layer on one back end.

    Attributes:
        backend: The back end's name.
        layer: The layer's name, such as "gemm 1040x512 nvfp4".
        size: The size of the call, or "any" if the layer never ran.
        status: "passed", "failed" or "skipped". A back end skips the layers that it refuses.
        error: If it passed, the relative error of the worst row.
        reason: If it did not pass, why not.
        variants: The binaries that a fault or a race is blamed on.
        repeats: How many more times the case's kernels ran, to look for a race.
    """

    backend: str
    layer: str
    size: str
    status: str
    error: float | None = None
    reason: str | None = None
    variants: Sequence[str] = ()
    repeats: int = 0


def self_check(
    device: torch.device,
    dtype: torch.dtype,
    backend: str = "auto",
    progress: bool = False,
    op: str | None = None,
) -> Iterator[Outcome]:
    """Check `backend`, or with "auto" all of them, and yield each outcome as it is known.

    Given the name of an `op`, or "block", only its cases run.
    """
    # The least preferred back end is the simplest, so it goes first.
    names = reversed(backend_names()) if backend == "auto" else [backend]
    settings = {"device": str(device), "dtype": dtype_name(dtype), "progress": progress}
    with closing(start_worker(device, Checker, settings)) as worker:
        for name in names:
            yield from _check_backend(worker, name, op)


def check_in_this_process(backend: str, device: torch.device, dtype: torch.dtype) -> list[Outcome]:
    """Check one back end as `self_check` does, but never in a worker process.

    A worker would not know a back end that was registered only in this process.

    Raises:
        ValueError: No back end has that name, or layers do not take `dtype`.
    """
    check_choice("backend", backend, backend_names())
    checker = Checker(device=str(device), dtype=dtype_name(dtype), progress=False)
    return list(_check_backend(LocalWorker(checker), backend))


def _check_backend(worker: Worker, backend: str, op: str | None = None) -> Iterator[Outcome]:
    """Drive the `Checker` in `worker`. If its process is lost, only the current case fails."""
    try:
        listing = worker.call("list_cases", backend=backend, op=op)
    except WorkerLost as loss:
        yield Outcome(backend, layer=_ANY, size=_ANY, status="failed", reason=str(loss))
        return
    for fields in listing["without_plan"]:
        yield Outcome(**fields)
    cases = [_case_from(fields) for fields in listing["cases"]]
    if not cases:
        return
    limits = _limits_covering(cases)
    # This only saves time. A compiler that crashes does so again in the case that needs it.
    with suppress(WorkerLost):
        worker.call("compile", backend=backend, cases=listing["cases"], limits=limits)
    for case in cases:
        try:
            fields = worker.call("check", backend=backend, case=case.to_dict(), limits=limits)
        except WorkerLost as loss:
            yield _outcome(backend, case, "failed", reason=str(loss), variants=loss.variants)
        else:
            yield Outcome(**fields)


def _case_from(fields: Json) -> Case | BlockCase:
    return BlockCase.from_dict(fields) if fields["op"] == BLOCK_OP else Case.from_dict(fields)


def _limits_covering(cases: Sequence[Case | BlockCase]) -> Json:
    """Return the fields of the least `Limits` that cover the cases."""
    longest_context = max(case.call_size.context for case in cases)
    return {
        "max_tokens": max(case.call_size.total_tokens for case in cases),
        "max_seqs": max(case.call_size.seqs for case in cases),
        "max_seq_len": longest_context if longest_context > 0 else Limits().max_seq_len,
    }


def _outcome(backend: str, case: Case | BlockCase, status: str, **details: Any) -> Outcome:
    return Outcome(backend, layer=case.layer, size=case.size, status=status, **details)


def specs_to_check(dtype: torch.dtype) -> Iterator[Spec]:
    """Yield the specs of every op, the simplest op first."""
    for op in OPS.values():
        yield from op.specs_to_check(dtype)


def _cases(selection: Selection) -> list[Case]:
    """Return calls that together take every route of a plan."""
    spec, plan = selection.spec, selection.plan
    route_starts: Sequence[int] = _TOKEN_COUNTS_WITHOUT_ROUTES
    if plan.routes:
        route_starts = [route.min_tokens for route in plan.routes]
    return [Case.of(spec, size) for size in OPS[spec.op].sizes_to_check(route_starts)]


def _check_run_into(problem: Problem, layer: Layer, call: Call, shape: torch.Size) -> None:
    """Check the call with `out=`, if the plan has a `run_into` of its own."""
    plan = layer.selection.plan
    if type(plan).run_into is Plan.run_into:
        return
    # Whatever the plan leaves unwritten stays NaN.
    out = torch.full(shape, torch.nan, dtype=layer.dtype, device=problem.device)
    into_out = replace(call, run=partial(layer, *problem.inputs, out=out))
    check_answer(problem, into_out, failure="wrong answer with out=")
    first_input, *other_inputs = problem.inputs
    if plan.may_overwrite_first_input and first_input.shape == out.shape:
        out.copy_(first_input)
        in_place = replace(call, run=partial(layer, out, *other_inputs, out=out))
        check_answer(problem, in_place, failure="wrong answer with the first input as out=")


def _check_unpacking(problem: Problem, layer: Layer) -> None:
    """State dicts and moves between back ends need a layout whose `unpack` undoes its `pack`."""
    if not isinstance(layer, WeightedLayer):
        return
    for role, weight in layer.unpack().items():
        if not torch.equal(weight.dequantize(), problem.weights[role].dequantize()):
            raise RuntimeError(f"the layout's unpack does not give back the {role} it packed")


class Checker:
    """The work on the device. A worker calls its methods, so they take and return JSON values."""

    def __init__(self, device: str, dtype: str, progress: bool) -> None:
        self._operands = Operands(torch.device(device))
        self._runtime = runtime_for(self._operands.device)
        self._on_gpu = self._runtime is not None and self._runtime.on_gpu
        self._dtype = check_dtype("dtype", dtype)
        self._progress = progress
        self._warmed: set[tuple[str, Spec | BlockSpec]] = set()

    def list_cases(self, backend: str, op: str | None) -> Json:
        """Return the `cases` to check, and an outcome for each spec that is `without_plan`."""
        cases: list[Case | BlockCase] = []
        without_plan: list[Outcome] = []
        for spec in specs_to_check(self._dtype):
            if op is not None and spec.op != op:
                continue
            try:
                cases += _cases(select_on(spec, self._runtime, backend))
            except NoBackendError as error:
                why = error.rejected[backend]
                without_plan.append(Outcome(backend, str(spec), _ANY, "skipped", reason=why))
            except Exception as error:
                why = reason(error)
                without_plan.append(Outcome(backend, str(spec), _ANY, "failed", reason=why))
        if op in (None, BLOCK_OP):
            block_cases, unfused = self._list_block_cases(backend)
            cases += block_cases
            without_plan += unfused
        return {
            "cases": [case.to_dict() for case in cases],
            "without_plan": [asdict(outcome) for outcome in without_plan],
        }

    def _list_block_cases(self, backend: str) -> tuple[list[BlockCase], list[Outcome]]:
        """Return the cases of the blocks that `backend` fuses, and why it did not fuse others."""
        cases: list[BlockCase] = []
        unfused: list[Outcome] = []
        if type(get_backend(backend)).plan_block is Backend.plan_block:
            return cases, unfused
        for design in block_check.DESIGNS:
            try:
                selection = select_block(design.spec(self._dtype), self._runtime, backend)
            except NoBackendError:
                # The layers' own cases say why the back end refuses them.
                continue
            except Exception as error:
                unfused.append(Outcome(backend, str(design), _ANY, "failed", reason=reason(error)))
                continue
            if selection.plan is None:
                why = selection.refusal
                unfused.append(Outcome(backend, str(design), _ANY, "skipped", reason=why))
            else:
                cases += [BlockCase(design, self._dtype, size) for size in block_check.SIZES]
        return cases, unfused

    def compile(self, backend: str, cases: list[Json], limits: Json) -> None:
        """Build the binaries of all the cases in parallel."""
        if self._runtime is not None and self._on_gpu:
            specs = [_case_from(case).spec for case in cases]
            precompile(specs, self._runtime, backend, Limits(**limits), progress=self._progress)

    def check(self, backend: str, case: Json, limits: Json) -> Json:
        """Return the outcome of one case."""
        return asdict(self._check_case(backend, _case_from(case), limits))

    def _check_case(self, backend: str, case: Case | BlockCase, limits: Json) -> Outcome:
        try:
            self._warm_up(backend, case.spec, limits)
            if isinstance(case, BlockCase):
                return self._compare_with_unfused(backend, case)
            return self._compare_with_reference(backend, case)
        except races.RaceError as race:
            return _outcome(backend, case, "failed", reason=reason(race), variants=[race.variant])
        except Exception as error:
            return _outcome(backend, case, "failed", reason=reason(error), variants=[])

    def _warm_up(self, backend: str, spec: Spec | BlockSpec, limits: Json) -> None:
        """Warm each layer once, since a back end may launch kernels there that no case does."""
        if not self._on_gpu or (backend, spec) in self._warmed:
            return
        self._warmed.add((backend, spec))
        # What fails in the warmup fails again in the case, which reports it.
        with faults.running("the layer's warmup"), suppress(WarmupError):
            warm_up([spec], **limits, backend=backend, progress=False)

    def _compare_with_unfused(self, backend: str, case: BlockCase) -> Outcome:
        """Return the outcome of a block's case that passes, or raise."""
        repeats = races.REPEATS if self._on_gpu else 0
        problem = BlockProblem(case, backend, self._operands.device)
        with watching(self._runtime, repeats) as watcher:
            error = problem.check()
        return _outcome(
            backend, case, "passed", error=error, repeats=repeats if watcher.repeated else 0
        )

    def _compare_with_reference(self, backend: str, case: Case) -> Outcome:
        """Return the outcome of a case that passes, or raise."""
        # The interpreter runs one program at a time, and so cannot race.
        repeats = races.REPEATS if self._on_gpu else 0
        problem = make_problem(case, self._operands)
        layer = problem.layer(backend)
        _check_unpacking(problem, layer)
        with watching(self._runtime, repeats) as watcher:
            call = our_call(problem, layer)
            result = call.run()
            error = check_answer(problem, replace(call, run=lambda: result))
            problem.op.check_other_methods(layer, problem.sample)
            _check_run_into(problem, layer, call, result.shape)
            if call.tolerance is not None:
                # A plan has a tolerance of its own because it sums with atomics, as b12x's do.
                # Its bits may vary, so each repeat is held to the reference instead.
                for _ in range(repeats):
                    error = max(error, check_answer(problem, call))
            elif not watcher.repeated:
                repeats = 0
            error = max(error, self._check_optional_arguments(backend, problem))
        return _outcome(backend, case, "passed", error=error, repeats=repeats)

    def _check_optional_arguments(self, backend: str, problem: Problem) -> float:
        """Return the error of the same call with a bias, or whatever else the op may be given."""
        arguments = problem.op.optional_arguments(problem.spec, self._operands)
        if not arguments:
            return 0.0
        extended = problem.with_arguments(arguments)
        call = our_call(extended, extended.layer(backend))
        return check_answer(extended, call, failure=f"wrong answer with {', '.join(arguments)}")
