"""Turn a model's modules into the tensors and the config of a checkpoint, a block at a time."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from glowplug._util.checks import dtype_name
from glowplug._util.messages import give_warning
from glowplug._util.modules import is_dtensor, non_persistent_buffer_names, own_tensors
from glowplug.checkpoints.exporting import (
    ConfigBuilder,
    ExportScheme,
    experts_target,
    fit_scales,
    module_tensors,
)
from glowplug.checkpoints.shard_writer import ShardWriter, WeightFiles
from glowplug.conversion.offload import accelerate_hooks
from glowplug.formats import QuantizedWeight, get_format
from glowplug.hf import structure
from glowplug.hf.published_names import PublishedNames
from glowplug.layers import LatentAttention, Linear, MoE, PagedAttention
from glowplug.layers.stateful import StatefulLayer
from glowplug.layers.storage import StackLayout, join_names, leaf_of, parent_of
from glowplug.layers.weight_checks import group_fields_of
from glowplug.ops import MoeSpec
from glowplug.ops.spec import WeightedSpec
from glowplug.weights.wrappers import unwrapped_modules

# A block's modules by path.
Block = dict[str, nn.Module]

_BLOCK_PATH = re.compile(r"(.*?\.)??[0-9]+(?=\.|$)")
# What `torch.compile` and activation checkpointing add to a path.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _block_path(path: str) -> str:
    """Return `model.layers.3` for `model.layers.3.mlp`, and "" for a module in no block."""
    found = _BLOCK_PATH.match(path)
    return "" if found is None else found[0]


def _modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules without wrappers and adapters. A shared one is there under each path."""
    modules = {}
    for each in unwrapped_modules(model):
        if not each.is_adapter:
            # A wrapped module comes after its wrapper, and so takes its place.
            path = ".".join(name for name in each.path.split(".") if name not in _WRAPPERS)
            modules[path] = each.module
    return modules


