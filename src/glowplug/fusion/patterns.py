"""Find what computes a `Linear`'s input. Each pattern is read backwards from its result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from glowplug.fusion.nodes import (
    call,
    cast_input,
    constant,
    either_order,
    example,
    is_number,
    is_tensor,
    same_shape,
)


@dataclass(frozen=True)
class Producer:
    """The tensors and the settings that a kind takes, by name. The first input has the rows."""

    inputs: dict[str, Node]
    options: dict[str, Any]


def uncast(node: Any, dtype: torch.dtype) -> tuple[Any, bool]:
    """Look through casts between float32 and `dtype`. Also say if a value was held in `dtype`."""
    rounded, allowed = False, (dtype, torch.float32)
    while is_tensor(node) and example(node).dtype in allowed:
        rounded |= example(node).dtype == dtype
        source = cast_input(node)
        if source is None or example(source).dtype not in allowed:
            return node, rounded
        node = source
    return None, rounded


def _unwidened(node: Any) -> Any:
    """Look through the casts that change no value."""
    while (source := cast_input(node)) is not None:
        before, after = example(source).dtype, example(node).dtype
        if before != after and (before.itemsize, after) != (2, torch.float32):
            break
        node = source
    return node


def _in_float32(node: Any) -> bool:
    return is_tensor(node) and example(node).dtype == torch.float32


def _squared(node: Any) -> Any:
    if (power := call(node, "pow", "input", "exponent")) and is_number(power[1], 2):
        return _unwidened(power[0])
    if square := call(node, "square", "input"):
        return _unwidened(square[0])
    pair = [_unwidened(each) for each in call(node, "mul", "input", "other") or ()]
    return pair[0] if pair and pair[0] is pair[1] else None


def _epsilon(node: Any, x: Node) -> float | None:
    """Match `mean(x**2, -1) + eps`. Squares in 16 bits may overflow, which is not rounding."""
    for mean, eps in either_order(node, "add"):
        if not (arguments := call(mean, "mean", "input", "dim", keepdim=False)):
            continue
        squares, dim, keepdim = arguments
        dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
        last = is_number(dim, -1) or is_number(dim, example(x).ndim - 1)
        if last and keepdim is True and _in_float32(squares) and _squared(squares) is x:
            return constant(eps)
    return None


def _normalised(node: Any, dtype: torch.dtype) -> tuple[Node, float, Any] | None:
    """Match `x / rms(x)`. Return x, epsilon, and the weight if `rms_norm` was given one."""
    if arguments := call(node, "rms_norm", "input", "normalized_shape", weight=None, eps=None):
        x, shape, weight, eps = arguments
        # The default is that of the type that torch computes in.
        eps = torch.finfo(torch.float32).eps if eps is None else constant(eps)
        one_dimension = isinstance(shape, list | tuple) and len(shape) == 1
        return (_unwidened(x), eps, weight) if one_dimension and eps is not None else None
    candidates = []
    for x, factor in either_order(node, "mul"):
        factor = uncast(factor, dtype)[0]
        power = call(factor, "pow", "input", "exponent")
        root = power if power and is_number(power[1], -0.5) else call(factor, "rsqrt", "input")
        candidates.append((x, root))
    if quotient := call(node, "div", "input", "other"):
        candidates.append((quotient[0], call(quotient[1], "sqrt", "input")))
    for x, root in candidates:
        if root and is_tensor(x) and (eps := _epsilon(root[0], _unwidened(x))) is not None:
            return _unwidened(x), eps, None
    return None


def _weight(node: Any, x: Node, dtype: torch.dtype) -> tuple[Node, float] | None:
    """Match a weight per column, and the 1 that Gemma adds to it."""
    node, offset = _unwidened(node), 0.0
    for weight, one in either_order(node, "add"):
        if is_number(one, 1) and _in_float32(node):
            node, offset = _unwidened(weight), 1.0
    fits = is_tensor(node) and same_shape(example(node).shape, example(x).shape[-1:])
    return (node, offset) if fits and example(node).dtype in (dtype, torch.float32) else None


def rms_norm(result: Node, dtype: torch.dtype) -> Producer | None:
    candidates: list[tuple[Any, Any, bool]] = [(result, None, False)]
    for normed, scale in either_order(result, "mul"):
        source, rounded = uncast(normed, dtype)
        candidates.append((source, scale, rounded))
    for normed, scale, rounded in candidates:
        if (found := _normalised(normed, dtype)) is None:
            continue
        x, eps, own_weight = found
        scales = [each for each in (own_weight, scale) if each is not None]
        weight = _weight(scales[0], x, dtype) if len(scales) == 1 else None
        if scales and weight is None:
            continue
        inputs = {"x": x} if weight is None else {"x": x, "weight": weight[0]}
        offset = 0.0 if weight is None else weight[1]
        return Producer(inputs, {"weight_offset": offset, "eps": eps, "rounds_twice": rounded})
    return None


def _silu_input(node: Any) -> Any:
    if (arguments := call(node, "silu", "input", inplace=False)) and arguments[1] is False:
        return _unwidened(arguments[0])
    for gate, other in either_order(node, "mul"):
        sigmoid = call(other, "sigmoid", "input")
        if sigmoid and _unwidened(sigmoid[0]) is _unwidened(gate):
            return _unwidened(gate)
    return None


def silu_mul(result: Node, dtype: torch.dtype) -> Producer | None:
    for activated, up in either_order(result, "mul"):
        source, rounded = uncast(activated, dtype)
        gate, up = _silu_input(source), _unwidened(up)
        if is_tensor(gate) and is_tensor(up) and same_shape(example(gate).shape, example(up).shape):
            return Producer({"gate": gate, "up": up}, {"rounds_twice": rounded})
    return None
