"""The quantization configs that ModelOpt, compressed-tensors and transformers write."""

import re
from collections.abc import Mapping
from typing import Any

from glowplug._util.files import check_table
from glowplug.checkpoints.patterns import from_wildcard, parse
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme
from glowplug.formats.registry import get_format

MAX_PATTERNS = 2**17
MAX_REGEX_CHARACTERS = 2**17
_PLAIN_NAME = re.compile(r"[\w.-]*")
_WILDCARD = re.compile(r"[*?\[]")
_CLASS = re.compile(r"[A-Z]\w*")
# Granite's routed experts have no container of that name.
_EXPERTS = r"(.*\.)?(experts|block_sparse_moe\.(input|output)_linear)(\.|$)"
_MODELOPT = {
    "NONE": UNQUANTIZED,
    "FP8": Scheme("fp8_tensor", calibrated=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_channel"),
    "FP8_PB_WO": Scheme("fp8_block", weight_only=True),
    "MXFP8": Scheme("mxfp8"),
    "MXFP4": Scheme("mxfp4"),
    "W4A16_MXFP4": Scheme("mxfp4", weight_only=True),
    "NVFP4": Scheme("nvfp4", calibrated=True),
    "W4A16_NVFP4": Scheme("nvfp4", weight_only=True),
}


def read_quantization(config: Any) -> Quantization:
    """`config` is config.json's `quantization_config`, all of `hf_quant_config.json`, or None.

    What this function returned is passed through.
    """
    if isinstance(config, Quantization):
        return config
    if config is None or not check_table("quantization_config", config):
        return Quantization()
    if "quantization" in config:
        return _modelopt(check_table("quantization", config["quantization"]))
    method = _word(config.get("quant_method")).replace("_", "-")
    # ModelOpt's groups look like compressed-tensors', so ask for it first.
    if method.startswith("modelopt") or "quant_algo" in config:
        return _modelopt(config)
    if method in ("compressed-tensors", "sparseml") or (not method and "config_groups" in config):
        return _compressed_tensors(config)
    return _transformers(method, config)


def _word(value: Any) -> str:
    return "" if value is None else str(value).strip().lower()[:40]


def _patterns(config: Mapping[str, Any], *keys: str) -> list[str]:
    patterns: list[str] = []
    for key in keys:
        value = config.get(key) or []
        value = [value] if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(isinstance(p, str) for p in value):
            raise ValueError(f"{key} must be a list of module names")
        if len(value) > MAX_PATTERNS:
            raise ValueError(f"{key} has more than the limit of {MAX_PATTERNS} names")
        if sum(len(p) for p in value if not _PLAIN_NAME.fullmatch(p)) > MAX_REGEX_CHARACTERS:
            raise ValueError(f"{key} has more than {MAX_REGEX_CHARACTERS} characters of patterns")
        patterns += value
    return patterns


def _block(value: Any) -> Any:
    """Old exports write a block as "128x128"."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", value.lower()):
        return [int(size) for size in value.lower().split("x")]
    return list(value) if isinstance(value, tuple) else value


def _with_cache(quantization: Quantization, declared: Any) -> Quantization:
    """`declared` is a format's name, or a table like that of a group's weights."""
    if isinstance(declared, Mapping) and declared:
        kind, strategy = _word(declared.get("type")), _word(declared.get("strategy")) or "tensor"
        fits = (declared.get("num_bits"), kind, strategy) == (8, "float", "tensor")
        declared = "fp8" if fits else f"{_word(declared.get('num_bits'))}-bit {kind} per {strategy}"
    # "static" is AutoFP8's word for it.
    if _word(declared) in ("fp8", "static"):
        quantization.fp8_cache = True
    elif declared and _word(declared) != "none":
        quantization.cache_refusal = (
            f"the checkpoint's KV cache is {_word(declared)}, and only FP8 with one scale per "
            "tensor is supported; attention is listed without it"
        )
    return quantization


def _modelopt_scheme(config: Mapping[str, Any]) -> Scheme:
    if "quant_algo" not in config:
        raise ValueError("ModelOpt's config lacks quant_algo")
    algorithm = _word(config["quant_algo"]).upper() or "NONE"
    if algorithm not in _MODELOPT:
        return Scheme(refusal=f"ModelOpt's {algorithm} is not supported")
    scheme, found = _MODELOPT[algorithm], config.get("group_size")
    group = get_format(scheme.format).block[1]
    if group > 1 and found not in (None, group):
        return Scheme(refusal=f"{algorithm} needs groups of {group}; group_size is {found!r:.40}")
    return scheme


def _modelopt(config: Mapping[str, Any]) -> Quantization:
    skipped = _patterns(config, "exclude_modules", "ignore")
    found = Quantization(written=list(skipped), ignored=set(skipped))
    found.ignored_regexes = [from_wildcard(p) + r"(\.|$)" for p in skipped if _WILDCARD.search(p)]
    if _word(config.get("quant_algo")) == "mixed_precision":
        layers = check_table("quantized_layers", config.get("quantized_layers"))
        found.written += _patterns({"quantized_layers": list(layers)}, "quantized_layers")
        for name, entry in layers.items():
            scheme = _modelopt_scheme(check_table(f"{name:.80}", entry))
            if _WILDCARD.search(name):
                found.rules[from_wildcard(name) + r"(\.|$)"] = scheme
            else:
                found.named[name] = scheme
    else:
        found.default = _modelopt_scheme(config)
        if "exclude_modules" not in config and "ignore" not in config:
            # The earliest exports have no list, and leave the head alone.
            found.ignored.add("lm_head")
    return _with_cache(found, config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"))


def _group_format(weights: Mapping[str, Any]) -> str | None:
    bits, group = weights.get("num_bits"), weights.get("group_size")
    block = _block(weights.get("block_structure"))
    grouped = "channel" if group == -1 else "group" if group else "tensor"
    strategy = _word(weights.get("strategy")) or ("block" if block else grouped)
    if _word(weights.get("type")) != "float":
        return None
    if strategy in ("group", "tensor_group"):
        # Groups of 32 are MX only if their scales are exponents.
        exponents = re.search("^$|uint8|e8m0", _word(weights.get("scale_dtype")))
        if group == 32 and strategy == "group" and exponents and bits in (4, 8):
            return "mxfp4" if bits == 4 else "mxfp8"
        return "nvfp4" if (bits, group) == (4, 16) else None
    if bits == 8 and strategy in ("tensor", "channel"):
        return f"fp8_{strategy}"
    return "fp8_block" if (bits, strategy, block) == (8, "block", [128, 128]) else None


def _group_scheme(group: Mapping[str, Any]) -> Scheme:
    weights = check_table("weights", group["weights"])
    if (name := _group_format(weights)) is None:
        size = _word(weights.get("block_structure") or weights.get("group_size"))
        kind = f"{_word(weights.get('num_bits'))}-bit {_word(weights.get('type')) or 'int'}"
        scales = f"{_word(weights.get('strategy')) or 'group'} {size}".strip()
        return Scheme(refusal=f"{kind} weights with a scale per {scales} are not supported")
    if weights.get("symmetric") is False or _word(weights.get("actorder")) in ("group", "dynamic"):
        return Scheme(refusal="weights with zero points or reordered groups are not supported")
    inputs = check_table("input_activations", group.get("input_activations") or {})
    if inputs.get("num_bits") != weights["num_bits"] or _word(inputs.get("type")) == "int":
        return Scheme(name, weight_only=True)
    # "local" has dynamic block scales under a static global one.
    static = _word(inputs.get("dynamic")) != "true"
    return Scheme(name, calibrated=static and get_format(name).has_global_scale)


def _class_kind(name: str) -> str:
    """Each family has a class of its own for the routed experts."""
    return _EXPERTS if "Experts" in name else name


def _compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    skipped = _patterns(config, "ignore")
    found = Quantization(written=list(skipped), ignored=set(skipped), loose=False)
    found.ignored_regexes = [p.removeprefix("re:") for p in skipped if p.startswith("re:")]
    sparsity = check_table("sparsity_config", config.get("sparsity_config") or {})
    if config.get("transform_config"):
        # A rotation can also change the inputs of modules that are not quantized.
        refusal = "rotated weights (transform_config) are not supported"
        return Quantization(Scheme(refusal=refusal, rotated=True))
    if _word(sparsity.get("format")) not in ("", "dense"):
        found.default = Scheme(refusal="packed sparse weights (sparsity_config) are not supported")
        return found
    if not sparsity and "config_groups" not in config:
        raise ValueError("compressed-tensors' config lacks config_groups")
    classes: dict[str, Scheme] = {}
    for name, group in check_table("config_groups", config.get("config_groups") or {}).items():
        if check_table(f"{name!s:.80}", group).get("weights") is None:
            continue
        if not (targets := _patterns(group, "targets")):
            raise ValueError(f"{name!s:.80} lacks targets")
        found.written += targets
        scheme = _group_scheme(group)
        for target in targets:
            if target.startswith("re:"):
                found.rules.setdefault(target.removeprefix("re:"), scheme)
            elif _CLASS.fullmatch(target):
                classes.setdefault(_class_kind(target), scheme)
            else:
                found.named.setdefault(target, scheme)
    if _EXPERTS in classes:
        found.rules.setdefault(_EXPERTS, classes[_EXPERTS])
    found.default = classes.get("Linear", UNQUANTIZED)
    if not found.used():
        # No module has these names, but they show that the config quantizes something.
        found.named |= classes
    ignored_classes = {_class_kind(name) for name in skipped if _CLASS.fullmatch(name)}
    if _EXPERTS in ignored_classes:
        found.ignored_regexes.append(_EXPERTS)
    if "Linear" in ignored_classes:
        found.ignored_regexes.append(f"(?!{_EXPERTS})" if _EXPERTS in classes else "")
    return _with_cache(found, config.get("kv_cache_scheme"))


def _fp8_scheme(config: Mapping[str, Any]) -> Scheme:
    block = _block(config.get("weight_block_size"))
    if _word(config.get("fmt")) not in ("", "e4m3", "float8_e4m3fn"):
        return Scheme(refusal=f"FP8 must be e4m3; fmt is {_word(config['fmt'])}")
    if block is None:
        static = _word(config.get("activation_scheme")) == "static"
        return Scheme("fp8_tensor", static, assumed="weight_block_size" not in config)
    if block != [128, 128]:
        return Scheme(refusal=f"FP8 needs blocks of 128x128; weight_block_size is {block!r:.40}")
    return Scheme("fp8_block")


def _regex_or_wildcard(pattern: str) -> str:
    if pattern.startswith("re:"):
        return pattern.removeprefix("re:")
    try:
        parse(regex := rf"(?:{pattern})(\.|$)")
    except ValueError:
        return from_wildcard(pattern) + r"(\.|$)"
    return regex


def _transformers(method: str, config: Mapping[str, Any]) -> Quantization:
    skipped = _patterns(config, "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
    found = Quantization(written=skipped, ignored=set(skipped))
    found.ignored_regexes = [_regex_or_wildcard(p) for p in skipped if not _PLAIN_NAME.fullmatch(p)]
    # These lists are often incomplete, and leave out the head, which only GPTQ may quantize.
    if config.get("lm_head") is not True:
        found.ignored.add("lm_head")
    if method == "fp8":
        found.default = _fp8_scheme(config)
        if _word(config.get("expert_dtype")) == "fp4":
            found.rules[_EXPERTS] = Scheme("mxfp4", weight_only=True)
    elif method == "mxfp4":
        found.rules[_EXPERTS] = Scheme("mxfp4", weight_only=True)
    elif method in ("mxfp8", "fbgemm-fp8"):
        found.default = Scheme("mxfp8" if method == "mxfp8" else "fp8_channel")
    elif method:
        found.default = Scheme(refusal=f"the quantization method {method} is not supported")
    else:
        found.default = Scheme(refusal="quantization_config lacks quant_method")
    return _with_cache(found, config.get("kv_cache_scheme"))
