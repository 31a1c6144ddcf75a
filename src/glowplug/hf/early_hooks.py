"""Wrap two steps of `from_pretrained` that come too early for any hook of a quantizer.

Importing this wraps them. A load without a `GlowplugConfig` passes through unchanged.
"""

import os
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from typing import Any

import transformers
from transformers import modeling_utils
from transformers.utils import cached_file

from glowplug.hf.quantization_config import QUANT_METHOD, GlowplugConfig
from glowplug.hf.structure import IMPLEMENTATION
from glowplug.models.config_files import MODELOPT_FILE

Step = Callable[..., Any]


def _accepting_any_checkpoint(get_quantizer: Step) -> Step:
    """transformers refuses a config of another class than the one that the checkpoint names."""

    @wraps(get_quantizer)
    def wrapper(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        # The config of a model that is on Glowplug has one, and so has its `config.json`.
        section = getattr(config, "quantization_config", None)
        if quantization_config is None and _is_ours(section):
            quantization_config = section
        if not _is_ours(quantization_config):
            return get_quantizer(config, quantization_config, *args, **kwargs)

        text_config = config.get_text_config(decoder=True)
        stored_section: Any = None
        for each in (text_config, config):
            section = vars(each).pop("quantization_config", None)
            if section and not _is_ours(section):
                stored_section = dict(section) if hasattr(section, "to_dict") else section
        attention = text_config._attn_implementation
        if attention is not None and IMPLEMENTATION in attention:
            # It is set once the attention modules have their layers.
            config._attn_implementation = attention = None
        if text_config._experts_implementation == IMPLEMENTATION:
            config._experts_implementation = None

        quantizer, *others = get_quantizer(config, quantization_config, *args, **kwargs)
        quantizer.stored_section, quantizer.own_attention = stored_section, attention
        return quantizer, *others

    return wrapper


def _fetching_modelopt_file(find_files: Step) -> Step:
    """transformers does not fetch ModelOpt's config, and no hook gets the options for the hub."""

    @wraps(find_files)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        found = find_files(*args, **kwargs)
        arguments = signature(find_files).bind(*args, **kwargs).arguments
        name = arguments["pretrained_model_name_or_path"]
        if name is None or (arguments.get("user_agent") or {}).get("quant") != QUANT_METHOD:
            return found
        # This cannot wait either, since transformers next opens a file to learn its dtype.
        for file in found[0]:
            if not os.fspath(file).lower().endswith(".safetensors"):
                raise ValueError(f"{file} is no safetensors file; pickled weights are never loaded")
        if not os.path.exists(name):
            cached_file(
                name,
                MODELOPT_FILE,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                **arguments["download_kwargs"],
            )
        return found

    return wrapper


def _is_ours(quantization_config: Any) -> bool:
    if isinstance(quantization_config, Mapping):
        return quantization_config.get("quant_method") == QUANT_METHOD
    return isinstance(quantization_config, GlowplugConfig)


def _wrap(name: str, make_wrapper: Callable[[Step], Step], *parameters: str) -> bool:
    """Wrap a function of `modeling_utils`, unless this release has none with these parameters."""
    step = getattr(modeling_utils, name, None)
    if step is None or not set(parameters) <= signature(step).parameters.keys():
        return False
    setattr(modeling_utils, name, make_wrapper(step))
    return True


_is_installed = _wrap(
    "get_hf_quantizer", _accepting_any_checkpoint, "config", "quantization_config"
) and _wrap(
    "_get_resolved_checkpoint_files",
    _fetching_modelopt_file,
    "pretrained_model_name_or_path",
    "user_agent",
    "download_kwargs",
)


def check_installed() -> None:
    """Raise `RuntimeError` if this release of transformers could not be wrapped."""
    if not _is_installed:
        raise RuntimeError(
            f"GlowplugConfig does not work with from_pretrained of transformers "
            f"{transformers.__version__}; use glowplug.hf.load, or a newer Glowplug"
        )
