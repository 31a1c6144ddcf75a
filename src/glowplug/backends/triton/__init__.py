"""Our own Triton kernels. Triton itself is imported only once a spec gets past the refusals."""

from collections.abc import Hashable
from pkgutil import resolve_name
from typing import Any

import torch

from glowplug._util.checks import MAX_COUNT, dtype_name
from glowplug.backends import vendor
from glowplug.backends.base import Plan, Refusal
from glowplug.backends.choices import TRITON, VENDOR
from glowplug.backends.compiled import CompiledBackend
from glowplug.backends.mixed import MixedGemm, Share
from glowplug.backends.row_layout import VENDOR_ARCHS
from glowplug.backends.triton.tables import Table, architectures, chosen_tables, load_table
from glowplug.formats import get_format
from glowplug.formats.base import FP8
from glowplug.jit.runtime import Runtime
from glowplug.jit.toolchain import ptxas_release, toolchain
from glowplug.ops import AttentionSpec, GemmSpec, LatentAttentionSpec, Spec
from glowplug.ops.spec import WeightedSpec, is_batch_invariant
from glowplug.target import Target

# The plan class of each op, by the op's name. Their modules import Triton, so each waits for use.
PLANS = {
    "gemm": "glowplug.backends.triton.gemm:TritonGemm",
    "attention": "glowplug.backends.triton.attention:TritonAttention",
    "moe": "glowplug.backends.triton.moe:TritonMoe",
    "latent_attention": "glowplug.backends.triton.latent_attention:TritonLatentAttention",
    "delta_net": "glowplug.backends.triton.delta_net:TritonDeltaNet",
    "torch_ops": "glowplug.backends.triton.invariant.torch_ops:TritonTorchOps",
}
# Those that take their place for a batch-invariant spec. GEMM and MoE only need other variants.
_INVARIANT_PLANS = {"attention": "glowplug.backends.triton.invariant.attention:InvariantAttention"}
# Triton rejects the FP8 E4M3 type on older architectures, even for a plain load.
_FIRST_FP8_ARCH = 89
# The first CUDA release whose ptxas knows an architecture, where Triton may bring an older one.
_FIRST_PTXAS = {103: (12, 9), 110: (13, 0)}


class TritonBackend(CompiledBackend):
    def plan(self, spec: Spec, runtime: Runtime | None) -> Plan:
        own = plan(spec, runtime)
        # cuBLASLt adds in another order than our kernels, and chooses that by the token count.
        if isinstance(spec, GemmSpec) and not spec.batch_invariant:
            return _with_vendor_route(own)
        return own

    def planning_key(self) -> Hashable:
        if vendor.is_turned_off():
            return chosen_tables(), "no vendor route"
        return chosen_tables() or None


def _with_vendor_route(gemm: Any) -> Plan:
    """Hand large token counts to `scaled_mm`, where that has a kernel for the layer."""
    spec = gemm.spec
    if spec.why_16_bit or gemm.runtime.target.arch not in VENDOR_ARCHS.get(spec.format, ()):
        return gemm
    try:
        route = vendor.plan(gemm)
    except Refusal as refusal:
        return MixedGemm(TRITON, {TRITON: gemm}, refusals=[str(refusal)])
    handover = Share(route.first_tokens, MAX_COUNT, VENDOR)
    return MixedGemm(TRITON, {TRITON: gemm, VENDOR: route}, [handover])


def plan(spec: Spec, runtime: Runtime | None, table: Table | None = None) -> Plan:
    """`table` replaces the variant table in force, so that the tuner can try its candidates."""
    if spec.op not in PLANS:
        raise Refusal(f"Triton has no kernel for the op {spec.op}")
    if runtime is None:
        raise Refusal(
            "Triton needs an NVIDIA GPU, or meta tensors inside glowplug.offline(); "
            "this device is neither"
        )
    target, known = runtime.target, architectures()
    if target.arch not in known:
        names = ", ".join(f"SM{arch}" for arch in known)
        raise Refusal(f"Triton's kernels need one of {names}; {target} is SM{target.arch}")
    if spec.dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(f"Triton needs bfloat16 or float16; the dtype is {dtype_name(spec.dtype)}")
    _refuse_missing_fp8(spec, target)
    _refuse_old_assembler(target)
    plans = PLANS | _INVARIANT_PLANS if is_batch_invariant(spec) else PLANS
    plan_class = resolve_name(plans[spec.op])
    return plan_class(spec, runtime, table or load_table(target.arch))


def _refuse_missing_fp8(spec: Spec, target: Target) -> None:
    part = _fp8_part(spec)
    if part is not None and target.arch < _FIRST_FP8_ARCH:
        raise Refusal(
            f"Triton needs SM{_FIRST_FP8_ARCH} or newer to read {part} in FP8 E4M3; "
            f"{target} is SM{target.arch}"
        )


def _fp8_part(spec: Spec) -> str | None:
    """Name what `spec` stores in FP8, if anything."""
    if isinstance(spec, AttentionSpec | LatentAttentionSpec) and spec.fp8_cache:
        return "a KV cache"
    if isinstance(spec, WeightedSpec):
        codec = get_format(spec.format)
        if FP8 in codec.value_dtypes:
            return f"the weights of {codec.name}"
        if codec.scale_dtype == FP8:
            return f"the block scales of {codec.name}"
    return None


def _refuse_old_assembler(target: Target) -> None:
    needed = _FIRST_PTXAS.get(target.arch)
    if needed is None:
        return
    release = ptxas_release(target.arch)
    if release is not None and release < needed:
        version = toolchain(target.arch)["triton"]
        raise Refusal(
            f"SM{target.arch} needs ptxas {needed[0]}.{needed[1]} or newer; Triton "
            f"{version} uses ptxas {release[0]}.{release[1]}, so upgrade Triton"
        )
