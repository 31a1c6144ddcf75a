"""Compare every usable back end with the float32 references, on this machine."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from glowplug.backends import BACKENDS
from glowplug.bench.cases import Case
from glowplug.bench.kernels import check_answer, our_call
from glowplug.bench.problems import AttentionProblem, Operands, make_problem
from glowplug.bench.results import reason
from glowplug.errors import NoBackendError
from glowplug.formats import FORMATS
from glowplug.formats.base import FP8
from glowplug.jit.runtime import runtime_for
from glowplug.layers import PagedAttention
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.selection import Selection, select_on
from glowplug.startup import warm_up
from glowplug.warmup import WarmupError


@dataclass(frozen=True)
class Outcome:
    """`status` is "passed", "failed" or "skipped". The last two have a `reason`."""

    backend: str
    layer: str
    size: str
    status: str
    error: float | None = None
    reason: str | None = None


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


def _check(case: Case, backend: str, operands: Operands) -> float:
    problem = make_problem(case, operands)
    layer = problem.layer(backend)
    if isinstance(problem, AttentionProblem) and isinstance(layer, PagedAttention):
        _check_write(problem, layer)
    return check_answer(problem, our_call(problem, layer))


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


def self_check(
    device: torch.device, dtype: torch.dtype, backend: str = "auto", progress: bool = False
) -> Iterator[Outcome]:
    """Check `backend`, or all of them. One that refuses a layer skips it, with its reason."""
    runtime, operands = runtime_for(device), Operands(device)
    for name in BACKENDS if backend == "auto" else (backend,):
        selections = []
        for spec in specs_to_check(dtype):
            try:
                selections.append(select_on(spec, runtime, name))
            except NoBackendError as error:
                yield Outcome(name, str(spec), "any", "skipped", reason=error.rejected[name])
        cases = [case for selection in selections for case in _cases(selection)]
        if cases and device.type == "cuda":
            # This compiles in parallel, and checks b12x's buckets. What fails does so again below.
            with suppress(WarmupError):
                warm_up(
                    [each.spec for each in selections],
                    max_tokens=max(case.tokens * case.seqs for case in cases),
                    max_seqs=max(case.seqs for case in cases),
                    max_seq_len=max(case.context for case in cases) or None,
                    backend=name,
                    progress=progress,
                )
        for case in cases:
            try:
                yield Outcome(name, case.layer, case.size, "passed", _check(case, name, operands))
            except Exception as error:
                yield Outcome(name, case.layer, case.size, "failed", reason=reason(error))
