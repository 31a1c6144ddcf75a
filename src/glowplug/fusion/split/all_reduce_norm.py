"""`all_reduce_norm`: make one op of a sum over ranks, the residual addition and the norm."""

from collections.abc import Hashable
from dataclasses import replace

from torch.fx import Graph

from glowplug.errors import NoBackendError
from glowplug.fusion.nodes import example_value, module_path
from glowplug.fusion.report import Match
from glowplug.fusion.split.leading import LeadingLayer
from glowplug.fusion.split.rows import launcher_for
from glowplug.fusion.split.sites import SumSite, insert_op, placed, why_unsafe
from glowplug.fusion.split.sums import Sum, find_sum, is_all_reduce, value_users, with_row_views
from glowplug.jit.runtime import runtime_for
from glowplug.layers.custom_ops import parse_key
from glowplug.selection import select_on

_KIND = "all_reduce_norm"


def fuse_all_reduce_norm(
    graph: Graph, leading: LeadingLayer | None
) -> tuple[list[tuple[Hashable, Match]], list[SumSite]]:
    """Fuse in place. Return each match with a key for its place, and the calls of the op."""
    matches, sites = [], []
    for node in [node for node in graph.nodes if is_all_reduce(node)]:
        found = find_sum(node)
        total = example_value(found.total)
        leading_layer = None if leading is None else leading.key_for(total)
        match = _describe(found, leading_layer)
        matches.append(placed(node, match))
        if match.reason is None:
            sites.append(SumSite(insert_op(found, leading_layer), match))
    return matches, sites


def _describe(found: Sum, leading_layer: str | None) -> Match:
    """Return the match, with a reason if the sum is to be left as it is."""
    match = Match(_KIND, layers=(module_path(found.node),))
    norm = found.norm
    if norm is None:
        return replace(match, reason=_why_no_norm(found))
    if norm.layer_keys:
        match = replace(match, layers=(*match.layers, *map(module_path, norm.results)))

    total = example_value(found.total)
    runtime = runtime_for(total.device)
    try:
        layers = [parse_key(key) for key in norm.layer_keys]
        selections = [select_on(spec, runtime, backend) for spec, backend, _ in layers]
        launcher = launcher_for(leading_layer, total.device, int(total.shape[-1]))
    except NoBackendError as error:
        return replace(match, reason=str(error))
    if norm.quantizes:
        uses_fallback = any(selection.plan.is_fallback for selection in selections)
    else:
        uses_fallback = launcher is None
    reason = launcher if isinstance(launcher, str) else why_unsafe(found)
    return replace(
        match,
        backends=tuple(selection.backend for selection in selections),
        residual=reason is None and found.residual is not None,
        reason=reason,
        _uses_fallback=uses_fallback,
    )


def _why_no_norm(found: Sum) -> str:
    users = value_users(with_row_views(found.node))
    if len(users) > 1:
        first, second, *_ = users
        return f"both {first.name} and {second.name} need the sum before any residual is added"
    return "no RMS norm in this graph reads the sum"
