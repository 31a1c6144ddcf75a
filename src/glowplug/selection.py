"""Pick a back end for a spec, and keep the reason for every one that was passed over."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from glowplug._util.checks import check_choice
from glowplug.backends import BACKENDS, get_backend
from glowplug.backends.base import Buffers, Plan, Refusal, Route
from glowplug.backends.triton.tables import chosen_tables
from glowplug.backends.units import LoadBuckets, WarmupUnit
from glowplug.errors import FallbackWarning, NoBackendError, TrialError
from glowplug.formats import get_format
from glowplug.jit.runtime import Runtime, default_runtime, offline_runtime
from glowplug.ops import GemmSpec, Spec
from glowplug.ops.limits import Limits
from glowplug.target import Target

BackendChoice = str | Sequence[str]


@dataclass(frozen=True)
class Selection:
    """`rejected` maps each back end that was tried and refused to its reason."""

    spec: Spec
    backend: str
    rejected: dict[str, str]
    plan: Plan = field(repr=False, compare=False)
    _runtime: Runtime | None = field(default=None, repr=False, compare=False)
    _requested: str = field(default="auto", repr=False, compare=False)

    @property
    def routes(self) -> tuple[Route, ...]:
        """What runs at which token counts. For attention, those are one sequence's new tokens."""
        return self.plan.routes

    def route_for(self, tokens: int) -> Route:
        return next(r for r in reversed(self.routes) if r.min_tokens <= max(tokens, 1))

    @property
    def notes(self) -> tuple[str, ...]:
        """Why a faster path of the chosen back end is not taken."""
        return self.plan.notes

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        """The plan's unit. If that fails its check, the back end is withdrawn for this spec."""
        unit = self.plan.warmup_unit(limits, buffers)
        if not isinstance(unit.compile, LoadBuckets):
            return unit
        load = replace(unit.compile, recover=partial(self._recover, limits))
        return WarmupUnit(unit.name, (unit.key, self._requested), load)

    def _recover(self, limits: Limits, error: TrialError) -> WarmupUnit:
        if error.in_use:
            # Another back end would repack the weights, and free what graphs point to.
            raise error
        _withdrawn[self.backend, self.spec, self._runtime] = str(error)
        _select.cache_clear()
        for listener in withdrawal_listeners:
            listener(self.spec)
        if self._requested != "auto":
            raise error
        other = select_on(self.spec, self._runtime, "auto")
        message = f"{self.spec} runs on {other.backend}, since {error}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return other.warmup_unit(limits)


# Why a back end that accepts a spec has been found unfit for it on a runtime.
_withdrawn: dict[tuple[str, Spec, Runtime | None], str] = {}
# Each is called with the spec after such a finding.
withdrawal_listeners: list[Callable[[Spec], None]] = []


def check_backend_choice(name: BackendChoice) -> Any:
    return check_choice("backend", name, ("auto", *BACKENDS))


def select(spec: Spec, target: str | Target | None = None, backend: str = "auto") -> Selection:
    """Choose for `target`: by default that of `offline`, else the current GPU, else the CPU.

    A `backend` other than "auto" is pinned: if it refuses, `NoBackendError` gives the reason.
    """
    if not isinstance(spec, Spec):
        raise TypeError(f"expected a GemmSpec, AttentionSpec or MoeSpec, got {type(spec).__name__}")
    runtime = default_runtime() if target is None else offline_runtime(Target.parse(target))
    return select_on(spec, runtime, check_backend_choice(backend))


def select_on(spec: Spec, runtime: Runtime | None, backend: str) -> Selection:
    """Choose for a runtime. Equal layers get the same plan."""
    return _select(spec, runtime, backend, chosen_tables())


@cache
def _select(spec: Spec, runtime: Runtime | None, backend: str, tables: str) -> Selection:
    """`tables` is only part of the key."""
    rejected: dict[str, str] = {}
    for name in BACKENDS if backend == "auto" else (backend,):
        try:
            if backend == "auto" and name != "torch" and runtime is not None:
                _refuse_unless_pinned(spec, runtime)
            if reason := _withdrawn.get((name, spec, runtime)):
                raise Refusal(reason)
            plan = get_backend(name).plan(spec, runtime)
            plan = plan if backend == "auto" else plan.pin()
            return Selection(spec, name, rejected, plan, runtime, backend)
        except Refusal as refusal:
            rejected[name] = str(refusal)
    raise NoBackendError(f"cannot run {spec}: {_reasons(rejected)}", rejected)


def _refuse_unless_pinned(spec: Spec, runtime: Runtime) -> None:
    if runtime.device.type == "cpu":
        raise Refusal('the interpreter is for tests, and runs only with backend="triton"')
    if _is_for_cublas(spec):
        raise Refusal("unquantized GEMM goes to cuBLAS, which needs no compiling")


def _is_for_cublas(spec: Spec) -> bool:
    return isinstance(spec, GemmSpec) and not get_format(spec.format).quantized


def _reasons(rejected: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in rejected.items())


_warned: set[tuple[Spec, str]] = set()


def warn_if_slow(selection: Selection, on_gpu: bool) -> None:
    """Warn, once per spec and reason, if an op fell back to the torch back end on a GPU.

    Unquantized GEMM goes there by choice, since torch runs it on cuBLAS.
    """
    spec, reasons = selection.spec, _reasons(selection.rejected)
    fell_back = selection.backend == "torch" and selection.rejected and not _is_for_cublas(spec)
    if on_gpu and fell_back and (spec, reasons) not in _warned:
        _warned.add((spec, reasons))
        message = f"{spec} runs on the slow torch back end. {reasons}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
