"""vLLM's Triton kernels, with the settings that vLLM would pick on the card.

vLLM quantizes, sorts, activates and sums in CUDA kernels of its own. That work is done off the
clock here, so a whole vLLM layer takes longer than these calls.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.bench.peers.base import PREQUANTIZED, Call, Peer, need_format, quantized_input
from glowplug.bench.peers.vllm_source import ATTENTION, GEMM, MOE, VllmSource
from glowplug.bench.problems import AttentionProblem, GemmProblem, MoeProblem
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import ceil_div

NAME = "vLLM Triton"
_BLOCK = [128, 128]
# From vLLM's attention back end: decode is split while it would launch fewer programs than this.
_SMALL_GRID = 128


def _gemm(source: VllmSource, problem: GemmProblem) -> Call:
    multiply, weight = source.module(GEMM).w8a8_triton_block_scaled_mm, problem.weight
    need_format(weight, "fp8_block")
    x, x_scales, _ = quantized_input(problem)
    run = partial(multiply, x, weight.values, x_scales, weight.scales, _BLOCK, problem.spec.dtype)
    return Call(run, quantized=True, note=PREQUANTIZED)


def _attention(source: VllmSource, problem: AttentionProblem) -> Call:
    attend, target = source.module(ATTENTION).unified_attention, source.target
    spec, case, out = problem.spec, problem.case, torch.empty_like(problem.q)
    most_seqs, segments = _SMALL_GRID // spec.num_kv_heads, 16
    if target.arch == 120 and case.seqs * segments * spec.num_kv_heads < target.sm_count:
        segments = 64
    sums = out.new_empty((most_seqs, spec.num_heads, segments), dtype=torch.float32)
    scratch = {
        "softmax_segm_output": sums.new_empty(*sums.shape, 1 << (spec.head_dim - 1).bit_length()),
        "softmax_segm_max": torch.empty_like(sums),
        "softmax_segm_expsum": sums,
    }

    def run() -> Tensor:
        attend(
            q=problem.q,
            k=problem.k_cache,
            v=problem.v_cache,
            out=out,
            cu_seqlens_q=problem.cu_seqlens_q,
            max_seqlen_q=case.tokens,
            seqused_k=problem.seq_lens,
            max_seqlen_k=case.context,
            softmax_scale=spec.softmax_scale,
            causal=True,
            window_size=(-1, -1),
            block_table=problem.page_table,
            softcap=0.0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
            seq_threshold_3D=most_seqs,
            num_par_softmax_segments=segments,
            **scratch,
        )
        return out

    return Call(run)


def _align(ids: Tensor, tile: int, experts: int, *_: object, **__: object) -> tuple[Tensor, ...]:
    """Stand in for `moe_align_block_size`: padded routes, each tile's expert, and the used rows."""
    routes = ids.numel()
    rows = min(routes + experts * (tile - 1), routes * tile)
    owners, order = ids.flatten().long().sort(stable=True)
    counts = owners.new_zeros(experts).scatter_add_(0, owners, torch.ones_like(owners))
    gaps = -counts % tile
    ends = (counts + gaps).cumsum(0)
    places = torch.arange(routes, device=ids.device) + (gaps.cumsum(0) - gaps)[owners]
    padded = order.new_full((rows,), routes).scatter_(0, places, order)
    firsts = torch.arange(ceil_div(rows, tile), device=ids.device) * tile
    tile_experts = (firsts[:, None] >= ends).sum(1).clamp_max(experts - 1)
    return padded.int(), tile_experts.int(), ends[-1:].int()


def _moe(source: VllmSource, problem: MoeProblem) -> Call:
    import triton.language as tl

    module, spec, tokens = source.module(MOE), problem.spec, problem.case.tokens
    gate_up = QuantizedWeight.cat([problem.gate, problem.up])
    need_format(gate_up, "bf16", "fp8_block")
    fp8 = spec.format == "fp8_block"
    block = _BLOCK if fp8 else None
    config = module.try_get_optimal_moe_config(
        gate_up.shape, problem.down.shape, spec.top_k, "fp8_w8a8" if fp8 else None, tokens, block
    )
    module.moe_align_block_size = _align
    routing = module._prepare_expert_assignment(
        problem.ids, config, tokens, spec.top_k, spec.num_experts, None, block_shape=block
    )

    def product(x: Tensor, weight: QuantizedWeight, last: bool) -> tuple[partial, Tensor]:
        values, scales, _ = get_format(spec.format).encode_activations(x, None)
        out = x.new_empty((tokens, spec.top_k, weight.shape[1]))
        launch = partial(
            module.invoke_fused_moe_triton_kernel,
            *(values, weight.values, out, scales, weight.scales, problem.scores, *routing),
            mul_routed_weight=last,
            top_k=1 if last else spec.top_k,
            config=config,
            compute_type=tl.bfloat16 if spec.dtype == torch.bfloat16 else tl.float16,
            use_fp8_w8a8=fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=block,
        )
        return launch, out

    first, both = product(problem.x, gate_up, last=False)
    first()
    gate, up = both.flatten(0, 1).chunk(2, 1)
    second, routed = product(F.silu(gate) * up, problem.down, last=True)

    def run() -> Tensor:
        first()
        second()
        return routed

    # It rounds gate and up to 16 bits, so more hidden values fall on the other side of a step.
    tolerance = 0.08 if fp8 else 2e-2
    return Call(run, lambda y: y.sum(1), fp8, tolerance, note="its two products only")


def peers(source: VllmSource) -> list[Peer]:
    return [
        Peer(NAME, "gemm", partial(_gemm, source)),
        Peer(NAME, "attention", partial(_attention, source)),
        Peer(NAME, "moe", partial(_moe, source)),
    ]
