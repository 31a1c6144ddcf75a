"""The configs of transformers' own quantizers, which DeepSeek, Qwen and gpt-oss also use."""

from collections.abc import Mapping
from typing import Any

from glowplug.checkpoints.patterns import parse
from glowplug.checkpoints.producers.common import (
    END_OF_PART,
    EXPERTS_REGEX,
    block_size,
    is_plain_name,
    module_lists,
    set_kv_cache,
    wildcard_regex,
    word,
)
from glowplug.checkpoints.schemes import Quantization, Scheme
from glowplug.formats import get_format

_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
# The values of `quant_method` that give all modules one format, and have no options.
_FORMAT_OF_METHOD = {"mxfp8": "mxfp8", "fbgemm-fp8": "fp8_channel"}
_FP4_EXPERTS = Scheme("mxfp4", weight_only=True)


def read(method: str, config: Mapping[str, Any]) -> Quantization:
    """`method` is the config's `quant_method`, in lower case and with dashes."""
    ignored = module_lists(config, *_IGNORE_KEYS)
    quantization = Quantization(
        ignored=set(ignored),
        ignored_regexes=[_to_regex(name) for name in ignored if not is_plain_name(name)],
        written=ignored,
    )
    # These lists are often incomplete, and leave out the head.
    if config.get("lm_head") is not True:
        quantization.ignored.add("lm_head")

    if method == "fp8":
        quantization.default = _fp8_scheme(config)
        if word(config.get("store_dtype") or config.get("expert_dtype")) in ("fp4", "mxfp4"):
            quantization.rules[EXPERTS_REGEX] = _FP4_EXPERTS
    elif method == "mxfp4":
        quantization.rules[EXPERTS_REGEX] = _FP4_EXPERTS
    elif method in _FORMAT_OF_METHOD:
        quantization.default = Scheme(_FORMAT_OF_METHOD[method])
    elif method:
        quantization.default = Scheme(refusal=f"the quantization method {method} is not supported")
    else:
        quantization.default = Scheme(refusal="quantization_config lacks quant_method")
    set_kv_cache(quantization, config.get("kv_cache_scheme"))
    return quantization


def _to_regex(pattern: str) -> str:
    """An entry is taken for a regex if it is a valid one, and otherwise for a shell wildcard."""
    if pattern.startswith("re:"):
        return pattern.removeprefix("re:")
    regex = f"(?:{pattern}){END_OF_PART}"
    try:
        parse(regex)
    except ValueError:
        return wildcard_regex(pattern)
    return regex


def _fp8_scheme(config: Mapping[str, Any]) -> Scheme:
    encoding = word(config.get("fmt"))
    if encoding not in ("", "e4m3", "float8_e4m3fn"):
        return Scheme(refusal=f"FP8 must be e4m3; fmt is {encoding}")
    block = block_size(config.get("weight_block_size"))
    if block is None:
        return Scheme(
            "fp8_tensor",
            calibrated=word(config.get("activation_scheme")) == "static",
            assumed="weight_block_size" not in config,
        )
    rows, columns = get_format("fp8_block").block
    if block != [rows, columns]:
        return Scheme(
            refusal=f"FP8 needs blocks of {rows}x{columns}; weight_block_size is {block!r:.40}"
        )
    return Scheme("fp8_block")
