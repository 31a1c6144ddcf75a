"""Stage the scale of `LatentAttention`'s FP8 cache."""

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
    from glowplug.layers.latent_attention import LatentAttention

# The latent is key and value at once, so the cache has one scale. It is that of the keys, or else
# the one that a checkpoint has for both.
_SOURCES_BY_PREFERENCE = (Part("k_scale"), Part("kv_scale"))


def describe_latent_attention(layer: "LatentAttention", path: str) -> StorageDescription:
    tensors = {join_names(path, VERSION_KEY): STATE_DICT}
    # A scale may be under the layer or under its parent, the model's attention module.
    for owner in (path, parent_of(path)):
        for name, scale in KV_SCALES.items():
            tensors[join_names(owner, name)] = Part(scale)
    return StorageDescription(tensors=tensors, optional_buffers=layer.packed_names)


class LatentUpdate(StagedUpdate):
    """A new scale. A trainer has none, so if the source lacks it, the layer keeps its own."""

    def __init__(
        self,
        layer: "LatentAttention",
        modules: Mapping[Part, CheckpointModule],
        options: LoadOptions,
    ) -> None:
        super().__init__(layer.storage_device, options)
        self._layer = layer
        self._tensors: dict[str, Tensor] = {}
        source = None
        if layer.spec.fp8_cache:
            source = next((part for part in _SOURCES_BY_PREFERENCE if part in modules), None)
        for part, module in modules.items():
            if part == STATE_DICT:
                check_state_version(module)
            elif part == source:
                self._tensors = check_values(layer, module.prefix, {"k_scale": module.tensor})
            else:
                self.unused.append(module.prefix)
        if source is None:
            self.kept_scales = layer.packed_names
        if self.allocates:
            layer.select_for_storage(layer.spec, self.device)

    def commit(self) -> None:
        layer = self._layer
        if self.allocates:
            # There is no old scale to keep, so without a new one the layer gets the default.
            tensors = {name: self._tensors.get(name, 1.0) for name in layer.packed_names}
            layer.load_tensors(tensors, self.device, assign=True)
        else:
            layer.overwrite_buffers(self._tensors)
