"""Replace each site of a graph with the fused op, where that is safe and useful."""

import operator
from collections.abc import Collection, Hashable
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from glowplug.errors import NoBackendError
from glowplug.fusion.kinds import KINDS
from glowplug.fusion.nodes import erase_unused, example_value, module_path
from glowplug.fusion.op import fused_key
from glowplug.fusion.report import Match
from glowplug.fusion.safety import fusable_residual_terms, why_unsafe
from glowplug.fusion.sites import LinearCall, Site, find_site
from glowplug.jit.runtime import runtime_for
from glowplug.selection import select_on


def rewrite(graph: Graph, kinds: Collection[str]) -> list[tuple[Hashable, Match]]:
    """Fuse in place, and return each match with a key for its place in the model.

    The key is the same when that place is compiled again, as for another token count.
    """
    matches: list[tuple[Hashable, Match]] = []
    handled: set[Node] = set()
    linear_nodes = [node for node in graph.nodes if LinearCall.from_node(node) is not None]
    for node in linear_nodes:
        if node in handled:
            continue
        site = find_site(node, kinds)
        if site is None:
            continue
        handled.update(linear.node for linear in site.linears)
        layer_key, source_lines = node.args[2], node.meta.get("stack_trace")
        match = _try_to_fuse(graph, site)
        place = (site.kind, match.layers, layer_key, source_lines)
        matches.append((place, match))
    return matches


def _try_to_fuse(graph: Graph, site: Site) -> Match:
    """Fuse one site, or leave it as it is and give the reason in the match."""
    kind = KINDS[site.kind]
    match = Match(site.kind, layers=tuple(module_path(linear.node) for linear in site.linears))
    runtime = runtime_for(example_value(site.result).device)
    try:
        selections = [select_on(linear.spec, runtime, linear.backend) for linear in site.linears]
    except NoBackendError as error:
        return replace(match, reason=str(error))
    match = replace(
        match,
        backends=tuple(selection.backend for selection in selections),
        _uses_fallback=any(selection.plan.is_fallback for selection in selections),
    )

    for linear, selection in zip(site.linears, selections, strict=True):
        reason = kind.why_not(linear.spec, selection.plan)
        if reason is not None:
            return replace(match, reason=reason)
    reason = why_unsafe(site)
    if reason is not None:
        return replace(match, reason=reason)

    residual_terms = fusable_residual_terms(site) if kind.takes_residual else None
    _insert_fused_op(graph, site, residual_terms)
    return replace(match, residual=residual_terms is not None)


def _insert_fused_op(graph: Graph, site: Site, residual_terms: list[Node] | None) -> None:
    inputs = dict(site.producer.inputs)
    # The nodes whose values the op returns, in the order of its outputs.
    replaced = [linear.node for linear in site.linears]
    if residual_terms is not None:
        replaced.append(inputs["x"])
        inputs["x"], inputs["residual"] = residual_terms

    buffers = []
    maybe_unused = set(replaced)
    for linear in site.linears:
        buffers += linear.buffers
        maybe_unused |= site.nodes_leading_to(linear.input)
    layer_keys = [linear.key for linear in site.linears]
    key = fused_key(site.kind, list(inputs), site.producer.options, layer_keys)

    first = site.linears[0].node
    with graph.inserting_before(first):
        fused = graph.call_function(
            torch.ops.glowplug.fused_linear.default, (list(inputs.values()), buffers, key)
        )
        fused.meta = first.meta | {"example_value": [example_value(node) for node in replaced]}
        for index, old in enumerate(replaced):
            new = graph.call_function(operator.getitem, (fused, index))
            new.meta = dict(old.meta)
            # An earlier user of the sum is part of the producer, or reads only its shape.
            later_users = [user for user in old.users if user > new]
            for user in later_users:
                user.replace_input_with(old, new)

    erase_unused(maybe_unused)
