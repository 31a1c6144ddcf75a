"""b12x's kernels for SM120 and SM121, with the settings that it picks without autotuning."""

import math
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from glowplug.backends.b12x import probe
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
    need_bf16,
    need_cache_in_query_dtype,
    need_format,
    need_multiples,
)
from glowplug.bench.peers.operands import nvfp4_experts, quantized_input
from glowplug.bench.problems import Problem
from glowplug.target import Target

NAME = "b12x"


def _import_b12x(module: str, problem: Problem) -> ModuleType:
    """Return a module of b12x, if b12x can run on the problem's device."""
    found = probe(Target.detect(problem.device))
    if found.reason:
        raise Unavailable(found.reason)
    return import_module(f"b12x.{module}")


def _gemm(problem: GemmProblem) -> Call:
    """The product with quantized activations."""
    gemm = _import_b12x("gemm.blockscaled", problem)
    need_format(problem, "fp8_block", "nvfp4")
    weight = problem.weights["weight"]
    assert weight.scales is not None
    if weight.format == "fp8_block":
        need_multiples(problem, k=128, n=128)
        x = quantized_input(problem)
        multiply = partial(gemm.mm_block_fp8, x.values, x.scales, weight.values, weight.scales)
    else:
        need_multiples(problem, k=128, n=8)
        x = quantized_input(problem)
        x_scales, w_scales = swizzle(x.scales), swizzle(weight.scales)
        multiply = partial(gemm.mm_nvfp4, x.values, x_scales, weight.values, w_scales, x.alpha)
    return Call(partial(multiply, out_dtype=problem.spec.dtype), quantized=True, note=PREQUANTIZED)


def _gemm_a16(problem: GemmProblem) -> Call:
    """The product with 16-bit activations."""
    gemm = _import_b12x("gemm.blockscaled", problem)
    need_format(problem, "nvfp4")
    need_bf16(problem)
    need_multiples(problem, k=32, n=8)
    weight = problem.weights["weight"]
    assert weight.scales is not None
    assert weight.global_scale is not None
    packed = gemm.pack_weight(
        weight.values, swizzle(weight.scales), recipe="nvfp4", global_scale=weight.global_scale[:1]
    )
    return Call(partial(gemm.mm, problem.inputs.x, packed, required_mode="a16"))


def _attention(problem: AttentionProblem) -> Call:
    paged, inputs = _import_b12x("attention.paged", problem), problem.inputs
    _need_supported_attention(problem)
    # Copies, so that b12x cannot change the problem's own.
    metadata = {
        "page_table": inputs.page_table.clone(),
        "cache_seqlens": inputs.seq_lens.clone(),
        "cu_seqlens_q": inputs.cu_seqlens_q.clone(),
    }
    if problem.case.tokens == 1:
        plan = _plan_decode(paged, problem)
    else:
        plan = _plan_prefill(paged, problem, metadata)
    out = torch.empty_like(inputs.q)
    binding = plan.bind(
        scratch=out.new_zeros(plan.layout.nbytes, dtype=torch.uint8),
        q=inputs.q,
        k_cache=inputs.k_cache,
        v_cache=inputs.v_cache,
        output=out,
        active_total_q=len(out),
        **metadata,
    )
    return Call(lambda: paged.run(binding=binding)[0], note=PLANNED)


def _need_supported_attention(problem: AttentionProblem) -> None:
    spec = problem.spec
    if spec.head_dim not in (128, 192, 256):
        raise Unavailable(f"it needs head_dim to be 128, 192 or 256, got {spec.head_dim}")
    if spec.page_size not in (64, 128):
        raise Unavailable(f"it needs page_size to be 64 or 128, got {spec.page_size}")
    if not math.isclose(spec.softmax_scale, spec.head_dim**-0.5, rel_tol=1e-5):
        raise Unavailable("its softmax scale is fixed at head_dim ** -0.5")
    need_cache_in_query_dtype(problem)
    if problem.case.tokens == 1:
        need_bf16(problem)


def _plan_decode(paged: ModuleType, problem: AttentionProblem) -> Any:
    num_seqs, pages_per_seq = problem.inputs.page_table.shape
    capacity = paged.decode_graph_capacity(**_capacity_arguments(problem))
    caps = paged.Caps(
        **_caps_arguments(problem),
        mode="decode",
        max_work_items=capacity.max_work_items,
        max_partial_rows=capacity.max_partial_rows,
        copy_runtime_metadata=True,
    )
    plan = paged.plan(caps)
    plan.prepare_decode_graph_replay_state(
        batch=num_seqs,
        total_q_capacity=len(problem.inputs.q),
        max_page_table_width=pages_per_seq,
        max_cache_page_count=pages_per_seq,
    )
    return plan


