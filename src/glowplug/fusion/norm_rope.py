"""`norm_rope`: make one op of the q/k norms, RoPE and `PagedAttention.write`.

The op runs where the write did, and gives its q to the next call of the same layer.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from glowplug.backends.base import Plan, Refusal
from glowplug.errors import NoBackendError
from glowplug.fusion.nodes import (
    dtype_of,
    erase_unused,
    example_value,
    module_path,
    nodes_between,
    outside_users,
    same_shape,
)
from glowplug.fusion.norm_rope_op import (
    NormOptions,
    rope_launcher,
    rope_options,
    writes_with_triton,
)
from glowplug.fusion.report import Match
from glowplug.fusion.rope_patterns import (
    HeadNorm,
    Layout,
    Rope,
    keeps_heads,
    match_head_norm,
    match_layout,
    match_rope,
    resembles_rope,
    same_value,
    skip_transposes,
)
from glowplug.fusion.safety import why_not_movable, why_written
from glowplug.fusion.sites import AttentionCall
from glowplug.jit.runtime import runtime_for
from glowplug.layers.custom_ops import with_failing_backward
from glowplug.selection import select_on


class _Unfusable(Exception):
    """Its message is the reason for the report."""


@dataclass(frozen=True)
class _Heads:
    """How a graph computes q or k.

    Attributes:
        result: `[tokens, heads, head_dim]`, as the layer takes it.
        layout: The way from RoPE's result to there.
        x: The input of the norm, or of RoPE if there is no norm.
        order: The permutation of `x` that puts heads and their values last.
    """

    result: Node
    layout: Layout
    rope: Rope
    norm: HeadNorm | None
    x: Node
    order: tuple[int, ...]

    @property
    def inputs(self) -> list[Node]:
        """Its tensors, other than those that q and k share."""
        return [self.x] if self.norm is None else [self.x, self.norm.weight]

    @property
    def norm_options(self) -> NormOptions:
        return None if self.norm is None else (self.norm.kind, self.norm.eps)

    @property
    def token_shape(self) -> list[Any]:
        shape = example_value(self.rope.x).shape
        return [shape[axis] for axis in self.layout.order[:-2]]


def fuse_norm_rope(
    graph: Graph, rotary_dims: Mapping[int, Collection[int]]
) -> list[tuple[Hashable, Match]]:
    """Fuse in place, and return each match with a key for its place in the model.

    rotary_dims: for each head size, the widths of RoPE that warmup builds the kernel for.
    """
    matches = []
    for write in [node for node in graph.nodes if _is_write(node)]:
        attention = _attention_after(write)
        k: Any = write.args[0]
        if attention is not None and resembles_rope(match_layout(k).source):
            match = _try_to_fuse(write, attention, rotary_dims.get(attention.spec.head_dim, ()))
            matches.append((attention.place_of(match), match))
    return matches


def _is_write(node: Node) -> bool:
    return node.target is torch.ops.glowplug.write_kv.default and not node.kwargs


def _attention_after(write: Node) -> AttentionCall | None:
    """Return the call of an equal layer that comes before any other write."""
    node = write.next
    while node.op != "output" and not _is_write(node):
        call = AttentionCall.from_node(node)
        if call is not None and call.key == write.args[-1]:
            return call
        node = node.next
    return None


def _try_to_fuse(write: Node, attention: AttentionCall, rotary_dims: Collection[int]) -> Match:
    match = Match("norm_rope", layers=(module_path(attention.node),))
    spec = attention.spec
    k_node: Any = write.args[0]
    try:
        selection = select_on(spec, runtime_for(example_value(k_node).device), attention.backend)
        plan = selection.plan
        match = replace(match, backends=(selection.backend,), _uses_fallback=plan.is_fallback)
        k = _read_heads("k", k_node, write, spec.dtype)
        q = _read_heads("q", attention.q, attention.node, spec.dtype)
        _check_same_rotation(q, k)
        _check_order(q, k, write)
        _check_plan(plan, k.rope.rotary_dim, rotary_dims)
    except (NoBackendError, Refusal, _Unfusable) as error:
        return replace(match, reason=str(error))

    _insert_fused_op(q, k, write, attention)
    head_norms = tuple(name for name, heads in (("q", q), ("k", k)) if heads.norm is not None)
    return replace(match, head_norms=head_norms)


def _read_heads(name: str, result: Node, reader: Node, dtype: torch.dtype) -> _Heads:
    """Match what computes `result`, which only `reader` may need."""
    layout = match_layout(result)
    rope = match_rope(layout.source)
    if rope is None:
        raise _Unfusable(f"{name} comes from {layout.source.name}, which is no known form of RoPE")
    if not keeps_heads(layout, result):
        raise _Unfusable(f"the rows of {name} that RoPE rotates are not the layer's heads")
    steps = nodes_between([rope.x], result)
    for node in (rope.x, rope.cos, rope.sin, *sorted(steps)):
        if dtype_of(node) not in (dtype, None):
            raise _Unfusable(f"RoPE computes in {dtype_of(node)}, and the kernel in {dtype}")
    # Counted from the end, as in broadcasting.
    head_axis = layout.order[-2] - len(layout.order)
    for table in (rope.cos, rope.sin):
        shape = example_value(table).shape
        if len(shape) >= -head_axis and not same_shape([shape[head_axis]], [1]):
            raise _Unfusable("its heads have angles of their own, and the kernel's share a token's")
    other_user = _other_user(steps, reader)
    if other_user is not None:
        raise _Unfusable(why_written(other_user))

    # A norm that cannot join stays in the graph, and RoPE reads its result.
    normalized, order = skip_transposes(rope.x)
    norm = match_head_norm(normalized, dtype)
    if norm is None or _other_user(nodes_between([norm.x], result), reader) is not None:
        return _Heads(result, layout, rope, None, rope.x, layout.order)
    return _Heads(result, layout, rope, norm, norm.x, tuple(order[axis] for axis in layout.order))


def _other_user(steps: Collection[Node], reader: Node) -> Node | None:
    """Return a node that needs one of `steps`, other than for the first argument of `reader`."""
    for user in outside_users(steps):
        other_arguments = [each for each in user.args[1:] if isinstance(each, Node)]
        if user is not reader or any(each in steps for each in other_arguments):
            return user
    return None


def _check_same_rotation(q: _Heads, k: _Heads) -> None:
    if not (
        q.rope.rotary_dim == k.rope.rotary_dim
        and same_value((q.rope.cos, q.rope.sin), (k.rope.cos, k.rope.sin))
        and q.layout.order == k.layout.order
        and same_shape(q.token_shape, k.token_shape)
        and q.layout.token_indices is k.layout.token_indices
    ):
        raise _Unfusable("q and k are not known to have the same tokens and the same angles")


def _check_order(q: _Heads, k: _Heads, write: Node) -> None:
    """Raise unless all the work can move to the place of the write."""
    if any(node > write for node in q.inputs):
        raise _Unfusable("q is not ready when the cache is written")
    arguments: Any = write.args
    _, _, k_cache, v_cache, *_ = arguments
    for node in (*q.inputs, *k.inputs, k.rope.cos, k.rope.sin):
        for cache in (k_cache, v_cache):
            if example_value(node).untyped_storage() is example_value(cache).untyped_storage():
                raise _Unfusable(f"{node.name} shares memory with the cache")

    # Tables that are equal only by their steps stay equal only if nothing changes between those.
    steps = _steps(q) | _steps(k)
    for table in ("cos", "sin"):
        steps |= _unshared_steps(getattr(q.rope, table), getattr(k.rope, table))
    reason = why_not_movable(min(steps), write)
    if reason is None and q.result > write:
        reason = why_not_movable(write.next, q.result)
    if reason is not None:
        raise _Unfusable(reason)


def _steps(heads: _Heads) -> set[Node]:
    return nodes_between(heads.inputs, heads.result)


def _unshared_steps(first: Node, second: Node) -> set[Node]:
    """Return the nodes that lead to only one of two nodes for which `same_value` holds."""
    if first is second:
        return set()
    steps = {first, second}
    for pair in zip(first.all_input_nodes, second.all_input_nodes, strict=False):
        steps |= _unshared_steps(*pair)
    return steps


def _check_plan(plan: Plan, rotary_dim: int, warmed_dims: Collection[int]) -> None:
    if plan.is_fallback:
        # PyTorch's operations have none of the kernel's limits, and need no warmup.
        return
    if not writes_with_triton(plan):
        raise _Unfusable(f"the back end of {plan.spec} writes the cache in its own way")
    rope_launcher(plan, rotary_dim)
    if rotary_dim not in warmed_dims:
        raise _Unfusable(
            f"warmup does not build the kernel that rotates {rotary_dim} of a head's "
            f"{plan.spec.head_dim} values; give Fusion rotary_dim={rotary_dim}"
        )


def _insert_fused_op(q: _Heads, k: _Heads, write: Node, attention: AttentionCall) -> None:
    graph = write.graph
    replaced = _steps(q) | _steps(k)
    needing_gradients = [node for node in q.inputs if example_value(node).requires_grad]
    needing_gradients += [
        table for table in (k.rope.cos, k.rope.sin) if example_value(table).requires_grad
    ]

    with graph.inserting_before(write):
        builder = _ArgumentBuilder(graph, k.layout.token_indices)
        arguments = (
            builder.heads(q),
            builder.heads(k),
            builder.weight(q),
            builder.weight(k),
            builder.table(k.rope.cos, k),
            builder.table(k.rope.sin, k),
            rope_options(k.rope.rotary_dim, q.norm_options, k.norm_options),
            *write.args[1:],
        )
        fused = graph.call_function(torch.ops.glowplug.norm_rope.default, arguments)
        fused.meta = write.meta | {"example_value": example_value(q.result)}
        if example_value(q.result).requires_grad:
            fused = graph.call_function(with_failing_backward, (fused, *needing_gradients))
            fused.meta = dict(q.result.meta)
    attention.node.update_arg(0, fused)
    graph.erase_node(write)
    erase_unused(replaced)


class _ArgumentBuilder:
    """Adds the nodes that bring a graph's tensors into the shapes that the op takes.

    For the usual layouts these are views, which cost no launch.
    """

    def __init__(self, graph: Graph, token_indices: Node | None) -> None:
        self._tracer = GraphAppendingTracer(graph)
        self._token_indices = token_indices

    def heads(self, heads: _Heads) -> Node:
        return self._tokens(self._tensor(heads.x).permute(heads.order).flatten(0, -3))

    def weight(self, heads: _Heads) -> Node | None:
        return None if heads.norm is None else self._tensor(heads.norm.weight).node

    def table(self, table: Node, heads: _Heads) -> Node:
        """Return `[tokens, width]` for a table that broadcasts with RoPE's input."""
        order = heads.layout.order
        angles = self._tensor(table)
        for _ in range(len(order) - example_value(table).ndim):
            angles = angles.unsqueeze(0)
        x = self._tensor(heads.x)
        token_shape = [x.size(axis) for axis in heads.order[:-2]]
        angles = angles.permute(order).select(-2, 0).expand(*token_shape, -1)
        return self._tokens(angles.flatten(0, -2))

    def _tensor(self, node: Node) -> Any:
        tensor: Any = Proxy(node, self._tracer)
        return tensor.detach() if example_value(node).requires_grad else tensor

    def _tokens(self, rows: Any) -> Node:
        if self._token_indices is not None:
            rows = rows[self._tensor(self._token_indices)]
        return rows.node
