"""Put the fused op in the place of each match that it is safe and useful to replace."""

import operator
import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from glowplug.errors import NoBackendError
from glowplug.fusion.kinds import KINDS
from glowplug.fusion.nodes import (
    call,
    cast_input,
    example,
    is_pure,
    is_tensor,
    reads_only_metadata,
    rows_input,
    same_shape,
)
from glowplug.fusion.op import PER_COLUMN, fused_key
from glowplug.fusion.patterns import Producer
from glowplug.fusion.report import Match
from glowplug.jit.runtime import runtime_for
from glowplug.layers.custom_ops import parse_key
from glowplug.selection import select_on


@dataclass(frozen=True)
class _Site:
    """`result` is the producer's last node. `linears` take its rows, and `others` use it too."""

    kind: str
    producer: Producer
    result: Node
    linears: list[Node]
    others: list[Node]


def rewrite(graph: Graph, kinds: Collection[str]) -> list[tuple[Hashable, Match]]:
    """Fuse in place. Return each match, with a name for its place that a recompile repeats."""
    found: list[tuple[Hashable, Match]] = []
    seen: set[Node] = set()
    for linear in [node for node in graph.nodes if _is_linear(node)]:
        if linear not in seen and (site := _find(linear, kinds)):
            seen.update(site.linears)
            paths = tuple(map(_path, site.linears))
            place = site.kind, paths, linear.args[2], linear.meta.get("stack_trace")
            found.append((place, _fuse(graph, site, Match(site.kind, paths))))
    return found


def _is_linear(node: Node) -> bool:
    return node.target is torch.ops.glowplug.linear.default and len(node.args) == 3


def _path(linear: Node) -> str:
    modules = list(linear.meta.get("nn_module_stack", {}).values())
    source = modules[-1][0] if modules else linear.name
    names = re.findall(r"\w+", re.sub(r"^[LG]\b|\._modules\b", "", source))
    return ".".join(names[1:] if names[0] == "self" and names[1:] else names)


def _handed_on(node: Node, dtype: torch.dtype) -> Node | None:
    """Return the input of a node that, on the way to a layer of `dtype`, only passes rows on."""
    source = rows_input(node) or cast_input(node)
    allowed = dtype, torch.float32
    return source if source and {example(source).dtype, example(node).dtype} <= {*allowed} else None


def _find(linear: Node, kinds: Collection[str]) -> _Site | None:
    result: Any = linear.args[0]
    dtype = example(result).dtype
    while source := _handed_on(result, dtype):
        result = source
    for kind in kinds:
        if producer := KINDS[kind].match(result, dtype):
            uses = sorted(set(_uses(result, dtype)))
            linears = [use for use in uses if _is_linear(use) and _spec(use).dtype == dtype]
            return _Site(kind, producer, result, linears, [u for u in uses if u not in linears])
    return None


def _uses(node: Node, dtype: torch.dtype) -> Iterator[Node]:
    """Yield the nodes that need the values of `node`."""
    for user in node.users:
        if _handed_on(user, dtype) is node:
            yield from _uses(user, dtype)
        elif not reads_only_metadata(user, node):
            yield user


def _layer(linear: Node) -> tuple[Any, str, list[str]]:
    """Return the layer's spec, back end and buffer names."""
    return parse_key(str(linear.args[2]))


def _spec(linear: Node) -> Any:
    return _layer(linear)[0]


def _buffers(linear: Node) -> list[Node]:
    """The layer's own, without any that a user has added."""
    buffers: Any = linear.args[1]
    return list(buffers)[: len(_layer(linear)[2])]


def _fuse(graph: Graph, site: _Site, match: Match) -> Match:
    runtime = runtime_for(example(site.result).device)
    layers = [_layer(linear) for linear in site.linears]
    try:
        selections = [select_on(spec, runtime, backend) for spec, backend, _ in layers]
    except NoBackendError as error:
        return replace(match, reason=str(error))
    match = replace(match, backends=tuple(selection.backend for selection in selections))
    refusals = (KINDS[site.kind].why_not(s.spec, s.plan) for s in selections)  # type: ignore[arg-type]
    if reason := next(filter(None, refusals), None) or _why_unsafe(site):
        return replace(match, reason=reason)
    total = site.producer.inputs["x"] if KINDS[site.kind].takes_residual else None
    inputs, terms = dict(site.producer.inputs), total and _terms(total, site)
    if terms:
        inputs |= {"x": terms[0], "residual": terms[1]}
    _replace(graph, site, inputs, total if terms else None)
    return replace(match, residual=bool(terms))


