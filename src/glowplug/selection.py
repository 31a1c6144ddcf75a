"""Pick a back end for a spec, and keep the reason for every one that was passed over."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from glowplug._util.checks import check_choice
from glowplug._util.messages import give_warning
from glowplug._util.text import printable
from glowplug.backends import backend_names, get_backend, registry
from glowplug.backends.base import Backend, Plan, Refusal, Route
from glowplug.backends.choices import (
    TRITON,
    Choice,
    ChoicesBySubject,
    Subject,
    choices_in_force,
    set_choices_in_force,
)
from glowplug.backends.registry import AUTO
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.errors import FallbackWarning, NoBackendError, TrialError
from glowplug.jit.runtime import Runtime, default_runtime, offline_runtime
from glowplug.ops import Spec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits
from glowplug.ops.spec import WeightedSpec, is_batch_invariant
from glowplug.target import Target

logger = logging.getLogger(__name__)

# "auto", the name of one back end, or names in order of preference.
BackendChoice = str | Sequence[str]


@dataclass(frozen=True)
class Selection:
    """The back end that runs a spec, and why not those that are preferred to it.

    Attributes:
        spec: the layer's description.
        backend: the chosen back end's name.
        rejected: by name, the reason of each back end that was tried first and refused.
        plan: what runs the layer.
        measured: the choices of that plan which tuning has timed on this kind of GPU.
    """

    spec: Spec
    backend: str
    rejected: dict[str, str]
    plan: Plan = field(repr=False, compare=False)
    _runtime: Runtime | None = field(default=None, repr=False, compare=False)
    _requested: BackendChoice = field(default=AUTO, repr=False, compare=False)
    measured: tuple[Choice, ...] = field(default=(), repr=False, compare=False)
    _untuned_plan: Plan | None = field(default=None, repr=False, compare=False)
    # The choices in force have changed, and `select_on` has yet to apply them to `untuned_plan`.
    _awaits_choices: bool = field(default=False, repr=False, compare=False)

    @property
    def untuned_plan(self) -> Plan:
        """The plan without the `measured` choices."""
        return self._untuned_plan or self.plan

    @property
    def subject(self) -> Subject:
        """What tuning keeps this selection's choices under."""
        return Subject.of(self.spec, self.backend, pinned=self._requested != AUTO)

    @property
    def routes(self) -> tuple[Route, ...]:
        """What runs at which token counts. For attention, those are one sequence's new tokens."""
        return self.plan.routes

    def route_for(self, tokens: int) -> Route:
        """Return the route that a call with this many tokens takes."""
        if not self.routes:
            quantizes = isinstance(self.spec, WeightedSpec) and self.spec.always_quantizes
            activations = "quantized" if quantizes else "a16"
            return Route(1, None, activations=activations, method="not stated")
        return next(route for route in reversed(self.routes) if route.min_tokens <= max(tokens, 1))

    @property
    def notes(self) -> tuple[str, ...]:
        """Why a faster path of the chosen back end is not taken."""
        return self.plan.notes

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        """Return the plan's unit. If its check fails, the back end is withdrawn for this spec."""
        unit = self.plan.warmup_unit(limits, buffers)
        if not isinstance(unit.compile, LoadBinaries) or unit.compile.try_out is None:
            return unit
        load = replace(unit.compile, recover=partial(self._fall_back, limits))
        # What follows a failure depends on what was requested.
        return WarmupUnit(unit.name, (unit.key, self._requested), load)

    def _fall_back(self, limits: Limits, error: TrialError) -> WarmupUnit:
        """Withdraw the back end, and return the next one's unit. Raise `error` if there is none."""
        if error.keeps_backend:
            _select_again([self.spec])
            give_warning(f"{self.spec}: {error}", FallbackWarning, stacklevel=2)
            return select_on(self.spec, self._runtime, self._requested).warmup_unit(limits)
        if error.in_use:
            # Another back end would repack the weights, and free what graphs point to.
            raise error
        _withdrawn[self.backend][self.spec, self._runtime] = str(error)
        _select_again([self.spec])
        try:
            successor = select_on(self.spec, self._runtime, self._requested)
        except NoBackendError:
            raise error from error.__cause__
        message = f"{self.spec} runs on {successor.backend}, since {error}"
        give_warning(message, FallbackWarning, stacklevel=2)
        return successor.warmup_unit(limits)


# By spec, runtime, choice of back ends and their planning keys.
_selections: dict[tuple[Spec, Runtime | None, BackendChoice, Hashable], Selection] = {}
# By back end: how it failed its check for a spec and a runtime that it had accepted.
_withdrawn: dict[str, dict[tuple[Spec, Runtime | None], str]] = defaultdict(dict)
# Each is called with a spec whose layers must select again.
reselection_listeners: list[Callable[[Spec], None]] = []
_warned: set[tuple[Spec, str]] = set()


