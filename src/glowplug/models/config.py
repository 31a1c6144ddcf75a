"""From a `config.json` to shapes: find the decoder, read its blocks, and give them formats."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from glowplug.checks import check_count
from glowplug.files import check_table
from glowplug.formats.schemes import UNQUANTIZED, Quantization, Scheme
from glowplug.models.block import Block, Config, Layer, Spelling
from glowplug.models.families import FAMILIES, Family
from glowplug.models.shapes import MAX_LAYERS, ModelShapes, Settings, Shape

_TEXT_KEYS = ("text_config", "llm_config", "language_config")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_TOWERS = ("vision", "audio", "visual", "video", "speech")
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")
# Where each wrapper's checkpoints keep the blocks, unless the quantization config shows otherwise.
_WRAPPED = "language_model.model"
_ROOTS = dict.fromkeys(("gemma4", "qwen3_vl", "qwen3_vl_moe"), "model.language_model")
_ROOTS |= dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "model.language_model")
_ROOTS |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "model")
_ROOT_SIGNS = {
    _WRAPPED: _WRAPPED,
    "model.language_model": "model.language_model",
    "language_model.layers": "model.language_model",
    "model.layers": "model",
}


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    key = next((key for key in _TEXT_KEYS if config.get(key) is not None), None)
    return config if key is None else check_table(key, config[key])


def quantization_section(config: Mapping[str, Any]) -> Any:
    places = (
        (table, key) for table in (config, _text_config(config)) for key in _QUANTIZATION_KEYS
    )
    return next((table[key] for table, key in places if table.get(key) is not None), None)


def read_config(name: str, config: Mapping[str, Any], quantization: Quantization) -> ModelShapes:
    text = _text_config(config)
    typed = text if text.get("model_type") else config
    if not (kind := Config(typed).word("model_type").replace("-", "_")):
        raise ValueError("the config has no model_type")
    model = ModelShapes(name)
    if (family := FAMILIES.get(kind.removesuffix("_text"))) is None:
        model.unsupported["model"] = (
            f"the structure of {typed['model_type']:.60} is not known; describe it in a profile"
        )
        return model
    values = {**family.defaults, **text}
    spelling, root = Spelling(quantization.written), "model"
    if text is not config:
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        values = {**family.nested_defaults, **values, **outer}
        root = _ROOTS.get(kind.removesuffix("_text"), _WRAPPED)
    root = next((shown for sign, shown in _ROOT_SIGNS.items() if sign in spelling), root)
    own_names = text is config and "model." not in spelling
    stem = family.stem if own_names or "backbone." in spelling else f"{root}.layers"
    if text is not config and "language_model.backbone" in spelling:
        stem = f"language_model.{stem}"
    blocks = _blocks(family, values, stem, spelling)
    head = _head(config, Config(values), "language_model." * (root == _WRAPPED), spelling)
    _assign_formats(model, [*blocks, head], quantization)
    for key in config:
        if key.endswith("_config") and key.startswith(_TOWERS) and config[key]:
            model.unsupported[key.removesuffix("_config")] = (
                "only the text decoder is read, not the encoders of other media or their projectors"
            )
    if any(Config(values).count(key) for key in _MTP_KEYS):
        model.unsupported["mtp"] = "the extra blocks for multi-token prediction are not read"
    if quantization.cache_refusal:
        model.unsupported["kv_cache"] = quantization.cache_refusal
    if quantization.fp8_cache:
        model.settings = Settings(kv_dtype=torch.float8_e4m3fn)
    return model


def _blocks(family: Family, values: dict[str, Any], stem: str, spelling: Spelling) -> list[Block]:
    if family.depth:
        values = values | {"num_hidden_layers": family.depth(Config(values))}
    depth = values.get("num_hidden_layers")
    if depth is None:
        raise ValueError("the config lacks num_hidden_layers")
    overrides = {}
    for key, table in check_table("per_layer_config", values.get("per_layer_config") or {}).items():
        if not (key.isdecimal() and len(key) < 9):
            raise ValueError(f"per_layer_config must have layer numbers as keys, got {key!r:.40}")
        overrides[int(key)] = check_table(f"per_layer_config.{key}", table)
    blocks = []
    for index in range(check_count("num_hidden_layers", depth, 1, MAX_LAYERS)):
        own = dict(overrides.get(index, {}))
        block = Block(Config(ChainMap(own, values)), index, f"{stem}.{index}", spelling)
        if own.get("skip"):
            block.unsupported["block"] = "blocks that skip some of their parts are not read"
        else:
            family.attention(block, family.pattern(block))
            family.feed_forward(block)
        blocks.append(block)
    return blocks


def _head(outer: Mapping[str, Any], config: Config, parent: str, spelling: Spelling) -> Block:
    block = Block(config, 0, "", spelling)
    if any(str(name).endswith(_OTHER_HEADS) for name in Config(outer).listed("architectures")):
        block.unsupported["head"] = "only the head of a language model is read"
        return block
    sizes = {"n": config.size("vocab_size"), "k": block.hidden}
    # A head that is tied to the embeddings has no weight of its own to be quantized.
    tied = config.flag("tie_word_embeddings")
    module = f"{parent}lm_head" if f"{parent}lm_head" in spelling else "lm_head"
    shape = Shape("lm_head", "gemm", sizes, shard="n", keep=True)
    block.layers.append(Layer(shape, [module], if_named=tied))
    return block


def _assign_formats(model: ModelShapes, blocks: Sequence[Block], found: Quantization) -> None:
    modules = [module for block in blocks for layer in block.layers for module in layer.modules]
    schemes = iter(found.schemes(modules))
    refused: defaultdict[str, Counter[str]] = defaultdict(Counter)
    covered = set()
    for block in blocks:
        shapes = []
        for layer in block.layers:
            scheme, *others = set(islice(schemes, len(layer.modules))) or [UNQUANTIZED]
            if others:
                scheme = Scheme(refusal="the experts of one layer are not all in the same format")
            elif layer.if_named and layer.modules[0] not in found.named and not scheme.rotated:
                scheme = UNQUANTIZED
            if scheme.refusal:
                refused[layer.shape.name][scheme.refusal] += 1
            else:
                shapes.append(_with_format(layer, scheme))
                covered.add(layer.shape.name)
        for name, reason in block.unsupported.items():
            refused[name][reason] += 1
        model.blocks.append((1, shapes))
    for name, reasons in refused.items():
        counted = name in covered or len(reasons) > 1
        model.unsupported[name] = "; ".join(
            f"{reason} (in {count} of the {len(blocks) - 1} blocks)" if counted else reason
            for reason, count in reasons.items()
        )


def _with_format(layer: Layer, scheme: Scheme) -> Shape:
    if scheme == UNQUANTIZED:
        return layer.shape
    stored = {
        "format": scheme.format,
        "calibrated": scheme.calibrated,
        "weight_only": scheme.weight_only,
        # Exporters give gate and up one NVFP4 scale, but each its own in FP8.
        "mixed_scales": layer.split and scheme.format == "fp8_tensor",
    }
    return replace(layer.shape, fields=layer.shape.fields | stored)
