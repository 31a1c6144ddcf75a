"""FlashInfer's kernels, autotuned for the case where it has a tuner.

Without the `flashinfer-jit-cache` package it builds them with nvcc at their first call.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from glowplug.backends.swizzle import swizzle
from glowplug.bench.peers.base import (
    MOE_TOLERANCES,
    PLANNED,
    PREQUANTIZED,
    AttentionProblem,
    Call,
    GemmProblem,
    MoeProblem,
    Peer,
    Unavailable,
    need_arch,
    need_bf16,
    need_cache_in_query_dtype,
    need_format,
    need_multiples,
)
from glowplug.bench.peers.operands import nvfp4_experts, quantized_input, up_then_gate
from glowplug.bench.problems import Problem

NAME = "FlashInfer"
_ADA = 89
_HOPPER = 90
_BLACKWELL = (100, 103, 120, 121)
# For the partial results of split attention. Planning raises if they do not fit.
_WORKSPACE_BYTES = 2**29
# On Hopper the FP8 GEMM quantizes the activations itself, and may break their ties the other way.
_HOPPER_FP8_TOLERANCE = 3e-2
# On Blackwell the FP8 GEMM wants this to divide the tokens.
_FP8_TOKEN_MULTIPLE = 4
# From this many tokens, two SMs share each of its matrix instructions.
_TWO_SM_TOKENS = 256


def _import_flashinfer(problem: Problem) -> ModuleType:
    """Return the library, if it can run on the problem's device."""
    if find_spec("flashinfer") is None:
        raise Unavailable("flashinfer-python is not installed")
    need_arch(problem, (_ADA, _HOPPER, *_BLACKWELL))
    try:
        return import_module("flashinfer")
    except Exception as error:
        raise Unavailable(f"FlashInfer fails to import: {type(error).__name__}: {error}") from error


def _autotune(flashinfer: ModuleType, problem: Problem, run: Callable[[], Tensor]) -> None:
    with flashinfer.autotune(tuning_buckets=(problem.case.tokens,)):
        run()


def _gemm(problem: GemmProblem) -> Call:
    flashinfer = _import_flashinfer(problem)
    need_format(problem, "fp8_block", "nvfp4")
    if problem.spec.format == "nvfp4":
        return _nvfp4_gemm(flashinfer, problem)
    arch = need_arch(problem, (_HOPPER, *_BLACKWELL), "its fp8_block GEMM")
    if arch == _HOPPER:
        return _fp8_gemm_on_hopper(flashinfer, problem)
    return _fp8_gemm_on_blackwell(flashinfer, problem)


def _nvfp4_gemm(flashinfer: ModuleType, problem: GemmProblem) -> Call:
    need_arch(problem, _BLACKWELL, "its nvfp4 GEMM")
    need_multiples(problem, k=32, n=8)
    weight, x = problem.weights["weight"], quantized_input(problem)
    assert weight.scales is not None
    run = partial(
        flashinfer.mm_fp4,
        x.values,
        weight.values.T,
        swizzle(x.scales),
        swizzle(weight.scales).T,
        alpha=x.alpha,
        out_dtype=problem.spec.dtype,
        out=problem.inputs.x.new_empty(problem.case.tokens, problem.spec.n),
    )
    _autotune(flashinfer, problem, run)
    return Call(run, quantized=True, note=PREQUANTIZED)


def _fp8_gemm_on_hopper(flashinfer: ModuleType, problem: GemmProblem) -> Call:
    need_bf16(problem)
    need_multiples(problem, k=128, n=64)
    weight, x = problem.weights["weight"], problem.inputs.x
    run = partial(
        flashinfer.gemm.fp8_blockscale_gemm_sm90,
        x,
        weight.values,
        weight_scale=weight.scales,
        out=x.new_empty(len(x), problem.spec.n),
    )
    return Call(run, quantized=True, tolerance=_HOPPER_FP8_TOLERANCE)


def _fp8_gemm_on_blackwell(flashinfer: ModuleType, problem: GemmProblem) -> Call:
    need_multiples(problem, k=128, n=128)
    weight, num_tokens = problem.weights["weight"], problem.case.tokens
    x = quantized_input(problem).padded_to(_FP8_TOKEN_MULTIPLE)
    run = partial(
        flashinfer.gemm.gemm_fp8_nt_groupwise,
        x.values,
        weight.values,
        x.scales,
        weight.scales,
        scale_major_mode="K",
        mma_sm=2 if num_tokens >= _TWO_SM_TOKENS else 1,
        out=problem.inputs.x.new_empty(len(x.values), problem.spec.n),
    )
    return Call(run, finish=lambda y: y[:num_tokens], quantized=True, note=PREQUANTIZED)


