"""Recognise the sums of an engine that splits its model itself, with torch's own collectives."""

from typing import Any

import torch
from torch.fx import Graph, Node

from glowplug.fusion.nodes import example_value
from glowplug.parallel.exchange import Exchange


def adopt_functional_all_reduces(graph: Graph, exchange: Exchange) -> None:
    """Replace each functional all-reduce that sums over the group with `glowplug::all_reduce`.

    One that needs a gradient is left, since Glowplug's has none.
    """
    for wait in list(graph.nodes):
        start: Any = wait.args[0] if _calls(wait, "wait_tensor") and wait.args else None
        if not _calls(start, "all_reduce") or len(start.args) != 3 or len(start.users) != 1:
            continue
        term, operation, group_name = start.args
        is_sum = operation == "sum" and group_name == exchange.group.group_name
        value = example_value(term)
        if not is_sum or value.requires_grad or value.ndim == 0 or not value.is_contiguous():
            continue
        start.target = torch.ops.glowplug.all_reduce.default
        start.args = term, exchange.key
        wait.replace_all_uses_with(start)
        graph.erase_node(wait)


def _calls(node: Any, name: str) -> bool:
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    op = getattr(torch.ops._c10d_functional, name)
    return node.target in (op, op.default)
