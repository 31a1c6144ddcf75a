"""A mixture of experts, with the routing already chosen."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.checks import check_choice, check_count, check_flag, check_positive
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops import gemm
from glowplug.ops.base import TOLERANCE, Buffers, Op
from glowplug.ops.samples import (
    CallSize,
    RandomTensors,
    Sample,
    WeightGroup,
    every_format,
    stored_bytes,
)
from glowplug.ops.spec import WeightedSpec

ACT_FNS = ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "clamped_silu")
# These clamp the gate from above and up from both sides, at `swiglu_limit`.
CLAMPED_ACT_FNS = ("swigluoai", "clamped_silu")
# Other libraries' names for them.
_ACT_FN_ALIASES = {
    "swish": "silu",
    "swiglu_oai": "swigluoai",
    "relu_squared": "relu2",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
SWIGLUOAI_ALPHA = 1.702
# Hardly any value of a sample's `act_fn(gate) * up` is larger.
_LARGEST_SAMPLE_ACTIVATION = 24.0


def check_act_fn(name: str, value: Any) -> str:
    """Return our name for the activation function that `value` names."""
    if isinstance(value, str):
        value = _ACT_FN_ALIASES.get(value.lower(), value.lower())
    return check_choice(name, value, ACT_FNS)


@dataclass(frozen=True)
class MoeSpec(WeightedSpec):
    """Describes a `MoE` layer without its weights, for `warm_up` and `select`.

    Gate and up are `[num_experts, intermediate_size, hidden_size]`, and down is
    `[num_experts, hidden_size, intermediate_size]`.

    Args:
        num_experts: The number of experts that this rank holds.
        hidden_size: The width of the layer's input and output.
        intermediate_size: The width of the activation inside an expert.
        top_k: The number of experts that each token is routed to.
        act_fn: "silu", "gelu", "gelu_tanh", "relu2", "swigluoai" or "clamped_silu".
        gated: The experts have a gate. By default they do, except with "relu2".
        bias: The products have biases.
        swiglu_limit: The value at which "swigluoai" and "clamped_silu" clamp gate and up.
        global_experts: The length of the expert map, if ids name more experts than this rank holds.
        dtype: The dtype of the inputs and outputs, or its name.
        format: The weights' format, such as "nvfp4".
        activations: "quantized" always rounds each product's input to that format, "a16" never
            does, and "auto" leaves it to the back end.
        calibrated: The checkpoint stores activation scales.
        weight_only: The checkpoint asks for 16-bit activations.
        row_scales: Block scales differ by row, as after joining parts that end inside a block.
        mixed_scales: The parts of a matrix, or gate and up, have unequal global scales.
        group_size: For int4, the columns that share a scale: 32, 64, 128, or -1 for whole rows.
        zero_points: For int4, each group has a zero point.
        act_order: For int4, the columns are stored in another order than the inputs.
        batch_invariant: A token's result has the same bits in any batch.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A size is out of range, `act_fn` is unknown or lacks its gate, or the format
            does not allow a size or one of the flags.
    """

    op = "moe"
    fields_not_in_str = (*WeightedSpec.fields_not_in_str, "bias")

    num_experts: int
    hidden_size: int
    intermediate_size: int
    top_k: int
    act_fn: str = "silu"
    _: KW_ONLY
    gated: bool | None = None
    bias: bool = False
    swiglu_limit: float = 7.0
    global_experts: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, "num_experts", "hidden_size", "intermediate_size", "top_k")
        self._check(check_act_fn, "act_fn")
        if self.gated is None:
            object.__setattr__(self, "gated", self.act_fn != "relu2")
        self._check(check_flag, "gated", "bias")
        self._check(check_positive, "swiglu_limit")
        if self.act_fn in CLAMPED_ACT_FNS and not self.gated:
            raise ValueError(f"{self.act_fn} needs a gate")
        if self.global_experts is not None:
            self._check(check_count, "global_experts")
        # Each of the two sizes is the K of one product.
        get_format(self.format).check_k(self.hidden_size)
        get_format(self.format).check_k(self.intermediate_size)

    @property
    def allows_mxfp8_activations(self) -> bool:
        """Under "auto", mxfp4 experts never get 4-bit activations, but may get mxfp8 ones."""
        return self.format == "mxfp4" and self.activations == "auto" and not self.weight_only

    @property
    def activation_format(self) -> str:
        """The format of the activations, at the token counts where a back end quantizes them."""
        return "mxfp8" if self.allows_mxfp8_activations else self.format

    def __str__(self) -> str:
        shape = f"{self.num_experts}x{self.intermediate_size}x{self.hidden_size}"
        activation = "" if self.act_fn == "silu" else f" {self.act_fn}"
        invariant = " batch-invariant" if self.batch_invariant else ""
        return f"moe {shape} top-{self.top_k} {self.format}{activation}{invariant}"


class MoePlan(Protocol):
    def run(self, buffers: Buffers, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, /) -> Tensor:
        """x: [num_tokens, hidden_size] -> the same shape.

        topk_ids: int32 or int64 [num_tokens, top_k]. An id that names no expert adds nothing.
        topk_weights: float32 [num_tokens, top_k].
        """
        ...


def activation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the activation between the two products of quantized experts.

    The product of gate and up can pass float16's largest value where the layer's result does not.
    """
    return torch.bfloat16 if dtype == torch.float16 else dtype


