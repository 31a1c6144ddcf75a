"""The configs of AWQ and GPTQ, and what they share with compressed-tensors' for 4-bit integers."""

import re
from collections.abc import Mapping
from typing import Any

from glowplug._util.schema import convert
from glowplug.checkpoints.producers.common import (
    module_list,
    module_lists,
    read_table,
    set_kv_cache,
    word,
)
from glowplug.checkpoints.schemes import UNQUANTIZED, Packing, Quantization, Scheme
from glowplug.formats.int4 import DEFAULT_GROUP_SIZE, WHOLE_ROWS

_BITS = 4
_STORED_GROUP_SIZES = (32, 64, 96, 128, WHOLE_ROWS)
_HEAD = "lm_head"
# The prefixes of a pattern in GPTQModel's `dynamic`. One with neither has overrides too.
_UNQUANTIZED_PREFIX = "-:"
_OVERRIDE_PREFIX = "+:"


def int4_scheme(
    packing: Packing,
    group_size: Any,
    *,
    zero_points: bool,
    act_order: bool = False,
    method: str = "max",
) -> Scheme:
    """Return the scheme of 4-bit integer weights, or a refusal of their `group_size`."""
    if type(group_size) is not int or group_size not in _STORED_GROUP_SIZES:
        return Scheme(
            refusal=f"4-bit int weights in groups of {word(group_size) or None} are not "
            "supported; group_size must be 32, 64, 96, 128, or -1 for whole rows"
        )
    return Scheme(
        "int4",
        weight_only=True,
        method=method,
        packing=packing,
        group_size=group_size,
        zero_points=zero_points,
        # Within one group, the order of the columns does not matter.
        act_order=act_order and group_size != WHOLE_ROWS,
    )


def read(config: Mapping[str, Any]) -> Quantization:
    """Read a config whose `quant_method` is "awq" or "gptq"."""
    quantization = Quantization(default=_scheme(config))
    _leave_out_modules(quantization, config)
    _add_overrides(quantization, config)
    _keep_to_listed_modules(quantization, config)
    set_kv_cache(quantization, config.get("kv_cache_scheme"))
    return quantization


def _keep_to_listed_modules(quantization: Quantization, config: Mapping[str, Any]) -> None:
    """transformers' GPTQ may list the modules of a block that are quantized."""
    listed = convert(
        "modules_in_block_to_quantize",
        config.get("modules_in_block_to_quantize") or [],
        list[list[str]],
    )
    for name in module_list("modules_in_block_to_quantize", [n for each in listed for n in each]):
        quantization.rules.setdefault(rf"(.*\.)?{re.escape(name)}$", quantization.default)
    if listed:
        if config.get(_HEAD) is True:
            quantization.named[_HEAD] = quantization.default
        quantization.default = UNQUANTIZED


def _leave_out_modules(quantization: Quantization, config: Mapping[str, Any]) -> None:
    """An entry names every module whose name contains it."""
    ignored = module_lists(config, "modules_to_not_convert")
    quantization.written += ignored
    quantization.ignored_regexes += [f".*{re.escape(name)}" for name in ignored]
    if config.get(_HEAD) is not True:
        quantization.ignored.add(_HEAD)


def _add_overrides(quantization: Quantization, config: Mapping[str, Any]) -> None:
    """Read `dynamic`. As in GPTQModel, exclusions rank first, and then the first match wins."""
    dynamic = read_table("dynamic", config.get("dynamic") or {})
    for pattern in module_list("dynamic", list(dynamic)):
        quantization.written.append(pattern)
        if pattern.startswith(_UNQUANTIZED_PREFIX):
            quantization.ignored_regexes.append(pattern.removeprefix(_UNQUANTIZED_PREFIX))
            continue
        overrides = read_table(f"dynamic.{pattern:.80}", dynamic[pattern] or {})
        scheme = _scheme({**config, **overrides})
        quantization.rules.setdefault(pattern.removeprefix(_OVERRIDE_PREFIX), scheme)


def _scheme(config: Mapping[str, Any]) -> Scheme:
    method = word(config.get("quant_method")).upper()
    bits = _first_of(config, "bits", "w_bit", default=None)
    if bits is None:
        return Scheme(refusal=f"quant_method is {method.lower()}, and {method}'s config needs bits")
    if bits != _BITS:
        return Scheme(refusal=f"{word(bits)}-bit {method} weights are not supported, only 4-bit")
    pack_dtype = word(config.get("pack_dtype")).removeprefix("torch.")
    if pack_dtype not in ("", "int32"):
        return Scheme(refusal=f"{method} must be packed in int32; pack_dtype is {pack_dtype}")
    if config.get("rotation"):
        refusal = f"{method} weights with a {word(config['rotation'])} rotation are not supported"
        return Scheme(refusal=refusal, rotated=True)
    group_size = _first_of(config, "group_size", "q_group_size", default=DEFAULT_GROUP_SIZE)
    return _awq_scheme(config, group_size) if method == "AWQ" else _gptq_scheme(config, group_size)


def _awq_scheme(config: Mapping[str, Any], group_size: Any) -> Scheme:
    layouts = [word(config.get(key)) for key in ("version", "format", "checkpoint_format")]
    if word(config.get("backend")) == "llm-awq":
        layouts.append("llm-awq")
    for layout in layouts:
        if layout not in ("", "gemm"):
            return Scheme(refusal=f"AWQ's layout {layout} is not supported, only gemm")
    zero_points = _flag(config, "zero_point", default=not _flag(config, "sym", default=False))
    return int4_scheme(Packing.AWQ, group_size, zero_points=zero_points)


def _gptq_scheme(config: Mapping[str, Any], group_size: Any) -> Scheme:
    layouts = {word(config.get(key)) for key in ("checkpoint_format", "format")} - {""}
    if config.get("is_marlin_format"):
        layouts.add("marlin")
    if others := layouts - {"gptq", "gptq_v2"}:
        return Scheme(
            refusal=f"GPTQ's layout {min(others)} is not supported, only gptq and gptq_v2"
        )
    if len(layouts) > 1:
        return Scheme(refusal="checkpoint_format and format name different versions of GPTQ")

    if "gptq_v2" in layouts:
        packing = Packing.GPTQ_V2
    else:
        meta = config.get("meta")
        producers = str(meta.get("quantizer")) if isinstance(meta, Mapping) else ""
        packing = Packing.GPTQ_V1 if "gptqmodel" in producers.lower() else Packing.EARLY_GPTQ
    # With static groups, only the order in which the columns were quantized differs.
    act_order = _flag(config, "desc_act", default=False)
    act_order &= not _flag(config, "static_groups", default=False)
    zero_points = not _flag(config, "sym", default=True)
    return int4_scheme(packing, group_size, zero_points=zero_points, act_order=act_order)


def _first_of(config: Mapping[str, Any], *keys: str, default: Any) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), default)


def _flag(config: Mapping[str, Any], key: str, *, default: bool) -> bool:
    return convert(key, _first_of(config, key, default=default), bool)
