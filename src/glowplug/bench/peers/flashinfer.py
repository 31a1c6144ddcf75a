"""FlashInfer's kernels, autotuned for the case where it has a tuner.

Without the `flashinfer-jit-cache` package it builds them with nvcc at their first call.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.backends.b12x.layout import swizzle
from glowplug.bench.peers.base import (
    NVFP4_MOE_TOLERANCE,
    PLANNED,
    PREQUANTIZED,
    Call,
    Peer,
    Unavailable,
    need_arch,
    need_bf16,
    need_format,
    need_multiples,
    nvfp4_experts,
    quantized_input,
)
from glowplug.bench.problems import AttentionProblem, GemmProblem, MoeProblem, Problem
from glowplug.formats import QuantizedWeight

NAME = "FlashInfer"
_BLACKWELL = (100, 103, 120, 121)
# For the partial results of split attention. Planning raises if they do not fit.
_WORKSPACE_BYTES = 2**29


def _load(problem: Problem) -> Any:
    if find_spec("flashinfer") is None:
        raise Unavailable("flashinfer-python is not installed")
    need_arch(problem, (89, 90, *_BLACKWELL))
    try:
        return import_module("flashinfer")
    except Exception as error:
        raise Unavailable(f"FlashInfer fails to import: {type(error).__name__}: {error}") from error


def _tune(flashinfer: Any, problem: Problem, run: Callable[[], Tensor]) -> None:
    with flashinfer.autotune(tuning_buckets=(problem.case.tokens,)):
        run()


def _nvfp4_gemm(flashinfer: Any, problem: GemmProblem) -> Call:
    need_arch(problem, _BLACKWELL, "its nvfp4 GEMM")
    need_multiples(problem, k=32, n=8)
    weight, dtype = problem.weight, problem.spec.dtype
    assert weight.scales is not None
    x, x_scales, alpha = quantized_input(problem)
    operands = x, weight.values.T, swizzle(x_scales), swizzle(weight.scales).T
    out = problem.x.new_empty(len(x), problem.spec.n)
    run = partial(flashinfer.mm_fp4, *operands, alpha=alpha, out_dtype=dtype, out=out)
    _tune(flashinfer, problem, run)
    return Call(run, quantized=True, note=PREQUANTIZED)


def _fp8_gemm(flashinfer: Any, problem: GemmProblem) -> Call:
    weight, tokens, gemm = problem.weight, problem.case.tokens, flashinfer.gemm
    if need_arch(problem, (90, *_BLACKWELL), "its fp8_block GEMM") == 90:
        need_bf16(problem)
        need_multiples(problem, k=128, n=64)
        out = problem.x.new_empty(tokens, problem.spec.n)
        multiply = partial(gemm.fp8_blockscale_gemm_sm90, problem.x, weight.values)
        # It quantizes the activations itself, and may break their ties the other way.
        run = partial(multiply, weight_scale=weight.scales, out=out)
        return Call(run, quantized=True, tolerance=3e-2)
    need_multiples(problem, k=128, n=128)
    x, x_scales, _ = quantized_input(problem)
    # The kernel wants the tokens in fours.
    padding = 0, 0, 0, -tokens % 4
    x, x_scales = F.pad(x.view(torch.uint8), padding).view(x.dtype), F.pad(x_scales, padding)
    run = partial(
        gemm.gemm_fp8_nt_groupwise,
        *(x, weight.values, x_scales, weight.scales),
        scale_major_mode="K",
        mma_sm=2 if tokens >= 256 else 1,
        out=problem.x.new_empty(len(x), problem.spec.n),
    )
    return Call(run, finish=lambda y: y[:tokens], quantized=True, note=PREQUANTIZED)


def _gemm(problem: GemmProblem) -> Call:
    flashinfer = _load(problem)
    need_format(problem.weight, "fp8_block", "nvfp4")
    return (_nvfp4_gemm if problem.spec.format == "nvfp4" else _fp8_gemm)(flashinfer, problem)


def _attention(problem: AttentionProblem) -> Call:
    flashinfer, spec, case = _load(problem), problem.spec, problem.case
    # Its decode accepts other sizes, for which the kernel reads out of bounds.
    need_multiples(problem, head_dim=64)
    if spec.kv_dtype != spec.dtype:
        raise Unavailable("it needs the cache in the queries' dtype")
    table = problem.page_table
    starts = torch.arange(case.seqs + 1, dtype=torch.int32, device=table.device) * table.shape[1]
    last_page_lengths = (problem.seq_lens - 1) % spec.page_size + 1
    workspace = table.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    if case.tokens == 1:
        # Its other decode kernel exists for only a few group sizes.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True
        )
        plan = wrapper.plan
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        plan = partial(wrapper.plan, problem.cu_seqlens_q, causal=True)
    plan(
        *(starts, table.flatten(), last_page_lengths),
        *(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.page_size),
        sm_scale=spec.softmax_scale,
        q_data_type=spec.dtype,
        kv_data_type=spec.kv_dtype,
    )
    caches, out = (problem.k_cache, problem.v_cache), torch.empty_like(problem.q)
    return Call(partial(wrapper.run, problem.q, caches, out=out), note=PLANNED)


def _moe_weights(problem: MoeProblem) -> tuple[list[Tensor], list[Any]]:
    """Return both products' values, the up rows before the gate rows, and `quant_scales`."""
    if problem.spec.format == "nvfp4":
        need_arch(problem, _BLACKWELL, "its nvfp4 MoE")
        need_multiples(problem, hidden_size=64, intermediate_size=64)
        values, scales = [], []
        for w in nvfp4_experts(problem):
            # It tells NVFP4 by these dtypes.
            values.append(w.values.view(torch.int64))
            blocks = w.swizzled_scales.view(torch.int32)
            scales += [1 / w.input_scale, blocks, w.global_scale * w.input_scale]
        return values, scales
    fp8 = problem.spec.format == "fp8_block"
    if fp8:
        need_arch(problem, (90,), "its fp8_block MoE")
        need_bf16(problem)
    multiple = 128 if fp8 else 8
    need_multiples(problem, hidden_size=multiple, intermediate_size=multiple)
    weights = QuantizedWeight.cat([problem.up, problem.gate]), problem.down
    return [w.values for w in weights], [w.scales for w in weights if fp8]


