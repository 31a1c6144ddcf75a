"""Find the places in a graph where a kind of fusion computes the input of `Linear` layers.

Nodes compare by their order in the graph: `a < b` means that `a` runs first.
"""

import re
from collections.abc import Collection, Iterator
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
from glowplug.layers.custom_ops import parse_key
from glowplug.ops import GemmSpec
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

    @property
    def module_path(self) -> str:
        """The layer's path from the compiled module, such as `mlp.up_proj`."""
        module_stack = list(self.node.meta.get("nn_module_stack", {}).values())
        # Dynamo names a module by an expression, such as `L['self']._modules['mlp'].up_proj`.
        expression = module_stack[-1][0] if module_stack else self.node.name
        names = re.findall(r"\w+", re.sub(r"^[LG]\b|\._modules\b", "", expression))
        if names[0] == "self" and len(names) > 1:
            names = names[1:]
        return ".".join(names)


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
