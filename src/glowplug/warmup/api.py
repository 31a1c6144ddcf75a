"""`warm_up` and `start_warm_up`."""

import numbers
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from glowplug._util.checks import check_positive
from glowplug._util.threads import start_thread
from glowplug.jit.runtime import default_runtime
from glowplug.ops.limits import Limits
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.ranks import BackgroundRankGroup, RankGroup, devices_of
from glowplug.selection import BackendChoice, check_backend_choice
from glowplug.target import Target
from glowplug.warmup.background import WarmupHandle
from glowplug.warmup.gpu import Device, check_gpu, current_gpu, devices_to_warm, modules_among
from glowplug.warmup.registry import WarmupRegistry
from glowplug.warmup.report import WarmupReport
from glowplug.warmup.request import Request
from glowplug.warmup.run import Run


def warm_up(
    model: Any,
    *,
    max_tokens: int | None = None,
    cudagraph_capture_sizes: Iterable[int] | None = None,
    max_seqs: int | None = None,
    max_seq_len: int | None = None,
    target: str | Target | None = None,
    device: torch.device | str | int | None = None,
    backend: BackendChoice = "auto",
    registry: WarmupRegistry | None = None,
    jobs: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    group: Any = None,
    dry_run: bool = False,
    tune: float | None = None,
    **settings: Any,
) -> WarmupReport:
    """Build and load every binary that `model` can need, so that nothing compiles afterwards.

    Each distinct binary is built once, in parallel, and kept in the cache for the next start.
    A later call beyond the given sizes still gives the right result, but may compile.

    Args:
        model: a module; a diffusers pipeline; the spec of a layer or of a decoder block; a
            `glowplug.extend.Kernel`; the name of a profile, folder, config file or hub model; or a
            list of those and of warmup units.
        max_tokens: the most tokens in one call. By default a profile's, or else 8192.
        cudagraph_capture_sizes: the token counts that CUDA graphs will be captured at.
        max_seqs: the most sequences in one call. By default a profile's, or else 256.
        max_seq_len: the longest context. By default a profile's, or else 32768.
        target: what to build specs, kernels and meta layers for. By default that is the target of
            an enclosing `offline`, else the current GPU, else sm120.
        device: the GPU that counts as current. Each thread has its own, and a new one has GPU 0.
        backend: the back end for specs and model names, or a list in order of preference. A layer
            has its own.
        registry: more units to run.
        jobs: how many compiles run at once. By default as many as the container has cores and
            memory for, up to 16.
        cache_dir: the cache's folder. By default `GLOWPLUG_CACHE_DIR`, else `~/.cache/glowplug`.
        progress: show progress on stderr. By default only if that is a terminal.
        group: a process group whose ranks all call this, and split the compiling. For a model that
            is split over ranks, it is the model's own.
        dry_run: only list the units and their binaries.
        tune: the seconds to spend on timing other kernels for each layer on this GPU, which must be
            idle. The winners are kept in the cache, and every later warmup uses them. With the same
            `tune`, that times nothing. None or 0 only uses what is kept.
        **settings: for model names, the fields of `glowplug.models.Settings`.

    Returns:
        What was compiled, what came from the cache, and how long each unit took.

    Raises:
        WarmupError: if a unit fails, after all others have finished.
        glowplug.errors.DeviceFaultError: if a candidate of tuning leaves the GPU unusable.
    """
    own_group = _group_of_split_model(model)
    ranks = RankGroup(own_group or group, devices_to_warm(model, device))
    with ranks.together():
        request = _make_request(
            model,
            max_tokens=max_tokens,
            cudagraph_capture_sizes=cudagraph_capture_sizes,
            max_seqs=max_seqs,
            max_seq_len=max_seq_len,
            target=target,
            device=device,
            backend=backend,
            registry=registry,
            dry_run=dry_run,
            tune=tune,
            **settings,
        )
        run = Run(
            jobs=jobs,
            cache_dir=cache_dir,
            progress=progress,
            ranks=ranks,
            model_is_split=own_group is not None,
        )
    return request.carry_out(run)


def start_warm_up(
    model: Any, *, group: Any = None, dry_run: bool = False, **options: Any
) -> WarmupHandle:
    """Begin `warm_up` on another thread, and return at once.

    A call that needs an unfinished binary meanwhile waits for that one, or builds it out of turn.
    The arguments are those of `warm_up`, but `progress` is off by default. It uses the measured
    choices in the cache, but times nothing, since your own calls would disturb that: if `tune` asks
    for more than the cache has, it warns.

    Returns:
        A handle to poll, wait for, await or cancel.
    """
    own_group = _group_of_split_model(model)
    ranks = BackgroundRankGroup(own_group or group)
    try:
        run = Run(
            jobs=options.pop("jobs", None),
            cache_dir=options.pop("cache_dir", None),
            progress=options.pop("progress", False),
            ranks=ranks,
            in_background=True,
            model_is_split=own_group is not None,
        )
        request = _make_request(model, dry_run=dry_run, **options)
    except Exception as error:
        if ranks.size > 1:
            start_thread(partial(_tell_other_ranks, ranks, error), threading.Event())
        raise
    return WarmupHandle(partial(request.carry_out, run), run)


def _group_of_split_model(model: Any) -> Any:
    """Return the group that the model is split over, if any. A meta model needs no other rank."""
    for module in modules_among(model):
        exchange = exchange_of(module)
        if exchange is not None and any(each.type != "meta" for each in devices_of(module)):
            return exchange.group
    return None


def _tell_other_ranks(ranks: RankGroup, error: Exception) -> None:
    """Fail the first step that ranks take together, so that the others do not wait for this one."""
    with suppress(Exception), ranks.together():
        raise error


def _make_request(
    model: Any,
    *,
    max_tokens: int | None = None,
    cudagraph_capture_sizes: Iterable[int] | None = None,
    max_seqs: int | None = None,
    max_seq_len: int | None = None,
    target: str | Target | None = None,
    device: Device = None,
    backend: BackendChoice = "auto",
    registry: WarmupRegistry | None = None,
    dry_run: bool = False,
    tune: float | None = None,
    **settings: Any,
) -> Request:
    """Check the arguments, and note the GPU or `offline` that the calling thread has now."""
    sizes = _check_sizes(
        max_tokens=max_tokens,
        cudagraph_capture_sizes=cudagraph_capture_sizes,
        max_seqs=max_seqs,
        max_seq_len=max_seq_len,
    )
    if target is not None:
        Target.parse(target)
    gpu = check_gpu(device)
    with current_gpu(gpu):
        runtime = default_runtime()
    if gpu is None and runtime is not None and runtime.executes:
        gpu = runtime.device
    return Request(
        model=model,
        sizes=sizes,
        target=target,
        backend=check_backend_choice(backend),
        registry=registry,
        settings=settings,
        gpu=gpu,
        callers_runtime=runtime,
        dry_run=dry_run,
        tune=_check_tune(tune),
    )


def _check_tune(tune: Any) -> float | None:
    """0 means no tuning, so that a flag or a setting can turn it off."""
    is_zero = isinstance(tune, numbers.Real) and not isinstance(tune, bool) and tune == 0
    return None if tune is None or is_zero else check_positive("tune", tune)


def _check_sizes(**sizes: Any) -> dict[str, Any]:
    """Return those fields of `Limits` that are given, in their checked form."""
    given = {name: size for name, size in sizes.items() if size is not None}
    limits = Limits(**given)
    return {name: getattr(limits, name) for name in given}
