"""vLLM's Triton kernels, with the settings that vLLM would pick on the GPU.

vLLM quantizes, sorts, activates and sums in CUDA kernels of its own. That work is not timed here,
so a whole vLLM layer takes longer than these calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div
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
    peers_of_op,
)
from glowplug.bench.peers.operands import quantized_input
from glowplug.bench.peers.vllm_source import ATTENTION, GEMM, MOE, VllmSource
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops import GemmSpec, Spec
from glowplug.target import Target

NAME = "vLLM Triton"
_FP8_BLOCK = [128, 128]
# From vLLM's attention back end. It splits a decode's keys into segments while it would otherwise
# launch fewer programs than this, and on SM120 into more segments if some SMs would still idle.
_MIN_PROGRAMS = 128
_SEGMENTS = 16
_SEGMENTS_TO_FILL_SM120 = 64


def peers(source: VllmSource) -> list[Peer]:
    return [
        Peer(NAME, "gemm", partial(_gemm, source)),
        Peer(NAME, "attention", partial(_attention, source)),
        Peer(NAME, "moe", partial(_moe, source)),
    ]


def peer_for(source: VllmSource, op: str) -> Peer:
    """Return vLLM's peer for an op. If it lacks the op, this or `prepare` raises `Unavailable`."""
    for peer in peers_of_op(peers(source), op):
        return peer
    raise Unavailable(f"vLLM is not compared for the op {op}")


def leaves_to_cublas(spec: Spec) -> bool:
    """Whether vLLM runs the layer without compiling anything."""
    return isinstance(spec, GemmSpec) and spec.format == "bf16"


def _gemm(source: VllmSource, problem: GemmProblem) -> Call:
    multiply = source.module(GEMM).w8a8_triton_block_scaled_mm
    need_format(problem, "fp8_block")
    weight, x = problem.weights["weight"], quantized_input(problem)
    operands = x.values, weight.values, x.scales, weight.scales
    run = partial(multiply, *operands, _FP8_BLOCK, problem.spec.dtype)
    return Call(run, quantized=True, note=PREQUANTIZED)


def _attention(source: VllmSource, problem: AttentionProblem) -> Call:
    attend = source.module(ATTENTION).unified_attention
    spec, case = problem.spec, problem.case
    inputs, out = problem.inputs, torch.empty_like(problem.inputs.q)
    split_kv = _split_kv_arguments(problem, source.target)

    def run() -> Tensor:
        attend(
            q=inputs.q,
            k=inputs.k_cache,
            v=inputs.v_cache,
            out=out,
            cu_seqlens_q=inputs.cu_seqlens_q,
            max_seqlen_q=case.tokens,
            seqused_k=inputs.seq_lens,
            max_seqlen_k=case.context,
            softmax_scale=spec.softmax_scale,
            causal=True,
            window_size=(-1, -1),
            block_table=inputs.page_table,
            softcap=0.0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
            **split_kv,
        )
        return out

    return Call(run)


def _split_kv_arguments(problem: AttentionProblem, target: Target) -> dict[str, Any]:
    """Return the settings and the scratch tensors with which vLLM splits a small decode batch."""
    from triton import next_power_of_2

    spec, q = problem.spec, problem.inputs.q
    max_split_seqs = _MIN_PROGRAMS // spec.num_kv_heads
    segments = _SEGMENTS
    if target.arch == 120 and problem.case.seqs * spec.num_kv_heads * segments < target.sm_count:
        segments = _SEGMENTS_TO_FILL_SM120
    shape = max_split_seqs, spec.num_heads, segments
    padded_head_dim = next_power_of_2(spec.head_dim)
    return {
        "seq_threshold_3D": max_split_seqs,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": q.new_empty((*shape, padded_head_dim), dtype=torch.float32),
        "softmax_segm_max": q.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": q.new_empty(shape, dtype=torch.float32),
    }


def _moe(source: VllmSource, problem: MoeProblem) -> Call:
    module = source.module(MOE)
    need_format(problem, "bf16", "fp8_block")
    up, down = problem.weights["up"], problem.weights["down"]
    # A layer without a gate is never timed, but `inspect` and the warmup suite still compile it.
    gate_up = QuantizedWeight.cat([problem.weights.get("gate", up), up])
    products = _MoeProducts(module, problem, gate_up_shape=gate_up.shape)

    run_gate_up, gate_up_out = products.prepare(problem.inputs.x, gate_up, is_down=False)
    run_gate_up()
    gate_out, up_out = gate_up_out.flatten(0, 1).chunk(2, 1)
    run_down, down_out = products.prepare(F.silu(gate_out) * up_out, down, is_down=True)

    def run() -> Tensor:
        run_gate_up()
        run_down()
        return down_out

    return Call(
        run,
        finish=lambda y: y.sum(1),
        quantized=products.is_fp8,
        tolerance=MOE_TOLERANCES[problem.spec.format],
        note="its two products only",
    )


