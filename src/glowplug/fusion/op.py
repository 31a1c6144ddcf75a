"""The custom op that takes the place of a match: its producer, and every `Linear` that it feeds.

Whether activations are quantized, and so the shape and type of what passes between the two, depends
on the token count. One op keeps that choice out of the graph.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug.backends.torch.base import TorchPlan
from glowplug.formats import get_format
from glowplug.fusion.kinds import KINDS, Kind
from glowplug.jit.runtime import runtime_for
from glowplug.layers.calls import run_plan
from glowplug.layers.custom_ops import parse_key
from glowplug.selection import select_on

# The inputs that have no row per token.
PER_COLUMN = ("weight",)


class _Call(NamedTuple):
    kind: Kind
    inputs: list[str]
    options: dict[str, Any]
    # Each layer's spec, back end and buffer names.
    layers: list[tuple[Any, str, list[str]]]


class _Layer(NamedTuple):
    position: int
    plan: Any
    buffers: dict[str, Tensor]


def fused_key(
    kind: str, inputs: Sequence[str], options: Mapping[str, Any], layer_keys: Sequence[str]
) -> str:
    return json.dumps([kind, list(inputs), options, [json.loads(key) for key in layer_keys]])


@cache
def _parse(key: str) -> _Call:
    kind, inputs, options, layers = json.loads(key)
    return _Call(KINDS[kind], inputs, options, [parse_key(json.dumps(each)) for each in layers])


@torch.library.custom_op("glowplug::fused_linear", mutates_args=())
def fused_linear(inputs: list[Tensor], buffers: list[Tensor], key: str) -> list[Tensor]:
    """Return `[tokens, n]` for each layer, and then `x + residual` if there is a residual."""
    first, call = inputs[0], _parse(key)
    if not first.numel():
        return _fused_like(inputs, buffers, key)
    named = {
        name: t if t.ndim == 2 or name in PER_COLUMN else t.reshape(-1, t.shape[-1])
        for name, t in zip(call.inputs, inputs, strict=True)
    }
    runtime, unread = runtime_for(first.device), iter(buffers)
    on_kernels: list[_Layer] = []
    on_torch: list[_Layer] = []
    for position, (spec, backend, names) in enumerate(call.layers):
        plan = select_on(spec, runtime, backend).plan
        layer = _Layer(position, plan, dict(zip(names, unread, strict=False)))
        (on_torch if isinstance(plan, TorchPlan) else on_kernels).append(layer)
    results = dict(_run_kernels(call, named, on_kernels))
    if on_torch:
        results.update(_run_torch(call, named, on_torch))
    outputs = [results[position].contiguous() for position in range(len(results))]
    if "residual" in call.inputs:
        outputs.append(named["x"].view(first.shape))
    return outputs


def _by_input_scale(layers: Sequence[_Layer]) -> list[list[_Layer]]:
    """Group the layers that share an operand. Equal scales will not do: a reload may part them."""
    groups = defaultdict(list)
    for layer in layers:
        groups[id(layer.buffers.get("weight_input_scale"))].append(layer)
    return list(groups.values())


def _run_kernels(
    call: _Call, inputs: dict[str, Tensor], layers: Sequence[_Layer]
) -> Iterator[tuple[int, Tensor]]:
    """Launch once per form of operand. The first launch puts the sum, if any, in `inputs`."""
    rows = inputs[call.inputs[0]]
    forms: dict[Any, tuple[Any, list[_Layer]]] = {}
    for layer in layers:
        quantizer = call.kind.quantizer(layer.plan, rows.shape[0])
        forms.setdefault(quantizer.binary, (quantizer, []))[1].append(layer)
    for quantizer, alike in forms.values():
        groups = iter(_by_input_scale(alike) if quantizer.static else [alike])
        while batch := list(islice(groups, quantizer.max_copies)):
            scales = [group[0].buffers["weight_input_scale"] for group in batch if quantizer.static]
            operands, total = quantizer.run(scales, **inputs, **call.options)
            if total is not None:
                inputs["x"] = total
                del inputs["residual"]
            for group, operand in zip(batch, operands, strict=True):
                for position, plan, buffers in group:
                    yield position, run_plan(plan, buffers, rows, operand)


def _run_torch(
    call: _Call, inputs: dict[str, Tensor], layers: Sequence[_Layer]
) -> Iterator[tuple[int, Tensor]]:
    if "residual" in inputs:
        inputs["x"] = (inputs["x"] + inputs.pop("residual")).contiguous()
    x = call.kind.compute(**inputs, **call.options)
    for group in _by_input_scale(layers):
        rounded: dict[str, Tensor] = {}
        for position, plan, buffers in group:
            name, scale = plan.spec.format, buffers.get("weight_input_scale")
            if plan.spec.always_quantizes and name not in rounded:
                rounded[name] = get_format(name).round_activations(x.float(), scale)
            yield (
                position,
                run_plan(plan, buffers, x, rounded[name] if plan.spec.always_quantizes else None),
            )


def _fused_like(inputs: list[Tensor], buffers: list[Tensor], key: str) -> list[Tensor]:
    first, call = inputs[0], _parse(key)
    tokens = math.prod(first.shape[:-1])
    outputs = [first.new_empty((tokens, spec.n)) for spec, _, _ in call.layers]
    return outputs + [first.new_empty(first.shape)] * ("residual" in call.inputs)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.wanted = [(list(x.shape), x.dtype) if x.requires_grad else None for x in inputs[0]]
    ctx.buffers = len(inputs[1])
    # The sum does not depend on the norm's weight, and its terms need no gradient.
    if "residual" in _parse(inputs[2]).inputs:
        ctx.mark_non_differentiable(output[-1])


def _refuse_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    refuse = torch.ops.glowplug.no_backward
    return [each and refuse(grads[0], *each) for each in ctx.wanted], [None] * ctx.buffers, None


fused_linear.register_fake(_fused_like)
fused_linear.register_autograd(_refuse_gradients, setup_context=_note_inputs)
