"""The config of compressed-tensors, which llm-compressor writes.

It has groups of modules, each with a description of their weights and activations. A group's
`targets` and the `ignore` list hold module names, regexes after `re:`, and class names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glowplug.checkpoints.producers.arguments import PACKED_INTEGERS, scheme_of
from glowplug.checkpoints.producers.common import (
    EXPERTS_REGEX,
    QuantizationArgs,
    module_list,
    read_fields,
    read_table,
    set_kv_cache,
    word,
)
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme

_CLASS_NAME = re.compile(r"[A-Z]\w*")
_LINEAR = "Linear"
# Stands for any class of routed experts. Each model family has its own, such as `Qwen3MoeExperts`.
_EXPERTS = "Experts"
# A transform at one of these places was multiplied into the weights before they were saved.
_FOLDED_LOCATIONS = ("weight_input", "weight_output")


@dataclass(frozen=True)
class _Group:
    """An entry of `config_groups`. A group without `weights` is skipped, whatever else it has."""

    targets: Any = None
    weights: Any = None
    input_activations: Any = None
    format: Any = None


@dataclass(frozen=True)
class _TransformStep:
    location: str


@dataclass(frozen=True)
class _Transform:
    """With `requires_grad` it is still being trained, and is applied anew in every call."""

    apply: list[_TransformStep]
    requires_grad: bool = False


@dataclass(frozen=True)
class _TransformConfig:
    config_groups: dict[str, _Transform]


def read(config: Mapping[str, Any]) -> Quantization:
    ignored = module_list("ignore", config.get("ignore"))
    sparsity = read_table("sparsity_config", config.get("sparsity_config") or {})
    if config.get("transform_config") and not _is_folded(config["transform_config"]):
        # A rotation can also change the inputs of modules that are not quantized.
        refusal = "rotated weights that need work at run time (transform_config) are not supported"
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
    class_schemes = _add_groups(quantization, groups, word(config.get("format")))
    _add_classes(quantization, class_schemes)
    _ignore_classes(quantization, ignored, experts_are_targeted=_EXPERTS in class_schemes)
    set_kv_cache(quantization, config.get("kv_cache_scheme"))
    return quantization


def _is_folded(transform_config: Any) -> bool:
    """Whether the weights hold all of the transforms, so that nothing is left to do at run time."""
    try:
        config = read_fields("transform_config", transform_config, _TransformConfig)
    except ValueError:
        # A layout that we do not know may ask for anything.
        return False
    for transform in config.config_groups.values():
        locations = {word(step.location) for step in transform.apply}
        if transform.requires_grad or not locations.issubset(_FOLDED_LOCATIONS):
            return False
    return True


def _add_groups(
    quantization: Quantization, groups: Mapping[Any, Any], layout: str
) -> dict[str, Scheme]:
    """Add the targets that are names or regexes, and return the schemes of the classes.

    As in compressed-tensors, a target that is in several groups takes the last one's scheme, and
    regexes rank in alphabetical order. `layout` is the `format` of groups that name none.
    """
    rules: dict[str, Scheme] = {}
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
        scheme = _read_scheme(group, word(group.format) or layout)
        for target in targets:
            if target.startswith("re:"):
                rules[target.removeprefix("re:")] = scheme
            elif _CLASS_NAME.fullmatch(target):
                class_schemes[_class_kind(target)] = scheme
            else:
                quantization.named[target] = scheme
    quantization.rules = {regex: rules[regex] for regex in sorted(rules)}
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


def _read_scheme(group: _Group, layout: str) -> Scheme:
    weights = read_fields("weights", group.weights, QuantizationArgs)
    inputs = read_fields("input_activations", group.input_activations or {}, QuantizationArgs)
    if layout in ("", "mixed-precision"):
        layout = PACKED_INTEGERS
    return scheme_of(weights, inputs, layout)
