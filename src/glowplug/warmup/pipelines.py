"""Warm up a diffusers pipeline, and models that wait on the CPU until they are called."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from glowplug.backends.units import WarmupUnit
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.ops.limits import Limits
from glowplug.selection import select_on, warn_if_slow


def without_pipelines(items: Iterable[Any]) -> Iterator[Any]:
    """Yield the items, with the models of each pipeline in its place."""
    for item in items:
        components = None if isinstance(item, nn.Module) else getattr(item, "components", None)
        if isinstance(components, Mapping):
            yield from (each for each in components.values() if isinstance(each, nn.Module))
        else:
            yield item


def units_for_execution_device(model: nn.Module, limits: Limits) -> Iterator[WarmupUnit]:
    """Yield the units of the device to which accelerate's hook will move the whole model.

    That is how diffusers' `enable_model_cpu_offload` works.
    """
    hook: Any = vars(model).get("_hf_hook")
    if not hasattr(hook, "prev_module_hook"):
        return
    runtime = runtime_for(torch.device(hook.execution_device))
    if runtime is None:
        return
    for module in model.modules():
        if isinstance(module, Layer) and module.device.type == "cpu":
            selection = select_on(module.spec, runtime, module.requested_backend)
            warn_if_slow(selection, on_gpu=True)
            yield selection.warmup_unit(limits)