def _moe(problem: MoeProblem) -> Call:
    flashinfer, spec = _load(problem), problem.spec
    # It rounds gate and up to 16 bits, so more hidden values fall on the other side of a step.
    tolerances = {"bf16": 2e-2, "fp8_block": 0.08, "nvfp4": NVFP4_MOE_TOLERANCE}
    need_format(problem.gate, *tolerances)
    values, scales = _moe_weights(problem)
    mode = {"output_dtype": spec.dtype, "use_deepseek_fp8_block_scale": spec.format == "fp8_block"}
    size = flashinfer.fused_moe.cutlass_fused_moe_workspace_size(
        *(len(problem.x), spec.hidden_size, spec.intermediate_size, spec.num_experts, spec.top_k),
        x_dtype=spec.dtype,
        weight_dtype=values[0].dtype,
        device=problem.x.device,
        **mode,
    )
    workspace, out = problem.x.new_zeros(size, dtype=torch.uint8), torch.empty_like(problem.x)

    def run() -> Tensor:
        flashinfer.fused_moe.cutlass_fused_moe(
            *(problem.x, problem.ids, problem.scores, *values),
            quant_scales=scales,
            output=out,
            workspace_buffer=workspace,
            **mode,
        )
        return out

    _tune(flashinfer, problem, run)
    return Call(run, quantized=spec.format != "bf16", tolerance=tolerances[spec.format])


PEERS = [Peer(NAME, "gemm", _gemm), Peer(NAME, "attention", _attention), Peer(NAME, "moe", _moe)]
