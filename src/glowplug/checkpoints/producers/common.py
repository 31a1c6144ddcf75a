"""The fields and patterns that several producers' configs have in common."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from glowplug._util.schema import convert
from glowplug.checkpoints.patterns import from_wildcard
from glowplug.checkpoints.schemes import Quantization

T = TypeVar("T")

MAX_PATTERNS = 2**17
MAX_REGEX_CHARACTERS = 2**17
# A config's values are cut to this length, since error messages quote them.
_MAX_WORD_LENGTH = 40

# Ends a regex that must match a module's full name, or the full name of one of its parents.
END_OF_PART = r"(\.|$)"
# Matches the modules of routed experts. Granite's have no container that is named `experts`.
EXPERTS_REGEX = r"(.*\.)?(experts|block_sparse_moe\.(input|output)_linear)" + END_OF_PART

_PLAIN_NAME = re.compile(r"[\w.-]*")
_BLOCK_AS_TEXT = re.compile(r"(\d{1,9})x(\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True)
class QuantizationArgs:
    """compressed-tensors' description of weights, activations or a KV cache.

    The values may be of any type. One that matches no format is reported as unsupported, for the
    modules that it applies to, and does not stop the rest of the config from being read.
    """

    type: Any = None
    num_bits: Any = None
    strategy: Any = None
    group_size: Any = None
    block_structure: Any = None
    scale_dtype: Any = None
    symmetric: Any = None
    actorder: Any = None
    dynamic: Any = None
    observer: Any = None


def read_table(name: str, value: Any) -> dict[Any, Any]:
    """Check that the field `name` is a mapping."""
    return convert(name, value, dict)


def read_fields(name: str, value: Any, schema: type[T]) -> T:
    """Read the mapping `name` into the dataclass `schema`. Other keys are ignored."""
    table = read_table(name, value)
    return convert(name, {str(key): entry for key, entry in table.items()}, schema)


def word(value: Any) -> str:
    """Return a value as text in lower case, and None as the empty string."""
    if value is None:
        return ""
    return str(value).strip().lower()[:_MAX_WORD_LENGTH]


def block_size(value: Any) -> Any:
    """Return a block size as a list. Old exports write it as "128x128"."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str) and (match := _BLOCK_AS_TEXT.fullmatch(value)):
        return [int(size) for size in match.groups()]
    return value


def is_plain_name(pattern: str) -> bool:
    """Whether an entry of a list of modules is neither a wildcard nor a regex."""
    return _PLAIN_NAME.fullmatch(pattern) is not None


def wildcard_regex(wildcard: str) -> str:
    """Return the regex for the modules that a shell wildcard names, and for those within them."""
    return from_wildcard(wildcard) + END_OF_PART


def module_list(key: str, value: Any) -> list[str]:
    """Read a list of module names and patterns. It may be null, or a single string."""
    if not value:
        return []
    patterns = convert(key, [value] if isinstance(value, str) else value, list[str])
    if len(patterns) > MAX_PATTERNS:
        raise ValueError(f"{key} has more than the limit of {MAX_PATTERNS} names")
    regex_characters = sum(len(pattern) for pattern in patterns if not is_plain_name(pattern))
    if regex_characters > MAX_REGEX_CHARACTERS:
        raise ValueError(f"{key} has more than {MAX_REGEX_CHARACTERS} characters of patterns")
    return patterns


def module_lists(config: Mapping[str, Any], *keys: str) -> list[str]:
    """Read and join the lists of modules under `keys`."""
    patterns = []
    for key in keys:
        patterns += module_list(key, config.get(key))
    return patterns


def set_kv_cache(quantization: Quantization, declared: Any) -> None:
    """Record the KV cache that a config declares, by a format's name or by `QuantizationArgs`."""
    if not declared:
        return
    if isinstance(declared, Mapping):
        declared = describe_cache(read_fields("kv_cache_scheme", declared, QuantizationArgs))
    kind = word(declared)
    # "static" is AutoFP8's word for FP8.
    if kind in ("fp8", "static"):
        quantization.fp8_cache = True
    elif kind != "none":
        quantization.cache_refusal = (
            f"the checkpoint's KV cache is {kind}, and only FP8 with one scale per "
            "tensor is supported; attention is listed without it"
        )


def describe_cache(cache: QuantizationArgs) -> str:
    """Return "fp8" for the one kind of quantized cache that is supported, else a few words."""
    number_type = word(cache.type)
    strategy = word(cache.strategy) or "tensor"
    if (cache.num_bits, number_type, strategy) == (8, "float", "tensor"):
        return "fp8"
    return f"{word(cache.num_bits)}-bit {number_type} per {strategy}"
