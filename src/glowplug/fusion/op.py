"""The custom op that replaces a site: a norm or gate, and every `Linear` that it feeds.

Whether activations are quantized depends on the token count, and so do the shape and dtype of what
passes between the two. Making them one op keeps that choice out of the graph.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug.formats import get_format
from glowplug.fusion.kinds import KINDS, Kind
from glowplug.jit.runtime import runtime_for
from glowplug.layers.calls import run_plan
from glowplug.layers.custom_ops import layer_key, linear_backward, parse_key
from glowplug.ops import GemmSpec
from glowplug.selection import BackendChoice, select_on

# The inputs that have a value for each column. All others have a row for each token.
PER_COLUMN_INPUTS = ("weight",)
# The buffer in which a calibrated layer stores the scale of its input.
INPUT_SCALE = "weight_input_scale"


class FusedCall(NamedTuple):
    """What a key of `fused_key` says. `layers` has each one's spec, back end and buffer names."""

    kind: Kind
    input_names: list[str]
    options: dict[str, Any]
    layers: list[tuple[GemmSpec, BackendChoice, list[str]]]

    @property
    def layer_keys(self) -> list[str]:
        return [layer_key(*layer) for layer in self.layers]


class Reader(NamedTuple):
    """One of a call's layers, with the index of its output."""

    output_index: int
    plan: Any
    buffers: dict[str, Tensor]


class Launch(NamedTuple):
    """One launch of a fused kernel. It writes an operand for each of `groups`."""

    quantizer: Any
    groups: list[list[Reader]]

    def run(self, inputs: dict[str, Tensor], options: Mapping[str, Any]) -> list[Any]:
        """Return the operands. A sum with a residual is left in `inputs`, as "x"."""
        input_scales = []
        if self.quantizer.static:
            input_scales = [group[0].buffers[INPUT_SCALE] for group in self.groups]
        operands, residual_sum = self.quantizer.run(input_scales, **inputs, **options)
        if residual_sum is not None:
            inputs["x"] = residual_sum
            del inputs["residual"]
        return operands


def fused_key(
    kind: str, inputs: Sequence[str], options: Mapping[str, Any], layer_keys: Sequence[str]
) -> str:
    """Return the op's `key`, since a custom op takes only tensors and plain values."""
    layers = [json.loads(key) for key in layer_keys]
    return json.dumps([kind, list(inputs), options, layers])


@cache
def parse_fused_key(key: str) -> FusedCall:
    kind, input_names, options, layers = json.loads(key)
    parsed_layers = [parse_key(json.dumps(layer)) for layer in layers]
    return FusedCall(KINDS[kind], input_names, options, parsed_layers)


def run_fused_linear(inputs: list[Tensor], buffers: list[Tensor], key: str) -> list[Tensor]:
    """Return `[tokens, n]` for each layer, and then `x + residual` if there is a residual.

    inputs: the producer's tensors, in the order that the key names them.
    buffers: those of all layers, one layer after another.
    """
    call = parse_fused_key(key)
    first_input = inputs[0]
    if first_input.numel() == 0:
        return _empty_outputs(inputs, buffers, key)

    named_inputs = as_rows(call, inputs)
    layers = resolve_readers(call.layers, buffers, first_input.device)
    outputs = produce_and_multiply(call.kind, named_inputs, call.options, layers)
    if "residual" in call.input_names:
        outputs.append(named_inputs["x"].view(first_input.shape))
    return outputs


fused_linear = torch.library.custom_op("glowplug::fused_linear", run_fused_linear, mutates_args=())


