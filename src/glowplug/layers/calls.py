"""Call a plan. If the call compiles late, tell `freeze` its spec and its sizes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from glowplug.jit.guard import record_late_call, this_thread
from glowplug.layers.outputs import can_write_directly
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


def run_plan(plan: Any, buffers: Buffers, *inputs: Any) -> Tensor:
    """Return `plan.run(buffers, *inputs)`. Layers and custom ops run plans only from here."""
    earlier_misses = this_thread.misses
    try:
        return plan.run(buffers, *inputs)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, plan.spec.limits_of_call(*inputs))


def run_plan_on(plan: Any, buffers: Buffers, x: Tensor) -> Tensor:
    """`run_plan` for one input. Without `*inputs`, a `Linear` takes less host time."""
    earlier_misses = this_thread.misses
    try:
        return plan.run(buffers, x)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, plan.spec.limits_of_call(x))


def run_plan_into(out: Tensor, plan: Any, buffers: Buffers, *inputs: Any) -> None:
    """Write the result of `run_plan` to `out`, which may have any strides and overlap anything."""
    inputs_to_avoid = inputs[1:] if plan.may_overwrite_first_input else inputs
    if not can_write_directly(out, inputs_to_avoid):
        out.copy_(run_plan(plan, buffers, *inputs).reshape(out.shape))
        return
    earlier_misses = this_thread.misses
    try:
        plan.run_into(out, buffers, *inputs)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, plan.spec.limits_of_call(*inputs))
    # Autograd cannot see a kernel's write, and may have saved `out` for another backward pass.
    increment_version(out)


def run_gemm_into(out: Tensor, plan: Any, buffers: Buffers, x: Tensor) -> None:
    """`run_plan_into` for `x: [..., K]` and `out: [..., N]`, which may be empty."""
    if x.numel() == 0:
        return
    if x.ndim != 2:
        x = x.reshape(-1, plan.spec.k)
        # Any other `out` is filled by a copy, which keeps its shape.
        if out.is_contiguous():
            out = out.view(-1, plan.spec.n)
    run_plan_into(out, plan, buffers, x)


def has_no_keys(q: Tensor, k_cache: Tensor, page_table: Tensor) -> bool:
    """Whether an attention call is too empty for a plan: no query can see any key."""
    return q.shape[0] == 0 or page_table.numel() == 0 or k_cache.shape[0] == 0


def attend_into(out: Tensor, plan: Any, buffers: Buffers, *inputs: Any) -> None:
    """`run_plan_into` for an attention call, which may be empty."""
    q, k_cache, _v_cache, page_table, *_others = inputs
    if has_no_keys(q, k_cache, page_table):
        out.zero_()
    else:
        run_plan_into(out, plan, buffers, *inputs)


def attend_with_lse(
    out: Tensor | None, plan: Any, buffers: Buffers, *inputs: Any
) -> tuple[Tensor, Tensor]:
    """Return attention's result, in `out` if that is given, and its log-sum-exp."""
    if not hasattr(plan, "run_with_lse"):
        raise ValueError(
            f"return_lse=True needs a plan with run_with_lse; {type(plan).__name__} has none. "
            'Give the layer another back end, such as backend=["triton", "torch"]'
        )
    q, k_cache, _v_cache, page_table, _seq_lens, cu_seqlens_q, _max_query_len = inputs
    if has_no_keys(q, k_cache, page_table):
        lse = _lse_without_keys(q, cu_seqlens_q, buffers.get("sinks"))
        return (q.new_zeros(q.shape) if out is None else out.zero_()), lse

    direct_out = out if out is not None and can_write_directly(out, inputs) else None
    earlier_misses = this_thread.misses
    try:
        result, lse = plan.run_with_lse(buffers, *inputs, out=direct_out)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, plan.spec.limits_of_call(*inputs))
    if out is None:
        return result, lse
    if direct_out is None:
        out.copy_(result)
    else:
        increment_version(out)
    return out, lse


def _lse_without_keys(q: Tensor, cu_seqlens_q: Tensor, sinks: Tensor | None) -> Tensor:
    """The tokens of a sequence still see their sinks, and all else is minus infinity."""
    if sinks is None:
        return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    tokens = torch.arange(q.shape[0], device=q.device)
    in_a_sequence = (tokens >= cu_seqlens_q[0]) & (tokens < cu_seqlens_q.max())
    return torch.where(in_a_sequence[:, None], sinks, -torch.inf)


def attend_to_latents(plan: Any, buffers: Buffers, *inputs: Any) -> Tensor:
    """`run_plan` for a call of latent attention, which may be empty."""
    q, cache, page_table, *_others = inputs
    if has_no_keys(q, cache, page_table):
        return q.new_zeros(*q.shape[:2], plan.spec.latent_dim)
    return run_plan(plan, buffers, *inputs)


def write_cache(plan: Any, buffers: Buffers, k: Tensor, *others: Tensor) -> None:
    """Call an attention plan's `write`, whose first tensor has a row for each token."""
    earlier_misses = this_thread.misses
    try:
        plan.write(buffers, k, *others)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, Limits(max_tokens=len(k), max_seqs=1, max_seq_len=1))
