"""Stage a `StatefulLayer` whose tensors have the same names in a checkpoint as in the layer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from glowplug.checkpoints.sources import check_castable
from glowplug.layers.storage import (
    STATE_DICT,
    STATE_VERSION,
    CheckpointModule,
    LoadOptions,
    Part,
    StagedUpdate,
    join_names,
)

if TYPE_CHECKING:
    from glowplug.layers.stateful import StatefulLayer


class StateUpdate(StagedUpdate):
    """New values for some or all tensors of a layer's state dict."""

    def __init__(
        self,
        layer: "StatefulLayer",
        path: str,
        modules: Mapping[Part, CheckpointModule],
        options: LoadOptions,
    ) -> None:
        super().__init__(layer.storage_device, options)
        self._layer = layer
        self._tensors: dict[str, Tensor] = {}
        if STATE_DICT in modules:
            check_state_version(modules[STATE_DICT])
        for name, expected in layer.expected_state().items():
            module = modules.get(Part(name))
            if module is None:
                self.missing.append(join_names(path, name))
                continue
            check_castable(module.prefix, module.tensor, expected.dtype)
            tensor = options.shard.take(module.prefix, module.tensor, expected.shape)
            check_values(layer, module.prefix, {name: tensor})
            self._tensors[name] = tensor
        if self.allocates:
            layer.select_for_storage(layer.spec, self.device)

    def commit(self) -> None:
        tensors = self._tensors
        if self.missing:
            # A partial reload keeps the other tensors.
            tensors = self._layer.export_weights() | tensors
        self._layer.load_tensors(tensors, self.device, assign=self.allocates)


def check_state_version(module: CheckpointModule) -> None:
    """Check the tensor that holds the version of a state dict."""
    version = module.tensor
    if not version.is_meta and version.tolist() != STATE_VERSION:
        raise ValueError(f"{module.prefix} must be {STATE_VERSION} for this release to read it")


def check_values(
    layer: "StatefulLayer", source_name: str, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Call `layer.check_tensors`, and add the source's name to any error."""
    try:
        return layer.check_tensors(tensors)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source_name}: {error}") from error
