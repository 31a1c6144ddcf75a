"""From a `config.json` to shapes: find the text decoder, and read its blocks and its head.

A multimodal model wraps its decoder. The decoder's config is then a table within the file, such as
`text_config`.
"""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from glowplug._util.checks import check_count
from glowplug._util.schema import convert
from glowplug.checkpoints.schemes import Quantization
from glowplug.models.block import Block, BlockLayer
from glowplug.models.config_values import ConfigValues
from glowplug.models.export_names import ExportNames
from glowplug.models.families import FAMILIES, Family
from glowplug.models.layer_formats import with_formats
from glowplug.models.module_paths import add_module_paths
from glowplug.models.roles import HEAD
from glowplug.models.shapes import MAX_LAYERS, ModelShapes, Shape
from glowplug.models.wrappers import mark_bidirectional, why_masks_are_unknown
from glowplug.ops.block import BlockFeatures

_TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_OTHER_MEDIA = ("vision", "audio", "visual", "video", "speech")
_MULTI_TOKEN_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# The endings of class names whose head does not predict tokens.
_OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")
_LAYER_NUMBER = re.compile(r"\d{1,8}")

# Where checkpoints keep a wrapped decoder, unless their quantization config shows otherwise.
_USUAL_DECODER_PATH = "language_model.model"
_DECODER_PATHS = {
    "gemma4": "model.language_model",
    "qwen2_vl": "model",
    "qwen2_5_vl": "model",
    "qwen3_vl": "model.language_model",
    "qwen3_vl_moe": "model.language_model",
    "qwen3_5": "model.language_model",
    "qwen3_5_moe": "model.language_model",
}
# Paths of a decoder that are recognized in a pattern even if `.layers` does not follow.
_RECOGNIZED_DECODER_PATHS = (_USUAL_DECODER_PATH, "model.language_model", "model.text_model")

# The name of a known family's class in transformers, in lower case and without underscores.
# Trainers may save the name of FSDP's subclass.
_ANY_FAMILY = "|".join(FAMILIES).replace("_", "")
_ANY_OTHER_HEAD = "|".join(_OTHER_HEADS).lower()
_KNOWN_CLASS = re.compile(
    rf"(fsdp)?({_ANY_FAMILY})(text)?"
    rf"(model|forcausallm|forconditionalgeneration|for\w*({_ANY_OTHER_HEAD}))"
)


def read_config(
    name: str, config: Mapping[str, Any], quantization: Quantization, model_class: Any = None
) -> ModelShapes:
    """Return the shapes of the model that `config` describes.

    Args:
        name: What reports call the model.
        config: Its `config.json`.
        quantization: What that says of its formats.
        model_class: Its class in transformers, if that is not the one that `hf.load` would build.
    """
    text_config = _text_config(config)
    typed_config = text_config if text_config.get("model_type") else config
    model_type = ConfigValues(typed_config).word("model_type").replace("-", "_")
    if not model_type:
        raise ValueError("the config has no model_type")
    model_type = model_type.removesuffix("_text")
    if text_config.get("draft_vocab_size") is not None:
        return _unknown_model(name, "a draft model (draft_vocab_size)")

    if model_type in FAMILIES:
        other_class = _other_class(text_config)
        if other_class is not None:
            return _unknown_model(name, other_class)
        model = _read_known_family(name, model_type, config, quantization)
    else:
        described = _describe(name, config, quantization, model_class)
        if isinstance(described, str):
            return _unknown_model(name, f"{typed_config['model_type']:.60}", described)
        model = described

    model.kept |= _parts_outside_decoder(config, ConfigValues(text_config))
    if quantization.cache_refusal:
        model.unsupported["kv_cache"] = quantization.cache_refusal
    if quantization.fp8_cache:
        model.settings = replace(model.settings, kv_dtype=torch.float8_e4m3fn)
    return model


