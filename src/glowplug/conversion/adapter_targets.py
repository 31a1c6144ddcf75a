"""Warn when a PEFT config asks for something that PEFT would skip in silence on packed weights.

PEFT looks for parameters, and the weights and biases of Glowplug's layers are buffers. It has no
hook for a check, so this wraps the method by which it adds every adapter. The wrapper does nothing
to a model without Glowplug's layers.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from glowplug._util.messages import give_warning
from glowplug.conversion.report import first_level_outside_libraries
from glowplug.errors import UnsupportedWarning
from glowplug.layers import Linear, MoE
from glowplug.parallel.exchange import exchange_of

_TUNER_MODULE = "peft.tuners.tuners_utils"
# What the projections of one expert are called in checkpoints, and so in published adapters.
_EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


@cache
def check_future_adapters() -> None:
    """Have every later PEFT config checked. PEFT is not imported until the program uses it."""

    if _TUNER_MODULE in sys.modules:
        _wrap_injection()
    else:
        register_module_module_registration_hook(_wrap_once_peft_is_used)


def _wrap_once_peft_is_used(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # A tuner of PEFT's takes the model as its child just before it adds the first adapter.
    if name == "model" and any(cls.__module__ == _TUNER_MODULE for cls in type(parent).__mro__):
        _wrap_injection()


@cache
def _wrap_injection() -> None:
    from peft.tuners.tuners_utils import BaseTuner

    inject = BaseTuner.inject_adapter

    @wraps(inject)
    def check_and_inject(
        tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if exchange_of(model) is not None:
            raise ValueError(
                "a model that is split over ranks cannot take adapters; merge them into the "
                "checkpoint, or give the PEFT model to WeightManager.reload"
            )
        layers = {path: m for path, m in model.named_modules() if isinstance(m, Linear | MoE)}
        if not layers:
            return inject(tuner, model, adapter_name, *args, **kwargs)
        for problem in _skipped_requests(model, layers, tuner.peft_config[adapter_name]):
            message = f"adapter {adapter_name!r}: {problem}"
            give_warning(message, UnsupportedWarning, stacklevel=first_level_outside_libraries())
        with _device_declared(model, next(iter(layers.values())).device):
            return inject(tuner, model, adapter_name, *args, **kwargs)

    BaseTuner.inject_adapter = check_and_inject  # type: ignore[method-assign, assignment]


@contextmanager
def _device_declared(model: nn.Module, device: torch.device) -> Iterator[None]:
    """PEFT asks the first parameter for the model's device, and a conversion may leave none."""
    if hasattr(model, "hf_device_map") or next(model.parameters(), None) is not None:
        yield
        return
    vars(model)["hf_device_map"] = {"": device}
    try:
        yield
    finally:
        del vars(model)["hf_device_map"]


def _skipped_requests(
    model: nn.Module, layers: Mapping[str, Linear | MoE], config: Any
) -> Iterator[str]:
    """Describe each part of `config` that can have no effect on the model's Glowplug layers."""
    experts = [path.removesuffix(".moe") for path, m in layers.items() if isinstance(m, MoE)]
    targeted = [path for path in experts if _targets_experts(config, path, model)]
    if targeted:
        yield (
            f"its targets include the experts of {targeted[0]}, whose packed weights cannot be "
            "adapted. The experts stay as they are, and any weights that a saved adapter has for "
            "them are left out. Target only linear layers, such as q_proj and v_proj, or load the "
            "model with the experts in `ignore=`"
        )

    copied = getattr(config, "modules_to_save", None) or ()
    frozen = [path for path in layers if any(f".{name}." in f".{path}." for name in copied)]
    if frozen:
        yield (
            f"modules_to_save includes {frozen[0]}, whose packed weight can be neither trained nor "
            "loaded from an adapter. Load or convert the model with that module in `ignore=`"
        )

    biased = [path for path, m in layers.items() if isinstance(m, Linear) and m.bias is not None]
    if biased and getattr(config, "bias", "none") != "none":
        yield (
            f"bias={config.bias!r} does not train the bias of {biased[0]}, or of any other "
            "Glowplug layer. Use lora_bias=True, which gives the adapter a bias of its own"
        )


def _targets_experts(config: Any, path: str, model: nn.Module) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    # transformers' module keeps the names of its stacked weights, each set to None.
    stacked = [f"{path}.{name}" for name in model.get_submodule(path)._parameters]
    for target in getattr(config, "target_parameters", None) or ():
        if any(f".{name}".endswith(f".{target}") for name in stacked):
            return True

    targets = getattr(config, "target_modules", None)
    if not targets:
        return False
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return True
    separate = [f"{path}.0.{name}" for name in _EXPERT_PROJECTIONS]
    return any(check_target_module_exists(config, name) for name in (*stacked, *separate))
