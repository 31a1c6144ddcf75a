"""Replace a model's head, which may share its weight with the embedding."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from glowplug.hf.swaps import Swap, SwapBuilder, UnsupportedModule
from glowplug.hf.weight_readers import find_weight_reader
from glowplug.models.shapes import Shape


@dataclass(frozen=True)
class HeadSwap(Swap):
    """Gives the head a weight of its own.

    Attributes:
        tied_to: The path of the parameter that was also the head's weight, if there is one. It
            stays as it is, and `WeightManager` quantizes the head from its new values.
    """

    tied_to: str | None

    def apply(self, model: nn.Module) -> None:
        super().apply(model)
        _remove_transformers_tie(model, f"{self.path}.weight")
        if self.tied_to is not None:
            model.glowplug_ties = {self.path: self.tied_to}  # type: ignore[assignment]


def check_has_linear_head(model: PreTrainedModel) -> None:
    """Raise `ValueError` if `quantize_head` has nothing to act on."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        found = "no head" if head is None else f"a head of type {type(head).__name__}"
        raise ValueError(f"quantize_head needs an nn.Linear; {type(model).__name__} has {found}")


def plan_quantized_head(
    model: PreTrainedModel,
    path: str,
    shape: Shape | None,
    builder: SwapBuilder,
    *,
    is_stored_quantized: bool,
) -> HeadSwap:
    """Plan the swap that `quantize_head` asks for.

    Raises:
        ValueError: The head is in another quantized format, or holds NaN or infinity.
        UnsupportedModule: The head has to stay an `nn.Linear`, or its size does not fit the format.
    """
    head: Any = model.get_submodule(path)
    format_name = builder.settings.quantize_head
    stored_format = None if shape is None else shape.fields.get("format")
    if is_stored_quantized and stored_format != format_name:
        raise ValueError(
            f"cannot quantize {path} to {format_name}: it is already {stored_format or 'quantized'}"
        )
    if not head.weight.is_meta and not torch.stack(head.weight.aminmax()).isfinite().all():
        raise ValueError(f"{path}.weight holds NaN or infinity")
    reader = find_weight_reader(model, path)
    if reader is not None:
        raise UnsupportedModule(f"{type(reader).__name__} reads its weight directly")

    swap = builder.linear(path, head, shape, format_name=format_name)
    # A head that the checkpoint stores is loaded from its own tensors.
    tied_to = None if is_stored_quantized else _find_tied_parameter(model, path)
    return HeadSwap(path, head, swap.layer, swap.weights, tied_to)


def _find_tied_parameter(model: nn.Module, head_path: str) -> str | None:
    own_name = f"{head_path}.weight"
    weight = model.get_parameter(own_name)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter is weight and name != own_name:
            return name
    return None


def _remove_transformers_tie(model: nn.Module, weight_name: str) -> None:
    """Keep `tie_weights` from giving the layer a `weight`. The class's own table is not changed."""
    for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
        ties = getattr(model, attribute, None)
        if isinstance(ties, dict):
            # A key is a name or a pattern.
            kept = {key: source for key, source in ties.items() if not re.match(key, weight_name)}
            setattr(model, attribute, kept)