def _describe(
    name: str, config: Mapping[str, Any], quantization: Quantization, model_class: Any
) -> ModelShapes | str:
    if find_spec("transformers") is None:
        return "building it needs transformers: pip install 'glowplug[hf]'"
    # Imported only now, since known families need no transformers.
    from glowplug.models.describing.modules import describe

    return describe(name, config, quantization, model_class)


def _read_known_family(
    name: str, model_type: str, config: Mapping[str, Any], quantization: Quantization
) -> ModelShapes:
    text_config = _text_config(config)
    is_wrapped = text_config is not config
    family = FAMILIES[model_type]
    values = {**family.defaults, **text_config}
    if is_wrapped:
        values = {**family.nested_defaults, **values}
        if "tie_word_embeddings" in config:
            values["tie_word_embeddings"] = config["tie_word_embeddings"]
    export_names = ExportNames(quantization.written)
    blocks_path = _blocks_path(model_type, export_names, is_wrapped=is_wrapped)
    blocks = _read_blocks(family, values, blocks_path, export_names)
    wrapper_type = ConfigValues(config).word("model_type") if is_wrapped else ""
    why_not_paged = why_masks_are_unknown(wrapper_type or "of this config") if is_wrapped else None
    for block in blocks:
        mark_bidirectional(block, wrapper_type)
        block.features = why_not_paged or _read_features(block, model_type)
        add_module_paths(block, model_type, is_wrapped=is_wrapped)
    head = _read_head(family, config, ConfigValues(values), export_names)

    model = with_formats(name, [*blocks, head], quantization)
    model.tied_head = any(layer.quantized_only_if_named for layer in head.layers)
    model.shared_attention = [block.shared_attention for block in blocks if block.shared_attention]
    return model


def quantization_section(config: Mapping[str, Any]) -> Any:
    """Return the part of a config that `read_quantization` takes, or None."""
    text_config = _text_config(config)
    section = _first_value(config, _QUANTIZATION_KEYS)
    if section is None:
        section = _first_value(text_config, _QUANTIZATION_KEYS)

    # MLX and some others write `quantization` instead: a method's name, or a table.
    short_form = config.get("quantization") or text_config.get("quantization")
    if short_form and not section:
        if not isinstance(short_form, Mapping):
            return {"quant_method": short_form}
        if "bits" in short_form:
            return {"quant_method": "mlx", **short_form}
        return short_form
    # DeepSeek-V4 declares its FP4 experts beside the quantization config.
    if isinstance(section, Mapping) and "expert_dtype" in text_config:
        return {"expert_dtype": text_config["expert_dtype"], **section}
    return section


