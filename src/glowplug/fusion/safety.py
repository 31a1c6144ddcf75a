"""Check that fusing a site changes no result of its graph.

The fused op runs where the site's first layer did. So the producer runs later than it used to, and
the other layers run earlier.
"""

from collections.abc import Iterator

from torch.fx import Node

from glowplug.fusion.nodes import (
    cast_input,
    dtype_of,
    example_value,
    is_pure,
    is_tensor,
    match_call,
    reads_only_metadata,
    same_shape,
)
from glowplug.fusion.op import PER_COLUMN_INPUTS
from glowplug.fusion.sites import Site


def why_unsafe(site: Site) -> str | None:
    """Return why the site must stay unfused, or None."""
    first, last = site.linears[0], site.linears[-1]
    for name, node in site.producer.inputs.items():
        if name not in PER_COLUMN_INPUTS and dtype_of(node) != first.spec.dtype:
            return f"its input is {dtype_of(node)}, and the layer takes {first.spec.dtype}"

    if site.other_users:
        return why_written(site.other_users[0])

    producer_start = min(site.nodes_leading_to(site.result))
    reason = why_not_movable(producer_start, last.node)
    if reason is not None:
        return reason

    for linear in site.linears:
        if any(buffer > first.node for buffer in linear.buffers):
            return "a later layer's weights are not ready when the first one runs"
    return None


def why_written(user: Node) -> str:
    """Word the reason for a result that `user` keeps from staying in registers."""
    user_name = "the graph's output" if user.op == "output" else user.name
    return f"{user_name} needs the result too, so it has to be written"


def why_not_movable(start: Node, end: Node) -> str | None:
    """Return why work cannot move across the nodes from `start` up to `end`, or None."""
    side_effect = _first_side_effect(start, end)
    if side_effect is None:
        return None
    return f"{side_effect.name} comes in between, and may change a tensor or a mode"


def fusable_residual_terms(site: Site) -> list[Node] | None:
    """Return the two terms of the producer's input `x`, if the fused op can add them itself."""
    total = site.producer.inputs["x"]
    terms = match_call(total, "add", "input", "other")
    if terms is None or not all(is_like(term, total) for term in terms):
        return None
    # No gradient passes through the op, and the sum that it returns is contiguous.
    if example_value(total).requires_grad or not example_value(total).is_contiguous():
        return None

    first = site.linears[0]
    fused_nodes = site.nodes_leading_to(first.input)

    def outside_users(node: Node) -> list[Node]:
        users = [user for user in node.users if user not in fused_nodes]
        return [user for user in users if not reads_only_metadata(user, node)]

    if any(user < first.node for user in outside_users(total)):
        # The sum is needed before the op has computed it.
        return None
    for alias in _aliases(total):
        if alias in fused_nodes and outside_users(alias):
            # They would be left with the old sum, and miss any write to the new one.
            return None
    if _first_side_effect(total, first.node) is not None:
        return None
    return terms


def is_like(node: Node, other: Node) -> bool:
    """Whether `node` is a tensor with the dtype, device and shape of `other`."""
    if not is_tensor(node):
        return False
    a, b = example_value(node), example_value(other)
    return a.dtype == b.dtype and a.device == b.device and same_shape(a.shape, b.shape)


def _aliases(node: Node) -> Iterator[Node]:
    """Yield the casts of `node` that change nothing, and so return the very same tensor."""
    for user in node.users:
        if cast_input(user) is node and dtype_of(user) == dtype_of(node):
            yield user
            yield from _aliases(user)


def _first_side_effect(start: Node, end: Node) -> Node | None:
    """Return the first node from `start` up to, but not including, `end` that is not pure."""
    node = start
    while node is not end:
        if not is_pure(node):
            return node
        node = node.next
    return None