def activate(act_fn: str, gate: Tensor | None, up: Tensor, swiglu_limit: float = 7.0) -> Tensor:
    """Return the input of the down product: `act_fn(gate) * up`, or with no gate `act_fn(up)`."""
    if act_fn in CLAMPED_ACT_FNS:
        assert gate is not None
        gate = gate.clamp_max(swiglu_limit)
        up = up.clamp(-swiglu_limit, swiglu_limit)
    if act_fn == "swigluoai":
        assert gate is not None
        return (up + 1) * gate * torch.sigmoid(SWIGLUOAI_ALPHA * gate)
    if gate is None:
        return _apply_act_fn(act_fn, up)
    return _apply_act_fn(act_fn, gate) * up


def _apply_act_fn(act_fn: str, x: Tensor) -> Tensor:
    if act_fn in ("silu", "clamped_silu"):
        return F.silu(x)
    if act_fn == "relu2":
        return F.relu(x).square()
    return F.gelu(x, approximate="tanh" if act_fn == "gelu_tanh" else "none")


def reference(
    x: Tensor,
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    quantized: bool = False,
    activation_format: str | None = None,
    act_fn: str = "silu",
    swiglu_limit: float = 7.0,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """x: [num_tokens, hidden_size] -> the same in float32. Reads the ids on the host.

    `quantized` rounds the input of each product to `activation_format`, which by default is the
    weights' format. The activation passes through the dtype that `activation_dtype` names on its
    way there, as between the layers of an unfused model.
    """
    act_fn = check_act_fn("act_fn", act_fn)
    gate, up = _share_input_scale(gate, up)

    def product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, expert: int) -> Tensor:
        expert_bias = None if bias is None else bias[expert]
        matrix = weight[expert]
        if quantized:
            codec = get_format(activation_format or matrix.format)
            x = codec.round_activations(x.float(), matrix.input_scale)
        return gemm.reference(x, matrix, expert_bias)

    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    expert_of_id = range(up.shape[0]) if expert_map is None else expert_map.tolist()
    for expert_id, expert in enumerate(expert_of_id):
        tokens, choices = torch.where(topk_ids == expert_id)
        if len(tokens) == 0 or expert < 0:
            continue
        gate_out = None if gate is None else product(x[tokens], gate, gate_bias, expert)
        up_out = product(x[tokens], up, up_bias, expert)
        activation = activate(act_fn, gate_out, up_out, swiglu_limit)
        if quantized:
            activation = activation.to(activation_dtype(x.dtype))
        down_out = product(activation, down, down_bias, expert)
        out.index_add_(0, tokens, down_out * topk_weights[tokens, choices, None])
    return out


def _share_input_scale(
    gate: QuantizedWeight | None, up: QuantizedWeight
) -> tuple[QuantizedWeight | None, QuantizedWeight]:
    """A token is quantized once for all of its experts, so they share the largest input scale."""
    if up.input_scale is None:
        return gate, up
    largest = up.input_scale.max()
    if gate is not None:
        assert gate.input_scale is not None
        largest = torch.maximum(largest, gate.input_scale.max())
        gate = replace(gate, input_scale=largest)
    return gate, replace(up, input_scale=largest)