class _MoeProducts:
    """What both launches of vLLM's MoE kernel share: its tile sizes, and the sorted tokens."""

    def __init__(self, module: Any, problem: MoeProblem, gate_up_shape: torch.Size) -> None:
        spec, num_tokens = problem.spec, problem.case.tokens
        self._module = module
        self._problem = problem
        self.is_fp8 = spec.format == "fp8_block"
        self._block_shape = _FP8_BLOCK if self.is_fp8 else None
        self._config = module.try_get_optimal_moe_config(
            w1_shape=gate_up_shape,
            w2_shape=problem.weights["down"].shape,
            top_k=spec.top_k,
            dtype="fp8_w8a8" if self.is_fp8 else None,
            M=num_tokens,
            block_shape=self._block_shape,
        )
        module.moe_align_block_size = _align_block_size
        self._assignment = module._prepare_expert_assignment(
            topk_ids=problem.inputs.topk_ids,
            config=self._config,
            num_tokens=num_tokens,
            top_k_num=spec.top_k,
            global_num_experts=spec.num_experts,
            expert_map=None,
            block_shape=self._block_shape,
        )

    def prepare(
        self, x: Tensor, weight: QuantizedWeight, is_down: bool
    ) -> tuple[Callable[[], None], Tensor]:
        """Return the launch of one product, and the `[tokens, top_k, outputs]` that it fills."""
        import triton.language as tl

        spec = self._problem.spec
        x_values, x_scales, _ = get_format(spec.format).encode_activations(x, None)
        out = x.new_empty((self._problem.case.tokens, spec.top_k, weight.shape[1]))
        sorted_token_ids, expert_ids, num_tokens_post_padded = self._assignment
        launch = partial(
            self._module.invoke_fused_moe_triton_kernel,
            A=x_values,
            B=weight.values,
            C=out,
            A_scale=x_scales,
            B_scale=weight.scales,
            topk_weights=self._problem.inputs.topk_weights,
            sorted_token_ids=sorted_token_ids,
            expert_ids=expert_ids,
            num_tokens_post_padded=num_tokens_post_padded,
            mul_routed_weight=is_down,
            # The input of the down product already has a row for each of a token's experts.
            top_k=1 if is_down else spec.top_k,
            config=self._config,
            compute_type=tl.bfloat16 if spec.dtype == torch.bfloat16 else tl.float16,
            use_fp8_w8a8=self.is_fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=self._block_shape,
        )
        return launch, out


def _align_block_size(
    topk_ids: Tensor, tile_rows: int, num_experts: int, *_: object, **__: object
) -> tuple[Tensor, Tensor, Tensor]:
    """Stand in for vLLM's CUDA kernel `moe_align_block_size`.

    It sorts the (token, choice) pairs by expert, and pads each expert's rows to whole tiles.

    Returns:
        The index of the pair in each row, or the number of pairs in a row of padding; the expert
        of each tile; and `[1]` with the number of rows that are in use.
    """
    device, num_pairs = topk_ids.device, topk_ids.numel()
    max_rows = min(num_pairs + num_experts * (tile_rows - 1), num_pairs * tile_rows)
    sorted_experts, sorted_pairs = topk_ids.flatten().long().sort(stable=True)
    ones = torch.ones_like(sorted_experts)
    pairs_per_expert = ones.new_zeros(num_experts).scatter_add_(0, sorted_experts, ones)
    padding = (tile_rows - pairs_per_expert % tile_rows) % tile_rows
    padding_before_expert = padding.cumsum(0) - padding
    expert_ends = (pairs_per_expert + padding).cumsum(0)

    rows = torch.arange(num_pairs, device=device) + padding_before_expert[sorted_experts]
    pair_of_row = sorted_pairs.new_full((max_rows,), num_pairs).scatter_(0, rows, sorted_pairs)
    tile_starts = torch.arange(ceil_div(max_rows, tile_rows), device=device) * tile_rows
    expert_of_tile = torch.searchsorted(expert_ends, tile_starts, right=True)
    return (
        pair_of_row.int(),
        expert_of_tile.clamp_max(num_experts - 1).int(),
        expert_ends[-1:].int(),
    )