def _first_value(config: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if config.get(key) is not None:
            return config[key]
    return None


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the decoder's config, which is `config` itself unless the decoder is wrapped."""
    for key in _TEXT_CONFIG_KEYS:
        if config.get(key) is not None:
            return convert(key, config[key], dict)
    return config


def _unknown_model(name: str, structure: str, cause: str | None = None) -> ModelShapes:
    reason = f"the structure of {structure} is not known"
    if cause is not None:
        reason += f", and {cause}"
    return ModelShapes(name, unsupported={"model": f"{reason}; describe it in a profile"})


def _other_class(text_config: Mapping[str, Any]) -> str | None:
    """Name the model's class if it only borrows a known `model_type`, as draft models do.

    Only the decoder's classes count. A wrapper may be of any class.
    """
    classes = [f"{name!s:.80}" for name in ConfigValues(text_config).entries("architectures")]
    is_known = any(_KNOWN_CLASS.fullmatch(name.lower().replace("_", "")) for name in classes)
    return classes[0] if classes and not is_known else None


def _blocks_path(model_type: str, export_names: ExportNames, *, is_wrapped: bool) -> str:
    """Return the checkpoint's name for the list of blocks, such as `model.layers`."""
    mentions = export_names.mentions
    has_original_names = mentions("backbone.") or not (is_wrapped or mentions("model."))
    if has_original_names:
        default = FAMILIES[model_type].blocks_path
        if mentions("language_model.backbone"):
            default = f"language_model.{default}"
    else:
        default = _decoder_path(model_type, export_names, is_wrapped=is_wrapped) + ".layers"
    return export_names.full_name("layers", default)


def _decoder_path(model_type: str, export_names: ExportNames, *, is_wrapped: bool) -> str:
    for path in _RECOGNIZED_DECODER_PATHS:
        if export_names.mentions(path):
            return path
    if is_wrapped:
        return _DECODER_PATHS.get(model_type, _USUAL_DECODER_PATH)
    return "model"


def _read_blocks(
    family: Family, values: dict[str, Any], blocks_path: str, export_names: ExportNames
) -> list[Block]:
    if family.count_blocks is not None:
        values = {**values, "num_hidden_layers": family.count_blocks(ConfigValues(values))}
    if values.get("num_hidden_layers") is None:
        raise ValueError("the config lacks num_hidden_layers")
    overrides = _per_layer_overrides(values)
    num_blocks = check_count("num_hidden_layers", values["num_hidden_layers"], maximum=MAX_LAYERS)

    blocks = []
    for index in range(num_blocks):
        own_values = overrides.get(index, {})
        block = Block(
            config=ConfigValues(ChainMap(own_values, values)),
            index=index,
            prefix=f"{blocks_path}.{index}",
            export_names=export_names,
        )
        if own_values.get("skip"):
            block.unsupported["block"] = "blocks that skip some of their parts are not read"
        else:
            family.add_attention(block, family.layer_type(block))
            if family.add_feed_forward is not None:
                family.add_feed_forward(block)
        blocks.append(block)
    return blocks


def _read_features(block: Block, model_type: str) -> BlockFeatures | str:
    rule = FAMILIES[model_type].features
    if rule is None:
        return f"the blocks of {model_type} are not known to match the fused kernels"
    return rule.read(block)


def _per_layer_overrides(values: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """Return `per_layer_config`: by a block's index, the values that differ in that block."""
    tables = convert("per_layer_config", values.get("per_layer_config") or {}, dict[str, Any])
    overrides = {}
    for key, table in tables.items():
        if not _LAYER_NUMBER.fullmatch(key):
            raise ValueError(f"per_layer_config must have layer numbers as keys, got {key!r:.40}")
        overrides[int(key)] = convert(f"per_layer_config.{key}", table, dict)
    return overrides


def _read_head(
    family: Family, outer_config: Mapping[str, Any], config: ConfigValues, export_names: ExportNames
) -> Block:
    """Return a block that holds only the head."""
    block = Block(config=config, index=0, prefix="", export_names=export_names)
    classes = ConfigValues(outer_config).entries("architectures")
    if any(str(name).endswith(_OTHER_HEADS) for name in classes):
        block.unsupported["head"] = "only the head of a language model is read"
        return block
    sizes = {"n": config.size("vocab_size"), "k": block.hidden_size}
    is_tied = config.flag("tie_word_embeddings")
    shard = None if is_tied and family.reads_embedding else "n"
    head = BlockLayer(
        Shape(HEAD, "gemm", sizes, shard=shard, keep=True),
        modules=[export_names.full_name("lm_head", default="lm_head")],
        # A head that is tied to the embeddings has no weight of its own to be quantized.
        quantized_only_if_named=is_tied,
    )
    block.layers.append(head)
    return block


def _parts_outside_decoder(outer_config: Mapping[str, Any], config: ConfigValues) -> dict[str, str]:
    """Return the parts of the model that are left out on purpose, each with the reason."""
    reasons = {}
    for key, value in outer_config.items():
        if key.startswith(_OTHER_MEDIA) and key.endswith("_config") and value:
            reasons[key.removesuffix("_config")] = (
                "encoders of other media and their projectors run as transformers runs them"
            )
    if any(config.count(key) for key in _MULTI_TOKEN_KEYS):
        reasons["mtp"] = "transformers does not load the extra blocks for multi-token prediction"
    return reasons
