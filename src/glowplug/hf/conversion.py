"""`convert`, and what it shares with `load`."""

import copy
import warnings
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from glowplug._util.checks import check_count, check_device
from glowplug.checkpoints.schemes import Quantization
from glowplug.errors import UnsupportedWarning
from glowplug.hf import experts  # noqa: F401
from glowplug.hf.attention import NAME
from glowplug.hf.decoder import MoveWatcher, PagedDecoder
from glowplug.hf.layers import ConversionReport, Planner, Swap, decoder_of
from glowplug.hf.names import Renamer
from glowplug.hf.rotary import broadcast_rotary_products
from glowplug.jit.runtime import runtime_for
from glowplug.layers import MoE, PagedAttention
from glowplug.layers.base import Layer
from glowplug.models.config import read_config
from glowplug.models.shapes import Settings
from glowplug.selection import check_backend_choice, select_on
from glowplug.weights import WeightManager

M = TypeVar("M", bound=PreTrainedModel)


def check_backends(swaps: list[Swap], devices: list[torch.device], backend: str) -> None:
    """Raise before any work if a pinned back end refuses a layer."""
    for swap, device in zip(swaps, devices, strict=True):
        if device.type != "meta":
            select_on(swap.layer.spec, runtime_for(device), backend)


def check_cache_tokens(cache_tokens: int | None) -> None:
    if cache_tokens is not None:
        check_count("cache_tokens", cache_tokens)


def finish(model: Any, report: ConversionReport, cache_tokens: int | None) -> None:
    """Point the model's own extension points at the layers that have been swapped in."""
    # Another model may share the config, and must keep its own attention.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
    broadcast_rotary_products(model)
    decoder = decoder_of(model)
    for module in decoder.modules():
        if isinstance(getattr(module, "moe", None), MoE):
            module.config._experts_implementation = NAME
        elif isinstance(getattr(module, "paged", None), PagedAttention):
            module.config._attn_implementation = decoder.config._attn_implementation = NAME
    if decoder.config._attn_implementation == NAME:
        decoder.forward = decoder.b12x_warmup_provider = PagedDecoder(decoder, cache_tokens)
        decoder.add_module("glowplug_pages", MoveWatcher(decoder.forward))
        if getattr(model, "generation_config", None) is not None:
            model.generation_config = copy.deepcopy(model.generation_config)
            model.generation_config.cache_implementation = None
    model.glowplug_rename, model.glowplug_report = Renamer.of(model), report
    model.eval().requires_grad_(False)
    reasons: dict[str, list[str]] = {}
    for path, reason in report.unsupported.items():
        reasons.setdefault(reason, []).append(path)
    for reason, (first, *more) in reasons.items():
        others = f" and {len(more)} more" * bool(more)
        warnings.warn(f"not on Glowplug: {first}{others} ({reason})", UnsupportedWarning, 3)


def convert(
    model: M,
    *,
    quantize: str | None = None,
    device: torch.device | str | int | None = None,
    kv_dtype: torch.dtype | str | None = None,
    backend: str = "auto",
    activations: str = "auto",
    page_size: int = 64,
    cache_tokens: int | None = None,
) -> M:
    """Put a dense transformers model on Glowplug, in place and a layer at a time, and return it.

    device: where the model is to end up. Its layers are then quantized there, so the dense model
        need not fit. The other arguments are those of `load`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if any(isinstance(module, Layer) for module in model.modules()):
        raise ValueError("the model is on Glowplug already")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("transformers has quantized this model; give its checkpoint to load()")
    check_cache_tokens(cache_tokens)
    place = None if device is None else find_device(device)
    settings = Settings(model.dtype, kv_dtype, page_size, activations, quantize=quantize)  # type: ignore[arg-type]
    config = model.config.to_dict() | {"architectures": None}
    shapes = read_config(type(model).__name__, config, Quantization())
    planner = Planner(model, shapes, settings, check_backend_choice(backend))
    swaps = planner.swaps()
    devices = [place or next(swap.module.parameters()).device for swap in swaps]
    check_backends(swaps, devices, backend)
    for swap in swaps:
        for name, weight in swap.weights.items():
            if weight.is_meta and model.device.type != "meta":
                raise ValueError(f"{swap.path}.{name} has no values: it is offloaded or not loaded")
            if (
                quantize
                and not weight.is_meta
                and name != "sinks"
                and not torch.stack(weight.aminmax()).isfinite().all()
            ):
                raise ValueError(f"{swap.path}.{name} holds NaN or infinity")
    # Popped, so that each dense weight is freed as soon as it has been packed.
    while swaps:
        swap, where = swaps.pop(), devices.pop()
        if where.type != "meta":
            WeightManager(swap.layer).load(dict(swap.weights), where)
        swap.apply(model)
    if place is not None:
        torch.nn.Module.to(model, place)
    finish(model, planner.report, cache_tokens)
    return model


def find_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    place = check_device(f"cuda:{device}" if isinstance(device, int) else device)
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {place}: torch finds {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=place).device
