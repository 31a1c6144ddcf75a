"""The custom op that replaces a call of `PagedAttention` and the `Linear` that takes its result.

Whether keys are split, and whether the result is quantized, depend on the batch. One op keeps both
choices out of the graph.
"""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.checks import check_count
from glowplug.backends.base import Plan, Refusal
from glowplug.fusion.op import INPUT_SCALE, reads_operands
from glowplug.jit.guard import record_late_call, this_thread
from glowplug.layers.calls import run_plan
from glowplug.layers.custom_ops import forbid_backward, parse_key, resolve_key
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers

if TYPE_CHECKING:
    from glowplug.backends.triton.activations import Activations
    from glowplug.backends.triton.splits import MergeQuantize, Splits


class Heads(NamedTuple):
    """All that the kernel's binary takes from an attention layer, apart from the dtype."""

    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim


def heads_of(spec: AttentionSpec) -> Heads:
    return Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim)


def leaves_splits(plan: Plan) -> bool:
    """Whether an attention plan can leave the merge of its splits to another kernel."""
    return hasattr(plan, "run_unmerged")


def merge_launcher(heads: Heads, linear: Any, tokens: int) -> "MergeQuantize | None":
    """Return what makes the operand of the plan `linear`, or None if a plain merge serves better.

    Warmup asks here too, so it builds the binaries that calls launch.
    """
    activations = linear.activations_at(tokens)
    if activations.quantizer is None:
        return None
    launcher = _launcher_or_refusal(heads, linear, activations)
    if isinstance(launcher, str) or tokens > launcher.most_tokens:
        return None
    return launcher


def why_no_merge_launcher(heads: Heads, linear: Any) -> str | None:
    """Return why the kernel cannot quantize for the plan `linear`, or None."""
    for route in linear.routes:
        launcher = _launcher_or_refusal(heads, linear, linear.activations_at(route.min_tokens))
        if isinstance(launcher, str):
            return launcher
    return None


@cache
def _launcher_or_refusal(
    heads: Heads, linear: Plan, activations: "Activations"
) -> "MergeQuantize | str":
    from glowplug.backends.triton.splits import MergeQuantize

    attention = AttentionSpec(*heads, dtype=linear.spec.dtype)
    try:
        return MergeQuantize(attention, linear.spec, activations)
    except Refusal as refusal:
        return str(refusal)


def run_attention_linear(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    attention_buffers: list[Tensor],
    attention_key: str,
    linear_buffers: list[Tensor],
    linear_key: str,
) -> Tensor:
    """Take the arguments of `glowplug::attention` and a layer, and return `[tokens, n]`."""
    tokens = len(q)
    check_count("max_query_len", max_query_len, minimum=min(tokens, 1))
    if tokens == 0:
        return _empty_output(q, linear_key)
    attention: Any
    attention, buffers = resolve_key(attention_key, q.device, attention_buffers)
    linear, weights = resolve_key(linear_key, q.device, linear_buffers)
    inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len
    merge = None
    if leaves_splits(attention) and reads_operands(linear):
        merge = merge_launcher(heads_of(attention.spec), linear, tokens)

    if page_table.numel() == 0 or len(k_cache) == 0:
        out = q.new_zeros(q.shape)
    elif merge is None:
        out = run_plan(attention, buffers, *inputs)
    else:
        out, pending = _run_unmerged(attention, buffers, inputs)
        if pending is not None:
            rows = out.flatten(1)
            (operand,) = merge.run(rows, pending, [weights[INPUT_SCALE]] if merge.static else [])
            return run_plan(linear, weights, rows, operand).contiguous()
    # Nothing is left to merge, so the layer's own quantizer takes the one launch.
    return run_plan(linear, weights, out.flatten(1)).contiguous()


attention_linear = torch.library.custom_op(
    "glowplug::attention_linear", run_attention_linear, mutates_args=()
)


def _run_unmerged(
    plan: Any, buffers: Buffers, inputs: tuple[Any, ...]
) -> "tuple[Tensor, Splits | None]":
    """As `run_plan`, it tells `freeze` the sizes of a call that compiles late."""
    earlier_misses = this_thread.misses
    try:
        return plan.run_unmerged(buffers, *inputs)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, plan.spec.limits_of_call(*inputs))


def _empty_output(q: Tensor, *others: Any) -> Tensor:
    spec, _, _ = parse_key(others[-1])
    return q.new_empty((q.shape[0], spec.n))


attention_linear.register_fake(_empty_output)
forbid_backward(attention_linear)