class Exporter:
    """Writes a model to an empty folder: call `write_block` for each of `blocks`, then `finish`.

    It does not change the model.

    Attributes:
        blocks: The model's modules in order, by block. Those between two blocks count as one too.
            A block is the unit because transformers may join tensors of several of its modules.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        folder: Path,
        *,
        max_shard_bytes: int,
        files: WeightFiles,
        published_names: bool = True,
    ) -> None:
        self._model = model
        self._folder = folder
        self._writer = ShardWriter(folder, max_shard_bytes, files)
        self._names = PublishedNames(model, enabled=published_names)
        self._quantization = ConfigBuilder()
        self._dtype = model.dtype
        self._modules = _modules_by_path(model)
        runs = groupby(self._modules.items(), key=lambda item: _block_path(item[0]))
        self.blocks: list[Block] = [dict(run) for _, run in runs]

        head = model.get_output_embeddings()
        self._has_own_head = head is not None and isinstance(_modules_by_path(head)[""], Linear)
        self._skipped = set(model._keys_to_ignore_on_save or ()) | self._tied_names()

    def _tied_names(self) -> set[str]:
        """Return the names of the tensors that loading restores from others."""
        if self._has_own_head:
            # The config will tie nothing.
            return set()
        names = set()
        for name, source in (getattr(self._model, "all_tied_weights_keys", None) or {}).items():
            tensor = self._find_tensor(name)
            if tensor is not None and tensor is self._find_tensor(source):
                names.add(name)
        return names

    def _find_tensor(self, name: str) -> Tensor | None:
        module = self._modules.get(parent_of(name))
        return None if module is None else dict(own_tensors(module)).get(leaf_of(name))

    def sources_of(self, block: Block) -> Iterator[StatefulLayer | Tensor]:
        """Yield the layers and the other tensors that `write_block` reads."""
        for path, module in block.items():
            if isinstance(module, StatefulLayer):
                if module.packed_names:
                    yield module
                continue
            for name, tensor in _persistent_tensors(module).items():
                if join_names(path, name) not in self._skipped:
                    yield tensor

    @torch.no_grad()
    def write_block(self, block: Block) -> None:
        """Write a block's tensors, or raise `ValueError` if a checkpoint cannot hold one."""
        dense: dict[str, Tensor] = {}
        quantized_paths = []
        for path, module in block.items():
            if not isinstance(module, Linear | MoE):
                dense |= self._plain_tensors(path, module)
                self._ignore_if_matrix(path, module)
                continue
            weights, extras = _weights_on_host(path, module)
            is_quantized = get_format(module.spec.format).quantized
            if isinstance(module, MoE):
                # In a transformers model, the layer is the child `moe` of the experts' module.
                path = path.removesuffix(".moe")
                if is_quantized:
                    self._write_experts(path, module.spec, fit_scales(path, weights), extras)
                else:
                    dense |= _dense_experts(path, self._modules[path], weights, extras)
                    self._ignore_experts(path)
            elif is_quantized:
                weight = fit_scales(path, weights)["weight"]
                self._write_linear(path, module.spec, weight, extras.get("bias"))
                quantized_paths.append(path)
            else:
                dense[f"{path}.weight"] = weights["weight"].values
                dense |= {f"{path}.{name}": extra for name, extra in extras.items()}
                self._quantization.ignore([self._names.module(path), path])

        for name, tensor in self._names.dense(dense, quantized_paths).items():
            self._writer.add({name: tensor})

    def finish(self) -> None:
        """Write the last shard and the configs."""
        self._writer.finish()
        model = self._model
        if model.can_generate() and getattr(model, "generation_config", None) is not None:
            # Unlike `save_pretrained`, this does not refuse settings that `generate` only warns of.
            path = self._folder / "generation_config.json"
            model.generation_config.to_json_file(path, keys_to_pop=["compile_config"])

        config = copy.deepcopy(model.config)
        for each in (config, config.get_text_config(decoder=True)):
            # The second is compressed-tensors' older name for the first.
            for key in ("quantization_config", "compression_config"):
                vars(each).pop(key, None)
            if self._has_own_head and getattr(each, "tie_word_embeddings", False):
                each.tie_word_embeddings = False
        config.dtype = dtype_name(self._dtype)
        config.architectures = [type(model).__name__]
        if (quantization := self._quantization.build()) is not None:
            config.quantization_config = quantization
        config.save_pretrained(self._folder)
        if self._quantization.has_act_order:
            message = (
                'the checkpoint has act-order (actorder="group"). Glowplug reads that, but '
                "compressed-tensors 0.20.1 and later refuse it"
            )
            give_warning(message, RuntimeWarning, stacklevel=2)

    # Modules that are not quantized

    def _plain_tensors(self, path: str, module: nn.Module) -> dict[str, Tensor]:
        if isinstance(module, PagedAttention | LatentAttention):
            # Its sinks and scales belong to the model's attention module.
            path = path.removesuffix(".paged")
            tensors = module.export_weights()
            if module.spec.fp8_cache:
                self._quantization.fp8_cache = True
                # Latent attention has one scale, and engines expect both.
                v_scale = tensors.get("v_scale", tensors["k_scale"].clone())
                tensors |= {"k_scale": tensors["k_scale"].reshape(1), "v_scale": v_scale.reshape(1)}
            if "sinks" in tensors and not tensors["sinks"].is_meta:
                tensors["sinks"] = _narrowed_if_exact(tensors["sinks"], self._dtype)
        elif isinstance(module, StatefulLayer):
            # A user's own kind of layer has no form other than its state dict.
            tensors = {name: t for name, t in module.state_dict().items() if "." not in name}
        else:
            tensors = _persistent_tensors(module)

        named = {join_names(path, name): tensor for name, tensor in tensors.items()}
        named = {name: tensor for name, tensor in named.items() if name not in self._skipped}
        return {name: _on_host(name, tensor) for name, tensor in named.items()}

    def _ignore_if_matrix(self, path: str, module: nn.Module) -> None:
        """List whatever an engine may take for a `Linear`, such as a router."""
        weight = module._parameters.get("weight")
        if structure.is_unconverted_experts(module):
            self._ignore_experts(path)
        elif weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding):
            # vLLM looks for the published name, and transformers for the module's path.
            self._quantization.ignore([self._names.module(path), path])

    def _ignore_experts(self, path: str) -> None:
        ((first_module,),) = self._names.experts(path, "down_proj", ["down"], count=1)
        self._quantization.ignore(_experts_targets(first_module, path))

    # Quantized modules

    def _write_module(
        self, name: str, scheme: ExportScheme, weight: QuantizedWeight, bias: Tensor | None
    ) -> None:
        tensors = module_tensors(weight, scheme, self._dtype)
        if bias is not None:
            tensors[".bias"] = bias
        self._writer.add({name + suffix: tensor for suffix, tensor in tensors.items()})

    def _write_linear(
        self, path: str, spec: WeightedSpec, weight: QuantizedWeight, bias: Tensor | None
    ) -> None:
        name = self._names.quantized_linear(path)
        scheme = _scheme_of(spec, weight)
        self._write_module(name, scheme, weight, bias)
        usually_dense = structure.block_index(path) is None or structure.is_router(path)
        self._quantization.add(scheme, [name, path], always_named=usually_dense)

    def _write_experts(
        self,
        path: str,
        spec: WeightedSpec,
        weights: dict[str, QuantizedWeight],
        biases: dict[str, Tensor],
    ) -> None:
        scheme = _scheme_of(spec, weights["down"])
        count = weights["down"].shape[0]
        for parameter, roles in _roles_by_parameter(weights).items():
            names_by_role = self._names.experts(path, parameter, roles, count)
            for role, names in zip(roles, names_by_role, strict=True):
                bias = biases.get(f"{role}_bias")
                for expert, name in enumerate(names):
                    expert_bias = None if bias is None else bias[expert]
                    self._write_module(name, scheme, weights[role][expert], expert_bias)
        targets = _experts_targets(names_by_role[0][0], path)
        self._quantization.add(scheme, targets, always_named=False)


