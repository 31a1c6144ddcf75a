"""Find the sums over ranks in a graph, and the residual addition and the norm after each."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from glowplug.fusion.nodes import (
    cast_input,
    dtype_of,
    example_value,
    is_pure,
    match_call,
    nodes_between,
    operation_name,
    outside_users,
    row_preserving_input,
)
from glowplug.fusion.op import parse_fused_key
from glowplug.fusion.patterns import Producer, match_rms_norm
from glowplug.fusion.safety import is_like, why_not_movable
from glowplug.fusion.sites import LinearCall

# The shortest way from a norm's input to its result has at most this many operations.
_NORM_DEPTH = 6
# These take only the shape, the dtype or the device of a tensor.
_FACTORIES = (
    torch.empty_like,
    torch.zeros_like,
    torch.ones_like,
    "new_empty",
    "new_zeros",
    "new_ones",
)


@dataclass(frozen=True)
class Norm:
    """An RMS norm in a graph, and what reads it.

    Attributes:
        x: Its input. With a residual that the kind `rms_norm` has taken, that is the sum.
        options: The constants of a `Producer`.
        steps: The nodes that compute it from its input and its weight, with the layers' calls.
        results: The outputs of the layers, or without layers the normalized rows.
        layer_keys: Those of the `Linear` layers, if nothing else reads the rows.
        buffers: Those of all layers, one layer after another.
        quantizes: Whether the kind `rms_norm` has joined it with the layers' quantizer.
        place: The first node that has a result.
    """

    x: Node
    weight: Node | None
    options: dict[str, Any]
    steps: set[Node]
    results: list[Node]
    place: Node
    layer_keys: list[str] = field(default_factory=list)
    buffers: list[Node] = field(default_factory=list)
    quantizes: bool = False


@dataclass(frozen=True)
class Sum:
    """A call of `glowplug::all_reduce`, and what follows it.

    Attributes:
        term: This rank's term.
        exchange: The key of the ranks' `Exchange`.
        residual: What is added to the all-reduce's result, if that is all that happens to it.
        total: The sum with the residual, or else the all-reduce itself.
    """

    node: Node
    term: Node
    exchange: str
    residual: Node | None
    total: Node
    norm: Norm | None


def is_all_reduce(node: Node) -> bool:
    return node.target is torch.ops.glowplug.all_reduce.default


def find_sum(node: Node) -> Sum:
    """Read the graph forwards from a call of `glowplug::all_reduce`."""
    arguments: Any = node.args
    term, exchange = arguments[:2]
    reduced = with_row_views(node)
    users = value_users(reduced)
    if len(users) == 1:
        (user,) = users
        inputs = _fused_norm_inputs(user)
        if inputs is not None and "residual" in inputs:
            residual = _other_term([inputs["x"], inputs["residual"]], reduced)
            if residual is not None:
                *_, total = outputs_of(user)
                return Sum(node, term, exchange, residual, total, _fused_norm(user, total))
        terms = match_call(user, "add", "input", "other")
        if terms is not None and all(is_like(each, user) for each in terms):
            residual = _other_term(terms, reduced)
            if residual is not None:
                return Sum(node, term, exchange, residual, user, _norm_of(user))
    return Sum(node, term, exchange, None, node, _norm_of(node))


def with_row_views(node: Node) -> list[Node]:
    """Return `node`, and all nodes that have its rows in the same order and dtype."""
    found = [node]
    for user in node.users:
        if row_preserving_input(user) is node:
            found += with_row_views(user)
    return sorted(found)


def value_users(nodes: Collection[Node], *, ignoring: Collection[Node] = ()) -> list[Node]:
    """`outside_users`, without those that earlier fusions have left behind for their shapes."""
    return [user for user in outside_users(nodes) if user not in ignoring and _is_needed(user)]


def outputs_of(call: Node) -> list[Node]:
    """Return the node for each output of an op that gives a list, adding any that is missing."""
    found = {user.args[1]: user for user in call.users if user.target is operator.getitem}
    for index, value in enumerate(example_value(call)):
        if index not in found:
            with call.graph.inserting_after(call):
                found[index] = call.graph.call_function(operator.getitem, (call, index))
            found[index].meta = call.meta | {"example_value": value}
    return [found[index] for index in range(len(found))]


def _is_needed(node: Node) -> bool:
    """Whether the values of `node` may reach an output or a side effect."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.target in _FACTORIES:
            continue
        if operation_name(node) is None or not is_pure(node):
            return True
        users = set(outside_users([node])) - seen
        seen |= users
        pending += users
    return False


