"""Find the places in a graph where a kind of fusion computes the input of `Linear` layers.

Nodes compare by their order in the graph: `a < b` means that `a` runs first.
"""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from glowplug.fusion.kinds import KINDS
from glowplug.fusion.nodes import (
    cast_input,
    dtype_of,
    example_value,
    is_tensor,
    reads_only_metadata,
    row_preserving_input,
)
from glowplug.fusion.patterns import Producer
from glowplug.fusion.report import Match
from glowplug.layers.custom_ops import parse_key
from glowplug.ops import AttentionSpec, GemmSpec
from glowplug.selection import BackendChoice


@dataclass(frozen=True)
class LinearCall:
    """A node that calls the custom op `glowplug::linear`, with its arguments decoded.

    Attributes:
        buffers: The layer's packed buffers, without any that a user has added.
        key: The layer's `op_key`.
    """

    node: Node
    input: Node
    buffers: list[Node]
    key: str
    spec: GemmSpec
    backend: BackendChoice

    @staticmethod
    def from_node(node: Node) -> "LinearCall | None":
        if node.target is not torch.ops.glowplug.linear.default or len(node.args) != 3:
            return None
        arguments: Any = node.args
        x, buffers, key = arguments
        spec, backend, buffer_names = parse_key(key)
        return LinearCall(
            node=node,
            input=x,
            buffers=list(buffers)[: len(buffer_names)],
            key=key,
            spec=spec,
            backend=backend,
        )


@dataclass(frozen=True)
class AttentionCall:
    """A node that calls the custom op `glowplug::attention`, with its key decoded."""

    node: Node
    q: Node
    key: str
    spec: AttentionSpec
    backend: BackendChoice

    @staticmethod
    def from_node(node: Node) -> "AttentionCall | None":
        if node.target is not torch.ops.glowplug.attention.default or node.kwargs:
            return None
        arguments: Any = node.args
        q, *_, key = arguments
        spec, backend, _ = parse_key(key)
        return AttentionCall(node=node, q=q, key=key, spec=spec, backend=backend)

    def place_of(self, match: Match) -> Hashable:
        """Return a key that is the same when this match is compiled again.

        The reason is part of it: a batch with padding takes another path through the same lines.
        """
        return match.kind, match.layers, match.reason, self.key, self.node.meta.get("stack_trace")


@dataclass(frozen=True)
class Site:
    """A matched computation, and everything that uses its result.

    Attributes:
        kind: A key of `KINDS`.
        result: The computation's last node.
        linears: The layers that take the result's rows, in the order that they run.
        other_users: The other nodes that need the result's values.
    """

    kind: str
    producer: Producer
    result: Node
    linears: list[LinearCall]
    other_users: list[Node]

    def nodes_leading_to(self, last: Node) -> set[Node]:
        """Return the nodes that compute `last` from the producer's inputs, and `last` itself."""
        inputs = set(self.producer.inputs.values())
        found: set[Node] = set()
        pending = [last]
        while pending:
            node = pending.pop()
            if node in found or node in inputs or not is_tensor(node):
                continue
            if node.op in ("placeholder", "get_attr"):
                continue
            found.add(node)
            for source in node.all_input_nodes:
                if not reads_only_metadata(node, source):
                    pending.append(source)
        return found


def find_site(linear: Node, kinds: Collection[str]) -> Site | None:
    """Return the site that the call `linear` belongs to, if one of `kinds` computes its input."""
    result: Any = linear.args[0]
    dtype = example_value(result).dtype
    while (source := _pass_through_input(result, dtype)) is not None:
        result = source

    for kind in kinds:
        producer = KINDS[kind].match(result, dtype)
        if producer is None:
            continue
        linears = []
        other_users = []
        for user in sorted(set(_users_of_values(result, dtype))):
            call = LinearCall.from_node(user)
            if call is not None and call.spec.dtype == dtype:
                linears.append(call)
            else:
                other_users.append(user)
        return Site(kind, producer, result, linears=linears, other_users=other_users)
    return None


def _pass_through_input(node: Node, dtype: torch.dtype) -> Node | None:
    """Return the input of a node that only reshapes rows, or casts them to `dtype` or float32."""
    source = row_preserving_input(node) or cast_input(node)
    allowed = (dtype, torch.float32)
    if dtype_of(source) in allowed and dtype_of(node) in allowed:
        return source
    return None


def _users_of_values(node: Node, dtype: torch.dtype) -> Iterator[Node]:
    """Yield the nodes that need the values of `node`, looking through reshapes and casts."""
    for user in node.users:
        if _pass_through_input(user, dtype) is node:
            yield from _users_of_values(user, dtype)
        elif not reads_only_metadata(user, node):
            yield user
