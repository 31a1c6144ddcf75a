"""Peers that come with torch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from glowplug.backends.b12x.layout import swizzle
from glowplug.bench.peers.base import (
    PREQUANTIZED,
    Call,
    Peer,
    Unavailable,
    need_format,
    quantized_input,
)
from glowplug.bench.problems import AttentionProblem, GemmProblem, MoeProblem
from glowplug.formats.base import FP8, FP8_MAX
from glowplug.target import Target


def _cublas(problem: GemmProblem) -> Call:
    x, dense = problem.x.bfloat16(), problem.weight.dequantize().bfloat16()
    return Call(lambda: F.linear(x, dense))


def _scaled_mm(problem: GemmProblem) -> Call:
    weight, tokens, dtype = problem.weight, problem.case.tokens, problem.spec.dtype
    need_format(weight, "fp8_block", "mxfp8", "nvfp4")
    assert weight.scales is not None
    x, x_scales, alpha = quantized_input(problem)
    if weight.format == "fp8_block":
        gpu = Target.detect(problem.device)
        if (gpu and gpu.arch != 90) or x_scales.shape[1] % 4:
            raise Unavailable("cuBLAS scales by block only on SM90, and for K blocks in fours")
        # cuBLAS wants the tokens in fours, and their scales in columns.
        x = F.pad(x.view(torch.uint8), (0, 0, 0, -tokens % 4)).view(x.dtype)
        x_scales = F.pad(x_scales, (0, 0, 0, -tokens % 4)).T.contiguous().T
        w, w_scales = weight.values, weight.scales.T
    else:
        w, x_scales, w_scales = weight.values, swizzle(x_scales), swizzle(weight.scales)
        if weight.format == "nvfp4":
            x, w = (values.view(torch.float4_e2m1fn_x2) for values in (x, w))
        else:
            x_scales, w_scales = (each.view(torch.float8_e8m0fnu) for each in (x_scales, w_scales))
        # The global scales are applied afterwards, so the product needs bf16's range.
        dtype = torch.bfloat16
    return Call(
        lambda: torch._scaled_mm(x, w.T, x_scales, w_scales, out_dtype=dtype),
        finish=lambda y: y[:tokens] * alpha,
        quantized=True,
        note=PREQUANTIZED,
    )


def _scaled_mm_by_row(problem: GemmProblem) -> Call:
    need_format(problem.weight, "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8")
    operands = problem.x.float(), problem.weight.dequantize()
    x_scales, w_scales = (each.abs().amax(1, keepdim=True) / FP8_MAX for each in operands)
    x, w = (operands[0] / x_scales).to(FP8), (operands[1] / w_scales).to(FP8)
    w_scales = w_scales.view(1, -1)
    return Call(
        lambda: torch._scaled_mm(x, w.T, x_scales, w_scales, out_dtype=torch.bfloat16),
        # Both operands are rounded afresh.
        tolerance=0.06,
        note=f"one scale per row; {PREQUANTIZED}",
    )


def _sdpa(kernel: SDPBackend, problem: AttentionProblem) -> Call:
    case = problem.case
    if case.tokens not in (1, case.context):
        raise Unavailable("its causal mask cannot be aligned to the end")
    q = problem.q.unflatten(0, (case.seqs, -1)).transpose(1, 2)
    k, v = (
        cache[problem.page_table].flatten(1, 2)[:, : case.context].transpose(1, 2).contiguous()
        for cache in (problem.k_cache, problem.v_cache)
    )

    def run() -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(
                q, k, v, is_causal=case.tokens > 1, scale=problem.spec.scale, enable_gqa=True
            )

    return Call(run, finish=lambda y: y.transpose(1, 2).flatten(0, 1), note="no paging")


def _grouped_mm(problem: MoeProblem) -> Call:
    spec, x, scores = problem.spec, problem.x.bfloat16(), problem.scores.bfloat16()
    gate, up, down = (w.dequantize().bfloat16() for w in (problem.gate, problem.up, problem.down))
    gate_up = torch.cat([gate, up], 1)
    experts = torch.arange(spec.num_experts, dtype=torch.int32, device=x.device)

    def run() -> Tensor:
        ids, order = problem.ids.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        g, u = F.grouped_mm(x[order // spec.top_k], gate_up.mT, offs=ends).chunk(2, 1)
        y = F.grouped_mm(F.silu(g) * u, down.mT, offs=ends)
        routed = torch.empty_like(y).index_copy_(0, order, y).view(len(x), spec.top_k, -1)
        return torch.bmm(scores[:, None], routed)[:, 0]

    return Call(run, tolerance=2e-2, note="bf16 weights")


PEERS = [
    Peer("cuBLAS bf16", "gemm", _cublas),
    Peer("torch._scaled_mm", "gemm", _scaled_mm),
    Peer("torch._scaled_mm by row", "gemm", _scaled_mm_by_row),
    Peer("SDPA flash", "attention", partial(_sdpa, SDPBackend.FLASH_ATTENTION)),
    Peer("SDPA cuDNN", "attention", partial(_sdpa, SDPBackend.CUDNN_ATTENTION)),
    Peer("torch grouped_mm", "moe", _grouped_mm),
]
