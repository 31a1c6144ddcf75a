"""`warm_up`: from a module, specs or a MODEL to a process in which nothing more compiles."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from glowplug._util.checks import check_device
from glowplug._util.threads import start_thread
from glowplug.backends.b12x import probe
from glowplug.cache.entries import cache_folder
from glowplug.errors import UnsupportedWarning
from glowplug.jit.guard import is_frozen
from glowplug.jit.runtime import Runtime, default_runtime, offline_runtime, runtime_for
from glowplug.models import ModelSpecs, read_model
from glowplug.ops import Spec
from glowplug.ops.limits import Limits, widest
from glowplug.parallel.ranks import BackgroundRankGroup, RankGroup, devices_of
from glowplug.selection import check_backend_choice, select_on, warn_if_slow
from glowplug.target import Target
from glowplug.warmup import WarmupRegistry, WarmupReport
from glowplug.warmup.background import WarmupHandle
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import list_units, run_units

DEFAULT_TARGET = "sm120"
# By model, the building that began with its loading. Its own warmup takes over.
head_starts: "WeakKeyDictionary[torch.nn.Module, WarmupHandle]" = WeakKeyDictionary()


def runtime_to_build_for(target: str | Target | None) -> Runtime:
    """Return `target`'s runtime, else that of `offline` or the GPU, else the default target's."""
    found = default_runtime() if target is None else None
    return found or offline_runtime(Target.parse(DEFAULT_TARGET if target is None else target))


@dataclass
class _Request:
    """The arguments that say what to warm. `here` is the GPU or `offline` of the caller."""

    model: Any
    sizes: dict[str, Any]
    target: str | Target | None
    backend: str
    registry: WarmupRegistry | None
    settings: dict[str, Any]
    device: torch.device | None
    here: Runtime | None

    def _runtime(self) -> Runtime:
        """Binaries that suit the GPU at hand are loaded on it too. b12x's suit one SM count."""
        here = self.here
        if self.target is None:
            return here or runtime_to_build_for(DEFAULT_TARGET)
        wanted = runtime_to_build_for(self.target)
        if here is None or not here.on_gpu or here.target.arch != wanted.target.arch:
            return wanted
        any_card = wanted.target.name == f"sm{wanted.target.arch}"
        other_card = wanted.target.sm_count != here.target.sm_count and not any_card
        return wanted if other_card and probe(wanted.target).reason is None else here

    def carry_out(self, run: Run, dry_run: bool = False) -> WarmupReport:
        units = WarmupRegistry()
        with _current(self.device):
            with run.team.together():
                items, limits, unsupported = self._read()
                specs = [item for item in items if isinstance(item, tuple)]
                for item in items:
                    self._add(units, item, limits)
                if self.registry is not None:
                    units.update(self.registry)
            report = list_units(units.counted()) if dry_run else run_units(units.counted(), run)
        if specs:
            runtime = self._runtime()
            report.target, report.on_gpu = (
                Target.parse(self.target or runtime.target).name,
                runtime.on_gpu,
            )
        report.unsupported = unsupported
        return report

    def _read(self) -> tuple[list[Any], Limits, dict[str, str]]:
        """Return modules, units and (spec, count) pairs, with their limits and what is left out."""
        model = self.model
        single = isinstance(model, torch.nn.Module | str | os.PathLike) or not isinstance(
            model, Iterable
        )
        given = [model] if single else list(model)
        if self.settings and not any(isinstance(item, str | os.PathLike) for item in given):
            raise TypeError(
                f"{next(iter(self.settings))} applies only to a profile, config or hub id"
            )
        items: list[Any] = []
        limits: list[Limits] = []
        unsupported: dict[str, str] = {}
        for item in given:
            if isinstance(item, str | os.PathLike):
                item = read_model(item, **self.settings)
            if isinstance(item, ModelSpecs):
                _report_unsupported(item)
                unsupported |= item.unsupported
                items += [(group.spec, group.count) for group in item.layers]
            elif isinstance(item, Spec):
                items.append((item, 1))
            elif isinstance(item, torch.nn.Module) or (
                hasattr(item, "key") and hasattr(item, "compile")
            ):
                items.append(item)
            else:
                kind = type(item).__name__
                raise TypeError(f"cannot warm up {kind}: give a module, specs or a MODEL")
            limits.append(item.limits if isinstance(item, ModelSpecs) else Limits())
        return items, replace(widest(limits or [Limits()]), **self.sizes), unsupported

    def _add(self, units: WarmupRegistry, item: Any, limits: Limits) -> None:
        if isinstance(item, tuple):
            selection = select_on(item[0], self._runtime(), self.backend)
            warn_if_slow(selection, on_gpu=True)
            units.add(selection.warmup_unit(limits), item[1])
        elif isinstance(item, torch.nn.Module):
            if self.backend != "auto":
                raise ValueError("backend applies to specs; a layer takes its own when it is made")
            has_meta = any(buffer.is_meta for buffer in item.buffers())
            if self.target is not None and not has_meta:
                raise ValueError(
                    "target applies to specs and meta layers; others warm for their device"
                )
            if (head_start := head_starts.pop(item, None)) is not None:
                head_start.cancel()
            units.collect(item, limits, self._runtime() if has_meta else None)
        else:
            units.add(item)


