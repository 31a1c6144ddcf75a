"""List the layers of a model that transformers has built on the meta device."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from glowplug.checkpoints.schemes import Quantization
from glowplug.formats import get_format
from glowplug.models.block import Block, BlockLayer
from glowplug.models.config_values import ConfigValues
from glowplug.models.describing import structure
from glowplug.models.describing.attention import read_attention
from glowplug.models.describing.experts import find_top_k, has_norm_after_experts, read_experts
from glowplug.models.describing.fetching import without_hub_kernels
from glowplug.models.describing.limits import (
    TooLargeError,
    check_config_limits,
    limiting_modules,
)
from glowplug.models.describing.skeleton import (
    building,
    find_auto_class,
    find_config_class,
    make_config,
    make_model,
)
from glowplug.models.describing.splitting import heads_of_plain_attention, shard_of, style_of
from glowplug.models.describing.tracing import NotShown
from glowplug.models.export_names import ExportNames
from glowplug.models.feed_forward import MAX_EXPERTS_IN_ALL
from glowplug.models.latent import KV_PROJECTION, is_latent_attention
from glowplug.models.layer_formats import with_formats
from glowplug.models.roles import HEAD
from glowplug.models.shapes import MAX_LAYERS, MAX_SIZE, ModelShapes, Shape
from glowplug.models.wrappers import CAUSAL_WRAPPERS

_BLOCK_PATH = re.compile(r"(.*?\.)??[0-9]+(?=\.)")


def describe(
    name: str, values: Mapping[str, Any], quantization: Quantization, model_class: Any = None
) -> ModelShapes | str:
    """Return the shapes of the model that a config describes, or why it cannot be built.

    Args:
        name: What reports call the model.
        values: Its `config.json`.
        quantization: What that says of its formats.
        model_class: transformers' class for it. By default it is the one that `hf.load` builds.

    Raises:
        ValueError: The model is too large to build.
    """
    config_class = find_config_class(values)
    if config_class is None:
        version = transformers.__version__
        return f"transformers {version} has no such model"
    # The configs of some vision models ask the hub for their backbones.
    if model_class is None and find_auto_class(config_class) is transformers.AutoModel:
        return "it generates no text"
    classes = [str(each) for each in ConfigValues(values).entries("architectures")]
    if classes and not any(each.removeprefix("FSDP") in dir(transformers) for each in classes):
        return f"transformers has no class {classes[0]:.80}"
    if model_class is not None and not model_class.__module__.startswith("transformers.models."):
        return f"{model_class.__name__} is not transformers' own class"
    check_config_limits(values)
    try:
        with building, without_hub_kernels(), limiting_modules():
            model = make_model(make_config(values), torch.float32, model_class).eval()
        describer = _Describer(model, quantization)
        describer.add_layers()
    except TooLargeError:
        raise
    # Its checks, its constructors and its models' accessors raise errors of many types.
    except Exception as error:
        return f"transformers cannot build it ({' '.join(str(error).split()):.200})"
    return describer.to_shapes(name)


class _Describer:
    """Sorts the modules of a model's decoder into blocks, by the first number in their paths."""

    def __init__(self, model: Any, quantization: Quantization) -> None:
        self._model = model
        self._decoder = structure.text_decoder(model)
        self._quantization = quantization
        self._has_tied_head = False
        self._export_names = ExportNames(quantization.written)
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [
            each.reverse_transform()
            for each in reversed(transforms)
            if type(each) is WeightRenaming and quantization.written
        ]
        in_decoder = set(self._decoder.modules())
        self._modules = {
            path: module for path, module in model.named_modules() if module in in_decoder
        }
        indices = [structure.block_index(path) for path in self._modules]
        num_blocks = 1 + max((index for index in indices if index is not None), default=-1)
        if num_blocks > MAX_LAYERS:
            raise TooLargeError(f"the model has more than the limit of {MAX_LAYERS} blocks")
        # The last holds the head, and whatever else is in no block.
        self._blocks = [
            Block(config=ConfigValues({}), index=index, prefix="", export_names=self._export_names)
            for index in range(num_blocks + 1)
        ]

    def add_layers(self) -> None:
        model_type = self._decoder.config.model_type
        for block in self._blocks[:-1]:
            block.features = f"the blocks of {model_type} are not known to match the fused kernels"
        head = self._model.get_output_embeddings()
        for path, module in self._modules.items():
            if module is head or structure.is_unconverted_experts(module):
                continue
            if structure.is_plain_linear(module):
                self._add_linear(path, module)
            elif structure.is_unknown_layer(path, module):
                reason = f"{type(module).__name__} is no layer that Glowplug knows"
                self._block_of(path).unsupported[_name_in_block(path)] = reason
        self._add_head()
        self._add_experts()
        self._add_attention()

    def to_shapes(self, name: str) -> ModelShapes:
        shapes = with_formats(name, self._blocks, self._quantization)
        if self._model.config.is_encoder_decoder:
            shapes.unsupported["encoder"] = "only the decoder is read"
        if rearranged := self._rearranged_layers(shapes):
            shapes.unsupported["rearranged"] = (
                f"transformers rearranges {', '.join(rearranged):.200} on loading, which may "
                "dequantize them: warm up the loaded model too"
            )
        return replace(shapes, tied_head=self._has_tied_head, is_described=True)

    def _rearranged_layers(self, shapes: ModelShapes) -> list[str]:
        """Name the quantized GEMMs whose weights a checkpoint has joined, split or transposed."""
        targets = [target for each in self._converters for target in each.target_patterns]
        names = [
            shape.name
            for _, block in shapes.blocks
            for shape in block
            if shape.op == "gemm" and "format" in shape.fields
            if any(target in f"{shape.paths[0]}.weight" for target in targets)
        ]
        return list(dict.fromkeys(names))

    def _block_of(self, path: str) -> Block:
        index = structure.block_index(path)
        return self._blocks[-1 if index is None else index]

    def _find(self, is_wanted: Callable[[nn.Module], bool]) -> dict[str, Any]:
        return {path: module for path, module in self._modules.items() if is_wanted(module)}

    def _add_linear(self, path: str, module: nn.Linear) -> None:
        if module.weight.numel() == 0:
            return
        _check_size(path, module)
        is_in_block = structure.block_index(path) is not None
        keep = not is_in_block or structure.is_router(path)
        shape = Shape(
            name=_name_in_block(path),
            op="gemm",
            fields={"n": module.out_features, "k": module.in_features},
            shard=shard_of(style_of(self._model, path)) if is_in_block else None,
            keep=keep,
            paths=(path,),
        )
        # Exporters quantize only what was a module for them, and not a bare tensor.
        is_bare = not self._published_weight(path).endswith(".weight")
        only_if_named = keep or is_bare or not self._formats_allow(module.in_features)
        layer = BlockLayer(shape, [self._stored_name(path)], quantized_only_if_named=only_if_named)
        self._block_of(path).layers.append(layer)

    def _formats_allow(self, k: int) -> bool:
        """Exporters skip a layer whose K their format does not allow, and may not say so."""
        try:
            for scheme in self._quantization.final_schemes:
                get_format(scheme.format).check_k(k)
        except ValueError:
            return False
        return True

    def _add_head(self) -> None:
        head = self._model.get_output_embeddings()
        path = next((path for path, each in self._model.named_modules() if each is head), None)
        if path is None or not structure.is_plain_linear(head):
            return
        _check_size(path, head)
        is_tied = self._has_tied_head = f"{path}.weight" in self._model.all_tied_weights_keys
        sizes = {"n": head.out_features, "k": head.in_features}
        shape = Shape(HEAD, "gemm", sizes, shard="n", keep=True, paths=(path,))
        layer = BlockLayer(shape, [self._stored_name(path)], quantized_only_if_named=is_tied)
        self._block_of(path).layers.append(layer)

    def _add_experts(self) -> None:
        modules = self._find(structure.is_unconverted_experts)
        top_k = find_top_k(self._model, self._decoder, modules)
        num_experts = 0
        for path, module in modules.items():
            block = self._block_of(path)
            try:
                fields = read_experts(module)
                if path not in top_k:
                    raise NotShown("their router does not run without weights")
            except NotShown as reason:
                block.unsupported["experts"] = str(reason)
                continue
            num_experts += fields["num_experts"]
            if num_experts > MAX_EXPERTS_IN_ALL:
                raise TooLargeError(
                    f"more than the limit of {MAX_EXPERTS_IN_ALL} experts in all layers"
                )
            # Before a norm, each pair of a token and an expert is a row of its own.
            fields["top_k"] = 1 if has_norm_after_experts(module) else top_k[path]
            block.layers.append(self._experts_layer(path, fields))

    def _experts_layer(self, path: str, fields: dict[str, Any]) -> BlockLayer:
        shape = Shape("experts", "moe", fields, paths=(path,))
        container = self._stored_name(f"{path}.0.up_proj").removesuffix(".0.up_proj")
        if self._export_names.mentions("experts.gate_up_proj"):
            return BlockLayer(shape, [f"{container}.gate_up_proj", f"{container}.down_proj"])
        projections = ["gate_proj", "up_proj", "down_proj"]
        if self._export_names.mentions("w2"):
            projections = ["w1", "w3", "w2"]
        if not fields["gated"]:
            del projections[0]
        experts = range(fields["num_experts"])
        modules = [f"{container}.{expert}.{each}" for expert in experts for each in projections]
        return BlockLayer(shape, modules, separate_gate_and_up=fields["gated"])

    def _add_attention(self) -> None:
        model = self._model
        if not model.can_generate():
            return
        attentions = self._find(structure.is_attention)
        block_paths = {found[0] for path in self._modules if (found := _BLOCK_PATH.match(path))}
        try:
            if model.config.is_encoder_decoder:
                raise NotShown("it attends to an encoder too")
            is_stateful = getattr(model, "_is_stateful", False)
            if is_stateful or not model._supports_default_dynamic_cache():
                raise NotShown("it keeps a state other than keys and values")
            is_wrapper = model.config.get_text_config() is not model.config
            if is_wrapper and model.config.model_type not in CAUSAL_WRAPPERS:
                raise NotShown("a model with other media may need masks that are not causal")
            blocks = [model.get_submodule(path) for path in block_paths]
            # Such a wrapper is known to hand its mask and its cache on as they are.
            traced = self._decoder if is_wrapper else model
            fields_by_path = read_attention(traced, self._decoder, attentions, blocks)
        except NotShown as reason:
            for block in self._blocks[:-1]:
                block.unsupported["self_attn"] = f"attention is not paged: {reason}"
            return
        for path, fields in fields_by_path.items():
            block = self._block_of(path)
            is_latent = is_latent_attention(attentions[path])
            if is_latent:
                self._keep_dense(block, f"{path}.{KV_PROJECTION}")
            # Ranks that cannot each take some heads all run all of them.
            settings = {} if self._split_by_heads(block, path) else {"tp": 1}
            op = "latent_attention" if is_latent else "attention"
            shape = Shape("self_attn", op, fields, settings=settings, paths=(path,))
            block.layers.append(BlockLayer(shape))

    def _keep_dense(self, block: Block, path: str) -> None:
        """Latent attention absorbs a projection, whatever format the checkpoint has it in."""
        for position, layer in enumerate(block.layers):
            if layer.shape.paths == (path,):
                block.layers[position] = BlockLayer(replace(layer.shape, keep=True))

    def _split_by_heads(self, block: Block, path: str) -> bool:
        """Return whether ranks split an attention module by heads, and note that in k and v."""
        positions = {
            layer.shape.paths[0].removeprefix(f"{path}."): position
            for position, layer in enumerate(block.layers)
            if layer.shape.shard and layer.shape.paths[0].rpartition(".")[0] == path
        }
        layers = {name: block.layers[position].shape for name, position in positions.items()}
        style = partial(style_of, self._model)
        if not all(style(f"{path}.{name}") in ("colwise", "rowwise") for name in layers):
            return False
        if [name for name, shape in layers.items() if shape.shard == "k"] != ["o_proj"]:
            return False
        heads = heads_of_plain_attention(self._modules[path], layers)
        if heads is None:
            return False
        for name in ("k_proj", "v_proj"):
            shape = replace(layers[name], kv_heads=heads.num_kv_heads)
            block.layers[positions[name]] = replace(block.layers[positions[name]], shape=shape)
        return True

    def _published_weight(self, path: str) -> str:
        name = f"{path}.weight"
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def _stored_name(self, path: str) -> str:
        """Return what the quantization config calls a module.

        That is its published name, unless the config has only the words of transformers' name.
        """
        published = self._published_weight(path).removesuffix(".weight")
        own_words, published_words = set(path.split(".")), set(published.split("."))
        mentions = self._export_names.mentions
        has_own = any(mentions(word) for word in own_words - published_words)
        has_published = any(mentions(word) for word in published_words - own_words)
        return path if has_own and not has_published else published


def _check_size(path: str, module: nn.Linear) -> None:
    if max(module.weight.shape) > MAX_SIZE:
        raise TooLargeError(f"{path} has a size beyond the limit of {MAX_SIZE}")


def _name_in_block(path: str) -> str:
    """Shorten `model.layers.3.mlp.up_proj` to `up_proj`, as the names of known families are."""
    found = _BLOCK_PATH.match(path)
    name = path if found is None else path[found.end() + 1 :]
    return name.removeprefix("self_attn.").removeprefix("mlp.")
