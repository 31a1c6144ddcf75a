"""Checks of the arguments that `load` and `convert` share."""

import torch

from glowplug._util.checks import check_count, check_device
from glowplug.hf.swaps import Swap
from glowplug.jit.runtime import runtime_for
from glowplug.selection import BackendChoice, select_on


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Return the device with its index filled in. None means the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif isinstance(device, int):
        device = f"cuda:{device}"
    checked = check_device(device)
    if checked.type == "cuda":
        index = 0 if checked.index is None else checked.index
        if index >= torch.cuda.device_count():
            raise ValueError(f"there is no {checked}: torch finds {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=checked).device


def check_cache_tokens(cache_tokens: int | None) -> None:
    if cache_tokens is not None:
        check_count("cache_tokens", cache_tokens)


def check_backend_accepts(swap: Swap, device: torch.device, backend: BackendChoice) -> None:
    """Raise `NoBackendError` if none of the chosen back ends can run the layer on `device`."""
    if device.type != "meta":
        select_on(swap.layer.spec, runtime_for(device), backend)
