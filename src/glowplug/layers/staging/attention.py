"""Stage the KV cache scales and the sinks of `PagedAttention`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from glowplug.checkpoints.suffixes import KV_SCALES
from glowplug.layers.staging.state import check_state_version, check_values
from glowplug.layers.storage import (
    STATE_DICT,
    VERSION_KEY,
    CheckpointModule,
    LoadOptions,
    Part,
    StagedUpdate,
    StorageDescription,
    join_names,
    parent_of,
)

if TYPE_CHECKING:
    from glowplug.layers.attention import PagedAttention

_SCALES = ("k_scale", "v_scale")
_SINKS = Part("sinks")
# One tensor for both scales.
_KV_SCALE = Part("kv_scale")
# Exporters' names. They may be under the layer or under its parent, the model's attention module.
_PART_OF_NAME = {name: Part(scale) for name, scale in KV_SCALES.items()} | {"sinks": _SINKS}


def describe_attention(layer: "PagedAttention", path: str) -> StorageDescription:
    tensors = {join_names(path, VERSION_KEY): STATE_DICT}
    for owner in (path, parent_of(path)):
        for name, part in _PART_OF_NAME.items():
            tensors[join_names(owner, name)] = part
    scales = _SCALES if layer.spec.fp8_cache else ()
    return StorageDescription(tensors=tensors, optional_buffers=scales)


class AttentionUpdate(StagedUpdate):
    """New scales and sinks. A trainer has no KV scales, so any that a source lacks are kept."""

    def __init__(
        self,
        layer: "PagedAttention",
        path: str,
        modules: Mapping[Part, CheckpointModule],
        options: LoadOptions,
    ) -> None:
        super().__init__(layer.storage_device, options)
        self._layer = layer
        self._tensors: dict[str, Tensor] = {}
        for part, module in modules.items():
            if part == STATE_DICT:
                check_state_version(module)
            elif part == _SINKS:
                self._add_sinks(module, options)
            else:
                self._add_scale(part, module)
        if "k_scale" in self._tensors and not options.partial:
            # Exports that have one scale for both may store it under the name of the keys'.
            self._tensors.setdefault("v_scale", self._tensors["k_scale"])

        if layer.spec.fp8_cache and self._tensors.keys().isdisjoint(_SCALES):
            self.kept_scales = _SCALES
        if self.allocates:
            layer.select_for_storage(layer.spec, self.device)
        if layer.spec.sinks and "sinks" not in self._tensors:
            self.missing.append(join_names(parent_of(path), "sinks"))

    def _add_sinks(self, module: CheckpointModule, options: LoadOptions) -> None:
        spec = self._layer.spec
        if not spec.sinks:
            raise ValueError(f"{module.prefix}: the layer has no sinks")
        sinks = options.shard.take(module.prefix, module.tensor, (spec.num_heads,))
        self._tensors |= check_values(self._layer, module.prefix, {"sinks": sinks})

    def _add_scale(self, part: Part, module: CheckpointModule) -> None:
        if not self._layer.spec.fp8_cache:
            self.unused.append(module.prefix)
            return
        names = _SCALES if part == _KV_SCALE else (part.name,)
        scales = dict.fromkeys(names, module.tensor)
        checked = check_values(self._layer, module.prefix, scales)
        # A scale of its own outranks the one for both.
        self._tensors = checked | self._tensors if part == _KV_SCALE else self._tensors | checked

    def commit(self) -> None:
        layer = self._layer
        if self.allocates:
            # There are no old scales to keep, so those that the source lacks get the default.
            tensors = {name: self._tensors.get(name, 1.0) for name in layer.packed_names}
            layer.load_tensors(tensors, self.device, assign=True)
        else:
            layer.overwrite_buffers(self._tensors)
