"""The config of AMD's Quark.

It describes the weights, inputs and outputs of all linear modules, and of those that a wildcard
names. The KV cache is described as the outputs of the key and value projections.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from glowplug.checkpoints.producers.arguments import scheme_of
from glowplug.checkpoints.producers.common import (
    QuantizationArgs,
    describe_cache,
    is_plain_name,
    module_list,
    read_fields,
    read_table,
    set_kv_cache,
    wildcard_regex,
    word,
)
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme

_BITS_OF_FLOAT = {"fp8_e4m3": 8, "fp4": 4}
_INTEGER = re.compile(r"u?int(\d)")
_KV_PROJECTIONS = ("k_proj", "v_proj")
# The options of Quark's rotation algorithm that need work at run time.
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


@dataclass(frozen=True)
class _Module:
    """Each field is null, a `_Stage`, or a list of them in which each scales the one before."""

    weight: Any = None
    input_tensors: Any = None
    output_tensors: Any = None


@dataclass(frozen=True)
class _Stage:
    dtype: Any = None
    qscheme: Any = None
    group_size: Any = None
    block_size: Any = None
    scale_format: Any = None
    scale_type: Any = None
    is_dynamic: Any = None
    symmetric: Any = None


def read(config: Mapping[str, Any]) -> Quantization:
    if _rotates_at_run_time(config.get("algo_config")):
        refusal = "rotated weights that need work at run time (algo_config) are not supported"
        return Quantization(default=Scheme(refusal=refusal, rotated=True))
    if "global_quant_config" not in config:
        raise ValueError("Quark's config lacks global_quant_config")

    ignored = module_list("exclude", config.get("exclude"))
    layers = read_table("layer_quant_config", config.get("layer_quant_config") or {})
    by_class = read_table("layer_type_quant_config", config.get("layer_type_quant_config") or {})
    default = by_class.get("Linear") or config["global_quant_config"] or {}
    quantization = Quantization(
        default=_read_scheme(read_fields("global_quant_config", default, _Module)),
        ignored=set(ignored),
        ignored_regexes=[_to_regex(name) for name in ignored if not is_plain_name(name)],
        written=ignored + module_list("layer_quant_config", list(layers)),
    )
    for name, table in layers.items():
        module = read_fields(f"{name:.80}", table, _Module)
        if is_plain_name(name):
            quantization.named[name] = _read_scheme(module)
        else:
            quantization.rules[_to_regex(name)] = _read_scheme(module)
        if name.endswith(_KV_PROJECTIONS) and module.output_tensors:
            set_kv_cache(quantization, describe_cache(_read_arguments(module.output_tensors)))
    return quantization


def _rotates_at_run_time(algorithms: Any) -> bool:
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if isinstance(algorithm, Mapping) and any(map(algorithm.get, _ONLINE_ROTATIONS)):
            return True
    return False


def _to_regex(pattern: str) -> str:
    return pattern.removeprefix("re:") if pattern.startswith("re:") else wildcard_regex(pattern)


def _read_scheme(module: _Module) -> Scheme:
    if not module.weight:
        return UNQUANTIZED
    inputs = _read_arguments(module.input_tensors) if module.input_tensors else QuantizationArgs()
    return scheme_of(_read_arguments(module.weight), inputs, layout="of Quark")


def _read_arguments(described: Any) -> QuantizationArgs:
    """Say in compressed-tensors' terms how one tensor is quantized."""
    tables = described if isinstance(described, list) else [described]
    first, *outer = (read_fields("a tensor's quantization", table, _Stage) for table in tables)
    arguments = _read_stage(first)
    if not outer:
        return arguments
    # NVFP4's block scales are quantized in turn: to FP8, under one scale for the tensor.
    has_fp8_scales = [(word(s.dtype), word(s.qscheme)) for s in outer] == [
        ("fp8_e4m3", "per_tensor")
    ]
    if has_fp8_scales and arguments.strategy == "group":
        return replace(arguments, strategy="tensor_group", dynamic=outer[0].is_dynamic)
    return replace(arguments, strategy=f"{arguments.strategy}, in {len(tables)} stages")


def _read_stage(stage: _Stage) -> QuantizationArgs:
    dtype = word(stage.dtype)
    if dtype in _BITS_OF_FLOAT:
        number_type, num_bits = "float", _BITS_OF_FLOAT[dtype]
    elif integer := _INTEGER.fullmatch(dtype):
        number_type, num_bits = "int", int(integer[1])
    else:
        digit = re.search(r"\d+", dtype)
        number_type, num_bits = dtype, int(digit[0]) if digit else 0

    strategy, group_size = word(stage.qscheme).removeprefix("per_"), stage.group_size
    block = stage.block_size
    if strategy == "block" and isinstance(block, list) and len(block) == 2 and block[0] == 1:
        # Blocks of one row are another way to write groups.
        strategy, group_size, block = "group", block[1], None
    has_exponents = "e8m0" in word(stage.scale_format) + word(stage.scale_type)
    return QuantizationArgs(
        type=number_type,
        num_bits=num_bits,
        strategy=strategy,
        group_size=group_size,
        block_structure=block,
        scale_dtype="e8m0" if has_exponents else "float",
        symmetric=stage.symmetric,
        dynamic=stage.is_dynamic,
    )
