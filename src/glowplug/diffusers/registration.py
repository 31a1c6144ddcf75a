"""Make diffusers know Glowplug. All changes to diffusers' own classes are here.

diffusers has no function to register a quantizer, and no hooks for the rest. Each wrapper calls the
original unchanged unless it is given Glowplug's config, or a model with Glowplug's layers.
"""

import copy
import importlib
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from accelerate.hooks import remove_hook_from_module
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.hooks import group_offloading
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin
from diffusers.quantizers import PipelineQuantizationConfig, auto
from diffusers.utils import is_transformers_available
from torch import nn

from glowplug._util.checks import resolve_device
from glowplug.conversion.adapters import is_adapter_wrapper
from glowplug.conversion.offload_hook import offload_layer
from glowplug.conversion.places import Place, find_places, hidden
from glowplug.diffusers.config import GlowplugConfig, LayerKind, Method, describe_saved
from glowplug.diffusers.quantizer import GlowplugQuantizer
from glowplug.layers import Linear
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer

_Original = Callable[..., Any]


def register() -> None:
    if Method.GLOWPLUG in auto.AUTO_QUANTIZER_MAPPING:
        return
    auto.AUTO_QUANTIZER_MAPPING[Method.GLOWPLUG.value] = GlowplugQuantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.GLOWPLUG.value] = GlowplugConfig
    _wrap(auto.DiffusersAutoQuantizer, "merge_quantization_configs", _merge_configs)
    _wrap(PipelineQuantizationConfig, "post_init", _register_with_transformers)
    _wrap(ModelMixin, "save_pretrained", _save)
    _wrap(ModelMixin, "enable_layerwise_casting", _cast_only_dense_layers)
    _wrap(DiffusionPipeline, "enable_sequential_cpu_offload", _offload_sequentially)
    _wrap(DiffusionPipeline, "enable_group_offload", _refuse_group_offload_of_pipeline)
    _wrap(group_offloading, "_apply_group_offloading", _refuse_group_offload)
    _wrap(FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict", _expand_flux_lora)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function, a method or a class method with `wrapper(original, ...)`."""
    member = inspect.getattr_static(owner, name)
    is_class_method = isinstance(member, classmethod)
    original = member.__func__ if is_class_method else member

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(replacement) if is_class_method else replacement)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, Layer)


def _has_layers(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(_is_layer, model.modules()))


# Loading and saving


def _merge_configs(
    original: _Original, cls: type, quantization_config: Any, quantization_config_from_args: Any
) -> Any:
    """diffusers would drop our config for the checkpoint's, or refuse a method that it lacks."""
    stored, given = quantization_config, quantization_config_from_args
    if not isinstance(given, GlowplugConfig):
        return original(cls, stored, given)
    merged = copy.copy(given)
    if stored.get("quant_method") == Method.GLOWPLUG:
        saved: Any = GlowplugConfig.from_dict(stored)
        merged.saved_layers = saved.saved_layers
    else:
        merged.foreign_config = stored
    return merged


def _register_with_transformers(original: _Original, config: Any) -> None:
    """A pipeline takes a `quant_backend` only if both libraries know it."""
    if config.quant_backend == Method.GLOWPLUG and is_transformers_available():
        importlib.import_module("glowplug.hf")
    original(config)


def _save(original: _Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Name each layer's format in the config. Without Glowplug, diffusers refuses that config."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {path: module for path, module in modules if isinstance(module, Linear)}
    if not layers:
        return original(model, *args, **kwargs)
    if any(map(is_adapter_wrapper, model.modules())):
        raise ValueError(
            f"{type(model).__name__} has adapters, which from_pretrained could not read back. Save "
            "them with save_lora_adapter, unload them, and then save the model"
        )
    if kwargs.get("use_flashpack"):
        raise ValueError("FlashPack would cast the packed weights; save them as safetensors")
    kinds = {}
    for path, layer in layers.items():
        layer.check_usable()
        spec = layer.spec
        method = layer.weight_methods["weight"]
        kinds[path] = LayerKind(
            spec.format,
            method,
            spec.calibrated,
            spec.weight_only,
            spec.row_scales,
            **spec.group_fields,
        )
    activations = next(iter(layers.values())).spec.activations
    model.register_to_config(quantization_config=describe_saved(kinds, activations))
    return original(model, *args, **kwargs)


def _expand_flux_lora(
    original: _Original, cls: type, transformer: Any, lora_state_dict: dict[str, Any]
) -> Any:
    """Flux's LoRA loader looks for each weight's shape in the state dict, where ours are packed."""
    if not _has_layers(transformer):
        return original(cls, transformer, lora_state_dict)
    weights = dict(transformer.named_parameters())
    for path, module in transformer.named_modules():
        if isinstance(module, Linear):
            weights[f"{path}.weight"] = module.weight
    vars(transformer)["state_dict"] = weights.copy
    try:
        return original(cls, transformer, lora_state_dict)
    finally:
        del vars(transformer)["state_dict"]


# Saving memory


def _cast_only_dense_layers(original: _Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with hidden(find_places(model, _is_layer)):
        return original(model, *args, **kwargs)


def _offload_sequentially(original: _Original, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let accelerate offload all but our layers, whose buffers it would move behind their backs."""
    places: dict[Any, list[Place]] = {}
    staying: set[nn.Module] = set()
    for name, component in pipeline.components.items():
        if _has_layers(component):
            found = find_places(component, _is_layer)
            places.update(found)
            if name in pipeline._exclude_from_cpu_offload:
                staying.update(found)
    for layer in places:
        if layer.weights_on_host and "_hf_hook" not in vars(layer):
            raise ValueError("the blocks are offloaded already; call restore_blocks first")

    with hidden(places):
        result = original(pipeline, *args, **kwargs)
    device = resolve_device(pipeline._offload_device)
    for layer in places:
        remove_hook_from_module(layer)
        if isinstance(layer, WeightedLayer) and layer not in staying:
            offload_layer(layer, device)
        else:
            layer.to(device)
    return result


def _check_group_offload(model: Any) -> None:
    if _has_layers(model):
        raise ValueError(
            f"group offload cannot move the packed weights of {type(model).__name__}; use "
            "glowplug.blocks.offload_blocks, which also copies each block while another runs"
        )


def _refuse_group_offload(original: _Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    _check_group_offload(module)
    return original(module, *args, **kwargs)


def _refuse_group_offload_of_pipeline(
    original: _Original, pipeline: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Refuse before any other component has been offloaded."""
    arguments = inspect.signature(original).bind(pipeline, *args, **kwargs).arguments
    excluded = arguments.get("exclude_modules") or ()
    for name, component in pipeline.components.items():
        if name not in ([excluded] if isinstance(excluded, str) else excluded):
            _check_group_offload(component)
    return original(pipeline, *args, **kwargs)