def _other_term(terms: list[Node], reduced: Collection[Node]) -> Node | None:
    others = [term for term in terms if term not in reduced]
    return others[0] if len(others) == 1 else None


def _fused_norm_inputs(node: Node) -> dict[str, Node] | None:
    """Return the inputs by name, if `node` is what the kind `rms_norm` has made of a norm."""
    if node.target is not torch.ops.glowplug.fused_linear.default:
        return None
    arguments: Any = node.args
    inputs, _, key = arguments
    call = parse_fused_key(key)
    return dict(zip(call.input_names, inputs, strict=True)) if call.kind.takes_residual else None


def _fused_norm(node: Node, x: Node) -> Norm:
    arguments: Any = node.args
    inputs, buffers, key = arguments
    call = parse_fused_key(key)
    outputs = outputs_of(node)
    return Norm(
        x=x,
        weight=dict(zip(call.input_names, inputs, strict=True)).get("weight"),
        options=call.options,
        steps={node, *outputs},
        results=outputs[: len(call.layers)],
        place=node,
        layer_keys=call.layer_keys,
        buffers=list(buffers),
        quantizes=True,
    )


def _norm_of(total: Node) -> Norm | None:
    """Return a norm of `total`, whether or not the kind `rms_norm` has fused it."""
    views = with_row_views(total)
    for user in outside_users(views):
        inputs = _fused_norm_inputs(user)
        if inputs is not None and "residual" not in inputs and inputs["x"] in views:
            return _fused_norm(user, inputs["x"])

    dtype = example_value(total).dtype
    found: tuple[Node, Producer] | None = None
    for node in _shortly_after(views):
        rows = node
        # The last step of a norm that computes in float32 is a cast.
        if dtype_of(cast_input(node)) == torch.float32:
            node = node.all_input_nodes[0]
        producer = match_rms_norm(node, dtype) if dtype_of(rows) == dtype else None
        if producer is None or producer.inputs["x"] not in views or not _is_needed(rows):
            continue
        # A weighted norm has one without a weight inside it.
        steps = nodes_between(producer.inputs.values(), rows)
        if found is None or (found[0] in steps and not value_users(steps - {rows}, ignoring=steps)):
            found = rows, producer
    return None if found is None else _unfused_norm(*found)


def _shortly_after(nodes: Collection[Node]) -> list[Node]:
    """Return torch's operations that are at most `_NORM_DEPTH` steps from one of `nodes`."""
    found: set[Node] = set()
    for _ in range(_NORM_DEPTH):
        nodes = [user for user in outside_users(nodes) if operation_name(user) is not None]
        found.update(nodes)
    return sorted(found)


def _unfused_norm(rows: Node, producer: Producer) -> Norm:
    x, weight = producer.inputs["x"], producer.inputs.get("weight")
    steps = nodes_between(producer.inputs.values(), rows)
    views = with_row_views(rows)
    users = value_users(views)
    calls = [call for call in map(LinearCall.from_node, users) if call is not None]
    buffers = [buffer for call in calls for buffer in call.buffers]
    if len(calls) < len(users) or not _can_run_together(calls, rows, buffers):
        return Norm(x, weight, producer.options, steps, results=[rows], place=rows)
    return Norm(
        x,
        weight,
        producer.options,
        steps={*steps, *views, *users},
        results=users,
        place=users[0],
        layer_keys=[call.key for call in calls],
        buffers=buffers,
    )


def _can_run_together(calls: list[LinearCall], rows: Node, buffers: list[Node]) -> bool:
    """Whether all layers can run where the first one does, and the norm with them."""
    if not calls or any(buffer > calls[0].node for buffer in buffers):
        return False
    return why_not_movable(rows, calls[-1].node) is None
