"""Make sure that all ranks' graphs have the same collectives, in the same order."""

import json
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from glowplug.fusion.nodes import example_value
from glowplug.fusion.split.forms import forms_by_first_tokens
from glowplug.fusion.split.products import product_for
from glowplug.fusion.split.sites import AFTER, call_of, is_sum_op
from glowplug.fusion.split.sums import is_all_reduce, outputs_of
from glowplug.layers.custom_ops import resolve_key
from glowplug.parallel.exchange import exchange_for


def keep_in_order(graph: Graph) -> None:
    """Make each collective depend on the one before it.

    Inductor orders independent ops by the memory that they need, which may differ by rank. A
    path between two collectives is not enough, since Inductor drops one that passes only a shape.
    """
    for earlier, later in pairwise(_collectives(graph)):
        result = outputs_of(earlier)[0] if is_sum_op(earlier) else earlier
        if is_sum_op(later):
            later.update_arg(AFTER, result)
        else:
            later.args = (*later.args[:2], result)


class Agreement:
    """Compares the collectives of each graph with those of the other ranks' graphs.

    A rank may compile again when the others do not. So the ranks compare only what they have not
    compared before, which for equal models is at the same moment.
    """

    def __init__(self) -> None:
        self._compared: set[str] = set()

    def check(self, module: GraphModule) -> None:
        """Raise `ValueError` on all ranks if their graphs would not communicate alike."""
        by_exchange = defaultdict(list)
        for submodule in module.modules():
            if isinstance(submodule, GraphModule):
                for node in _collectives(submodule.graph):
                    exchange = call_of(node).exchange if is_sum_op(node) else str(node.args[1])
                    by_exchange[exchange].append(_describe(node))

        for exchange, descriptions in by_exchange.items():
            settings: dict[str, Any] = {"number of collectives in a graph": len(descriptions)}
            for number, description in enumerate(descriptions, start=1):
                settings |= {name.format(number): each for name, each in description.items()}
            text = json.dumps([exchange, settings])
            if text not in self._compared:
                with unset_fake_temporarily():
                    exchange_for(exchange).ranks.check_same(settings)
                self._compared.add(text)


def _collectives(graph: Graph) -> list[Node]:
    gather = torch.ops.glowplug.all_gather.default
    return [n for n in graph.nodes if is_all_reduce(n) or is_sum_op(n) or n.target is gather]


def _describe(node: Node) -> dict[str, Any]:
    """Return what decides the bytes of a collective. Each name has a gap for its number."""
    result = example_value(outputs_of(node)[0] if is_sum_op(node) else node)
    if not is_sum_op(node):
        name = "all-reduce" if is_all_reduce(node) else "all-gather"
        return {"collective {} of a graph": f"{name} of {result.dtype}"}
    call = call_of(node)
    if not call.reduce_scatters:
        return {"collective {} of a graph": f"all-reduce of {result.dtype}"}

    gathered = "operands" if call.quantizes else "rows"
    description: dict[str, Any] = {
        "collective {} of a graph": (
            f"reduce-scatter of {result.dtype}, {len(call.readers)} readers, all-gather of "
            f"{gathered if call.splits_tokens else 'the sum'}, overlaps={call.overlaps}"
        )
    }
    product = product_for(call.product)
    layers = {f"reader {index}": key for index, key in enumerate(call.readers, start=1)}
    if product is not None:
        layers["the product"] = product.layer_key
    for layer, key in layers.items():
        plan, _ = resolve_key(key, result.device, [])
        name = f"form of input for {layer} at collective {{}}, or else sequence_parallel=False"
        description[name] = str(forms_by_first_tokens(plan))
    return description