def _scheme_of(spec: WeightedSpec, weight: QuantizedWeight) -> ExportScheme:
    """Describe a layer so that, once loaded, it quantizes its activations as it does now."""
    codec = get_format(weight.format)
    # Calibrated scales are worth keeping, even if this model was told not to use them.
    calibrated = spec.calibrated and (spec.always_quantizes or not spec.weight_only)
    # compressed-tensors has no NVFP4 activations without a static global scale.
    needs_global_scale = codec.needs_calibration and codec.has_global_scale
    activation_format = None
    if isinstance(spec, MoeSpec) and spec.allows_mxfp8_activations:
        activation_format = spec.activation_format
    elif calibrated or (spec.why_16_bit is None and not needs_global_scale):
        activation_format = weight.format
    return ExportScheme(
        weight.format, activation_format, calibrated, weight.method, **group_fields_of([weight])
    )


def _experts_targets(first_module: str, path: str) -> list[str]:
    """Return the config's entries for the experts at `path`, given a name such as `a.b.0.w2`."""
    return [experts_target(parent_of(parent_of(first_module))), experts_target(path)]


def _roles_by_parameter(weights: dict[str, QuantizedWeight]) -> dict[str, list[str]]:
    """Return the parameters of transformers' experts, each with the layer's weights in it."""
    if "gate" in weights:
        return {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}
    return {"up_proj": ["up"], "down_proj": ["down"]}


def _dense_experts(
    path: str, module: nn.Module, weights: dict[str, QuantizedWeight], biases: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return unquantized experts as the parameters that `module` had before it was converted."""
    layout = StackLayout.of(module)

    def join(parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        if layout.is_interleaved:
            return torch.stack(parts, dim=2).flatten(1, 2)
        return torch.cat(parts, dim=1)

    tensors = {}
    for parameter, roles in _roles_by_parameter(weights).items():
        matrix = join([weights[role].values for role in roles])
        tensors[f"{path}.{parameter}"] = matrix.mT if layout.is_transposed else matrix
        if biases:
            tensors[f"{path}.{parameter}_bias"] = join([biases[f"{role}_bias"] for role in roles])
    return tensors


def _weights_on_host(
    path: str, layer: Linear | MoE
) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor]]:
    """Return a layer's weights by role, and its biases."""
    layer.check_usable()
    extras = {name: _on_host(path, tensor) for name, tensor in layer.extras().items()}
    if "expert_map" in extras:
        raise ValueError(f"cannot save {path}: it holds only this rank's experts")
    to_host = partial(_on_host, path)
    return {role: weight.map(to_host) for role, weight in layer.unpack().items()}, extras


def _persistent_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own part of the state dict. accelerate may have offloaded it."""
    unsaved = non_persistent_buffer_names(module)
    tensors = {name: tensor for name, tensor in own_tensors(module) if name not in unsaved}
    for hook in accelerate_hooks(module):
        if getattr(hook, "offload", False):
            for name, tensor in tensors.items():
                if tensor.is_meta:
                    tensors[name] = hook.weights_map[name].to(tensor.dtype)
    return tensors


def _on_host(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise ValueError(f"cannot save {name}: it is on the meta device, so it has no values")
    if is_dtensor(tensor):
        raise ValueError(f"cannot save {name}: it is a DTensor, of which this rank has only a part")
    return tensor.detach().cpu()


def _narrowed_if_exact(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The layer keeps its sinks in float32, and checkpoints have them in the model's dtype."""
    narrowed = tensor.to(dtype)
    return narrowed if narrowed.to(tensor.dtype).equal(tensor) else tensor
