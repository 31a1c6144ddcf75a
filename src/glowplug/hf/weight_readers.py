"""Find the modules of a transformers model that need a linear layer's dense `weight`.

Mamba's mixer, for one, multiplies by `self.dt_proj.weight`. T5 only asks for
`self.wo.weight.dtype`, which is no obstacle.
"""

from torch import nn

from glowplug.conversion.places import Place
from glowplug.conversion.weight_readers import reads_weight


def find_weight_reader(model: nn.Module, path: str) -> nn.Module | None:
    """Return the outermost module of `model` that uses the weight of the layer at `path`."""
    place = Place.at(model, path)
    for depth, owner in enumerate(place.ancestors):
        if reads_weight(owner, place.names[depth:]):
            return owner
        if owner is not model and _ties_weight(owner, place.names[-1]):
            return owner
    return None


def _ties_weight(module: nn.Module, layer_name: str) -> bool:
    """Whether `module` is a model within the model, which ties that weight to another."""
    tied_names = getattr(type(module), "_tied_weights_keys", None) or ()
    return any(f".{name}".endswith(f".{layer_name}.weight") for name in tied_names)