def _plan_prefill(paged: ModuleType, problem: AttentionProblem, metadata: dict[str, Tensor]) -> Any:
    """b12x calls a prefill "extend"."""
    num_tokens = len(problem.inputs.q)
    capacity = paged.extend_graph_capacity(
        **_capacity_arguments(problem), total_q_capacity=num_tokens
    )
    caps = paged.Caps(
        **_caps_arguments(problem),
        mode="extend",
        max_work_items=capacity.max_work_items,
        max_partial_rows=0,
        copy_runtime_metadata=False,
    )
    plan = paged.plan(caps)
    plan.prepare_graph_replay_state(**metadata, active_total_q=num_tokens)
    return plan


def _layer_arguments(problem: AttentionProblem) -> dict[str, Any]:
    spec = problem.spec
    return {
        "device": problem.inputs.q.device,
        "kv_dtype": spec.kv_dtype,
        "num_q_heads": spec.num_heads,
        "num_kv_heads": spec.num_kv_heads,
        "head_dim_qk": spec.head_dim,
        "head_dim_vo": spec.head_dim,
        "page_size": spec.page_size,
    }


def _capacity_arguments(problem: AttentionProblem) -> dict[str, Any]:
    """The arguments that both of b12x's `*_graph_capacity` functions take."""
    num_seqs, pages_per_seq = problem.inputs.page_table.shape
    return {
        **_layer_arguments(problem),
        "q_dtype": problem.spec.dtype,
        "batch": num_seqs,
        "max_cache_page_count": pages_per_seq,
    }


def _caps_arguments(problem: AttentionProblem) -> dict[str, Any]:
    """The arguments of b12x's `Caps` that decode and prefill share."""
    num_seqs, pages_per_seq = problem.inputs.page_table.shape
    return {
        **_layer_arguments(problem),
        "dtype": problem.spec.dtype,
        "max_total_q": len(problem.inputs.q),
        "max_batch": num_seqs,
        "max_page_table_width": pages_per_seq,
        "num_cache_pages": len(problem.inputs.k_cache),
        "use_cuda_graph": True,
    }


def _moe(problem: MoeProblem) -> Call:
    moe, inputs = _import_b12x("moe.fused_moe", problem), problem.inputs
    need_format(problem, "nvfp4")
    # b12x itself does not refuse sizes that end inside a block of scales.
    need_multiples(problem, hidden_size=128, intermediate_size=64)
    # It holds on to all weights that it has run, and each case brings a new copy.
    moe.clear_caches()
    experts = _prepare_experts(moe, problem)
    caps = moe.Caps(
        max_tokens=problem.case.tokens,
        num_topk=problem.spec.top_k,
        device=inputs.x.device,
        weight_plan=experts.plan,
        quant_mode="nvfp4",
        core_token_counts=(problem.case.tokens,),
        route_num_experts=0,
    )
    plan = moe.plan(caps)
    (scratch,) = plan.scratch_specs()
    binding = moe.bind(
        plan,
        scratch=inputs.x.new_zeros(scratch.shape, dtype=scratch.dtype),
        a=inputs.x,
        experts=experts,
        topk_weights=inputs.topk_weights,
        topk_ids=inputs.topk_ids,
        output=torch.empty_like(inputs.x),
        input_scales_static=True,
    )
    run = partial(moe.run, binding=binding)
    return Call(run, quantized=True, tolerance=MOE_TOLERANCES["nvfp4"])


def _prepare_experts(moe: ModuleType, problem: MoeProblem) -> Any:
    spec = problem.spec
    up_gate, down = nvfp4_experts(problem)
    weight_plan = moe.plan_weights(
        quant_modes="nvfp4",
        source_format="modelopt_nvfp4",
        activation=spec.act_fn,
        params_dtype=spec.dtype,
        num_experts=spec.num_experts,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        # This means up first. b12x would swap the other order in place, once for each address.
        w13_layout="w13",
    )
    return moe.prepare_weights(
        plan=weight_plan,
        params_dtype=spec.dtype,
        w1_fp4=up_gate.values,
        w1_blockscale=up_gate.swizzled_scales,
        w1_global_scale=up_gate.global_scale,
        a1_gscale=1 / up_gate.input_scale,
        w2_fp4=down.values,
        w2_blockscale=down.swizzled_scales,
        w2_global_scale=down.global_scale,
        a2_gscale=1 / down.input_scale,
    )


PEERS = [
    Peer(NAME, "gemm", _gemm),
    Peer(f"{NAME} a16", "gemm", _gemm_a16),
    Peer(NAME, "attention", _attention),
    Peer(NAME, "moe", _moe),
]