def register_backend(name: str, backend: Backend, *, before: str | None = None) -> None:
    """Add a back end, for every layer and command of this process.

    Layers that exist select again, and repack their weights if they move to it. So register it
    before warmup and before capturing graphs. An installed package can register one through the
    entry point group `glowplug.backends` instead. This call replaces a plugin of the same name.

    Args:
        name: what `backend=` and reports call it.
        backend: an instance of a subclass of `glowplug.extend.Backend`.
        before: the back end that `backend="auto"` tries right after this one. By default that is
            `backend.before`, which is "torch", the last resort.

    Raises:
        ValueError: if the name is taken or malformed, or `before` names no back end.
    """
    registry.add(name, backend, before)
    specs = _specs_affected_by(name)
    try:
        _select_again(specs)
    except Exception:
        # The back end is faulty. The layers that have already moved to it move back.
        _remove(name)
        _select_again(specs)
        raise


def unregister_backend(name: str) -> None:
    """Take a back end away again. Its layers select again; those pinned to it refuse to run.

    Raises:
        ValueError: if no back end has this name.
    """
    _remove(name)
    _select_again(_specs_affected_by(name))


@contextmanager
def registered_for_now(backend: str | Backend) -> Iterator[str]:
    """Yield a name that pins `backend`. Layers that do not name it are left as they are."""
    if isinstance(backend, str):
        yield check_choice("backend", backend, backend_names())
        return
    name = registry.add_last(backend)
    try:
        yield name
    finally:
        _remove(name)
        _forget(lambda spec, choice: choice == name)


def _remove(name: str) -> None:
    registry.remove(name)
    _withdrawn.pop(name, None)


def _select_again_with_plugin(name: str) -> None:
    """Importing a plugin may itself select, before the plugin has its place in the order."""
    _select_again(_specs_affected_by(name))


registry.plugin_listeners.append(_select_again_with_plugin)


def _specs_affected_by(name: str) -> set[Spec]:
    return {
        spec
        for spec, _, choice, _ in list(_selections)
        if choice == AUTO or name in _candidates(choice)
    }


def _select_again(specs: Collection[Spec]) -> None:
    _forget(lambda spec, choice: spec in specs)
    _tell_listeners(specs)


def _tell_listeners(specs: Collection[Spec]) -> None:
    for spec in specs:
        for listener in reselection_listeners:
            listener(spec)


def _forget(is_outdated: Callable[[Spec, BackendChoice], bool]) -> None:
    for key in list(_selections):
        spec, _, choice, _ = key
        if is_outdated(spec, choice):
            _selections.pop(key, None)


def check_backend_choice(choice: BackendChoice) -> str | tuple[str, ...]:
    """Return a `backend=` argument in a hashable form. A list of one name becomes that name."""
    if not isinstance(choice, list | tuple):
        return check_choice("backend", choice, (AUTO, *backend_names()))
    if not choice:
        raise ValueError("backend must name at least one back end, got an empty list")
    names = tuple(dict.fromkeys(check_choice("backend", name, backend_names()) for name in choice))
    return names[0] if len(names) == 1 else names


def select(
    spec: Spec, target: str | Target | None = None, backend: BackendChoice = "auto"
) -> Selection:
    """Choose the back end for a spec, as a layer would. This compiles nothing and needs no GPU.

    Args:
        spec: the spec of a layer, such as a `GemmSpec`, `AttentionSpec` or `MoeSpec`.
        target: the GPU to choose for. By default that of an enclosing `offline`, else the current
            GPU, else the CPU.
        backend: "auto" tries every back end in order. A list of names tries those, in its order.
            One name is a pin, which never falls back.

    Raises:
        NoBackendError: if all that were tried refuse. It has the reason of each.
    """
    if not isinstance(spec, Spec):
        raise TypeError(f"expected a GemmSpec, AttentionSpec or MoeSpec, got {type(spec).__name__}")
    runtime = default_runtime() if target is None else offline_runtime(Target.parse(target))
    return select_on(spec, runtime, check_backend_choice(backend))


def select_on(spec: Spec, runtime: Runtime | None, choice: BackendChoice) -> Selection:
    """Choose for a runtime, given a checked `choice`. Equal layers get the same plan."""
    key = spec, runtime, choice, _planning_keys()
    selection = _selections.get(key)
    if selection is None:
        selection = _selections.setdefault(key, _select(spec, runtime, choice))
    elif selection._awaits_choices:
        selection = _selections[key] = _with_choices_in_force(selection)
    return selection


def _planning_keys() -> Hashable:
    """Ask every back end, not only the candidates: a plan may hand calls to another's."""
    # Under `torch.compile` each call of a layer comes here, and a plain loop takes the least time.
    keys = []
    for name, backend in registry.registered().items():
        key = backend.planning_key()
        if key is not None:
            keys.append((name, key))
    return tuple(keys)


