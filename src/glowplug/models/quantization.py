"""Which format a checkpoint's config gives each linear module."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from glowplug.files import check_table

MAX_PATTERNS = 2**16
MAX_REGEX_LENGTH = 512
_NESTED_REPEAT = re.compile(r"[*+}]\)+[*+{]")

# The fields of a spec, or the reason that no spec can describe the module.
Scheme = Mapping[str, Any] | str
Matcher = Callable[[str], bool]
UNQUANTIZED: Scheme = {"format": "bf16"}


@dataclass(frozen=True)
class Quantization:
    """The first rule that matches a module's name gives its scheme."""

    rules: list[tuple[Matcher, Scheme]] = field(default_factory=list)
    quantizes_kv: bool = False

    def scheme(self, module: str) -> Scheme:
        return next((scheme for matches, scheme in self.rules if matches(module)), UNQUANTIZED)


def _everything(module: str) -> bool:
    return True


def _patterns(key: str, value: Any) -> list[str]:
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list) or not all(isinstance(p, str) for p in patterns):
        raise ValueError(f"{key} must be a list of module names")
    if len(patterns) > MAX_PATTERNS:
        raise ValueError(f"{key} has more than the limit of {MAX_PATTERNS} names")
    return patterns


def _wildcards(patterns: list[str], suffixes: bool) -> Matcher:
    """Match a module or one of its parents, and with `suffixes` the last parts of its name too."""
    exact = set(patterns)
    wild = [fnmatch.translate(p) for p in patterns if set(p) & set("*?[")]
    regex = re.compile("|".join(wild) or "(?!)")
    endings = tuple(f".{pattern}" for pattern in patterns) if suffixes else ()

    @cache
    def within(module: str) -> bool:
        parent = module.rpartition(".")[0]
        return module in exact or bool(regex.match(module)) or (bool(parent) and within(parent))

    return lambda module: within(module) or module.endswith(endings)


def _names_or_regexes(patterns: list[str]) -> Matcher:
    """compressed-tensors: an exact name, the class `Linear`, or `re:` and a regex."""
    exact, regexes = set(patterns), []
    for pattern in (p.removeprefix("re:") for p in patterns if p.startswith("re:")):
        if len(pattern) > MAX_REGEX_LENGTH or _NESTED_REPEAT.search(pattern):
            raise ValueError(f"the pattern {pattern!r:.60} is too long, or repeats a repetition")
        try:
            regexes.append(re.compile(pattern))
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r:.60} is invalid: {error}") from error
    if "Linear" in exact:
        return _everything
    return lambda module: module in exact or any(regex.match(module) for regex in regexes)


def _block_fp8(config: Mapping[str, Any]) -> Quantization:
    block = config.get("weight_block_size")
    scheme: Scheme = {"format": "fp8_block"}
    if block != [128, 128]:
        scheme = f"FP8 needs blocks of 128x128; weight_block_size is {block!r:.40}"
    skipped = _patterns(
        "modules_to_not_convert",
        config.get("modules_to_not_convert") or config.get("ignored_layers"),
    )
    # These lists are often incomplete, and this producer never quantizes the output head.
    ignore = _wildcards([*skipped, "lm_head"], suffixes=True)
    return Quantization([(ignore, UNQUANTIZED), (_everything, scheme)])


def _modelopt(config: Mapping[str, Any]) -> Quantization:
    algorithm = str(config.get("quant_algo") or "NONE").upper()
    known: dict[str, Scheme] = {
        "NONE": UNQUANTIZED,
        "NVFP4": {"format": "nvfp4", "calibrated": True},
        "W4A16_NVFP4": {"format": "nvfp4", "weight_only": True},
        "FP8_PB_WO": {"format": "fp8_block", "weight_only": True},
    }
    scheme = known.get(algorithm, f"ModelOpt's {algorithm:.40} is not supported")
    if "NVFP4" in algorithm and config.get("group_size") not in (None, 16):
        scheme = f"NVFP4 needs groups of 16; group_size is {config['group_size']!r:.40}"
    skipped = _patterns("exclude_modules", config.get("exclude_modules") or config.get("ignore"))
    quantizes_kv = bool(config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"))
    ignore = _wildcards(skipped, suffixes=False)
    return Quantization([(ignore, UNQUANTIZED), (_everything, scheme)], quantizes_kv)


def _group_scheme(group: Mapping[str, Any]) -> Scheme:
    if group.get("weights") is None:
        return UNQUANTIZED
    weights = check_table("weights", group["weights"])
    kind, bits, strategy = (weights.get(key) for key in ("type", "num_bits", "strategy"))
    weight_only = group.get("input_activations") is None
    if (kind, bits, weights.get("group_size")) == ("float", 4, 16):
        inputs = {} if weight_only else check_table("input_activations", group["input_activations"])
        calibrated = inputs.get("num_bits") == 4 and inputs.get("dynamic") is not True
        return {"format": "nvfp4", "calibrated": calibrated, "weight_only": weight_only}
    if (kind, bits, weights.get("block_structure")) == ("float", 8, [128, 128]):
        return {"format": "fp8_block", "weight_only": weight_only}
    return f"{bits!s:.9}-bit {kind!s:.9} weights with {strategy!s:.20} scales are not supported"


def _compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    if config.get("transform_config"):
        return Quantization([(_everything, "rotated weights (transform_config) are not supported")])
    groups = check_table("config_groups", config.get("config_groups") or {})
    rules = []
    for name, group in groups.items():
        targets = _patterns("targets", check_table(name, group).get("targets"))
        rules.append((_names_or_regexes(targets), _group_scheme(group)))
    # A group that names a module outranks one that takes every Linear.
    rules.sort(key=lambda rule: rule[0] is _everything)
    ignore = _names_or_regexes(_patterns("ignore", config.get("ignore")))
    return Quantization([(ignore, UNQUANTIZED), *rules], bool(config.get("kv_cache_scheme")))


def read_quantization(
    config: Mapping[str, Any], side_file: Mapping[str, Any] | None
) -> Quantization:
    """`side_file` is ModelOpt's `hf_quant_config.json`, which says more than its `config.json`."""
    if side_file is not None:
        return _modelopt(check_table("quantization", side_file.get("quantization")))
    if not config.get("quantization_config"):
        return Quantization()
    section = check_table("quantization_config", config["quantization_config"])
    method = str(section.get("quant_method")).lower().replace("_", "-")
    # ModelOpt's groups look like compressed-tensors', so ask for it first.
    if method.startswith("modelopt") or "quant_algo" in section:
        return _modelopt(section)
    if method == "compressed-tensors":
        return _compressed_tensors(section)
    if method == "fp8":
        return _block_fp8(section)
    return Quantization([(_everything, f"the quantization method {method:.40} is not supported")])
