"""Put a transformers model that is in memory on Glowplug."""

import logging
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from glowplug._util.checks import check_flag, resolve_device
from glowplug._util.messages import with_printable_errors
from glowplug._util.module_patterns import first_match
from glowplug._util.text import printable
from glowplug.checkpoints.schemes import Quantization
from glowplug.conversion.adapters import adapters_lifted, is_adapter_wrapper
from glowplug.conversion.checks import check_strictly, check_values, why_slow
from glowplug.conversion.offload import (
    DenseWeights,
    accelerate_hooks,
    check_not_offloaded_otherwise,
    copy_offload_tables,
)
from glowplug.conversion.places import Place, find_places, hand_over
from glowplug.conversion.report import warn_of_unsupported
from glowplug.formats import get_format
from glowplug.hf.checks import check_cache_tokens, check_pdl_variable
from glowplug.hf.fused.install import fuse_blocks
from glowplug.hf.install import install
from glowplug.hf.invariance import check_invariance
from glowplug.hf.planner import Planner
from glowplug.hf.swaps import Swap, SwapBuilder
from glowplug.layers import Linear
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer
from glowplug.models.config import read_config
from glowplug.models.shapes import ModelShapes, Settings
from glowplug.selection import BackendChoice, check_backend_choice
from glowplug.weights import WeightManager

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


@with_printable_errors
def convert(
    model: M,
    *,
    quantize: str | None = None,
    device: torch.device | str | int | None = None,
    kv_dtype: torch.dtype | str | None = None,
    backend: BackendChoice = "auto",
    activations: str = "auto",
    page_size: int = 64,
    cache_tokens: int | None = None,
    fuse: bool = True,
    quantize_head: str | None = None,
    pdl: str | bool = "auto",
    method: str = "max",
    ignore: Sequence[str] | str | None = None,
    strict: bool = False,
    batch_invariant: bool = False,
) -> M:
    """Put a dense transformers model on Glowplug, in place.

    Its linear layers, experts and attention are replaced one at a time, and each dense weight is
    freed as soon as it has been packed. A module that Glowplug cannot take stays as it is, with an
    `UnsupportedWarning`. Everything is checked first, so a refused model is unchanged. LoRA
    adapters, hooks and accelerate's offload keep working.

    Args:
        model: An unquantized transformers model, or a PEFT model around one. Its dtype becomes that
            of the layers.
        quantize: The format to quantize to, such as `"nvfp4"`. The head and routers stay as they
            are. By default nothing is quantized.
        device: Where the model is to end up. Its layers are quantized there, so the dense model
            need not fit. By default the model stays where it is.
        kv_dtype: The dtype of the KV cache. By default it is the model's.
        backend: `"auto"`, the name of the one back end to use, or a list of names in order of
            preference.
        activations: Whether the layers quantize their inputs, as for `Linear`.
        page_size: The number of tokens in a page of the KV cache.
        cache_tokens: A fixed size for the KV cache of all sequences. By default it grows as needed.
        fuse: Run each decoder block that is known to match as a few fused kernels. Module names,
            state dicts and hooks work as they do without it.
        quantize_head: The format for an unquantized head, such as `"fp8_channel"`. By default it
            stays as it is.
        pdl: Whether decode steps use programmatic dependent launch: `"on"` or True, `"off"` or
            False, or `"auto"`, for only where warmup has checked it on the GPU.
        method: How `quantize` and `quantize_head` choose scales: `"max"` or `"search"`.
        ignore: Glob patterns of the modules that stay as they are, such as `"*.down_proj"`.
        strict: Raise for a module that Glowplug cannot take, or that would run on a slow back end
            on a GPU.
        batch_invariant: Give a token's logits the same bits alone and in any batch, and in prefill,
            chunked prefill or decode, at a cost in speed. It needs the Triton back end.

    Returns:
        `model`, set up for inference. Its `glowplug_report` lists the modules that were converted
        and the blocks that are fused, and gives the reason for each that is not.

    Raises:
        TypeError: `model` is no transformers model.
        ValueError: An argument is invalid, the model is already quantized or on Glowplug, a
            weight has no values or, with `quantize`, holds NaN or infinity, or `strict` finds a
            slow path.
        NoBackendError: No back end that `backend` allows can run one of the layers.
    """
    started = time.perf_counter()
    network = _check_model(model)
    check_flag("strict", strict)
    check_cache_tokens(cache_tokens)
    backend = check_backend_choice(backend)
    destination = None if device is None else resolve_device(device)
    settings = Settings(
        dtype=network.dtype,
        kv_dtype=kv_dtype,  # type: ignore[arg-type]
        page_size=page_size,
        activations=activations,
        quantize=quantize,
        fuse=fuse,
        quantize_head=quantize_head,
        pdl=pdl,  # type: ignore[arg-type]
        method=method,
        ignore=ignore,  # type: ignore[arg-type]
        batch_invariant=batch_invariant,
    )
    check_pdl_variable(settings.pdl)
    check_not_offloaded_otherwise(network, will_move=destination is not None)

    # The model is converted as if it had no adapters, which then go around the new layers.
    with adapters_lifted(network) as dense_adapters:
        shapes = _read_shapes(network)
        builder = SwapBuilder(settings, backend)
        planner = Planner(network, shapes, builder)
        swaps = planner.plan()
        report = planner.report
        for path, reason in dense_adapters.items():
            if first_match(path, settings.ignore) is None:
                report.add_unsupported(path, reason)
        if settings.batch_invariant:
            check_invariance(network, report, strict=strict)
        devices = [destination or _weights_of(swap, network).device for swap in swaps]
        slow = _check_swaps(network, swaps, devices, backend)
        if strict:
            check_strictly(report.unsupported | slow)
            for swap in swaps:
                swap.layer.strict = True
        _apply_swaps(network, swaps, devices)
        if destination is not None:
            nn.Module.to(network, destination)
        install(network, report, settings, cache_tokens)
        fuse_blocks(network, shapes, report, fuse=settings.fuse)
    if destination is not None:
        _move_adapters(network, destination)
    warn_of_unsupported(report)
    seconds = time.perf_counter() - started
    logger.info("Converted %s in %.1f s: %s", type(model).__name__, seconds, report.summary())
    return model


