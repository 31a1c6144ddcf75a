"""b12x's kernels for SM120 and SM121. Importing this does not import b12x."""

import functools
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name

from glowplug.backends.b12x.cache import B12xStore
from glowplug.backends.b12x.hooks import compile_hooks
from glowplug.backends.b12x.library import (
    State,
    get_b12x_blockscaled,
    get_b12x_dense_mla,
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
from glowplug.backends.compiled import CompiledBackend
from glowplug.jit.hooks import CompileHook
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.spec import is_batch_invariant
from glowplug.target import Target

__all__ = [
    "get_b12x_blockscaled",
    "get_b12x_dense_mla",
    "get_b12x_fused_moe",
    "get_b12x_intrinsics",
    "get_b12x_mxfp8_linear",
    "get_b12x_paged_attention",
    "get_b12x_tensor_fp8_linear",
    "has_b12x",
    "plan",
    "probe",
]


# The plan class of each op, by the op's name. Their modules import Triton, so each waits for use.
PLANS = {
    "gemm": "glowplug.backends.b12x.gemm:B12xGemm",
    "attention": "glowplug.backends.b12x.attention:B12xAttention",
    "moe": "glowplug.backends.b12x.moe:B12xMoe",
    "latent_attention": "glowplug.backends.b12x.latent_attention:B12xLatentAttention",
}


class B12xBackend(CompiledBackend):
    store_type = B12xStore

    def plan(self, spec: Spec, runtime: Runtime | None) -> Plan:
        return plan(spec, runtime)

    def depends_on_sm_count(self, target: Target) -> bool:
        return probe(target).state is State.USABLE

    def compile_hooks(self) -> list[CompileHook]:
        return compile_hooks()

    def cross_compile_notes(self, unit_names: Sequence[str], target: Target) -> Iterator[str]:
        ours = [name for name in unit_names if name.startswith("b12x ")]
        if ours:
            yield (
                f"b12x's binaries fit only cards with {target.sm_count} SMs. "
                "Give --target the card's name."
            )
        if any(not name.startswith("b12x gemm") for name in ours):
            yield (
                "b12x's few Triton kernels are in Triton's own cache: "
                "another machine compiles them."
            )


def plan(spec: Spec, runtime: Runtime | None) -> Plan:
    """Return b12x's plan for a spec on a runtime. Layers get theirs through `glowplug.select`.

    Raises:
        Refusal: if b12x is not usable on that GPU, or has no kernel for the spec. If both hold,
            the message says both, so that nobody installs b12x in vain.
    """
    if is_batch_invariant(spec):
        raise Refusal(
            "b12x is not batch invariant: it chooses its kernels and splits for each bucket of "
            "token counts"
        )
    if spec.op not in PLANS:
        raise Refusal(f"b12x has no kernel for the op {spec.op}")
    # The interpreter has a target too, but runs on the CPU.
    gpu = None if runtime is None or runtime.device.type == "cpu" else runtime.target
    found = probe(gpu)
    if found.state is State.UNSUPPORTED_GPU:
        raise Refusal(found.reason)
    try:
        check_limits(spec)
    except Refusal as limit:
        raise Refusal(f"{found.reason}, and {limit}" if found.reason else str(limit)) from None
    if found.reason:
        raise Refusal(f"{found.reason}; it would take this layer")
    return adapter(spec, runtime)


@functools.cache
def adapter(spec: Spec, runtime: Runtime) -> Plan:
    """Return the one plan of a spec on a runtime. It remembers which buckets are warm."""
    plan_class = resolve_name(PLANS[spec.op])
    return plan_class(spec, runtime)
