"""The config of compressed-tensors, which llm-compressor writes.

It has groups of modules, each with a description of their weights and activations. A group's
`targets` and the `ignore` list hold module names, regexes after `re:`, and class names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glowplug.checkpoints.producers.common import (
    EXPERTS_REGEX,
    QuantizationArgs,
    block_size,
    module_list,
    read_fields,
    read_table,
    set_kv_cache,
    word,
)
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme
from glowplug.formats import FORMATS, Format
from glowplug.formats.base import DeclaredWeights

_CLASS_NAME = re.compile(r"[A-Z]\w*")
_LINEAR = "Linear"
# Stands for any class of routed experts. Each model family has its own, such as `Qwen3MoeExperts`.
_EXPERTS = "Experts"
# The `group_size` that means one scale per row.
_WHOLE_ROW = -1


@dataclass(frozen=True)
class _Group:
    """An entry of `config_groups`. A group without `weights` is skipped, whatever else it has."""

    targets: Any = None
    weights: Any = None
    input_activations: Any = None


def read(config: Mapping[str, Any]) -> Quantization:
    ignored = module_list("ignore", config.get("ignore"))
    sparsity = read_table("sparsity_config", config.get("sparsity_config") or {})
    if config.get("transform_config"):
        # A rotation can also change the inputs of modules that are not quantized.
        refusal = "rotated weights (transform_config) are not supported"
        return Quantization(default=Scheme(refusal=refusal, rotated=True))

    quantization = Quantization(
        ignored=set(ignored),
        ignored_regexes=[name.removeprefix("re:") for name in ignored if name.startswith("re:")],
        loose=False,
        written=list(ignored),
    )
    if word(sparsity.get("format")) not in ("", "dense"):
        refusal = "packed sparse weights (sparsity_config) are not supported"
        quantization.default = Scheme(refusal=refusal)
        return quantization
    if not sparsity and "config_groups" not in config:
        raise ValueError("compressed-tensors' config lacks config_groups")

    groups = read_table("config_groups", config.get("config_groups") or {})
    class_schemes = _add_groups(quantization, groups)
    _add_classes(quantization, class_schemes)
    _ignore_classes(quantization, ignored, experts_are_targeted=_EXPERTS in class_schemes)
    set_kv_cache(quantization, config.get("kv_cache_scheme"))
    return quantization


def _add_groups(quantization: Quantization, groups: Mapping[Any, Any]) -> dict[str, Scheme]:
    """Add the targets that are names or regexes, and return the schemes of the classes.

    A target that is in several groups takes the first one's scheme.
    """
    class_schemes: dict[str, Scheme] = {}
    for key, table in groups.items():
        name = f"{key!s:.80}"
        group = read_fields(name, table, _Group)
        if group.weights is None:
            continue
        targets = module_list("targets", group.targets)
        if not targets:
            raise ValueError(f"{name} lacks targets")
        quantization.written += targets
        scheme = _read_scheme(group)
        for target in targets:
            if target.startswith("re:"):
                quantization.rules.setdefault(target.removeprefix("re:"), scheme)
            elif _CLASS_NAME.fullmatch(target):
                class_schemes.setdefault(_class_kind(target), scheme)
            else:
                quantization.named.setdefault(target, scheme)
    return class_schemes


def _class_kind(class_name: str) -> str:
    return _EXPERTS if _EXPERTS in class_name else class_name


def _add_classes(quantization: Quantization, class_schemes: dict[str, Scheme]) -> None:
    """Apply the classes that were targets. They rank below names and regexes."""
    if _EXPERTS in class_schemes:
        quantization.rules.setdefault(EXPERTS_REGEX, class_schemes[_EXPERTS])
    quantization.default = class_schemes.get(_LINEAR, UNQUANTIZED)
    if not quantization.used():
        # Only unknown classes are targeted. No module has their names, but recording them shows
        # that the config quantizes something.
        quantization.named |= class_schemes


def _ignore_classes(
    quantization: Quantization, ignored: list[str], *, experts_are_targeted: bool
) -> None:
    classes = {_class_kind(name) for name in ignored if _CLASS_NAME.fullmatch(name)}
    if _EXPERTS in classes:
        quantization.ignored_regexes.append(EXPERTS_REGEX)
    if _LINEAR in classes:
        # Experts count as `Linear` modules, unless a target shows that they have their own class.
        all_modules, all_but_experts = "", f"(?!{EXPERTS_REGEX})"
        quantization.ignored_regexes.append(
            all_but_experts if experts_are_targeted else all_modules
        )


def _read_scheme(group: _Group) -> Scheme:
    weights = read_fields("weights", group.weights, QuantizationArgs)
    codec = _find_format(weights)
    if codec is None:
        return Scheme(refusal=f"{_describe(weights)} are not supported")
    if weights.symmetric is False or word(weights.actorder) in ("group", "dynamic"):
        return Scheme(refusal="weights with zero points or reordered groups are not supported")

    inputs = read_fields("input_activations", group.input_activations or {}, QuantizationArgs)
    if inputs.num_bits != weights.num_bits or word(inputs.type) == "int":
        return Scheme(codec.name, weight_only=True)
    # `dynamic` may also be "local", which means dynamic block scales under a static global one.
    is_static = word(inputs.dynamic) != "true"
    return Scheme(codec.name, calibrated=is_static and codec.has_global_scale)


def _find_format(weights: QuantizationArgs) -> Format | None:
    declared = DeclaredWeights(
        type=word(weights.type),
        num_bits=weights.num_bits,
        strategy=word(weights.strategy) or _implied_strategy(weights),
        group_size=weights.group_size,
        block=block_size(weights.block_structure),
        scale_dtype=word(weights.scale_dtype),
    )
    for codec in FORMATS.values():
        if codec.matches_config(declared):
            return codec
    return None


def _implied_strategy(weights: QuantizationArgs) -> str:
    if weights.block_structure:
        return "block"
    if weights.group_size == _WHOLE_ROW:
        return "channel"
    return "group" if weights.group_size else "tensor"


def _describe(weights: QuantizationArgs) -> str:
    """Return words such as "4-bit int weights with a scale per group 128"."""
    number_type = word(weights.type) or "int"
    strategy = word(weights.strategy) or "group"
    size = word(weights.block_structure or weights.group_size)
    scaled_unit = f"{strategy} {size}".strip()
    return f"{word(weights.num_bits)}-bit {number_type} weights with a scale per {scaled_unit}"
