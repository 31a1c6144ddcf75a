"""What a sample is made of: a layer with random weights, and the inputs of one call."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from glowplug.formats import FORMATS, QuantizedWeight, get_format, quantize
from glowplug.ops.spec import Spec, WeightedSpec

S = TypeVar("S", bound=Spec)

# The most tokens, sequences or keys that a sample may have.
MAX_SAMPLE_TOKENS = 2**20
# Hardly any value of a standard normal distribution is larger.
LARGEST_NORMAL_VALUE = 6.0


class CallSize(NamedTuple):
    """The size of one call: `seqs` sequences, each with `tokens` new tokens.

    Only an op with a cache has more than one sequence, or a `context`: the number of keys that
    each sequence holds, its new tokens included.
    """

    tokens: int
    seqs: int = 1
    context: int = 0

    @property
    def total_tokens(self) -> int:
        return self.seqs * self.tokens

    def __str__(self) -> str:
        if self.context:
            return f"{self.seqs}x{self.tokens}@{self.context}"
        return str(self.tokens)


class WeightGroup(NamedTuple):
    """Weights of one shape that multiply the same input, and so are quantized together.

    Attributes:
        roles: The weights' names in the layer, such as "gate" and "up".
        shape: The shape of each.
        largest_input: The magnitude that a calibrated input scale must cover.
    """

    roles: tuple[str, ...]
    shape: tuple[int, ...]
    largest_input: float = LARGEST_NORMAL_VALUE


class Sample(NamedTuple, Generic[S]):
    """A layer and one call of it.

    Attributes:
        weights: The layer's weights, by role.
        layer_arguments: What `Op.layer_arguments` returned.
        inputs: What `Op.sample_inputs` returned.
    """

    spec: S
    size: CallSize
    weights: Mapping[str, QuantizedWeight]
    layer_arguments: Mapping[str, Any]
    inputs: Any


class RandomTensors:
    """Draws tensors on one device from a fixed seed, so that every run sees the same values."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self._generator = None
        if device.type != "meta":
            self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Draw from the standard normal distribution."""
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def weight_group(self, spec: WeightedSpec, group: WeightGroup) -> dict[str, QuantizedWeight]:
        """Draw a group's weights, by role, with the format and the scales that `spec` describes."""
        # At this size, the outputs are about as large as the inputs.
        deviation = group.shape[-1] ** -0.5
        dense = [self.normal(*group.shape, dtype=spec.dtype).mul_(deviation) for _ in group.roles]
        weights = quantize(
            dense,
            spec.format,
            input_scale=self._input_scale(spec, group),
            weight_only=spec.weight_only,
            group_size=spec.group_size,
            zero_points=spec.zero_points,
        )
        if spec.act_order:
            order = self.normal(*group.shape[:-2], group.shape[-1]).argsort(-1).int()
            weights = [replace(weight, input_order=order) for weight in weights]
        if spec.mixed_scales and weights[0].global_scale is not None:
            weights[0].global_scale[..., ::2] *= 0.5
        if spec.row_scales:
            weights = [weight.with_row_scales() for weight in weights]
        return dict(zip(group.roles, weights, strict=True))

    def _input_scale(self, spec: WeightedSpec, group: WeightGroup) -> Tensor | None:
        if not spec.calibrated:
            return None
        scale = get_format(spec.format).global_scale(torch.tensor(group.largest_input))
        return None if scale is None else scale.to(self.device)


def stored_bytes(weight: QuantizedWeight) -> int:
    """Return the size of a weight's values, block scales and zero points."""
    tensors = weight.values, weight.scales, weight.zero_points
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def every_format() -> Iterator[dict[str, Any]]:
    """Yield `WeightedSpec` fields for every format, with 16-bit and with quantized activations."""
    for codec in FORMATS.values():
        if not codec.quantized:
            yield {"format": codec.name, "activations": "auto"}
            continue
        yield {"format": codec.name, "activations": "a16"}
        if codec.group_size is not None:
            yield {"format": codec.name, "group_size": 32, "zero_points": True, "act_order": True}
        if not codec.quantizes_activations:
            continue
        yield {
            "format": codec.name,
            "activations": "quantized",
            "calibrated": codec.shares_global_scale,
        }