class MoeInputs(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor


class MoeOp(Op[MoeSpec]):
    spec_type = MoeSpec
    plan_type = MoePlan

    def weight_groups(self, spec: MoeSpec) -> list[WeightGroup]:
        first_product = WeightGroup(
            roles=("gate", "up") if spec.gated else ("up",),
            shape=(spec.num_experts, spec.intermediate_size, spec.hidden_size),
        )
        second_product = WeightGroup(
            roles=("down",),
            shape=(spec.num_experts, spec.hidden_size, spec.intermediate_size),
            largest_input=_LARGEST_SAMPLE_ACTIVATION,
        )
        return [first_product, second_product]

    def layer_arguments(
        self, spec: MoeSpec, weights: Mapping[str, QuantizedWeight], random: RandomTensors
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "gate": weights.get("gate"),
            "up": weights["up"],
            "down": weights["down"],
            "top_k": spec.top_k,
            "act_fn": spec.act_fn,
            "swiglu_limit": spec.swiglu_limit,
            "dtype": spec.dtype,
            "activations": spec.activations,
            "batch_invariant": spec.batch_invariant,
        }
        if spec.bias:
            for role, weight in weights.items():
                num_experts, num_outputs, _ = weight.shape
                bias = random.normal(num_experts, num_outputs, dtype=spec.dtype)
                # Smaller than the products, so that it hides no error of theirs.
                arguments[f"{role}_bias"] = bias / 4
        return arguments

    def sample_inputs(self, spec: MoeSpec, size: CallSize, random: RandomTensors) -> MoeInputs:
        """Each token takes the top experts of random logits."""
        if spec.top_k > spec.num_experts:
            raise ValueError(f"top_k={spec.top_k} is more than the {spec.num_experts} experts")
        if spec.global_experts is not None:
            raise ValueError("an expert map cannot be timed: give the experts of one rank")
        x = random.normal(size.tokens, spec.hidden_size, dtype=spec.dtype)
        top_logits, top_ids = random.normal(size.tokens, spec.num_experts).topk(spec.top_k)
        return MoeInputs(x=x, topk_ids=top_ids.int(), topk_weights=top_logits.softmax(-1))

    def reference(self, sample: Sample[MoeSpec], rows: Tensor, quantized: bool) -> Tensor:
        inputs, layer = sample.inputs, sample.layer_arguments
        return reference(
            inputs.x[rows],
            gate=layer["gate"],
            up=layer["up"],
            down=layer["down"],
            topk_ids=inputs.topk_ids[rows],
            topk_weights=inputs.topk_weights[rows],
            quantized=quantized,
            activation_format=sample.spec.activation_format,
            act_fn=sample.spec.act_fn,
            swiglu_limit=sample.spec.swiglu_limit,
            gate_bias=layer.get("gate_bias"),
            up_bias=layer.get("up_bias"),
            down_bias=layer.get("down_bias"),
        )

    def tolerance(self, quantized: bool) -> float:
        # An activation that rounds the other way moves its row by a whole step of the format.
        return 5 * TOLERANCE if quantized else TOLERANCE

    def specs_to_check(self, dtype: torch.dtype) -> Iterator[MoeSpec]:
        small = MoeSpec(num_experts=4, hidden_size=256, intermediate_size=128, top_k=4, dtype=dtype)
        for format_fields in every_format():
            yield replace(small, **format_fields)
        yield replace(small, format="mxfp4", act_fn="swigluoai", bias=True)
        yield replace(small, format="nvfp4", act_fn="relu2", gated=False)
        # A limit that the samples reach. On b12x, this has mxfp8 activations.
        yield replace(small, format="mxfp4", act_fn="clamped_silu", swiglu_limit=1.0)

    def count_bytes(self, sample: Sample[MoeSpec]) -> int:
        """Only the experts that a token is routed to are read."""
        spec, inputs = sample.spec, sample.inputs
        has_values = not inputs.topk_ids.is_meta
        experts_read = len(inputs.topk_ids.unique()) if has_values else spec.num_experts
        all_weight_bytes = sum(stored_bytes(weight) for weight in sample.weights.values())
        input_and_output_bytes = 2 * inputs.x.nbytes
        return all_weight_bytes * experts_read // spec.num_experts + input_and_output_bytes

    def count_flops(self, sample: Sample[MoeSpec]) -> int:
        spec = sample.spec
        weights_per_expert = len(sample.weights) * spec.hidden_size * spec.intermediate_size
        return 2 * sample.size.tokens * spec.top_k * weights_per_expert
