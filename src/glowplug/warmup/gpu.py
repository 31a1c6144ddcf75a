"""Which GPU a warmup works on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from glowplug._util.checks import check_device
from glowplug.parallel.ranks import devices_of
from glowplug.warmup.pipelines import without_pipelines

Device = torch.device | str | int | None


def check_gpu(device: Device) -> torch.device | None:
    """Return the `device` argument of `warm_up` as a CUDA device with an index."""
    if device is None:
        return None
    gpu = check_device(f"cuda:{device}" if isinstance(device, int) else device)
    if gpu.type != "cuda" or (gpu.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of {torch.cuda.device_count()} GPUs, got {gpu}")
    return torch.device("cuda", torch.cuda.current_device() if gpu.index is None else gpu.index)


def current_gpu(gpu: torch.device | None) -> AbstractContextManager[Any]:
    """Return a context in which `gpu`, if there is one, is this thread's current GPU."""
    return nullcontext() if gpu is None else torch.cuda.device(gpu)


def devices_to_warm(model: Any, device: Device) -> Iterator[torch.device]:
    """Yield the `device` argument, or else the devices of the modules in `model`."""
    # A rank with a bad argument still has to reach the others, to tell them of it.
    with suppress(TypeError, ValueError):
        gpu = check_gpu(device)
        if gpu is not None:
            yield gpu
            return
    for module in modules_among(model):
        yield from devices_of(module)


def modules_among(model: Any) -> Iterator[torch.nn.Module]:
    """Yield the modules in the `model` argument of `warm_up`."""
    items = model if isinstance(model, list | tuple) else [model]
    return (item for item in without_pipelines(items) if isinstance(item, torch.nn.Module))
