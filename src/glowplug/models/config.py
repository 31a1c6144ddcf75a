"""From a `config.json` to shapes: find the decoder, read its blocks, and give them formats."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from glowplug._util.checks import check_count
from glowplug._util.files import check_table
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme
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
# Roots that a pattern may show without going on to the blocks.
_ROOT_SIGNS = (_WRAPPED, "model.language_model", "model.text_model")
# A class of transformers, in lower case and without underscores. Trainers may save FSDP's subclass.
_ARCHITECTURE = re.compile(
    rf"(fsdp)?({'|'.join(FAMILIES).replace('_', '')})(text)?"
    rf"(model|forcausallm|forconditionalgeneration|for\w*({'|'.join(_OTHER_HEADS).lower()}))"
)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    key = next((key for key in _TEXT_KEYS if config.get(key) is not None), None)
    return config if key is None else check_table(key, config[key])


def quantization_section(config: Mapping[str, Any]) -> Any:
    tables = config, _text_config(config)
    places = ((table, key) for table in tables for key in _QUANTIZATION_KEYS)
    section = next((table[key] for table, key in places if table.get(key) is not None), None)
    if not section and (bare := config.get("quantization") or tables[1].get("quantization")):
        if not isinstance(bare, Mapping):
            return {"quant_method": bare}
        return {"quant_method": "mlx", **bare} if "bits" in bare else bare
    if isinstance(section, Mapping) and "expert_dtype" in tables[1]:
        return {"expert_dtype": tables[1]["expert_dtype"], **section}
    return section


def _other_structure(text: Mapping[str, Any]) -> str | None:
    """Name what has only borrowed a family's `model_type`. A wrapper may be of any class."""
    classes = [f"{name!s:.80}" for name in Config(text).listed("architectures")]
    if classes and not any(_ARCHITECTURE.fullmatch(c.lower().replace("_", "")) for c in classes):
        return classes[0]
    return None if text.get("draft_vocab_size") is None else "a draft model (draft_vocab_size)"


def _stem(kind: str, wrapped: bool, spelling: Spelling) -> str:
    """Return the checkpoint's name for the list of blocks."""
    root = _ROOTS.get(kind, _WRAPPED) if wrapped else "model"
    stem = next((sign for sign in _ROOT_SIGNS if sign in spelling), root) + ".layers"
    if "backbone." in spelling or not (wrapped or "model." in spelling):
        stem = "language_model." * ("language_model.backbone" in spelling) + FAMILIES[kind].stem
    return spelling.full_name("layers", stem)


def read_config(name: str, config: Mapping[str, Any], quantization: Quantization) -> ModelShapes:
    text = _text_config(config)
    typed = text if text.get("model_type") else config
    if not (kind := Config(typed).word("model_type").replace("-", "_")):
        raise ValueError("the config has no model_type")
    model = ModelShapes(name)
    kind = kind.removesuffix("_text")
    family = FAMILIES.get(kind)
    unknown = _other_structure(text) if family else f"{typed['model_type']:.60}"
    if unknown is not None or family is None:
        model.unsupported["model"] = (
            f"the structure of {unknown} is not known; describe it in a profile"
        )
        return model
    values = {**family.defaults, **text}
    if text is not config:
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        values = {**family.nested_defaults, **values, **outer}
    spelling = Spelling(quantization.written)
    blocks = _blocks(family, values, _stem(kind, text is not config, spelling), spelling)
    _assign_formats(model, [*blocks, _head(config, Config(values), spelling)], quantization)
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


def _head(outer: Mapping[str, Any], config: Config, spelling: Spelling) -> Block:
    block = Block(config, 0, "", spelling)
    if any(str(name).endswith(_OTHER_HEADS) for name in Config(outer).listed("architectures")):
        block.unsupported["head"] = "only the head of a language model is read"
        return block
    sizes = {"n": config.size("vocab_size"), "k": block.hidden}
    # A head that is tied to the embeddings has no weight of its own to be quantized.
    tied = config.flag("tie_word_embeddings")
    module = spelling.full_name("lm_head", "lm_head")
    shape = Shape("lm_head", "gemm", sizes, shard="n", keep=True)
    block.layers.append(Layer(shape, [module], if_named=tied))
    return block


def _assign_formats(model: ModelShapes, blocks: Sequence[Block], found: Quantization) -> None:
    modules = [module for block in blocks for layer in block.layers for module in layer.modules]
    schemes = iter(found.schemes(modules))
    refused: defaultdict[str, Counter[str]] = defaultdict(Counter)
    covered, reached = set(), False
    for block in blocks:
        shapes = []
        for layer in block.layers:
            scheme, *others = set(islice(schemes, len(layer.modules))) or [UNQUANTIZED]
            if others:
                scheme = Scheme(refusal="the experts of one layer are not all in the same format")
            elif layer.if_named and layer.modules[0] not in found.named and not scheme.rotated:
                scheme = UNQUANTIZED
            reached = reached or scheme != UNQUANTIZED
            if scheme.refusal:
                refused[layer.shape.name][scheme.refusal] += 1
            else:
                shapes.append(_with_format(layer, scheme))
                covered.add(layer.shape.name)
        for name, reason in block.unsupported.items():
            refused[name][reason] += 1
        model.blocks.append((1, shapes))
    if not reached and found.used():
        example = f", such as {modules[0]:.120}" if modules else ""
        model.unsupported["quantization"] = (
            f"the config quantizes none of the modules that were read{example}, so all are listed "
            "as unquantized; if the checkpoint names them otherwise, describe it in a profile"
        )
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
