"""`attention_quant`: make one op of a call of `PagedAttention` and the `Linear` after it.

The op runs where attention did, since the caches may change after that.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from glowplug.backends.base import Plan
from glowplug.errors import NoBackendError
from glowplug.fusion.attention_quant_op import heads_of, leaves_splits, why_no_merge_launcher
from glowplug.fusion.kinds import why_takes_no_operand
from glowplug.fusion.nodes import (
    erase_unused,
    example_value,
    module_path,
    operation_name,
    order_preserving_input,
    outside_users,
)
from glowplug.fusion.report import Match
from glowplug.fusion.safety import why_not_movable, why_written
from glowplug.fusion.sites import AttentionCall, LinearCall
from glowplug.jit.runtime import runtime_for
from glowplug.selection import select_on

_KIND = "attention_quant"


def fuse_attention_quant(graph: Graph) -> list[tuple[Hashable, Match]]:
    """Fuse in place, and return each match with a key for its place in the model."""
    matches = []
    for node in list(graph.nodes):
        attention = AttentionCall.from_node(node)
        if attention is None:
            continue
        match = _try_to_fuse(attention)
        if match is not None:
            matches.append((attention.place_of(match), match))
    return matches


def _try_to_fuse(attention: AttentionCall) -> Match | None:
    """Fuse, or give the reason in the match. Return None if no `Linear` follows."""
    match = Match(_KIND, layers=(module_path(attention.node),))
    results = _with_reshapes(attention.node)
    users = outside_users(results)
    linear = next(filter(None, map(LinearCall.from_node, users)), None)
    if linear is None:
        # This is how `glowplug.hf` spreads the tokens over a batch with padding.
        if any(operation_name(user) in ("index_copy", "index_copy_") for user in users):
            return replace(match, reason="its result is copied into a batch with padding first")
        return None

    match = replace(match, layers=(*match.layers, module_path(linear.node)))
    runtime = runtime_for(example_value(attention.node).device)
    try:
        selections = [select_on(call.spec, runtime, call.backend) for call in (attention, linear)]
    except NoBackendError as error:
        return replace(match, reason=str(error))
    attention_plan, linear_plan = (selection.plan for selection in selections)
    reason = _why_not(attention_plan, linear_plan) or _why_unsafe(attention, linear, users)
    if reason is None:
        _insert_fused_op(attention, linear, results)
    return replace(
        match,
        backends=tuple(selection.backend for selection in selections),
        reason=reason,
        _uses_fallback=attention_plan.is_fallback or linear_plan.is_fallback,
    )


def _with_reshapes(node: Node) -> list[Node]:
    """Return `node`, and all nodes that have its values in the same order."""
    found = [node]
    for user in node.users:
        if order_preserving_input(user) is node:
            found += _with_reshapes(user)
    return found


def _why_not(attention: Plan, linear: Plan) -> str | None:
    heads = heads_of(attention.spec)
    if linear.spec.k != heads.width:
        return f"the layer takes rows of {linear.spec.k} values, and a token has {heads.width}"
    reason = why_takes_no_operand(linear.spec, linear)
    if reason is not None or attention.is_fallback:
        return reason
    if not leaves_splits(attention):
        return f"the back end of {attention.spec} merges its own splits"
    return None if linear.is_fallback else why_no_merge_launcher(heads, linear)


def _why_unsafe(attention: AttentionCall, linear: LinearCall, users: list[Node]) -> str | None:
    for user in users:
        if user is not linear.node:
            return why_written(user)
    if any(buffer > attention.node for buffer in linear.buffers):
        return "the layer's weights are not ready when attention runs"
    return why_not_movable(attention.node, linear.node)


def _insert_fused_op(attention: AttentionCall, linear: LinearCall, results: list[Node]) -> None:
    node = attention.node
    graph = node.graph
    with graph.inserting_before(node):
        fused = graph.call_function(
            torch.ops.glowplug.attention_linear.default, (*node.args, linear.buffers, linear.key)
        )
    fused.meta = dict(linear.node.meta)
    linear.node.replace_all_uses_with(fused)
    graph.erase_node(linear.node)
    # What is left reads at most the result's shape, for which attention must not run again.
    node.target = torch.empty_like
    node.args = node.args[:1]
    node.kwargs = {"memory_format": torch.contiguous_format}
    erase_unused(results)
