"""Plan which layers of a diffusers model are replaced, and fill them as their tensors arrive."""

from collections import defaultdict
from collections.abc import Collection, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from glowplug._util.messages import give_warning
from glowplug._util.text import printable
from glowplug.blocks.discovery import find_blocks
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.suffixes import SUFFIXES
from glowplug.conversion.checks import check_strictly, why_slow
from glowplug.conversion.places import HiddenModule, Place, find_places, hand_over
from glowplug.conversion.planner import LinearPlanner, disable_fast_path
from glowplug.conversion.report import warn_of_unsupported
from glowplug.diffusers.config import GlowplugConfig, LayerKind
from glowplug.errors import UnsupportedWarning
from glowplug.formats.quantizer import empty_weight
from glowplug.layers import Linear
from glowplug.layers.storage import (
    STATE_DICT,
    VERSION_KEY,
    WHOLE_LAYER,
    CheckpointModule,
    LoadOptions,
    leaf_of,
    parent_of,
)
from glowplug.parallel.shards import Shard

_META = torch.device("meta")
_CPU = torch.device("cpu")
_DENSE_SUFFIXES = (".weight", ".bias")
_UNQUANTIZED = "bf16"


@dataclass
class _PendingLayer:
    """A layer whose tensors, which may lie in several files, have not all arrived.

    Attributes:
        dense: diffusers' module, on the meta device.
        stays_dense: The checkpoint stores the weight quantized, and `dense` is to get its values.
        tensors: Those that have arrived, by name.
    """

    dense: nn.Linear
    places: Sequence[Place]
    layer: Linear
    stays_dense: bool
    tensors: dict[str, Tensor] = field(default_factory=dict)