def _attention(problem: AttentionProblem) -> Call:
    flashinfer, spec, inputs = _import_flashinfer(problem), problem.spec, problem.inputs
    # Its decode accepts other sizes, for which the kernel reads out of bounds.
    need_multiples(problem, head_dim=64)
    need_cache_in_query_dtype(problem)
    workspace = inputs.q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    if problem.case.tokens == 1:
        # Its decode kernel without tensor cores exists for only a few group sizes.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True
        )
        plan = wrapper.plan
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        plan = partial(wrapper.plan, inputs.cu_seqlens_q, causal=True)
    # The two `plan` methods have different names for these arguments.
    heads_and_pages = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.page_size
    plan(
        *_ragged_page_table(problem),
        *heads_and_pages,
        sm_scale=spec.softmax_scale,
        q_data_type=spec.dtype,
        kv_data_type=spec.kv_dtype,
    )
    caches, out = (inputs.k_cache, inputs.v_cache), torch.empty_like(inputs.q)
    return Call(partial(wrapper.run, inputs.q, caches, out=out), note=PLANNED)


def _ragged_page_table(problem: AttentionProblem) -> tuple[Tensor, Tensor, Tensor]:
    """Return where each sequence's pages start, all pages in a row, and each last page's length."""
    page_table = problem.inputs.page_table
    num_seqs, pages_per_seq = page_table.shape
    seq_numbers = torch.arange(num_seqs + 1, dtype=torch.int32, device=page_table.device)
    last_page_lengths = (problem.inputs.seq_lens - 1) % problem.spec.page_size + 1
    return seq_numbers * pages_per_seq, page_table.flatten(), last_page_lengths


class _MoeWeights(NamedTuple):
    """Both products' values, and `quant_scales`, whose meaning depends on the format."""

    up_gate: Tensor
    down: Tensor
    quant_scales: list[Tensor | None]


def _moe_weights(problem: MoeProblem) -> _MoeWeights:
    if problem.spec.format == "nvfp4":
        return _nvfp4_moe_weights(problem)
    is_fp8 = problem.spec.format == "fp8_block"
    if is_fp8:
        need_arch(problem, (_HOPPER,), "its fp8_block MoE")
        need_bf16(problem)
        need_multiples(problem, hidden_size=128, intermediate_size=128)
    else:
        need_multiples(problem, hidden_size=8, intermediate_size=8)
    up_gate, down = up_then_gate(problem), problem.weights["down"]
    quant_scales = [up_gate.scales, down.scales] if is_fp8 else []
    return _MoeWeights(up_gate.values, down.values, quant_scales)


def _nvfp4_moe_weights(problem: MoeProblem) -> _MoeWeights:
    """FlashInfer recognizes NVFP4 by values that are int64 and block scales that are int32."""
    need_arch(problem, _BLACKWELL, "its nvfp4 MoE")
    need_multiples(problem, hidden_size=64, intermediate_size=64)
    up_gate, down = nvfp4_experts(problem)
    quant_scales: list[Tensor | None] = []
    for product in (up_gate, down):
        quant_scales += [
            1 / product.input_scale,
            product.swizzled_scales.view(torch.int32),
            product.global_scale * product.input_scale,
        ]
    return _MoeWeights(
        up_gate.values.view(torch.int64), down.values.view(torch.int64), quant_scales
    )


def _moe(problem: MoeProblem) -> Call:
    flashinfer, spec, inputs = _import_flashinfer(problem), problem.spec, problem.inputs
    need_format(problem, "bf16", "fp8_block", "nvfp4")
    weights = _moe_weights(problem)
    mode = {"output_dtype": spec.dtype, "use_deepseek_fp8_block_scale": spec.format == "fp8_block"}
    sizes = len(inputs.x), spec.hidden_size, spec.intermediate_size, spec.num_experts, spec.top_k
    workspace_bytes = flashinfer.fused_moe.cutlass_fused_moe_workspace_size(
        *sizes,
        x_dtype=spec.dtype,
        weight_dtype=weights.up_gate.dtype,
        device=inputs.x.device,
        **mode,
    )
    workspace = inputs.x.new_zeros(workspace_bytes, dtype=torch.uint8)
    out = torch.empty_like(inputs.x)

    def run() -> Tensor:
        flashinfer.fused_moe.cutlass_fused_moe(
            inputs.x,
            inputs.topk_ids,
            inputs.topk_weights,
            weights.up_gate,
            weights.down,
            quant_scales=weights.quant_scales,
            output=out,
            workspace_buffer=workspace,
            **mode,
        )
        return out

    _autotune(flashinfer, problem, run)
    return Call(run, quantized=spec.format != "bf16", tolerance=MOE_TOLERANCES[spec.format])


PEERS = [Peer(NAME, "gemm", _gemm), Peer(NAME, "attention", _attention), Peer(NAME, "moe", _moe)]
