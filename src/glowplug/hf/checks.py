"""Checks that loading and converting share."""

import torch
from torch import nn

from glowplug._util.checks import check_count
from glowplug._util.text import printable
from glowplug.conversion.checks import why_slow
from glowplug.hf.dependent_launch import resolve_pdl
from glowplug.hf.swaps import Swap
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.selection import BackendChoice, select_on


def check_cache_tokens(cache_tokens: int | None) -> None:
    if cache_tokens is not None:
        check_count("cache_tokens", cache_tokens)


def check_pdl_variable(pdl: str) -> None:
    """Refuse a bad `GLOWPLUG_PDL` now, and not only in warmup, when the weights have been read."""
    resolve_pdl(pdl)


def check_backend_accepts(swap: Swap, device: torch.device, backend: BackendChoice) -> None:
    """Raise `NoBackendError` if none of the chosen back ends can run the layer on `device`."""
    if device.type != "meta":
        select_on(swap.layer.spec, runtime_for(device), backend)


def forbid_slow_backends(name: str, model: nn.Module) -> None:
    """Raise `ValueError` if a layer on a GPU has fallen to a slow back end, now or later."""
    for path, layer in model.named_modules():
        if isinstance(layer, Layer):
            reason = why_slow(layer.spec, layer.storage_device, layer.requested_backend)
            if reason is not None:
                raise ValueError(f"{name}: strict=True, and {printable(path)} {reason}")
            layer.strict = True
