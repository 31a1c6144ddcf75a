"""Recognise RoPE, the norm before it, and the way from there to `[tokens, heads, head_dim]`.

Each pattern is read backwards from its result. RoPE pairs value `i` of a head with value
`i + rotary_dim / 2`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from glowplug.fusion.nodes import (
    as_integer,
    cast_input,
    dtype_of,
    example_value,
    is_tensor,
    match_call,
    match_unary,
    operands_in_either_order,
    operation_name,
    order_preserving_input,
    same_shape,
)
from glowplug.fusion.patterns import match_rms_norm, skip_casts

# Operations that give equal results for equal arguments, and by which models prepare their tables.
_TABLE_OPERATIONS = (
    *("getitem", "unsqueeze", "view", "reshape", "chunk", "split", "cat"),
    *("to", "type_as", "size"),
)


class Layout(NamedTuple):
    """`source.permute(order).flatten(0, -3)[token_indices]`, where the indices may be absent."""

    source: Node
    order: tuple[int, ...]
    token_indices: Node | None


class Rope(NamedTuple):
    """A rotation of the first `rotary_dim` values of `x`.

    `cos` and `sin` broadcast with `x`, and have an angle for each pair or for each rotated value.
    """

    x: Node
    cos: Node
    sin: Node
    rotary_dim: int


class HeadNorm(NamedTuple):
    """An RMS norm of `x`. `kind` is one of `ops.block.NORMS`."""

    x: Node
    weight: Node
    kind: str
    eps: float


class _Columns(NamedTuple):
    """`source[..., start:stop]`."""

    source: Node
    start: int
    stop: int


# From RoPE to the layer


def match_layout(heads: Node) -> Layout:
    """Go back from `[tokens, heads, head_dim]` through a gather, reshapes and transposes."""
    node: Any = heads
    token_indices = None
    while True:
        indexing = match_call(node, "getitem", "input", "index")
        if token_indices is None and indexing is not None and _are_row_indices(indexing[1]):
            if not _ends_alike(node, heads) or example_value(node).ndim != 3:
                break
            node, token_indices = indexing
            continue
        source = cast_input(node) or order_preserving_input(node) or match_unary(node, "detach")
        if source is None:
            break
        node = source
    source, order = skip_transposes(node)
    return Layout(source, order, token_indices)


def keeps_heads(layout: Layout, heads: Node) -> bool:
    """Whether each row of `layout.source` becomes one head of one token."""
    shape = example_value(layout.source).shape
    permuted = [shape[axis] for axis in layout.order]
    return len(shape) >= 3 and same_shape(permuted[-2:], example_value(heads).shape[-2:])


def skip_transposes(node: Node) -> tuple[Node, tuple[int, ...]]:
    """Return `source` and `order`, such that `node` is `source.permute(order)`, perhaps cast.

    The last dimension stays the last.
    """
    order = tuple(range(example_value(node).ndim))
    source = node
    while True:
        # The casts before the first transpose are left to the caller.
        candidate: Any = source
        while cast_input(candidate) is not None:
            candidate = cast_input(candidate)
        step = _match_permutation(candidate)
        if step is None or step[-1] != len(step) - 1:
            return source, order
        source = candidate.args[0]
        order = tuple(step[axis] for axis in order)


def _match_permutation(node: Node) -> list[int] | None:
    ndim = example_value(node).ndim
    swap = match_call(node, "transpose", "input", "dim0", "dim1")
    if swap is not None and node.args:
        _, first, second = swap
        if not (isinstance(first, int) and isinstance(second, int)):
            return None
        order = list(range(ndim))
        order[first], order[second] = order[second], order[first]
        return order
    if operation_name(node) == "permute" and not node.kwargs:
        axes: Any = node.args[1] if isinstance(node.args[1], list | tuple) else node.args[1:]
        if all(isinstance(axis, int) for axis in axes):
            return [axis % ndim for axis in axes]
    return None


def _are_row_indices(index: Any) -> bool:
    return dtype_of(index) in (torch.int32, torch.int64) and example_value(index).ndim == 1


def _ends_alike(first: Node, second: Node) -> bool:
    return same_shape(example_value(first).shape[-2:], example_value(second).shape[-2:])


# RoPE


def match_rope(result: Node) -> Rope | None:
    """Match a rotation of whole heads, or of their leading values with the rest joined on."""
    pieces = _concatenated_columns(result)
    candidates = list(_match_rotation(pieces or [result]))
    for x, first, second, cos, sin in candidates:
        rope = _checked_rope(result, x, (first, second), cos, sin, _width(result))
        if rope is not None:
            return rope

    rest = _match_columns(pieces[-1]) if len(pieces) > 1 else None
    if rest is None or rest.stop != _width(rest.source):
        return None
    for _, first, second, cos, sin in _match_rotation(pieces[:-1]):
        rope = _checked_rope(result, rest.source, (first, second), cos, sin, rest.start)
        if rope is not None:
            return rope
    return None


def resembles_rope(result: Node) -> bool:
    """Whether `result` ends as a rotation does, so that leaving it unfused deserves a reason."""
    return operation_name(result) in ("add", "cat", "stack", "view_as_real")


def _checked_rope(
    result: Node, x: Node, halves: tuple[Node, Node], cos: Node, sin: Node, rotary_dim: int | None
) -> Rope | None:
    """Return the rotation if `halves` are those of the first `rotary_dim` values of `x`."""
    if not rotary_dim or rotary_dim % 2:
        return None
    first, second = halves
    pairs = rotary_dim // 2
    if not (_is_columns(first, x, 0, pairs) and _is_columns(second, x, pairs, rotary_dim)):
        return None
    # The tables may broadcast, but `x` may not.
    if not same_shape(example_value(result).shape, example_value(x).shape):
        return None
    return Rope(x, cos, sin, rotary_dim)


def _match_rotation(pieces: list[Node]) -> Iterator[tuple[Node, Node, Node, Node, Node]]:
    """Yield each reading of `pieces` as a rotation: the tensor, its two halves, cos and sin."""
    if len(pieces) == 1:
        halves = _concatenated_columns(pieces[0])
        yield from _match_by_halves(*halves) if len(halves) == 2 else _match_rotate_half(pieces[0])
    elif len(pieces) == 2:
        yield from _match_by_halves(*pieces)


def _match_rotate_half(node: Node) -> Iterator[tuple[Node, Node, Node, Node, Node]]:
    """Match `x * cos + cat(-second, first) * sin`, whose tables have an angle for each value."""
    for own, crossed in operands_in_either_order(node, "add"):
        for swapped, sin in operands_in_either_order(crossed, "mul"):
            pieces = _concatenated_columns(swapped)
            if len(pieces) != 2:
                continue
            second, first = match_unary(pieces[0], "neg"), pieces[1]
            for x, cos in operands_in_either_order(own, "mul"):
                if _are_halves(first, second, x) and _are_tables(cos, sin, _width(x)):
                    yield x, first, second, cos, sin


def _match_by_halves(left: Node, right: Node) -> Iterator[tuple[Node, Node, Node, Node, Node]]:
    """Match `first * cos - second * sin` and `second * cos + first * sin`."""
    difference = match_call(left, "sub", "input", "other")
    if difference is None:
        return
    for first, cos in operands_in_either_order(difference[0], "mul"):
        columns = _match_columns(first)
        if columns is None:
            continue
        for second, sin in operands_in_either_order(difference[1], "mul"):
            if not _are_tables(cos, sin, _width(first)):
                continue
            for own, crossed in operands_in_either_order(right, "add"):
                if _is_product(own, second, cos) and _is_product(crossed, first, sin):
                    yield columns.source, first, second, cos, sin


def _is_product(node: Any, first: Any, second: Any) -> bool:
    factors = operands_in_either_order(node, "mul")
    return any(same_value(a, first) and same_value(b, second) for a, b in factors)


def _are_halves(first: Any, second: Any, x: Any) -> bool:
    """Whether `first` and `second`, end to end, are the same columns of a tensor as `x`."""
    width = _width(x)
    if width is None:
        return False
    whole = [_Columns(x, 0, width)]
    if (columns := _match_columns(x)) is not None and columns.start == 0:
        whole.append(columns)
    return any(
        _is_columns(first, source, 0, width // 2) and _is_columns(second, source, width // 2, width)
        for source, _, _ in whole
    )


def _are_tables(cos: Any, sin: Any, width: int | None) -> bool:
    return width is not None and _width(cos) == width and _width(sin) == width


def same_value(first: Any, second: Any) -> bool:
    """Whether two arguments are one node, or the same steps from the same nodes.

    The caller checks that no tensor changes between those steps.
    """
    if isinstance(first, Node) and isinstance(second, Node):
        if first is second:
            return True
        name = operation_name(first)
        return (
            name in _TABLE_OPERATIONS
            and name == operation_name(second)
            and same_value(first.args, second.args)
            and same_value(sorted(first.kwargs.items()), sorted(second.kwargs.items()))
        )
    if isinstance(first, slice) and isinstance(second, slice):
        bounds = first.start, first.stop, first.step
        return same_value(bounds, (second.start, second.stop, second.step))
    if isinstance(first, list | tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(same_value, first, second))
    return type(first) is type(second) and bool(first == second)


# Columns: ranges of the last dimension


def _width(node: Any) -> int | None:
    if not is_tensor(node) or example_value(node).ndim == 0:
        return None
    return as_integer(example_value(node).shape[-1])


def _is_last_dim(dim: Any, node: Node) -> bool:
    return isinstance(dim, int) and dim in (-1, example_value(node).ndim - 1)


def _concatenated_columns(node: Any) -> list[Node]:
    """Return the tensors of `cat(tensors, -1)`, or nothing for another node."""
    arguments = match_call(node, "cat", "tensors", dim=0)
    if arguments is None:
        return []
    tensors, dim = arguments
    return list(tensors) if isinstance(tensors, list | tuple) and _is_last_dim(dim, node) else []


def _is_columns(node: Any, x: Node, start: int, stop: int) -> bool:
    """Whether `node` is `x[..., start:stop]`, taken in one step or in several."""
    if _width(node) != stop - start:
        return False
    offset = 0
    while node is not x:
        columns = _match_columns(node)
        if columns is None:
            return False
        node = columns.source
        offset += columns.start
    return offset == start


def _match_columns(node: Any) -> _Columns | None:
    """Match a slice of the last dimension, or one result of `chunk` or `split` along it."""
    arguments = match_call(node, "getitem", "input", "index")
    width = _width(node)
    if arguments is None or width is None:
        return None
    source, index = arguments
    if is_tensor(source):
        start = _start_of_slice(source, index)
        return None if start is None else _Columns(source, start, start + width)

    name = operation_name(source)
    if name not in ("chunk", "split") or not isinstance(index, int):
        return None
    split = match_call(source, name, "input", "sizes", dim=0)
    if split is None or not _is_last_dim(split[2], node):
        return None
    earlier = as_integer(sum(piece.shape[-1] for piece in example_value(source)[:index]))
    return None if earlier is None else _Columns(split[0], earlier, earlier + width)


def _start_of_slice(source: Node, index: Any) -> int | None:
    """Return where `source[index]` starts, if it takes all rows and a range of their columns."""
    if not isinstance(index, tuple) or not index or not isinstance(index[-1], slice):
        return None
    *rows, columns = index
    every_row = [slice(None)] * (example_value(source).ndim - 1)
    width = _width(source)
    if rows not in ([...], every_row) or columns.step not in (None, 1) or width is None:
        return None
    start = 0 if columns.start is None else as_integer(columns.start)
    return None if start is None else slice(start, None).indices(width)[0]


# The norm


def match_head_norm(result: Node, dtype: torch.dtype) -> HeadNorm | None:
    """Match an RMS norm of the kinds that the RoPE kernel computes."""
    last, _ = skip_casts(result, dtype)
    producer = match_rms_norm(last, dtype) if last is not None else None
    if producer is None:
        return None
    x, weight = producer.inputs["x"], producer.inputs.get("weight")
    if weight is None or dtype_of(x) != dtype or dtype_of(weight) != dtype:
        return None
    options = producer.options
    if options["weight_offset"] == 0:
        kind = "rms" if options["rounds_twice"] else "rms_float32"
    elif options["rounds_twice"]:
        return None
    else:
        kind = "rms_plus_one"
    return HeadNorm(x, weight, kind, options["eps"])
