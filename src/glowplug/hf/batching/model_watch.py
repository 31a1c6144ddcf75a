"""Notice when a manager's CUDA graphs or cached prefixes are no longer those of its model."""

from collections.abc import Iterator

from torch import Tensor, nn

from glowplug.hf.adapters import AdapterWatch
from glowplug.hf.watches import ModuleWatch
from glowplug.layers.base import Layer
from glowplug.weights import WeightManager


class ModelWatch:
    """Compares a model with how it was when its manager was made."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = ModuleWatch(model, hooks=False)
        self._adapters = AdapterWatch(model)
        self._adapter_settings = self._adapters.settings()
        self._weight_manager = WeightManager(model)
        self._weights: _Weights | None = None

    def note_weights(self) -> None:
        """Call this after the first step. Until then, warmup may still repack the weights."""
        self._weights = _Weights(self._model, self._weight_manager)

    def outdated_graphs(self) -> str | None:
        """Return the change that a captured step would miss, if there is one. This is quick."""
        if self._modules.changed() or self._adapters.settings() != self._adapter_settings:
            return "the model's modules or adapters have changed"
        if self._weights is not None and self._weights.have_moved():
            return "the model has been moved or cast"
        return None

    def has_changed(self) -> bool:
        """Also sees writes such as an optimizer's, and so looks at every weight."""
        if self.outdated_graphs():
            return True
        weights = self._weights
        return weights is not None and (weights.were_reloaded() or weights.were_written())


class _Weights:
    """Where a model's weights are, and how often they have been written."""

    def __init__(self, model: nn.Module, weight_manager: WeightManager) -> None:
        self._model = model
        self._weight_manager = weight_manager
        self._reload_count = weight_manager.version
        self._rebind_count = Layer.rebind_count
        self._places = self._read_places()
        self._write_counts = self._read_write_counts()

    def have_moved(self) -> bool:
        # Moving or casting a model rebinds its layers. So does making another model.
        rebind_count = Layer.rebind_count
        if rebind_count != self._rebind_count and self._read_places() != self._places:
            return True
        self._rebind_count = rebind_count
        return False

    def were_reloaded(self) -> bool:
        return self._weight_manager.version != self._reload_count

    def were_written(self) -> bool:
        return self._read_write_counts() != self._write_counts

    def _tensors(self) -> Iterator[Tensor]:
        """Other modules' buffers are left out, since a step may replace a rotary embedding's."""
        yield from self._model.parameters()
        for module in self._model.modules():
            if isinstance(module, Layer):
                yield from module.buffers(recurse=False)

    def _read_places(self) -> list[tuple[object, ...]]:
        return [(tensor.device, tensor.dtype, tensor.data_ptr()) for tensor in self._tensors()]

    def _read_write_counts(self) -> list[int]:
        # torch does not count the writes to a tensor that was made in inference mode.
        return [tensor._version for tensor in self._tensors() if not tensor.is_inference()]
