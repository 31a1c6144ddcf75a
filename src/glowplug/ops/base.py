"""The Op contract: all that the rest of Glowplug needs to know about an operation.

To add an op:

1. Write `ops/<name>.py` with a `Spec` and an `Op`, and list the op in `ops/__init__.py`.
2. Write its layer, and list it in `layers.LAYERS`.
3. Give it a plan in at least one back end.

An `Op` must set `spec_type` and define `sample_inputs`, `reference` and `specs_to_check`. The
defaults of the rest suit an op with no weights whose result has the shape of its first input.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from glowplug.formats import QuantizedWeight
from glowplug.ops.samples import CallSize, RandomTensors, Sample, WeightGroup, stored_bytes
from glowplug.ops.spec import Spec

S = TypeVar("S", bound=Spec)

# A layer's buffers by name. A weight's are named `<role>_<field>`, such as `gate_values`.
Buffers = Mapping[str, Any]

# The relative error that a row of a result may usually have.
TOLERANCE = 1e-2
# A token count that is always checked: it is neither 1 nor a whole tile.
_ODD_TOKEN_COUNT = 3


class OneInputPlan(Protocol):
    """The plan of an op that takes one tensor."""

    def run(self, buffers: Buffers, x: Tensor, /) -> Tensor: ...


class Op(ABC, Generic[S]):
    """One operation, such as GEMM. It has no state: each op has one instance, in `ops.OPS`.

    Attributes:
        spec_type: The class of its specs. That class's `op` is the op's name.
        plan_type: A protocol with the `run` that every back end's plan for this op must have.
            `run` takes the layer's buffers, then the layer's inputs, which the layer has checked
            and which hold at least one token.
        sizes_key: The key under which a benchmark suite lists the sizes of calls.
    """

    spec_type: type[S]
    plan_type: ClassVar[type] = OneInputPlan
    sizes_key: ClassVar[str] = "tokens"

    @property
    def name(self) -> str:
        return self.spec_type.op

    # A sample: a layer with random weights, and one call of it.

    def weight_groups(self, spec: S) -> Sequence[WeightGroup]:
        """Describe the layer's weights. They are drawn at random and given to `layer_arguments`."""
        return ()

    def layer_arguments(
        self, spec: S, weights: Mapping[str, QuantizedWeight], random: RandomTensors
    ) -> dict[str, Any]:
        """Return the keywords, other than `backend`, that construct a layer with this spec.

        By default they are the spec's fields and `device`.
        """
        arguments = {field.name: getattr(spec, field.name) for field in fields(spec)}
        return {**arguments, "device": random.device}

    @abstractmethod
    def sample_inputs(self, spec: S, size: CallSize, random: RandomTensors) -> tuple[Any, ...]:
        """Return the arguments for one call of the layer. The first has a row for each token."""

    # The right answer.

    @abstractmethod
    def reference(self, sample: Sample[S], rows: Tensor, quantized: bool) -> Tensor:
        """Return some rows of the sample's result, computed in float32 with plain torch.

        Args:
            sample: The layer and its inputs.
            rows: The indices of the tokens to compute, since a whole large call would be slow.
            quantized: Whether to round the activations to the weights' format first.
        """

    def tolerance(self, quantized: bool) -> float:
        """Return the relative error from the reference that a row of a result may have."""
        return TOLERANCE

    # What `glowplug check` runs.

    @abstractmethod
    def specs_to_check(self, dtype: torch.dtype) -> Iterable[S]:
        """Return small specs that together reach every path of the op's kernels."""

    def sizes_to_check(self, route_starts: Iterable[int]) -> list[CallSize]:
        """Return the calls to check, given the token counts at which a plan's routes start."""
        return [CallSize(tokens) for tokens in sorted({_ODD_TOKEN_COUNT, *route_starts})]

    def optional_arguments(self, spec: S, random: RandomTensors) -> dict[str, Any]:
        """Return keywords that the layer may have although its spec does not show them.

        Each call is checked without them, and again with them in `sample.layer_arguments`.
        """
        return {}

    def check_other_methods(self, layer: Any, sample: Sample[S]) -> None:
        """Test what the layer offers besides `forward`, and raise if any of it is wrong."""

    # What `glowplug bench` runs and reports.

    def parse_size(self, entry: Any) -> CallSize:
        """Return the call that one item of a suite's `sizes_key` list describes."""
        return CallSize(entry)

    def check_size(self, size: CallSize) -> None:
        """Raise `ValueError` if the op has no call of this size. Tokens and seqs are checked."""

    def typical_size(self, num_tokens: int) -> CallSize:
        """Return the call that a server is likely to make in a step with so many tokens."""
        return CallSize(num_tokens)

    def count_bytes(self, sample: Sample[S]) -> int:
        """Return a call's least memory traffic: it reads and writes each tensor once."""
        weight_bytes = sum(stored_bytes(weight) for weight in sample.weights.values())
        input_bytes = sum(each.nbytes for each in sample.inputs if isinstance(each, Tensor))
        output_bytes = sample.inputs[0].nbytes
        return weight_bytes + input_bytes + output_bytes

    def count_flops(self, sample: Sample[S]) -> int:
        """Return the operations in a call's matrix products. A multiply-add counts as two."""
        return 0
