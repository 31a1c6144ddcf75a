"""`async_tp`: run the products on both sides of a sum in chunks, which overlap its collectives.

The readers are in the op already. Here it takes over the product that computes the rank's term.
"""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from glowplug.errors import NoBackendError
from glowplug.fusion.nodes import (
    erase_unused,
    example_value,
    row_preserving_input,
    same_shape,
)
from glowplug.fusion.op import parse_fused_key
from glowplug.fusion.report import Match
from glowplug.fusion.safety import why_not_movable, why_written
from glowplug.fusion.sites import LinearCall
from glowplug.fusion.split.products import product_for
from glowplug.fusion.split.sites import MAX_QUERY_LEN, RESIDUAL, TERM_INPUTS, SumSite, placed
from glowplug.fusion.split.sums import value_users, with_row_views
from glowplug.jit.runtime import runtime_for
from glowplug.layers.custom_ops import parse_key
from glowplug.selection import select_on

_KIND = "async_tp"


@dataclass(frozen=True)
class _ProductCall:
    """A node that computes a term, as the op takes it.

    Attributes:
        result: The node itself, or its one output.
        description: A value for `SumCall.product`.
    """

    node: Node
    result: Node
    description: tuple[str, ...]
    tensors: list[Node]
    max_query_len: Any = 0

    @property
    def layer_key(self) -> str:
        product = product_for(self.description)
        assert product is not None
        return product.layer_key


def fuse_async_tp(sites: list[SumSite]) -> list[tuple[Hashable, Match]]:
    """Change the calls in place, and return each match with a key for its place in the model."""
    return [placed(site.node, _try_to_fuse(site)) for site in sites if site.call.reduce_scatters]


def _try_to_fuse(site: SumSite) -> Match:
    summing_layer, *readers = site.match.layers
    keys = list(site.call.readers)
    if not site.call.splits_tokens:
        # What is gathered is the sum, and the norm comes between it and the readers.
        readers, keys = [], []
    product = _find_product(site)
    if isinstance(product, str) and not readers:
        reason = f"{product}, and no Linear is alone in reading what is gathered"
        return Match(_KIND, layers=(summing_layer,), reason=reason)

    match = Match(_KIND, layers=tuple(readers), residual=site.match.residual)
    if not isinstance(product, str):
        match = replace(match, layers=(summing_layer, *readers))
        keys.insert(0, product.layer_key)
    runtime = runtime_for(example_value(site.total).device)
    try:
        layers = [parse_key(key) for key in keys]
        selections = [select_on(spec, runtime, backend) for spec, backend, _ in layers]
    except NoBackendError as error:
        return replace(match, residual=False, reason=str(error))

    site.change(overlaps=True)
    if not isinstance(product, str):
        _take_over(site, product)
    return replace(
        match,
        backends=tuple(selection.backend for selection in selections),
        _uses_fallback=any(selection.plan.is_fallback for selection in selections),
    )


def _find_product(site: SumSite) -> _ProductCall | str:
    """Return the call that the op can take over, or why there is none."""
    arguments: Any = site.node.args
    (term,) = arguments[TERM_INPUTS]
    result = term
    while (source := row_preserving_input(result)) is not None:
        result = source
    if result.target is torch.ops.glowplug.moe.default:
        return "an MoE would read its experts' weights again for each chunk"
    product = _read_call(result)
    if product is None:
        return f"the term comes from {result.name}, which is not one Linear"

    for user in value_users(with_row_views(result)):
        if user is not site.node:
            return why_written(user)
    residual = arguments[RESIDUAL]
    if residual in with_row_views(result):
        return "the term is the residual too"
    if residual is None and not same_shape(example_value(term).shape, example_value(result).shape):
        return "the term is reshaped before it is summed"
    return why_not_movable(product.node, site.node) or product


def _read_call(result: Node) -> _ProductCall | None:
    linear = LinearCall.from_node(result)
    if linear is not None:
        return _ProductCall(result, result, ("linear", linear.key), [linear.input, *linear.buffers])

    arguments: Any = result.args
    if result.target is torch.ops.glowplug.attention_linear.default:
        *inputs, max_query_len, buffers, attention_key, weights, layer_key = arguments
        _, _, buffer_names = parse_key(attention_key)
        tensors = [*inputs, *buffers[: len(buffer_names)], *weights]
        description = "attention_linear", attention_key, layer_key
        return _ProductCall(result, result, description, tensors, max_query_len)

    node = arguments[0] if result.target is operator.getitem else None
    if node is not None and node.target is torch.ops.glowplug.fused_linear.default:
        inputs, buffers, key = node.args
        call = parse_fused_key(key)
        if len(call.layers) == 1 and "residual" not in call.input_names:
            return _ProductCall(node, result, ("fused_linear", key), [*inputs, *buffers])
    return None


def _take_over(site: SumSite, product: _ProductCall) -> None:
    site.node.update_arg(TERM_INPUTS, product.tensors)
    site.node.update_arg(MAX_QUERY_LEN, product.max_query_len)
    site.change(product=product.description)
    erase_unused(with_row_views(product.result)[1:])

    if product.result.users:
        # They read only its shape, for which the product must not run again.
        graph = site.node.graph
        spec, _, _ = parse_key(product.layer_key)
        with graph.inserting_before(product.node):
            rows: Any = Proxy(product.tensors[0], GraphAppendingTracer(graph))
            stand_in = rows.new_empty((rows.numel() // spec.k, spec.n)).node
        stand_in.meta = dict(product.result.meta)
        product.result.replace_all_uses_with(stand_in)
    erase_unused({product.node, product.result})
