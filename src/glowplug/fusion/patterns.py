"""Recognise what computes a `Linear`'s input. Each pattern is read backwards from its result.

`dtype` is always the layer's 16-bit dtype. A model may compute in that, in float32, or in both.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from glowplug.fusion.nodes import (
    as_constant,
    cast_input,
    dtype_of,
    example_value,
    is_number,
    is_tensor,
    match_call,
    match_power,
    match_unary,
    operands_in_either_order,
    same_shape,
)


@dataclass(frozen=True)
class Producer:
    """A matched computation, as the keyword arguments of its kind's `compute` and launcher.

    Attributes:
        inputs: The tensors. The first has a row for each token.
        options: The constants.
    """

    inputs: dict[str, Node]
    options: dict[str, Any]


class _Normalization(NamedTuple):
    """`x / sqrt(mean(x**2) + eps)`. `weight` is the one that a call of `rms_norm` was given."""

    x: Node
    eps: float
    weight: Node | None = None


def match_rms_norm(result: Node, dtype: torch.dtype) -> Producer | None:
    """Match a normalization on its own, or multiplied by a weight."""
    producer = _match_weighted_norm(result, None, dtype, rounds_twice=False)
    if producer is not None:
        return producer
    for operand, factor in operands_in_either_order(result, "mul"):
        normalized, was_rounded = skip_casts(operand, dtype)
        producer = _match_weighted_norm(normalized, factor, dtype, rounds_twice=was_rounded)
        if producer is not None:
            return producer
    return None


def match_silu_mul(result: Node, dtype: torch.dtype) -> Producer | None:
    """Match `silu(gate) * up`."""
    for operand, factor in operands_in_either_order(result, "mul"):
        activated, was_rounded = skip_casts(operand, dtype)
        gate = _match_silu(activated)
        up = _skip_exact_casts(factor)
        if not (is_tensor(gate) and is_tensor(up)):
            continue
        if same_shape(example_value(gate).shape, example_value(up).shape):
            return Producer({"gate": gate, "up": up}, {"rounds_twice": was_rounded})
    return None


def skip_casts(node: Any, dtype: torch.dtype) -> tuple[Any, bool]:
    """Go back through casts between float32 and `dtype`.

    Returns the node before them, or None if `node` has a third dtype, and whether the value was in
    `dtype` at any point. The kernel rounds where the model does, so it has to know.
    """
    allowed = (dtype, torch.float32)
    if dtype_of(node) not in allowed:
        return None, False
    was_rounded = False
    while True:
        if dtype_of(node) == dtype:
            was_rounded = True
        source = cast_input(node)
        if dtype_of(source) not in allowed:
            return node, was_rounded
        node = source


def _skip_exact_casts(node: Any) -> Any:
    """Go back through the casts that change no value."""
    while (source := cast_input(node)) is not None:
        before, after = example_value(source).dtype, example_value(node).dtype
        is_widening = before.itemsize == 2 and after == torch.float32
        if before != after and not is_widening:
            break
        node = source
    return node


def _match_weighted_norm(
    normalized: Any, factor: Any, dtype: torch.dtype, *, rounds_twice: bool
) -> Producer | None:
    """Match `normalized * factor`, or only `normalized` if `factor` is None."""
    norm = _match_rms_norm_call(normalized) or _match_written_out_norm(normalized, dtype)
    if norm is None:
        return None
    if norm.weight is not None and factor is not None:
        # The kernel applies only one weight.
        return None

    inputs = {"x": norm.x}
    weight_offset = 0.0
    scale = factor if norm.weight is None else norm.weight
    if scale is not None:
        weight = _match_weight(scale, norm.x, dtype)
        if weight is None:
            return None
        inputs["weight"], weight_offset = weight
    options = {"weight_offset": weight_offset, "eps": norm.eps, "rounds_twice": rounds_twice}
    return Producer(inputs, options)


def _match_rms_norm_call(node: Any) -> _Normalization | None:
    """Match `F.rms_norm` over the last dimension."""
    arguments = match_call(node, "rms_norm", "input", "normalized_shape", weight=None, eps=None)
    if arguments is None:
        return None
    x, normalized_shape, weight, given_eps = arguments
    # The default is that of the type that torch computes in.
    eps = torch.finfo(torch.float32).eps if given_eps is None else as_constant(given_eps)
    is_one_dimension = isinstance(normalized_shape, list | tuple) and len(normalized_shape) == 1
    if eps is None or not is_one_dimension:
        return None
    return _Normalization(_skip_exact_casts(x), eps, weight)


def _match_written_out_norm(node: Any, dtype: torch.dtype) -> _Normalization | None:
    """Match `x * rsqrt(v)`, `x * v ** -0.5` or `x / sqrt(v)`, where v is `mean(x**2) + eps`."""
    candidates = []
    for x, factor in operands_in_either_order(node, "mul"):
        inverse_root, _ = skip_casts(factor, dtype)
        variance = match_power(inverse_root, -0.5) or match_unary(inverse_root, "rsqrt")
        candidates.append((x, variance))
    quotient = match_call(node, "div", "input", "other")
    if quotient is not None:
        x, root = quotient
        candidates.append((x, match_unary(root, "sqrt")))

    for x, variance in candidates:
        if not is_tensor(x):
            continue
        x = _skip_exact_casts(x)
        eps = _match_mean_square_plus_eps(variance, x)
        if eps is not None:
            return _Normalization(x, eps)
    return None


def _match_mean_square_plus_eps(node: Any, x: Node) -> float | None:
    """Return the `eps` of `mean(x**2, -1, keepdim=True) + eps`, or None."""
    for mean, eps in operands_in_either_order(node, "add"):
        arguments = match_call(mean, "mean", "input", "dim", keepdim=False)
        if arguments is None:
            continue
        squares, dim, keepdim = arguments
        if isinstance(dim, list | tuple) and len(dim) == 1:
            dim = dim[0]
        is_last_dim = is_number(dim, -1) or is_number(dim, example_value(x).ndim - 1)
        # Squares in 16 bits may overflow, which the kernel's float32 squares would not.
        in_float32 = dtype_of(squares) == torch.float32
        if is_last_dim and keepdim is True and in_float32 and _match_square(squares) is x:
            return as_constant(eps)
    return None


def _match_square(node: Any) -> Any:
    """Return the `x` of `x ** 2`, `square(x)` or `x * x`, or None."""
    base = match_power(node, 2) or match_unary(node, "square")
    if base is not None:
        return _skip_exact_casts(base)
    factors = match_call(node, "mul", "input", "other")
    if factors is None:
        return None
    left, right = map(_skip_exact_casts, factors)
    return left if left is right else None


def _match_weight(node: Any, x: Node, dtype: torch.dtype) -> tuple[Node, float] | None:
    """Match one weight for each column of `x`. Return it, and the 1 that Gemma adds to it or 0."""
    weight = _skip_exact_casts(node)
    offset = 0.0
    if dtype_of(weight) == torch.float32:
        for term, constant in operands_in_either_order(weight, "add"):
            if is_number(constant, 1):
                weight = _skip_exact_casts(term)
                offset = 1.0
                break
    if dtype_of(weight) not in (dtype, torch.float32):
        return None
    if not same_shape(example_value(weight).shape, example_value(x).shape[-1:]):
        return None
    return weight, offset


def _match_silu(node: Any) -> Any:
    """Return the `gate` of `silu(gate)` or `gate * sigmoid(gate)`, or None."""
    arguments = match_call(node, "silu", "input", inplace=False)
    if arguments is not None:
        gate, inplace = arguments
        return _skip_exact_casts(gate) if inplace is False else None
    for operand, factor in operands_in_either_order(node, "mul"):
        gate = _skip_exact_casts(operand)
        sigmoid_input = match_unary(factor, "sigmoid")
        if sigmoid_input is not None and _skip_exact_casts(sigmoid_input) is gate:
            return gate
    return None
