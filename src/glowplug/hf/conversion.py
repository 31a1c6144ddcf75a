"""Put a transformers model that is in memory on Glowplug."""

import logging
import time
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from glowplug._util.checks import resolve_device
from glowplug.checkpoints.schemes import Quantization
from glowplug.hf.checks import check_backend_accepts, check_cache_tokens, check_pdl_variable
from glowplug.hf.fused.install import fuse_blocks
from glowplug.hf.install import install
from glowplug.hf.planner import Planner
from glowplug.hf.report import ConversionReport, warn_of_unsupported
from glowplug.hf.swaps import Swap, SwapBuilder
from glowplug.layers.base import Layer
from glowplug.models.config import read_config
from glowplug.models.shapes import ModelShapes, Settings
from glowplug.selection import BackendChoice, check_backend_choice
from glowplug.weights import WeightManager

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=PreTrainedModel)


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
) -> M:
    """Put a dense transformers model on Glowplug, in place.

    Its linear layers, experts and attention are replaced one at a time, and each dense weight is
    freed as soon as it has been packed. A module that Glowplug cannot take stays as it is, with an
    `UnsupportedWarning`. Everything is checked first, so a refused model is unchanged.

    Args:
        model: An unquantized transformers model. Its dtype becomes that of the layers.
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

    Returns:
        `model`, set up for inference. Its `glowplug_report` lists the modules that were converted
        and the blocks that are fused, and gives the reason for each that is not.

    Raises:
        TypeError: `model` is no transformers model.
        ValueError: An argument is invalid, the model is already quantized or on Glowplug, or a
            weight is offloaded or, with `quantize`, holds NaN or infinity.
        NoBackendError: No back end that `backend` allows can run one of the layers.
    """
    started = time.perf_counter()
    _check_model(model)
    check_cache_tokens(cache_tokens)
    backend = check_backend_choice(backend)
    destination = None if device is None else resolve_device(device)
    settings = Settings(
        dtype=model.dtype,
        kv_dtype=kv_dtype,  # type: ignore[arg-type]
        page_size=page_size,
        activations=activations,
        quantize=quantize,
        fuse=fuse,
        quantize_head=quantize_head,
        pdl=pdl,  # type: ignore[arg-type]
    )
    check_pdl_variable(settings.pdl)
    report = swap_dense_layers(model, SwapBuilder(settings, backend), destination)
    install(model, report, settings, cache_tokens)
    fuse_blocks(model, _read_shapes(model), report, fuse=settings.fuse)
    warn_of_unsupported(report)
    seconds = time.perf_counter() - started
    logger.info("Converted %s in %.1f s: %s", type(model).__name__, seconds, report.summary())
    return model


def swap_dense_layers(
    model: PreTrainedModel, builder: SwapBuilder, device: torch.device | None
) -> ConversionReport:
    """Replace the model's modules with layers that hold their weights, and move it to `device`."""
    planner = Planner(model, _read_shapes(model), builder)
    swaps = planner.plan()

    layer_devices = [device or next(swap.module.parameters()).device for swap in swaps]
    for swap, layer_device in zip(swaps, layer_devices, strict=True):
        check_backend_accepts(swap, layer_device, builder.backend)
    for swap in swaps:
        _check_weights(swap, model, will_quantize=builder.settings.quantize is not None)

    # A swap refers to its dense weights. Popping it lets them be freed once they are packed.
    while swaps:
        swap = swaps.pop()
        layer_device = layer_devices.pop()
        if layer_device.type != "meta":
            WeightManager(swap.layer).load(dict(swap.weights), layer_device)
        swap.apply(model)
    if device is not None:
        torch.nn.Module.to(model, device)
    return planner.report


def _read_shapes(model: PreTrainedModel) -> ModelShapes:
    # The class of the model in memory counts, and not the one that it was saved as.
    config = model.config.to_dict() | {"architectures": None}
    return read_config(type(model).__name__, config, Quantization())


def _check_model(model: object) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if any(isinstance(module, Layer) for module in model.modules()):
        raise ValueError("the model is on Glowplug already")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("transformers has quantized this model; give its checkpoint to load()")


def _check_weights(swap: Swap, model: PreTrainedModel, *, will_quantize: bool) -> None:
    """Raise for a weight that could not be loaded into its layer."""
    for name, weight in swap.weights.items():
        if weight.is_meta:
            # A model that is wholly on the meta device is converted without weights.
            if model.device.type != "meta":
                raise ValueError(f"{swap.path}.{name} has no values: it is offloaded or not loaded")
        elif will_quantize and name != "sinks":
            extremes = torch.stack(weight.aminmax())
            if not extremes.isfinite().all():
                raise ValueError(f"{swap.path}.{name} holds NaN or infinity")
