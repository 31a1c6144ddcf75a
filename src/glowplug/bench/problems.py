"""A case made ready to run: its random operands, its layer, and the check of a result."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from glowplug.bench.cases import Case
from glowplug.formats import QuantizedWeight
from glowplug.layers import LAYERS
from glowplug.layers.base import Layer
from glowplug.ops import OPS, Spec
from glowplug.ops.samples import RandomTensors, Sample
from glowplug.ops.spec import WeightedSpec
from glowplug.tuning.answers import Answer

S = TypeVar("S", bound=Spec)
Inputs = TypeVar("Inputs")


class Operands(RandomTensors):
    """Draws seeded random tensors, and keeps the last layer's weights for its next case."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._last_spec: Spec | None = None
        self._last_weights: dict[str, QuantizedWeight] = {}

    def weights(self, spec: Spec) -> dict[str, QuantizedWeight]:
        """Return the layer's weights by role. An op without weights has none."""
        if not isinstance(spec, WeightedSpec):
            return {}
        if spec != self._last_spec:
            # Free the old weights first: the device may not hold two layers.
            self._last_spec, self._last_weights = None, {}
            self._last_weights = self.new_weights(spec)
            self._last_spec = spec
        return self._last_weights

    def new_weights(self, spec: Spec) -> dict[str, QuantizedWeight]:
        """As `weights`, but they are drawn anew, so two layers of one spec differ."""
        weights: dict[str, QuantizedWeight] = {}
        if isinstance(spec, WeightedSpec):
            for group in OPS[spec.op].weight_groups(spec):
                weights |= self.weight_group(spec, group)
        return weights


class Problem(Generic[S, Inputs]):
    """A case with its operands.

    Attributes:
        weights: The layer's weights, by role.
        inputs: The arguments of the layer's call.
        bytes: The least memory traffic that the call takes.
        flops: The operations in the call's matrix products.
    """

    def __init__(self, case: Case, sample: Sample[S], device: torch.device) -> None:
        self.case = case
        self.sample = sample
        self.device = device
        self.spec = sample.spec
        self.op = OPS[sample.spec.op]
        self.weights = sample.weights
        self.inputs: Inputs = sample.inputs
        self.bytes = self.op.count_bytes(sample)
        self.flops = self.op.count_flops(sample)
        # The reference's rows, without and with quantized activations.
        self._answers: dict[bool, Answer] = {}

    def layer(self, backend: str) -> Layer:
        """Return a new layer with the problem's weights."""
        return LAYERS[self.op.name](**self.sample.layer_arguments, backend=backend)

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Problem[S, Inputs]":
        """Return the same call of a layer that is given more keywords, such as a bias."""
        layer_arguments = {**self.sample.layer_arguments, **arguments}
        sample = self.sample._replace(layer_arguments=layer_arguments)
        return Problem(self.case, sample, self.device)

    def tolerance(self, quantized: bool) -> float:
        return self.op.tolerance(quantized)

    def error(self, output: Tensor, quantized: bool) -> float:
        """Return the relative error of the worst checked row, as `Answer.error` does."""
        if quantized not in self._answers:
            self._answers[quantized] = Answer(self.sample, quantized, self.device)
        return self._answers[quantized].error(output)


def make_problem(case: Case, operands: Operands) -> Problem[Any, Any]:
    """Draw the weights and the inputs for a case."""
    spec, size, op = case.spec, case.call_size, OPS[case.spec.op]
    weights = operands.weights(spec)
    sample = Sample(
        spec=spec,
        size=size,
        weights=weights,
        layer_arguments=op.layer_arguments(spec, weights, operands),
        inputs=op.sample_inputs(spec, size, operands),
    )
    return Problem(case, sample, operands.device)
