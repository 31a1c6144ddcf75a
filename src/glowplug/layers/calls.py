"""Call a plan. If the call compiles late, tell `freeze` its spec and its sizes."""

from typing import Any

from torch import Tensor

from glowplug.jit.guard import record_late_call, this_thread
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


def run_plan(plan: Any, buffers: Buffers, *inputs: Any) -> Tensor:
    """Return `plan.run(buffers, *inputs)`. Layers and custom ops run plans only through this."""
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


def write_cache(plan: Any, buffers: Buffers, k: Tensor, *others: Tensor) -> None:
    """Call an attention plan's `write(buffers, k, v, k_cache, v_cache, slots)`."""
    earlier_misses = this_thread.misses
    try:
        plan.write(buffers, k, *others)
    finally:
        if this_thread.misses != earlier_misses:
            record_late_call(plan.spec, Limits(max_tokens=len(k), max_seqs=1, max_seq_len=1))