def _candidates(choice: BackendChoice) -> Sequence[str]:
    if choice == AUTO:
        return backend_names()
    return [choice] if isinstance(choice, str) else choice


def _select(spec: Spec, runtime: Runtime | None, choice: BackendChoice) -> Selection:
    rejected: dict[str, str] = {}
    for name in _candidates(choice):
        try:
            plan = _plan(name, spec, runtime, was_named=choice != AUTO)
        except Refusal as refusal:
            rejected[name] = str(refusal)
        else:
            logger.debug("%s runs on %s; refusals: %s", spec, name, _reasons(rejected) or "none")
            selection = Selection(spec, name, rejected, plan, _runtime=runtime, _requested=choice)
            return _with_choices_in_force(selection)
    raise NoBackendError(f"cannot run {spec}: {_reasons(rejected)}", rejected)


def _with_choices_in_force(selection: Selection) -> Selection:
    choices = choices_in_force(selection._runtime).get(selection.subject, ())
    plan = untuned = selection.untuned_plan
    try:
        if choices:
            plan = untuned.with_choices(choices)
    except Refusal as refusal:
        message = f"the measured choices for {selection.spec} are ignored: {refusal}"
        give_warning(message, RuntimeWarning, stacklevel=2)
        choices = ()
    return replace(
        selection, plan=plan, measured=choices, _untuned_plan=untuned, _awaits_choices=False
    )


def use_choices(runtime: Runtime, choices: ChoicesBySubject) -> bool:
    """Put measured choices in force on a device, beside the others. Return whether any was new.

    Layers select again. No choice changes a layout, so their buffers stay where they are, and
    graphs that were captured earlier go on with their old kernels.
    """
    old = choices_in_force(runtime)
    if all(old.get(subject, ()) == new for subject, new in choices.items()):
        return False
    set_choices_in_force(runtime, {**old, **choices})
    on_device = {key: each for key, each in list(_selections.items()) if each._runtime is runtime}
    for key, selection in on_device.items():
        if selection.backend == TRITON:
            # New plans make new fused blocks, which may have choices for their joined products.
            _selections.pop(key, None)
        else:
            # The plan stays, since it may know which of its kernels are warm, as b12x's do.
            _selections[key] = replace(selection, _awaits_choices=True)
    _tell_listeners({selection.spec for selection in on_device.values()})
    return True


def _plan(name: str, spec: Spec, runtime: Runtime | None, was_named: bool) -> Plan:
    backend = get_backend(name)
    reason = None if was_named else backend.why_not_by_default(spec, runtime)
    reason = reason or _withdrawn[name].get((spec, runtime))
    if reason:
        raise Refusal(reason)
    try:
        plan = backend.plan(spec, runtime)
    except ImportError as error:
        # A back end may put off importing its library until a spec needs it.
        raise Refusal(printable(f"{name} cannot import what it needs: {error!s:.300}")) from error
    _check_plan(name, plan)
    if is_batch_invariant(spec) and not plan.batch_invariant:
        raise Refusal(f"{type(plan).__name__} does not declare that it is batch invariant")
    # A back end that was asked for by name does all of the work itself.
    return plan.pin() if was_named else plan


def _check_plan(name: str, plan: object) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(
            f"the back end {name} must return a Plan or raise Refusal, got {type(plan).__name__}"
        )
    if not hasattr(plan, "run"):
        raise TypeError(f"{type(plan).__name__} of the back end {name} has no run method")
    if plan.routes and plan.routes[0].min_tokens != 1:
        raise ValueError(f"the first route of {type(plan).__name__} must start at 1 token")


def _reasons(rejected: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in rejected.items())


def describe_slow_fallback(selection: Selection) -> str | None:
    """Return "runs on the slow ... back end" with the reasons, or None if it does not."""
    if selection.rejected and get_backend(selection.backend).is_slow_for(selection.spec):
        return f"runs on the slow {selection.backend} back end. {_reasons(selection.rejected)}"
    return None


def warn_if_slow(selection: Selection, on_gpu: bool, *, strict: bool = False) -> None:
    """Warn, once per spec and reason, if a layer on a GPU has fallen back to a slow back end.

    With `strict`, raise `NoBackendError` instead.
    """
    spec = selection.spec
    fallback = describe_slow_fallback(selection) if on_gpu else None
    if fallback is None:
        return
    if strict:
        raise NoBackendError(f"strict=True, and {spec} {fallback}", selection.rejected)
    if (spec, fallback) not in _warned:
        _warned.add((spec, fallback))
        give_warning(f"{spec} {fallback}", FallbackWarning, stacklevel=2)