def _read_shapes(model: PreTrainedModel) -> ModelShapes:
    # The class of the model in memory counts, and not the one that it was saved as.
    config = model.config.to_dict() | {"architectures": None}
    return read_config(type(model).__name__, config, Quantization(), type(model))


def _check_model(model: Any) -> PreTrainedModel:
    """Return the transformers model, which PEFT may have wrapped."""
    network = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    if not isinstance(network, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(network).__name__}")
    if any(isinstance(module, Layer) for module in network.modules()):
        raise ValueError("the model is on Glowplug already")
    if getattr(network, "hf_quantizer", None) is not None:
        raise ValueError("transformers has quantized this model; give its checkpoint to load()")
    return network


def _weights_of(swap: Swap, model: nn.Module) -> DenseWeights:
    return DenseWeights.of(swap.module, Place.at(model, swap.path))


def _check_swaps(
    model: nn.Module, swaps: list[Swap], devices: list[torch.device], backend: BackendChoice
) -> dict[str, str]:
    """Raise if a layer could not be loaded. Return, by path, why any would be slow."""
    # Such a model is converted without weights.
    is_all_meta = all(parameter.is_meta for parameter in model.parameters())
    slow = {}
    for swap, device in zip(swaps, devices, strict=True):
        reason = why_slow(swap.layer.spec, device, backend)
        if reason is not None:
            slow[swap.path] = reason
        weights = _weights_of(swap, model)
        layer = swap.layer
        will_quantize = isinstance(layer, WeightedLayer) and get_format(layer.spec.format).quantized
        for name, parameter in swap.weights.items():
            has_values = not parameter.is_meta or weights.hook is not None
            if not has_values and not (is_all_meta and device.type == "meta"):
                raise ValueError(
                    f"{printable(swap.path)}.{name} has no values: it is offloaded or not loaded"
                )
            if will_quantize:
                check_values(f"{swap.path}.{name}", weights.read(name))
    return slow


def _apply_swaps(model: nn.Module, swaps: list[Swap], devices: list[torch.device]) -> None:
    copy_offload_tables(model)
    # A swap refers to its dense weights. Popping it lets them be freed once they are packed.
    while swaps:
        swap, device = swaps.pop(), devices.pop()
        weights = _weights_of(swap, model)
        if device.type != "meta":
            WeightManager(swap.layer).load({n: weights.read(n) for n in swap.weights}, device)
        hooks = []
        if isinstance(swap.layer, Linear):
            hand_over(swap.module, swap.layer)
            hooks = list(accelerate_hooks(swap.module))
        swap.apply(model)
        weights.hand_over(swap.layer, swap.weights, hooks)


def _move_adapters(model: nn.Module, device: torch.device) -> None:
    for wrapper in find_places(model, is_adapter_wrapper):
        wrapper.to(device)
