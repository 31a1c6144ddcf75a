"""The last step of `load` and `convert`: make the model call the layers that were swapped in."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from glowplug.conversion.module_methods import adapt_module_methods

# Importing these registers their implementations with transformers.
from glowplug.hf import attention, experts, saving  # noqa: F401

# Importing this one wraps the methods that start continuous batching.
from glowplug.hf.batching import methods  # noqa: F401
from glowplug.hf.computed_buffers import keep_computed_buffers
from glowplug.hf.decoder import MoveWatcher, PagedDecoder
from glowplug.hf.fixed_settings import record_fixed_settings
from glowplug.hf.invariance import install_torch_ops
from glowplug.hf.media import install_media
from glowplug.hf.model_forward import ModelForward, can_wrap_forward
from glowplug.hf.names import Renamer
from glowplug.hf.report import ConversionReport
from glowplug.hf.rotary import broadcast_rotary_products
from glowplug.hf.structure import IMPLEMENTATION, text_decoder
from glowplug.layers import LatentAttention, MoE, PagedAttention
from glowplug.models.shapes import Settings


def install(
    model: Any, report: ConversionReport, settings: Settings, cache_tokens: int | None
) -> None:
    """Point the model's attention, experts and cache at Glowplug, and set it up for inference."""
    _copy_configs(model)
    broadcast_rotary_products(model)
    keep_computed_buffers(model)

    decoder: Any = text_decoder(model)
    for module in decoder.modules():
        if isinstance(getattr(module, "moe", None), MoE):
            # Llama 4's experts have no config of their own.
            getattr(module, "config", decoder.config)._experts_implementation = IMPLEMENTATION
        elif isinstance(getattr(module, "paged", None), PagedAttention | LatentAttention):
            module.config._attn_implementation = IMPLEMENTATION
            decoder.config._attn_implementation = IMPLEMENTATION
    if decoder.config._attn_implementation == IMPLEMENTATION:
        install_media(model, decoder)
        _install_paged_cache(model, decoder, settings, cache_tokens, report)

    # `WeightManager` applies this to the names in a checkpoint.
    model.glowplug_rename = Renamer.for_model(model)
    model.glowplug_report = report
    tied_layers = [model.get_submodule(path) for path in getattr(model, "glowplug_ties", ())]
    adapt_module_methods(model, tied_layers)
    model.eval().requires_grad_(False)


def _copy_configs(model: nn.Module) -> None:
    """Give the model its own configs. Another model that shares them must keep its attention."""
    # With one memo, modules that shared a config share its copy.
    memo: dict[int, Any] = {}
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            module.config = copy.deepcopy(config, memo)  # type: ignore[assignment]


def _install_paged_cache(
    model: Any, decoder: Any, settings: Settings, cache_tokens: int | None, report: ConversionReport
) -> None:
    record_fixed_settings(decoder)
    if settings.batch_invariant:
        install_torch_ops(model, decoder)
    paged_decoder = PagedDecoder(decoder, settings, cache_tokens, report)
    decoder.forward = paged_decoder
    decoder.b12x_warmup_provider = paged_decoder
    decoder.add_module("glowplug_pages", MoveWatcher(paged_decoder))
    if model is not decoder and can_wrap_forward(model):
        model.forward = ModelForward(model, paged_decoder)
    if getattr(model, "generation_config", None) is not None:
        # `generate` must make a `DynamicCache`, the only kind that can become a paged one.
        model.generation_config = copy.deepcopy(model.generation_config)
        model.generation_config.cache_implementation = None
