"""Calls of `PagedAttention` in which tokens also see later ones, as those of an image do."""

from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import check_count, check_tensor
from glowplug.layers.calls import has_no_keys, run_plan
from glowplug.layers.custom_ops import forbid_backward, resolve_key
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers


def check_lookahead(
    spec: AttentionSpec, lookahead: Tensor, num_tokens: int, device: torch.device
) -> None:
    """Raise `TypeError` or `ValueError` unless a layer with this spec can take `lookahead`."""
    if not spec.bidirectional:
        raise ValueError("a lookahead needs a PagedAttention that was made with bidirectional=True")
    check_tensor("lookahead", lookahead, (num_tokens,), (torch.int32,), device)


def check_takes_lookahead(plan: Any) -> None:
    """Raise `ValueError` for the plan of a back end that knows only causal attention."""
    if not getattr(plan, "takes_lookahead", False):
        raise ValueError(
            f"a lookahead needs a plan with takes_lookahead; {type(plan).__name__} has none. "
            'Give the layer another back end, such as backend=["triton", "torch"]'
        )


def attend_with_lookahead(plan: Any, buffers: Buffers, *inputs: Any) -> Tensor:
    """Run a plan on the inputs of `AttentionPlan.run`, followed by the lookahead."""
    q, k_cache, _v_cache, page_table, *_others, max_query_len, _lookahead = inputs
    check_count("max_query_len", max_query_len, minimum=min(len(q), 1))
    check_takes_lookahead(plan)
    if has_no_keys(q, k_cache, page_table):
        return q.new_zeros(q.shape)
    return run_plan(plan, buffers, *inputs)


@torch.library.custom_op("glowplug::attention_with_lookahead", mutates_args=())
def attention_with_lookahead(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    max_query_len: int,
    lookahead: Tensor,
    buffers: list[Tensor],
    key: str,
) -> Tensor:
    plan, named_buffers = resolve_key(key, q.device, buffers)
    inputs = q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len, lookahead
    return attend_with_lookahead(plan, named_buffers, *inputs)


attention_with_lookahead.register_fake(lambda q, *others: q.new_empty(q.shape))
forbid_backward(attention_with_lookahead)
