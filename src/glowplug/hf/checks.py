"""Checks of the arguments that `load` and `convert` share."""

import torch

from glowplug._util.checks import check_count
from glowplug.hf.dependent_launch import resolve_pdl
from glowplug.hf.swaps import Swap
from glowplug.jit.runtime import runtime_for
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