def as_rows(call: FusedCall, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the producer's tensors by name, with one dimension for all tokens."""
    named_inputs = {}
    for name, tensor in zip(call.input_names, inputs, strict=True):
        if tensor.ndim != 2 and name not in PER_COLUMN_INPUTS:
            tensor = tensor.reshape(-1, tensor.shape[-1])
        named_inputs[name] = tensor
    return named_inputs


def resolve_readers(
    layers: Iterable[tuple[GemmSpec, BackendChoice, list[str]]],
    buffers: Sequence[Tensor],
    device: torch.device,
) -> list[Reader]:
    """Give each layer its plan on `device`, and its own of all layers' `buffers`."""
    runtime = runtime_for(device)
    remaining_buffers = iter(buffers)
    readers = []
    for index, (spec, backend, buffer_names) in enumerate(layers):
        plan = select_on(spec, runtime, backend).plan
        readers.append(
            Reader(index, plan, dict(zip(buffer_names, remaining_buffers, strict=False)))
        )
    return readers


def reads_operands(plan: Any) -> bool:
    """Whether a plan multiplies what the fused kernels write."""
    return plan.takes_quantized_input and not plan.is_fallback


def produce_and_multiply(
    kind: Kind, inputs: dict[str, Tensor], options: Mapping[str, Any], layers: Sequence[Reader]
) -> list[Tensor]:
    """Return each layer's output. A sum with a residual is left in `inputs`, as "x"."""
    kernel_layers: list[Reader] = []
    other_layers: list[Reader] = []
    for layer in layers:
        (kernel_layers if reads_operands(layer.plan) else other_layers).append(layer)

    results = {}
    rows = next(tensor for name, tensor in inputs.items() if name not in PER_COLUMN_INPUTS)
    for launch in plan_launches(kind, kernel_layers, rows.shape[0]):
        for group, operand in zip(launch.groups, launch.run(inputs, options), strict=True):
            for index, plan, buffers in group:
                results[index] = run_plan(plan, buffers, rows, operand)
    if other_layers:
        results |= multiply_rows(compute_with_torch(kind, inputs, options), other_layers)
    return [results[index].contiguous() for index in range(len(results))]


def plan_launches(kind: Kind, layers: Sequence[Reader], tokens: int) -> list[Launch]:
    """Return the launches that make the operands which `layers` read at this token count."""
    # Layers whose quantizers have the same binary read the same form of operand.
    by_binary: dict[Any, tuple[Any, list[Reader]]] = {}
    for layer in layers:
        quantizer = kind.quantizer(layer.plan, tokens)
        _, same_form = by_binary.setdefault(quantizer.binary, (quantizer, []))
        same_form.append(layer)

    launches = []
    for quantizer, same_form in by_binary.values():
        # Each group gets one operand, and one launch writes up to `max_copies` of them.
        groups = _group_by_input_scale(same_form) if quantizer.static else [same_form]
        for start in range(0, len(groups), quantizer.max_copies):
            launches.append(Launch(quantizer, groups[start : start + quantizer.max_copies]))
    return launches


def compute_with_torch(kind: Kind, inputs: dict[str, Tensor], options: Mapping[str, Any]) -> Tensor:
    """The same as `Launch.run` with torch's operations, which give 16-bit rows."""
    if "residual" in inputs:
        inputs["x"] = (inputs["x"] + inputs.pop("residual")).contiguous()
    return kind.compute(**inputs, **options)


def multiply_rows(x: Tensor, layers: Sequence[Reader]) -> dict[int, Tensor]:
    """Return the layers' outputs by index. Those on plain PyTorch round `x` once for all."""
    results = {}
    for group in _group_by_input_scale(layers):
        rounded_by_format: dict[str, Tensor] = {}
        for index, plan, buffers in group:
            takes_rounded_rows = plan.takes_quantized_input and plan.is_fallback
            if not (takes_rounded_rows and plan.spec.always_quantizes):
                results[index] = run_plan(plan, buffers, x)
                continue
            format_name = plan.spec.format
            if format_name not in rounded_by_format:
                rounded_by_format[format_name] = get_format(format_name).round_activations(
                    x.float(), buffers.get(INPUT_SCALE)
                )
            results[index] = run_plan(plan, buffers, x, rounded_by_format[format_name])
    return results


def _group_by_input_scale(layers: Sequence[Reader]) -> list[list[Reader]]:
    """Group the layers that hold the very same scale tensor, or none, and can share an operand.

    Equal values are not enough, since a reload may change only one of them.
    """
    groups = defaultdict(list)
    for layer in layers:
        groups[id(layer.buffers.get(INPUT_SCALE))].append(layer)
    return list(groups.values())


def _empty_outputs(inputs: list[Tensor], buffers: list[Tensor], key: str) -> list[Tensor]:
    call = parse_fused_key(key)
    first_input = inputs[0]
    num_tokens = math.prod(first_input.shape[:-1])
    outputs = [first_input.new_empty((num_tokens, spec.n)) for spec, _, _ in call.layers]
    if "residual" in call.input_names:
        outputs.append(first_input.new_empty(first_input.shape))
    return outputs


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, buffers, ctx.key = inputs
    ctx.needs_gradient = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*tensors, *buffers)
    if "residual" in parse_fused_key(ctx.key).input_names:
        # The sum does not depend on the norm's weight, and its terms need no gradient.
        ctx.mark_non_differentiable(output[-1])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """Go back through each layer, and then through the producer, computed again with torch."""
    call = parse_fused_key(ctx.key)
    saved = ctx.saved_tensors
    tensors, buffers = saved[: len(call.input_names)], saved[len(call.input_names) :]

    remaining_buffers = iter(buffers)
    from_each_layer = []
    for grad, (spec, backend, buffer_names) in zip(grads, call.layers, strict=False):
        own_buffers = list(islice(remaining_buffers, len(buffer_names)))
        key = layer_key(spec, backend, buffer_names)
        from_each_layer.append(linear_backward(grad, own_buffers, key))

    leaves = [
        tensor.detach().requires_grad_(needs_gradient)
        for tensor, needs_gradient in zip(tensors, ctx.needs_gradient, strict=True)
    ]
    with torch.enable_grad():
        inputs = as_rows(call, leaves)
        if "residual" in inputs:
            inputs["x"] = inputs["x"] + inputs.pop("residual")
        produced = call.kind.compute(**inputs, **call.options)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(produced, wanted, reduce(torch.add, from_each_layer)))
    input_grads = [next(found) if leaf.requires_grad else None for leaf in leaves]
    return input_grads, [None] * len(buffers), None


fused_linear.register_fake(_empty_outputs)
fused_linear.register_autograd(_backward, setup_context=_setup_context)