def _prepare(
    model: Any,
    team: RankGroup,
    *,
    max_tokens: int | None = None,
    cudagraph_capture_sizes: Iterable[int] | None = None,
    max_seqs: int | None = None,
    max_seq_len: int | None = None,
    target: str | Target | None = None,
    device: torch.device | str | int | None = None,
    backend: str = "auto",
    registry: WarmupRegistry | None = None,
    jobs: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> tuple[_Request, Run]:
    """Check the arguments, and note what belongs to the calling thread and moment."""
    given: dict[str, Any] = {
        "max_tokens": max_tokens,
        "cudagraph_capture_sizes": cudagraph_capture_sizes,
        "max_seqs": max_seqs,
        "max_seq_len": max_seq_len,
    }
    given = {name: size for name, size in given.items() if size is not None}
    sizes = {name: size for name, size in vars(Limits(**given)).items() if name in given}
    if target is not None:
        Target.parse(target)
    with _current(gpu := _check_gpu(device)):
        here = default_runtime()
    if gpu is None and here is not None and here.executes:
        gpu = here.device
    request = _Request(
        model, sizes, target, check_backend_choice(backend), registry, settings, gpu, here
    )
    return request, Run.of(jobs, cache_dir, progress, team)


def warm_up(
    model: Any,
    *,
    max_tokens: int | None = None,
    cudagraph_capture_sizes: Iterable[int] | None = None,
    max_seqs: int | None = None,
    max_seq_len: int | None = None,
    target: str | Target | None = None,
    device: torch.device | str | int | None = None,
    backend: str = "auto",
    registry: WarmupRegistry | None = None,
    jobs: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    group: Any = None,
    dry_run: bool = False,
    **settings: Any,
) -> WarmupReport:
    """Build and load every binary that `model` can need within the given sizes.

    model: a module; a spec; a profile name, folder, config file or hub id; or a list of those
        and of warmup units.
    max_tokens, max_seqs, max_seq_len: a profile's, or else 8192, 256 and 32768.
    target: what to cross-compile specs and meta layers for. By default that is the target of an
        enclosing `offline`, else the current GPU, else sm120.
    device: the GPU that counts as current. Each thread has its own, and a new one has GPU 0.
    backend, settings: for specs and MODELs; see `glowplug.models.Settings`. Layers have their own.
    registry: more units to run.
    jobs: compiler threads; by default as many as the container has cores and memory for, up to 16.
    progress: show progress on stderr; by default only if that is a terminal.
    group: a process group whose ranks all call this, and split the compiling.
    dry_run: only list the units and their binaries.

    Raises `WarmupError` after all other units have finished if one fails.
    """
    team = RankGroup(group, _devices_to_warm(model, device))
    with team.together():
        request, run = _prepare(
            model, team, max_tokens=max_tokens, cudagraph_capture_sizes=cudagraph_capture_sizes,
            max_seqs=max_seqs, max_seq_len=max_seq_len, target=target, device=device,
            backend=backend, registry=registry, jobs=jobs, cache_dir=cache_dir, progress=progress,
            **settings,
        )  # fmt: skip
    return request.carry_out(run, dry_run)


def start_warm_up(
    model: Any, *, group: Any = None, dry_run: bool = False, **options: Any
) -> WarmupHandle:
    """Begin `warm_up` with these arguments on another thread, and return at once.

    A call that needs an unfinished binary meanwhile waits for that one, or builds it out of turn.
    """
    team = BackgroundRankGroup(group)
    try:
        request, run = _prepare(model, team, **{"progress": False, **options})
    except Exception as error:
        if team.size > 1:
            start_thread(partial(_tell, team, error), threading.Event())
        raise
    return WarmupHandle(partial(request.carry_out, run, dry_run), run)


def _tell(team: RankGroup, error: Exception) -> None:
    with suppress(Exception), team.together():
        raise error


def start_building(
    specs: Iterable[Spec], device: torch.device, backend: str
) -> WarmupHandle | None:
    """Fill the cache for layers that are still being loaded, if `device` takes binaries."""
    runtime = runtime_for(device)
    if runtime is None or not runtime.compiles or is_frozen():
        return None
    plans = list(dict.fromkeys(specs))

    def build() -> WarmupReport:
        units = WarmupRegistry(
            select_on(spec, runtime, backend).warmup_unit(Limits()) for spec in plans
        )
        return run_units(units.counted(), run)

    run = Run(None, cache_folder(), False, False, RankGroup(None), builds_only=True)
    return WarmupHandle(build, run)


def _check_gpu(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    gpu = check_device(f"cuda:{device}" if isinstance(device, int) else device)
    if gpu.type != "cuda" or (gpu.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of {torch.cuda.device_count()} GPUs, got {gpu}")
    return torch.device("cuda", torch.cuda.current_device() if gpu.index is None else gpu.index)


def _devices_to_warm(model: Any, device: torch.device | str | int | None) -> Iterator[torch.device]:
    """Yield the `device` argument, or else the devices of the modules in `model`."""
    # A rank with a bad argument still has to reach the others, to tell them of it.
    with suppress(TypeError, ValueError):
        if (gpu := _check_gpu(device)) is not None:
            yield gpu
            return
    for item in model if isinstance(model, list | tuple) else [model]:
        if isinstance(item, torch.nn.Module):
            yield from devices_of(item)


def _current(gpu: torch.device | None) -> AbstractContextManager[Any]:
    return nullcontext() if gpu is None else torch.cuda.device(gpu)


def _report_unsupported(model: ModelSpecs) -> None:
    reasons = "; ".join(dict.fromkeys(model.unsupported.values()))
    if not model.layers:
        raise ValueError(f"{model.name} has nothing to warm up: {reasons}")
    if reasons:
        message = f"not warmed in {model.name}: {', '.join(model.unsupported)} ({reasons})"
        warnings.warn(message, UnsupportedWarning, stacklevel=5)
