"""NVIDIA ModelOpt's config, from `hf_quant_config.json` or from `config.json`."""

import re
from collections.abc import Mapping
from typing import Any

from glowplug.checkpoints.producers.common import (
    module_list,
    module_lists,
    read_table,
    set_kv_cache,
    wildcard_regex,
    word,
)
from glowplug.checkpoints.schemes import Quantization, Scheme
from glowplug.formats import FORMATS, get_format

_IGNORE_KEYS = ("exclude_modules", "ignore")
# Names that some exports have for an algorithm.
_ALIASES = {"FP8_BLOCK_SCALES": "FP8_PB_WO"}
_WILDCARD = re.compile(r"[*?\[]")


def read(config: Mapping[str, Any]) -> Quantization:
    ignored = module_lists(config, *_IGNORE_KEYS)
    quantization = Quantization(
        ignored=set(ignored),
        ignored_regexes=[wildcard_regex(name) for name in ignored if _WILDCARD.search(name)],
        written=list(ignored),
    )
    if word(config.get("quant_algo")) == "mixed_precision":
        _add_layers(quantization, read_table("quantized_layers", config.get("quantized_layers")))
    else:
        quantization.default = _read_scheme(config)
        if quantization.default.format == "nvfp4" and _groups_lack_activations(config):
            quantization.default = Scheme("nvfp4", weight_only=True)
        if not any(key in config for key in _IGNORE_KEYS):
            # The earliest exports have no such list, and leave the head unquantized.
            quantization.ignored.add("lm_head")
    set_kv_cache(quantization, config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"))
    return quantization


def _groups_lack_activations(config: Mapping[str, Any]) -> bool:
    """Some exports of weights alone say `NVFP4`, and only their `config_groups` tell the rest."""
    groups = config.get("config_groups")
    if not groups or not isinstance(groups, Mapping):
        return False
    return all(
        isinstance(group, Mapping) and not group.get("input_activations")
        for group in groups.values()
    )


def _add_layers(quantization: Quantization, layers: Mapping[str, Any]) -> None:
    """Add `quantized_layers`, which maps module names and wildcards to their algorithms."""
    quantization.written += module_list("quantized_layers", list(layers))
    for name, entry in layers.items():
        scheme = _read_scheme(read_table(f"{name:.80}", entry))
        if _WILDCARD.search(name):
            quantization.rules[wildcard_regex(name)] = scheme
        else:
            quantization.named[name] = scheme


def _read_scheme(table: Mapping[str, Any]) -> Scheme:
    if "quant_algo" not in table:
        raise ValueError("ModelOpt's config lacks quant_algo")
    algorithm = word(table["quant_algo"]).upper() or "NONE"
    scheme = _scheme_of_algorithm(_ALIASES.get(algorithm, algorithm))
    if scheme is None:
        return Scheme(refusal=f"ModelOpt's {algorithm} is not supported")
    group_size = get_format(scheme.format).block[1]
    declared = table.get("group_size")
    if group_size > 1 and declared not in (None, group_size):
        return Scheme(
            refusal=f"{algorithm} needs groups of {group_size}; group_size is {declared!r:.40}"
        )
    return scheme


def _scheme_of_algorithm(algorithm: str) -> Scheme | None:
    for codec in FORMATS.values():
        if algorithm == codec.modelopt_algorithm:
            # ModelOpt calibrates an input scale for the formats that have one scale per matrix.
            return Scheme(codec.name, calibrated=codec.shares_global_scale)
        if algorithm == codec.modelopt_weight_only_algorithm:
            return Scheme(codec.name, weight_only=True)
    return None
