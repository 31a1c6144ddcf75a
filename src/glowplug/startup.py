"""`warm_up`: from a module, specs or a MODEL to a process in which nothing more compiles."""

import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from glowplug.backends.b12x import probe
from glowplug.backends.units import Limits
from glowplug.checks import check_device
from glowplug.errors import UnsupportedWarning
from glowplug.jit.runtime import Runtime, default_runtime, offline_runtime
from glowplug.models import ModelSpecs, read_model
from glowplug.ops import Spec
from glowplug.selection import check_backend, select_on, warn_if_slow
from glowplug.target import Target
from glowplug.warmup import WarmupRegistry, WarmupReport

DEFAULT_TARGET = "sm120"


def runtime_to_build_for(target: str | Target | None) -> Runtime:
    """Return `target`'s runtime, else that of `offline` or the GPU, else the default target's."""
    found = default_runtime() if target is None else None
    return found or offline_runtime(Target.parse(DEFAULT_TARGET if target is None else target))


def _runtime_to_load_into(target: str | Target | None) -> Runtime:
    """Binaries that suit the GPU at hand are loaded on it too. b12x's suit one SM count only."""
    wanted, here = runtime_to_build_for(target), default_runtime()
    if here is None or not here.on_gpu or here.target.arch != wanted.target.arch:
        return wanted
    any_card = wanted.target.name == f"sm{wanted.target.arch}"
    other_card = wanted.target.sm_count != here.target.sm_count and not any_card
    return wanted if other_card and probe(wanted.target).reason is None else here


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
    **settings: Any,
) -> WarmupReport:
    """Build and load every binary that `model` can need within the given sizes.

    model: a module; a spec; a profile name, folder, config file or hub id; or a list of modules,
        specs and warmup units.
    max_tokens, max_seqs, max_seq_len: a profile's, or else 8192, 256 and 32768.
    target: what to cross-compile specs and meta layers for. By default that is the target of an
        enclosing `offline`, else the current GPU, else sm120.
    device: the GPU that counts as current. Each thread has its own, and a new one has GPU 0.
    backend, settings: for specs and MODELs; see `glowplug.models.Settings`. Layers have their own.
    registry: more units to run.
    jobs: compiler threads; by default one per core, up to 16.
    progress: show progress on stderr; by default only if that is a terminal.

    Raises `WarmupError` after all other units have finished if one fails.
    """
    check_backend(backend)
    if isinstance(model, str | os.PathLike):
        model = read_model(model, **settings)
    elif settings:
        raise TypeError(f"{next(iter(settings))} applies only to a profile, config or hub id")
    sizes: dict[str, Any] = {
        "max_tokens": max_tokens,
        "cudagraph_capture_sizes": cudagraph_capture_sizes,
        "max_seqs": max_seqs,
        "max_seq_len": max_seq_len,
    }
    defaults = model.limits if isinstance(model, ModelSpecs) else Limits()
    limits = replace(defaults, **{name: size for name, size in sizes.items() if size is not None})
    units = WarmupRegistry()
    with _current_device(device):
        runtime = _add(units, model, limits, target, backend)
        if registry is not None:
            units.update(registry)
        report = units.run(jobs=jobs, cache_dir=cache_dir, progress=progress)
    if runtime is not None:
        report.target, report.on_gpu = Target.parse(target or runtime.target).name, runtime.on_gpu
    if isinstance(model, ModelSpecs):
        report.unsupported = model.unsupported
    return report


def _current_device(device: torch.device | str | int | None) -> AbstractContextManager[Any]:
    if device is None:
        return nullcontext()
    gpu = check_device(f"cuda:{device}" if isinstance(device, int) else device)
    if gpu.type != "cuda" or (gpu.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of {torch.cuda.device_count()} GPUs, got {gpu}")
    return torch.cuda.device(gpu)


def _add(
    units: WarmupRegistry, model: Any, limits: Limits, target: str | Target | None, backend: str
) -> Runtime | None:
    """Add the units of `model`. Return the runtime that specs were selected for, if any were."""
    if isinstance(model, ModelSpecs):
        _report_unsupported(model)
        return _add_specs(units, [(g.spec, g.count) for g in model.layers], limits, target, backend)
    single = isinstance(model, torch.nn.Module) or not isinstance(model, Iterable)
    specs = []
    for item in [model] if single else model:
        if isinstance(item, Spec):
            specs.append((item, 1))
        elif isinstance(item, torch.nn.Module):
            _add_module(units, item, limits, target, backend)
        elif hasattr(item, "key") and hasattr(item, "compile"):
            units.add(item)
        else:
            raise TypeError(
                f"cannot warm up {type(item).__name__}: give a module, specs or a MODEL"
            )
    return _add_specs(units, specs, limits, target, backend) if specs else None


def _report_unsupported(model: ModelSpecs) -> None:
    reasons = "; ".join(dict.fromkeys(model.unsupported.values()))
    if not model.layers:
        raise ValueError(f"{model.name} has nothing to warm up: {reasons}")
    if reasons:
        message = f"not warmed in {model.name}: {', '.join(model.unsupported)} ({reasons})"
        warnings.warn(message, UnsupportedWarning, stacklevel=4)


def _add_specs(
    units: WarmupRegistry,
    specs: list[tuple[Spec, int]],
    limits: Limits,
    target: str | Target | None,
    backend: str,
) -> Runtime:
    runtime = _runtime_to_load_into(target)
    for spec, count in specs:
        selection = select_on(spec, runtime, backend)
        warn_if_slow(selection, on_gpu=True)
        units.add(selection.warmup_unit(limits), count)
    return runtime


def _add_module(
    units: WarmupRegistry,
    module: torch.nn.Module,
    limits: Limits,
    target: str | Target | None,
    backend: str,
) -> None:
    if backend != "auto":
        raise ValueError("backend applies to specs; a layer takes its own when it is made")
    has_meta = any(buffer.is_meta for buffer in module.buffers())
    if target is not None and not has_meta:
        raise ValueError("target applies to specs and meta layers; others warm for their device")
    units.collect(module, limits, _runtime_to_load_into(target) if has_meta else None)
