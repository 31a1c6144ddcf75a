"""Make a converted model's counting, casting and adapters work as a dense model's do."""

import math
from collections.abc import Callable, Collection, Container
from functools import partial

from torch import nn

from glowplug.conversion.adapter_targets import check_future_adapters
from glowplug.layers import PagedAttention
from glowplug.layers.base import Layer
from glowplug.layers.casting import guard_casts
from glowplug.layers.weighted import WeightedLayer

# They define the base classes of their libraries' models, and `num_parameters` for those.
_MODEL_BASE_MODULES = ("transformers.modeling_utils", "diffusers.models.modeling_utils")


def adapt_module_methods(model: nn.Module, tied_layers: Collection[nn.Module] = ()) -> None:
    """Set up `model`, and each transformers or diffusers model within it, such as its decoder.

    tied_layers: those that were made from the embedding's weight, which counts only once.
    """
    check_future_adapters()
    guard_casts(model)
    for module in model.modules():
        if isinstance(module, WeightedLayer):
            # PEFT's `prepare_model_for_kbit_training` casts all parameters to float32.
            module.takes_float32 = True
        count_dense = getattr(type(module), "num_parameters", None)
        if count_dense is None or count_dense.__module__ not in _MODEL_BASE_MODULES:
            continue
        guard_casts(module)
        own_tied_layers = [layer for layer in module.modules() if layer in tied_layers]
        count = partial(_num_parameters, count_dense, _with_same_contents(module), own_tied_layers)
        vars(module)["num_parameters"] = count


def _with_same_contents(model: nn.Module) -> nn.Module:
    """Return a module that shares the tables of `model`. Holding `model` would make a cycle."""
    twin = nn.Module()
    twin._modules, twin._parameters = model._modules, model._parameters
    return twin


def _num_parameters(
    count_dense: Callable[[nn.Module, bool, bool], int],
    model: nn.Module,
    tied_layers: Container[nn.Module],
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    """Count as the model's library does, and add what was a parameter until a layer packed it."""
    total = count_dense(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return total
    for layer in model.modules():
        if isinstance(layer, WeightedLayer) and layer not in tied_layers:
            total += sum(map(math.prod, layer.weight_shapes.values()))
        if isinstance(layer, Layer):
            total += _num_biases_and_sinks(layer)
    return total


def _num_biases_and_sinks(layer: Layer) -> int:
    if isinstance(layer, PagedAttention):
        return layer.spec.num_heads if layer.spec.sinks else 0
    extras = layer.extras() if isinstance(layer, WeightedLayer) else {}
    return sum(tensor.numel() for name, tensor in extras.items() if name.endswith("bias"))
