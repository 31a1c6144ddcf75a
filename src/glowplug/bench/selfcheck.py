"""Compare every usable back end with the float32 references, on this machine.

On a GPU the cases run in a worker process, so one that breaks CUDA fails alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from glowplug._util.checks import check_dtype, dtype_name
from glowplug.backends import backend_names
from glowplug.bench import faults, races
from glowplug.bench.cases import Case
from glowplug.bench.kernels import check_answer, our_call
from glowplug.bench.precompile import precompile
from glowplug.bench.problems import AttentionProblem, Operands, make_problem
from glowplug.bench.results import reason
from glowplug.bench.watcher import watching
from glowplug.bench.workers import Worker, WorkerLost, start_worker
from glowplug.errors import NoBackendError
from glowplug.formats import FORMATS
from glowplug.formats.base import FP8
from glowplug.jit.runtime import runtime_for
from glowplug.layers import PagedAttention
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.ops.limits import Limits
from glowplug.selection import Selection, select_on
from glowplug.warmup import WarmupError
from glowplug.warmup.api import warm_up

Json = dict[str, Any]
_SIMPLEST_FIRST = ("gemm", "attention", "moe")


@dataclass(frozen=True)
class Outcome:
    """`status` is "passed", "failed" or "skipped". The last two have a `reason`.

    variants: the binaries that a fault or a race is blamed on.
    repeats: how many more times the case's kernels ran, to look for a race.
    """

    backend: str
    layer: str
    size: str
    status: str
    error: float | None = None
    reason: str | None = None
    variants: Sequence[str] = ()
    repeats: int = 0


def specs_to_check(dtype: torch.dtype) -> Iterator[Spec]:
    """Small layers whose last tile of outputs is ragged, and whose K is long enough to split."""
    for form in FORMATS.values():
        for activations in ("a16", "quantized") if form.quantized else ("auto",):
            options: dict = {"dtype": dtype, "format": form.name, "activations": activations}
            options["calibrated"] = form.shares_global_scale and activations == "quantized"
            yield GemmSpec(1040, 512, **options)
            if form.block[0] > 1 and activations == "quantized":
                # b12x takes only whole blocks.
                yield GemmSpec(1024, 512, **options)
            yield MoeSpec(4, 256, 128, 4, **options)
    yield AttentionSpec(8, 2, 128, dtype=dtype)
    yield AttentionSpec(4, 1, 64, page_size=16, dtype=dtype)
    yield AttentionSpec(8, 2, 128, kv_dtype=FP8, window=100, sinks=True, dtype=dtype)
    yield AttentionSpec(4, 2, 256, softcap=2.0, scale=0.1, dtype=dtype)
    yield MoeSpec(4, 256, 128, 4, "swigluoai", format="mxfp4", bias=True, dtype=dtype)
    yield MoeSpec(4, 256, 128, 4, "relu2", format="nvfp4", dtype=dtype)


def _cases(selection: Selection) -> list[Case]:
    """Return a call for each route."""
    spec = selection.spec
    if isinstance(spec, AttentionSpec):
        return [
            Case(spec, 1, 2, 700),
            Case(spec, 1, 3, 17),
            Case(spec, 8, 2, 600),
            Case(spec, 70, 2, 150),
        ]
    return [Case(spec, n) for n in sorted({3, *(route.min_tokens for route in selection.routes)})]


def _check_write(problem: AttentionProblem, layer: PagedAttention) -> None:
    """Copy the caches through the layer, in reverse order."""
    originals, scales = (problem.k_cache, problem.v_cache), dict(layer.named_buffers())
    copies = [torch.zeros_like(cache) for cache in originals]
    k, v = (
        (cache.float() * scales.get(name, 1)).flatten(0, 1).flip(0).to(layer.dtype)
        for cache, name in zip(originals, ("k_scale", "v_scale"), strict=True)
    )
    layer.write(k, v, copies[0], copies[1], torch.arange(len(k), device=k.device).flip(0))
    if not all(a.float().equal(b.float()) for a, b in zip(copies, originals, strict=True)):
        raise RuntimeError("the cache write stored wrong values")


class Checker:
    """The work on the device, one case a call. `self_check` calls it through a worker."""

    def __init__(self, device: str, dtype: str, progress: bool) -> None:
        self._operands = Operands(torch.device(device))
        self._runtime = runtime_for(self._operands.device)
        self._on_gpu = self._runtime is not None and self._runtime.on_gpu
        self._dtype = check_dtype("dtype", dtype)
        self._progress = progress
        self._warmed: set[tuple[str, Spec]] = set()

    def list_cases(self, backend: str) -> Json:
        """Return the `cases`, simplest first, and an outcome for each layer that is `refused`."""
        cases, refused = [], []
        specs = sorted(specs_to_check(self._dtype), key=lambda s: _SIMPLEST_FIRST.index(s.op))
        for spec in specs:
            try:
                cases += _cases(select_on(spec, self._runtime, backend))
            except NoBackendError as error:
                why = error.rejected[backend]
                refused.append(asdict(Outcome(backend, str(spec), "any", "skipped", reason=why)))
        return {"cases": [case.to_dict() for case in cases], "refused": refused}

    def compile(self, backend: str, cases: list[Json], limits: Json) -> None:
        if self._runtime is not None and self._on_gpu:
            specs = [Case.from_dict(case).spec for case in cases]
            precompile(specs, self._runtime, backend, Limits(**limits), self._progress)

    def check(self, backend: str, case: Json, limits: Json) -> Json:
        chosen = Case.from_dict(case)
        names = backend, chosen.layer, chosen.size
        try:
            self._warm_up(backend, chosen.spec, limits)
            error, repeats = self._compare(backend, chosen)
        except Exception as failure:
            variants = [failure.variant] if isinstance(failure, races.RaceError) else []
            return asdict(Outcome(*names, "failed", reason=reason(failure), variants=variants))
        return asdict(Outcome(*names, "passed", error, repeats=repeats))

    def _warm_up(self, backend: str, spec: Spec, limits: Json) -> None:
        """This launches b12x's trial of each bucket. What fails there does so again in the case."""
        if self._on_gpu and (backend, spec) not in self._warmed:
            self._warmed.add((backend, spec))
            with faults.running("the layer's warmup"), suppress(WarmupError):
                warm_up([spec], **limits, backend=backend, progress=False)

    def _compare(self, backend: str, case: Case) -> tuple[float, int]:
        """Return the worst relative error, and how often the kernels were repeated."""
        # The interpreter runs one program at a time, and so cannot race.
        repeats = races.REPEATS if self._on_gpu else 0
        problem = make_problem(case, self._operands)
        layer = problem.layer(backend)
        with watching(self._runtime, repeats) as watcher:
            if isinstance(problem, AttentionProblem) and isinstance(layer, PagedAttention):
                _check_write(problem, layer)
            call = our_call(problem, layer)
            error = check_answer(problem, call)
            if call.tolerance is None:
                return error, repeats if watcher.repeated else 0
            # A plan has a tolerance of its own because it sums with atomics, as b12x's do. Its
            # bits may vary, so each repeat is held to the reference instead.
            return max([error, *(check_answer(problem, call) for _ in range(repeats))]), repeats


