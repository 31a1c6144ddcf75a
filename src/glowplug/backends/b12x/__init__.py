"""b12x's kernels for SM120 and SM121. Importing this does not import b12x."""

import importlib
from functools import cache

from glowplug.backends.b12x.library import (
    State,
    get_b12x_blockscaled,
    get_b12x_fused_moe,
    get_b12x_intrinsics,
    get_b12x_mxfp8_linear,
    get_b12x_paged_attention,
    get_b12x_tensor_fp8_linear,
    has_b12x,
    probe,
)
from glowplug.backends.b12x.limits import check_limits
from glowplug.backends.base import Plan, Refusal
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec

__all__ = [
    "get_b12x_blockscaled",
    "get_b12x_fused_moe",
    "get_b12x_intrinsics",
    "get_b12x_mxfp8_linear",
    "get_b12x_paged_attention",
    "get_b12x_tensor_fp8_linear",
    "has_b12x",
    "plan",
    "probe",
]


def plan(spec: Spec, runtime: Runtime | None) -> Plan:
    found = probe(None if runtime is None or runtime.device.type == "cpu" else runtime.target)
    if found.state is State.UNSUPPORTED_GPU:
        raise Refusal(found.reason)
    try:
        check_limits(spec)
    except Refusal as limit:
        raise Refusal(f"{found.reason}, and {limit}" if found.reason else str(limit)) from None
    if found.reason:
        raise Refusal(f"{found.reason}; it would take this layer")
    return adapter(spec, runtime)


@cache
def adapter(spec: Spec, runtime: Runtime) -> Plan:
    """A plan remembers which buckets are warm, so there is only ever one."""
    module = importlib.import_module(f"{__name__}.{spec.op}")
    return getattr(module, f"B12x{spec.op.capitalize()}")(spec, runtime)