class ModelLoader:
    """Takes the tensors of Glowplug's layers out of a checkpoint, while diffusers loads the rest.

    Making one plans the swaps and hides the dense modules, so that diffusers does not miss them.

    Args:
        model: The model, on the meta device.
        names: The names of all of the checkpoint's tensors.
        float32_names: The model's `_keep_in_fp32_modules`.
    """

    def __init__(
        self,
        model: nn.Module,
        config: GlowplugConfig,
        names: Iterable[str],
        float32_names: Collection[str],
    ) -> None:
        self._config = config
        self._float32_names = float32_names
        self._quantization = None
        if config.foreign_config is not None:
            self._quantization = read_quantization(config.foreign_config)
            for scheme in self._quantization.used():
                if scheme.refusal:
                    raise ValueError(f"{type(model).__name__}: {scheme.refusal}")
        self._names_by_module: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._names_by_module[parent_of(name)].append(name)

        places = find_places(model, lambda module: isinstance(module, nn.Linear))
        linears = {each[0].path: module for module, each in places.items()}
        self._stored = self._find_stored_quantized(model, linears.keys())
        planner = LinearPlanner(model, self._formats(), config.ignore)
        candidates = planner.plan(
            decided={path: kind.format for path, kind in self._stored.items()},
            kept=self._kept_on_purpose(model, linears),
        )
        self.report = planner.report
        if config.strict:
            check_strictly(self.report.unsupported)
        planner.warn_of_unused_patterns()
        warn_of_unsupported(self.report)
        if config.quantize is not None and not self.report.converted:
            give_warning(
                f"no layer of {type(model).__name__} is quantized; its glowplug_report says why. "
                "A dict of patterns can name layers outside the repeated blocks",
                UnsupportedWarning,
                stacklevel=2,
            )

        formats = {candidate.path: candidate.format for candidate in candidates}
        self._pending: dict[str, _PendingLayer] = {}
        self._loaded: list[tuple[nn.Module, Sequence[Place]]] = []
        for path, dense in linears.items():
            if path in formats or path in self._stored:
                assert isinstance(dense, nn.Linear)
                kind = self._stored.get(path) or LayerKind(formats[path], config.method)
                stays_dense = path not in formats
                layer = self._empty_layer(dense, kind, stays_dense=stays_dense)
                self._pending[path] = _PendingLayer(dense, places[dense], layer, stays_dense)
                for place in places[dense]:
                    place.put(HiddenModule())
        self._claimed = {
            place.path: path for path, each in self._pending.items() for place in each.places
        }
        self._check_nothing_is_missing()

    # Planning

    def _formats(self) -> dict[str, str | None]:
        quantize = self._config.quantize
        return quantize if isinstance(quantize, dict) else {"*": quantize or _UNQUANTIZED}

    def _find_stored_quantized(
        self, model: nn.Module, linear_paths: Collection[str]
    ) -> dict[str, LayerKind]:
        """Return the layers that are stored packed. Other tools' tensors show their format."""
        saved = self._config.saved_layers or {}
        model_names = model.state_dict().keys()
        stored = {}
        for path, names in self._names_by_module.items():
            unknown = [name for name in names if name not in model_names]
            suffixes = {f".{leaf_of(name)}" for name in unknown}
            if f".{VERSION_KEY}" in suffixes:
                if path not in saved:
                    raise ValueError(
                        f"{printable(path)} is a state dict of Glowplug's, and the config names no "
                        "format for it; convert the model, and load that with load_state_dict"
                    )
                stored[path] = saved[path]
            elif f"{path}.weight" in model_names and not suffixes.isdisjoint(SUFFIXES):
                if path not in linear_paths:
                    raise ValueError(
                        f"{printable(path)} is quantized, and only linear layers can be read so"
                    )
                stored[path] = LayerKind(_UNQUANTIZED, self._config.method)
        return stored

    def _kept_on_purpose(self, model: nn.Module, linears: dict[str, nn.Module]) -> dict[str, str]:
        has_patterns = isinstance(self._config.quantize, dict)
        blocks = [] if has_patterns else find_blocks(model, None).modules
        in_blocks = {module for block in blocks for module in block.modules()}
        kept = {}
        for path, module in linears.items():
            if self._is_float32(path):
                kept[path] = f"{type(model).__name__} keeps it in float32"
            elif path in self._stored:
                continue
            elif self._stored:
                kept[path] = "the checkpoint, which is quantized, leaves it dense"
            elif blocks and module not in in_blocks:
                kept[path] = "it is outside the repeated blocks"
        return kept

    def _is_float32(self, path: str) -> bool:
        return any(name in self._float32_names for name in path.split("."))

    def _empty_layer(self, dense: nn.Linear, kind: LayerKind, *, stays_dense: bool) -> Linear:
        dtype = dense.weight.dtype
        weight = empty_weight(
            kind.format,
            dense.weight.shape,
            dtype,
            _META,
            kind.row_scales,
            kind.method,
            group_size=kind.group_size,
            zero_points=kind.zero_points,
            act_order=kind.act_order,
        )
        input_scale = torch.empty((), dtype=torch.float32, device=_META)
        weight = replace(
            weight,
            input_scale=input_scale if kind.calibrated else None,
            weight_only=kind.weight_only,
        )
        if stays_dense:
            return Linear(weight, dense.bias, dtype=torch.float32, backend="torch")
        config = self._config
        return Linear(
            weight, dense.bias, dtype=dtype, backend=config.backend, activations=config.activations
        )

    def _check_nothing_is_missing(self) -> None:
        for path in self._pending:
            if path not in self._names_by_module:
                raise ValueError(f"the checkpoint lacks {printable(path)}.weight")

    # Loading

    def claims(self, name: str) -> bool:
        return parent_of(name) in self._claimed

    def take_from(self, state_dict: MutableMapping[str, Tensor], device: torch.device) -> None:
        """Remove the layers' tensors from one file's, and fill each layer that has all of its."""
        for name in [name for name in state_dict if self.claims(name)]:
            tensor = state_dict.pop(name)
            path = parent_of(name)
            pending = self._pending.get(path)
            # A shared layer is loaded under the first of its paths.
            if pending is None:
                continue
            pending.tensors[name] = tensor
            if len(pending.tensors) == len(self._names_by_module[path]):
                with torch.inference_mode(False), torch.no_grad():
                    module = self._fill(path, self._pending.pop(path), device)
                self._loaded.append((module, pending.places))

    def _fill(self, path: str, pending: _PendingLayer, device: torch.device) -> nn.Module:
        layer = pending.layer
        if pending.stays_dense:
            self._load_layer(layer, path, pending.tensors, _CPU)
            dtype = torch.float32 if self._is_float32(path) else pending.dense.weight.dtype
            values = {"weight": layer.unpack()["weight"].dequantize(), **layer.extras()}
            for name, tensor in values.items():
                pending.dense.register_parameter(name, nn.Parameter(tensor.to(device, dtype)))
            return pending.dense

        self._load_layer(layer, path, pending.tensors, device)
        wanted = self._config.quantize
        if isinstance(wanted, str) and path in self._stored and layer.spec.format != wanted:
            raise ValueError(
                f"cannot quantize {printable(path)} to {wanted}: it is already {layer.spec.format}"
            )
        # A layer on the CPU may yet move to a GPU that suits its back end.
        if self._config.strict and device != _CPU:
            reason = why_slow(layer.spec, device, layer.requested_backend)
            check_strictly({} if reason is None else {path: reason})
        layer.strict = self._config.strict
        hand_over(pending.dense, layer)
        return layer

    def _load_layer(
        self, layer: Linear, path: str, tensors: dict[str, Tensor], device: torch.device
    ) -> None:
        if f"{path}.{VERSION_KEY}" in tensors:
            by_key = {leaf_of(name): tensor for name, tensor in tensors.items()}
            modules = {STATE_DICT: CheckpointModule(path, by_key, None)}
        else:
            by_suffix = {name.removeprefix(path): tensor for name, tensor in tensors.items()}
            quantization = self._quantization
            if path not in self._stored and quantization is None:
                # Dense weights are also published in FP8 with no scales.
                by_suffix = {
                    suffix: tensor.to(layer.dtype) if tensor.itemsize == 1 else tensor
                    for suffix, tensor in by_suffix.items()
                    if suffix in _DENSE_SUFFIXES and tensor.is_floating_point()
                }
            modules = {WHOLE_LAYER: CheckpointModule(path, by_suffix, quantization)}
        options = LoadOptions(shard=Shard(0, 1), partial=False, device=device, fused={})
        update = layer.stage_weights(path, modules, options)
        if update.missing:
            raise ValueError(f"the checkpoint lacks {printable(update.missing[0])}")
        update.commit()

    def finish(self) -> None:
        """Put the layers into the model."""
        for path, pending in self._pending.items():
            name = next(name for name in self._names_by_module[path] if name not in pending.tensors)
            raise ValueError(f"the checkpoint's index lists {printable(name)}, which no file has")
        for module, places in self._loaded:
            for place in places:
                place.put(module)
                for ancestor in place.ancestors:
                    disable_fast_path(ancestor)
