"""GEMM, the linear layer's op: `x @ weight.T + bias`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from glowplug._util.checks import check_count
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops.base import Buffers, Op
from glowplug.ops.samples import (
    CallSize,
    RandomTensors,
    Sample,
    WeightGroup,
    every_format,
    stored_bytes,
)
from glowplug.ops.spec import WeightedSpec


@dataclass(frozen=True)
class GemmSpec(WeightedSpec):
    """Describes a `Linear` layer without its weights, for `warm_up` and `select`.

    A bias is not part of the spec, because it changes no binary.

    Args:
        n: The number of outputs.
        k: The number of inputs.
        dtype: The dtype of the inputs and outputs, or its name.
        format: The weight's format, such as "nvfp4".
        activations: "quantized" always rounds the inputs to that format, "a16" never does, and
            "auto" leaves it to the back end.
        calibrated: The checkpoint stores an activation scale.
        weight_only: The checkpoint asks for 16-bit activations.
        row_scales: Block scales differ by row, as after joining parts that end inside a block.
        mixed_scales: The weight's parts have unequal global scales.
        group_size: For int4, the columns that share a scale: 32, 64, 128, or -1 for whole rows.
        zero_points: For int4, each group has a zero point.
        act_order: For int4, the columns are stored in another order than the inputs.
        batch_invariant: A token's result has the same bits in any batch.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A size is out of range, or the format does not allow `k` or one of the flags.
    """

    op = "gemm"

    n: int
    k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, "n", "k")
        get_format(self.format).check_k(self.k)

    def __str__(self) -> str:
        invariant = " batch-invariant" if self.batch_invariant else ""
        return f"gemm {self.n}x{self.k} {self.format}{invariant}"


class GemmPlan(Protocol):
    def run(self, buffers: Buffers, x: Tensor, /) -> Tensor:
        """x: [num_tokens, k] -> [num_tokens, n]. `buffers` may hold a "bias"."""
        ...


def reference(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, quantized: bool = False
) -> Tensor:
    """x: [num_tokens, K] -> float32 [num_tokens, N]. `quantized` rounds `x` to the format."""
    x = x.float()
    if quantized:
        x = get_format(weight.format).round_activations(x, weight.input_scale)
    y = x @ weight.dequantize().T
    return y if bias is None else y + bias.float()


class GemmInputs(NamedTuple):
    x: Tensor


class GemmOp(Op[GemmSpec]):
    spec_type = GemmSpec
    plan_type = GemmPlan

    def weight_groups(self, spec: GemmSpec) -> list[WeightGroup]:
        return [WeightGroup(roles=("weight",), shape=(spec.n, spec.k))]

    def layer_arguments(
        self, spec: GemmSpec, weights: Mapping[str, QuantizedWeight], random: RandomTensors
    ) -> dict[str, Any]:
        return {
            "weight": weights["weight"],
            "dtype": spec.dtype,
            "activations": spec.activations,
            "batch_invariant": spec.batch_invariant,
        }

    def sample_inputs(self, spec: GemmSpec, size: CallSize, random: RandomTensors) -> GemmInputs:
        return GemmInputs(x=random.normal(size.tokens, spec.k, dtype=spec.dtype))

    def reference(self, sample: Sample[GemmSpec], rows: Tensor, quantized: bool) -> Tensor:
        bias = sample.layer_arguments.get("bias")
        return reference(sample.inputs.x[rows], sample.weights["weight"], bias, quantized=quantized)

    def specs_to_check(self, dtype: torch.dtype) -> Iterator[GemmSpec]:
        for format_fields in every_format():
            # The last tile of outputs is ragged, and K is long enough for split-K.
            spec = GemmSpec(n=1040, k=512, dtype=dtype, **format_fields)
            yield spec
            rows_per_block = get_format(spec.format).block[0]
            if rows_per_block > 1 and spec.always_quantizes:
                # Some back ends, such as b12x, take only whole blocks.
                yield GemmSpec(n=1024, k=512, dtype=dtype, **format_fields)

    def optional_arguments(self, spec: GemmSpec, random: RandomTensors) -> dict[str, Any]:
        # Smaller than the product, so that it does not hide an error there.
        return {"bias": random.normal(spec.n, dtype=spec.dtype) / 4}

    def count_bytes(self, sample: Sample[GemmSpec]) -> int:
        spec = sample.spec
        activation_bytes = sample.size.tokens * (spec.k + spec.n) * spec.dtype.itemsize
        return stored_bytes(sample.weights["weight"]) + activation_bytes

    def count_flops(self, sample: Sample[GemmSpec]) -> int:
        return 2 * sample.size.tokens * sample.spec.n * sample.spec.k
