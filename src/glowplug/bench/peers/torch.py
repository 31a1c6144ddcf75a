"""Peers that come with torch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from glowplug.backends.swizzle import swizzle
from glowplug.bench.peers.base import (
    MOE_TOLERANCES,
    PREQUANTIZED,
    AttentionProblem,
    Call,
    GemmProblem,
    MoeProblem,
    Peer,
    Unavailable,
    need_format,
)
from glowplug.bench.peers.operands import quantized_input
from glowplug.formats.base import FP8, FP8_MAX
from glowplug.target import Target

# With block scales, cuBLAS wants this to divide both the tokens and the blocks along K.
_CUBLAS_BLOCK_MULTIPLE = 4
# With one scale per row, both operands are rounded afresh.
_BY_ROW_TOLERANCE = 0.06


def _cublas(problem: GemmProblem) -> Call:
    x = problem.inputs.x.bfloat16()
    dense_weight = problem.weights["weight"].dequantize().bfloat16()
    return Call(lambda: F.linear(x, dense_weight))


def _scaled_mm(problem: GemmProblem) -> Call:
    """The product in the weight's own format, with its block scales."""
    need_format(problem, "fp8_block", "mxfp8", "nvfp4")
    if problem.spec.format == "fp8_block":
        return _scaled_mm_fp8_block(problem)
    return _scaled_mm_swizzled(problem)


def _scaled_mm_fp8_block(problem: GemmProblem) -> Call:
    weight, x = problem.weights["weight"], quantized_input(problem)
    assert weight.scales is not None
    gpu = Target.detect(problem.device)
    is_other_gpu = gpu is not None and gpu.arch != 90
    if is_other_gpu or x.scales.shape[1] % _CUBLAS_BLOCK_MULTIPLE != 0:
        raise Unavailable("cuBLAS scales by block only on SM90, and for K blocks in fours")
    x = x.padded_to(_CUBLAS_BLOCK_MULTIPLE)
    column_major_scales = x.scales.T.contiguous().T
    run = partial(
        torch._scaled_mm,
        x.values,
        weight.values.T,
        column_major_scales,
        weight.scales.T,
        out_dtype=problem.spec.dtype,
    )
    num_tokens = problem.case.tokens
    return Call(run, finish=lambda y: y[:num_tokens], quantized=True, note=PREQUANTIZED)


def _scaled_mm_swizzled(problem: GemmProblem) -> Call:
    weight, x = problem.weights["weight"], quantized_input(problem)
    assert weight.scales is not None
    x_values, x_scales = x.values, swizzle(x.scales)
    w_values, w_scales = weight.values, swizzle(weight.scales)
    # torch tells the formats apart by their dtypes.
    if weight.format == "nvfp4":
        x_values = x_values.view(torch.float4_e2m1fn_x2)
        w_values = w_values.view(torch.float4_e2m1fn_x2)
    else:
        x_scales = x_scales.view(torch.float8_e8m0fnu)
        w_scales = w_scales.view(torch.float8_e8m0fnu)
    return Call(
        # The global scales are applied afterwards, so the product needs bf16's range.
        run=lambda: torch._scaled_mm(
            x_values, w_values.T, x_scales, w_scales, out_dtype=torch.bfloat16
        ),
        finish=lambda y: y * x.alpha,
        quantized=True,
        note=PREQUANTIZED,
    )


def _scaled_mm_by_row(problem: GemmProblem) -> Call:
    """The FP8 product that cuBLAS has on every GPU: one scale for each token and each output."""
    need_format(problem, "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8")
    x, x_scales = _quantize_rows(problem.inputs.x.float())
    w, w_scales = _quantize_rows(problem.weights["weight"].dequantize())
    w_scales = w_scales.view(1, -1)
    return Call(
        run=lambda: torch._scaled_mm(x, w.T, x_scales, w_scales, out_dtype=torch.bfloat16),
        tolerance=_BY_ROW_TOLERANCE,
        note=f"one scale per row; {PREQUANTIZED}",
    )


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return FP8 values, and float32 `[rows, 1]` scales."""
    scales = matrix.abs().amax(1, keepdim=True) / FP8_MAX
    return (matrix / scales).to(FP8), scales


def _sdpa(kernel: SDPBackend, problem: AttentionProblem) -> Call:
    case, inputs = problem.case, problem.inputs
    if case.tokens not in (1, case.context):
        raise Unavailable("its causal mask cannot be aligned to the end")

    def without_pages(cache: Tensor) -> Tensor:
        tokens = cache[inputs.page_table].flatten(1, 2)[:, : case.context]
        return tokens.transpose(1, 2).contiguous()

    # All three are [seqs, heads, tokens, head_dim].
    q = inputs.q.unflatten(0, (case.seqs, -1)).transpose(1, 2)
    k, v = without_pages(inputs.k_cache), without_pages(inputs.v_cache)

    def run() -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(
                q, k, v, is_causal=case.tokens > 1, scale=problem.spec.scale, enable_gqa=True
            )

    return Call(run, finish=lambda y: y.transpose(1, 2).flatten(0, 1), note="no paging")


def _grouped_mm(problem: MoeProblem) -> Call:
    """Sort the tokens by expert, run two grouped products in bf16, and sum for each token."""
    spec, inputs = problem.spec, problem.inputs
    x, topk_weights = inputs.x.bfloat16(), inputs.topk_weights.bfloat16()
    dense = {role: weight.dequantize().bfloat16() for role, weight in problem.weights.items()}
    gate_up, down = torch.cat([dense["gate"], dense["up"]], 1), dense["down"]
    experts = torch.arange(spec.num_experts, dtype=torch.int32, device=x.device)

    def run() -> Tensor:
        sorted_ids, order = inputs.topk_ids.flatten().sort()
        expert_ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        sorted_x = x[order // spec.top_k]
        gate_out, up_out = F.grouped_mm(sorted_x, gate_up.mT, offs=expert_ends).chunk(2, 1)
        sorted_y = F.grouped_mm(F.silu(gate_out) * up_out, down.mT, offs=expert_ends)
        y = torch.empty_like(sorted_y).index_copy_(0, order, sorted_y)
        return torch.bmm(topk_weights[:, None], y.view(len(x), spec.top_k, -1))[:, 0]

    return Call(run, tolerance=MOE_TOLERANCES["bf16"], note="bf16 weights")


PEERS = [
    Peer("cuBLAS bf16", "gemm", _cublas),
    Peer("torch._scaled_mm", "gemm", _scaled_mm),
    Peer("torch._scaled_mm by row", "gemm", _scaled_mm_by_row),
    Peer("SDPA flash", "attention", partial(_sdpa, SDPBackend.FLASH_ATTENTION)),
    Peer("SDPA cuDNN", "attention", partial(_sdpa, SDPBackend.CUDNN_ATTENTION)),
    Peer("torch grouped_mm", "moe", _grouped_mm),
]
