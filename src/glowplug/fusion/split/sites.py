"""Put the op `glowplug::all_reduce_norm` into a graph, and change it there."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from glowplug.fusion.nodes import erase_unused, example_value, is_pure, is_tensor, same_shape
from glowplug.fusion.report import Match
from glowplug.fusion.safety import why_not_movable
from glowplug.fusion.split import op as _registers_the_op  # noqa: F401
from glowplug.fusion.split.call import SumCall, parse_sum_key
from glowplug.fusion.split.sums import Sum, outputs_of, value_users, with_row_views

# The positions of the op's arguments.
TERM_INPUTS, MAX_QUERY_LEN, RESIDUAL, WEIGHT, BUFFERS, KEY, AFTER = range(7)


@dataclass(frozen=True)
class SumSite:
    """A call of the op.

    Attributes:
        match: What the report says of it. Its first layer is the one that sums.
    """

    node: Node
    match: Match

    @property
    def call(self) -> SumCall:
        return call_of(self.node)

    @property
    def total(self) -> Node:
        return outputs_of(self.node)[0]

    def change(self, **fields: Any) -> None:
        """Replace fields of `call`."""
        self.node.update_arg(KEY, replace(self.call, **fields).key)


def is_sum_op(node: Node) -> bool:
    return node.target is torch.ops.glowplug.all_reduce_norm.default


def call_of(node: Node) -> SumCall:
    return parse_sum_key(str(node.args[KEY]))


def placed(node: Node, match: Match) -> tuple[Hashable, Match]:
    """Return a match with a key that is the same when its place is compiled again."""
    return (match.kind, match.layers, match.reason, node.meta.get("stack_trace")), match


def why_unsafe(found: Sum) -> str | None:
    """Return why the op cannot take the place of a sum and its norm, or None.

    It runs where the last of them did, so the all-reduce and the addition run later.
    """
    norm = found.norm
    place = _place_of(found)
    if not example_value(found.total).is_contiguous():
        return "the sum is not contiguous"
    if norm is not None:
        for user in value_users(with_row_views(found.total), ignoring=norm.steps):
            if user < place:
                return f"{user.name} needs the sum before the norm has run"
        inner_steps = norm.steps.difference(norm.results, [found.total])
        if users := value_users(inner_steps, ignoring=norm.steps):
            return f"{users[0].name} needs a value from within the norm"
        reason = why_not_movable(min(norm.steps), place)
        if reason is not None:
            return reason
    reason = _why_changed(found.term, found.node, place)
    if reason is None and found.residual is not None and found.total < place:
        reason = _why_changed(found.residual, found.total, place)
    return reason


def insert_op(found: Sum, leading_layer: str | None = None) -> Node:
    """Replace a sum and its norm, if it has one. Return the op's node."""
    graph, norm = found.node.graph, found.norm
    call = SumCall(found.exchange)
    weight, buffers, results, steps = None, [], [], set()
    if norm is not None:
        readers = tuple(norm.layer_keys)
        call = SumCall(found.exchange, norm.options, readers, norm.quantizes, leading_layer)
        weight, buffers, results, steps = norm.weight, norm.buffers, norm.results, norm.steps
    old_sums = with_row_views(found.total)
    replaced = {*with_row_views(found.node), *old_sums, *steps}
    values = [example_value(each) for each in (found.total, *results)]

    with graph.inserting_before(_place_of(found)):
        arguments = [found.term], 0, found.residual, weight, buffers, call.key, None
        node = graph.call_function(torch.ops.glowplug.all_reduce_norm.default, arguments)
        node.meta = found.node.meta | {"example_value": values}
        total, *outputs = (_output(node, index) for index in range(len(values)))
        sums = {found.total: total}
        for view in old_sums[1:]:
            if view < node:
                sums[view] = graph.node_copy(view, lambda source: sums.get(source, source))
        if norm is not None and not norm.layer_keys:
            outputs = [_shaped_like(outputs[0], found.total, sums[norm.x])]

    for old, new in zip(results, outputs, strict=True):
        new.meta = dict(old.meta)
    for old, new in [*sums.items(), *zip(results, outputs, strict=True)]:
        for user in [user for user in old.users if user > new and user not in steps]:
            user.replace_input_with(old, new)
    # What is left reads at most the result's shape, for which the ranks must not communicate.
    found.node.target = torch.empty_like
    found.node.args = (found.term,)
    found.node.kwargs = {"memory_format": torch.contiguous_format}
    erase_unused({*replaced, *sums.values()} - {total})
    return node


def _place_of(found: Sum) -> Node:
    return found.total if found.norm is None else found.norm.place


def _output(node: Node, index: int) -> Node:
    output = node.graph.call_function(operator.getitem, (node, index))
    output.meta = node.meta | {"example_value": example_value(node)[index]}
    return output


def _shaped_like(output: Node, present: Node, wanted: Node) -> Node:
    """Return `output`, which has the shape of `present`, in the shape of `wanted`."""
    if same_shape(example_value(present).shape, example_value(wanted).shape):
        return output
    view = output.graph.call_method("view_as", (output, wanted))
    view.meta = dict(wanted.meta)
    return view


def _why_changed(tensor: Node, start: Node, end: Node) -> str | None:
    """Return what may write to `tensor` between two nodes, or None.

    A change of mode does not matter here, since none changes how 16-bit values are added.
    """
    storage = example_value(tensor).untyped_storage()
    node = start
    while node is not end:
        inputs = [example_value(each) for each in node.all_input_nodes if is_tensor(each)]
        if not is_pure(node) and any(each.untyped_storage() is storage for each in inputs):
            return f"{node.name} comes in between, and may change {tensor.name}"
        node = node.next
    return None