def _between(last: Node, inputs: Collection[Node]) -> set[Node]:
    """Return the nodes on the ways from the tensors `inputs` to `last`."""
    nodes, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) not in nodes and node not in inputs and is_tensor(node):
            nodes.add(node)
            waiting += [n for n in node.all_input_nodes if not reads_only_metadata(node, n)]
    return {node for node in nodes if node.op not in ("placeholder", "get_attr")}


def _first_effect(first: Node, last: Node) -> Node | None:
    while first is not last:
        if not is_pure(first):
            return first
        first = first.next
    return None


def _why_unsafe(site: _Site) -> str | None:
    inputs, dtype = site.producer.inputs, _spec(site.linears[0]).dtype
    for name, node in inputs.items():
        if name not in PER_COLUMN and example(node).dtype != dtype:
            return f"its input is {example(node).dtype}, and the layer takes {dtype}"
    if site.others:
        user = "the graph's output" if site.others[0].op == "output" else site.others[0].name
        return f"{user} needs the result too, so it has to be written"
    # The op runs at the first layer: after the producer's place, and before the other layers'.
    if effect := _first_effect(min(_between(site.result, inputs.values())), site.linears[-1]):
        return f"{effect.name} comes in between, and may change a tensor or a mode"
    if any(buffer > site.linears[0] for linear in site.linears for buffer in _buffers(linear)):
        return "a later layer's weights are not ready when the first one runs"
    return None


def _aliases(node: Node) -> Iterator[Node]:
    for user in node.users:
        if cast_input(user) is node and example(user).dtype == example(node).dtype:
            yield user
            yield from _aliases(user)


def _terms(total: Node, site: _Site) -> list[Node] | None:
    """Return the terms of `total`, if it is a sum that the fused op can give in its place."""
    terms, value, first = call(total, "add", "input", "other"), example(total), site.linears[0]
    # No gradient passes through the op, and the sum that it gives is contiguous.
    if not terms or not all(map(is_tensor, terms)) or value.requires_grad:
        return None
    alike = (
        (t.dtype, t.device) == (value.dtype, value.device) and same_shape(t.shape, value.shape)
        for t in map(example, terms)
    )
    inside = _between(first.args[0], site.producer.inputs.values())  # type: ignore[arg-type]
    early = (
        user < first and user not in inside and not reads_only_metadata(user, total)
        for user in total.users
    )
    # A cast that changes nothing returns the sum itself. Its users would be left with the old one.
    aliased = (
        user not in inside and not reads_only_metadata(user, alias)
        for alias in _aliases(total)
        if alias in inside
        for user in alias.users
    )
    fits = all(alike) and value.is_contiguous() and not any(early) and not any(aliased)
    return terms if fits and _first_effect(total, first) is None else None


def _replace(graph: Graph, site: _Site, inputs: dict[str, Node], total: Node | None) -> None:
    keys: list[Any] = [linear.args[2] for linear in site.linears]
    key = fused_key(site.kind, list(inputs), site.producer.options, keys)
    buffers = [buffer for linear in site.linears for buffer in _buffers(linear)]
    replaced = [*site.linears, *([total] if total else [])]
    stale = {*replaced}
    for linear in site.linears:
        stale |= _between(linear.args[0], site.producer.inputs.values())  # type: ignore[arg-type]
    with graph.inserting_before(site.linears[0]):
        arguments = list(inputs.values()), buffers, key
        fused = graph.call_function(torch.ops.glowplug.fused_linear.default, arguments)
        fused.meta = site.linears[0].meta | {"example_value": list(map(example, replaced))}
        for position, old in enumerate(replaced):
            new = graph.call_function(operator.getitem, (fused, position))
            new.meta = dict(old.meta)
            for user in [user for user in old.users if user > new]:
                user.replace_input_with(old, new)
    # What is left gives only shapes, and AOTAutograd drops it.
    for node in sorted(stale, reverse=True):
        if not node.users:
            graph.erase_node(node)