def self_check(
    device: torch.device, dtype: torch.dtype, backend: str = "auto", progress: bool = False
) -> Iterator[Outcome]:
    """Check `backend`, or all of them. One that refuses a layer skips it, with its reason."""
    settings = {"device": str(device), "dtype": dtype_name(dtype), "progress": progress}
    with closing(start_worker(device, Checker, settings)) as worker:
        # The least preferred back end is the simplest.
        for name in backend_names()[::-1] if backend == "auto" else (backend,):
            yield from _check_backend(worker, name)


def _check_backend(worker: Worker, backend: str) -> Iterator[Outcome]:
    try:
        listing = worker.call("list_cases", backend=backend)
    except WorkerLost as loss:
        yield Outcome(backend, "any", "any", "failed", reason=str(loss))
        return
    for fields in listing["refused"]:
        yield Outcome(**fields)
    cases = [Case.from_dict(fields) for fields in listing["cases"]]
    if not cases:
        return
    limits = {
        "max_tokens": max(case.tokens * case.seqs for case in cases),
        "max_seqs": max(case.seqs for case in cases),
        "max_seq_len": max(case.context for case in cases) or Limits().max_seq_len,
    }
    # This only saves time. A compiler that crashes does so again in the case that needs it.
    with suppress(WorkerLost):
        worker.call("compile", backend=backend, cases=listing["cases"], limits=limits)
    for case in cases:
        try:
            fields = worker.call("check", backend=backend, case=case.to_dict(), limits=limits)
        except WorkerLost as loss:
            names = backend, case.layer, case.size
            yield Outcome(*names, "failed", reason=str(loss), variants=loss.variants)
        else:
            yield Outcome(**fields)
