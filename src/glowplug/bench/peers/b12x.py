"""b12x's kernels for SM120 and SM121, with the settings that it picks without autotuning."""

import math
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from glowplug.backends.b12x import probe
from glowplug.backends.b12x.layout import swizzle
from glowplug.bench.peers.base import (
    NVFP4_MOE_TOLERANCE,
    PLANNED,
    PREQUANTIZED,
    Call,
    Peer,
    Unavailable,
    need_bf16,
    need_format,
    need_multiples,
    nvfp4_experts,
    quantized_input,
)
from glowplug.bench.problems import AttentionProblem, GemmProblem, MoeProblem, Problem
from glowplug.target import Target

NAME = "b12x"


def _load(op: str, problem: Problem) -> Any:
    found = probe(Target.detect(problem.device))
    if found.reason:
        raise Unavailable(found.reason)
    return import_module(f"b12x.{op}")


def _gemm(problem: GemmProblem) -> Call:
    gemm, weight = _load("gemm.blockscaled", problem), problem.weight
    need_format(weight, "fp8_block", "nvfp4")
    assert weight.scales is not None
    fp8 = weight.format == "fp8_block"
    need_multiples(problem, k=128, n=128 if fp8 else 8)
    x, x_scales, alpha = quantized_input(problem)
    if fp8:
        multiply = partial(gemm.mm_block_fp8, x, x_scales, weight.values, weight.scales)
    else:
        x_scales, w_scales = swizzle(x_scales), swizzle(weight.scales)
        multiply = partial(gemm.mm_nvfp4, x, x_scales, weight.values, w_scales, alpha)
    return Call(partial(multiply, out_dtype=problem.spec.dtype), quantized=True, note=PREQUANTIZED)


def _gemm_a16(problem: GemmProblem) -> Call:
    gemm, weight = _load("gemm.blockscaled", problem), problem.weight
    need_format(weight, "nvfp4")
    assert weight.scales is not None
    assert weight.global_scale is not None
    need_bf16(problem)
    need_multiples(problem, k=32, n=8)
    packed = gemm.pack_weight(
        weight.values, swizzle(weight.scales), recipe="nvfp4", global_scale=weight.global_scale[:1]
    )
    return Call(partial(gemm.mm, problem.x, packed, required_mode="a16"))


def _attention_plan(paged: Any, problem: AttentionProblem, tables: dict[str, Tensor]) -> Any:
    spec, decode, rows = problem.spec, problem.case.tokens == 1, len(problem.q)
    seqs, width = problem.page_table.shape
    layer = {
        "device": problem.q.device,
        "kv_dtype": spec.kv_dtype,
        "num_q_heads": spec.num_heads,
        "num_kv_heads": spec.num_kv_heads,
        "head_dim_qk": spec.head_dim,
        "head_dim_vo": spec.head_dim,
        "page_size": spec.page_size,
    }
    size = {"q_dtype": spec.dtype, "batch": seqs, "max_cache_page_count": width}
    if decode:
        capacity = paged.decode_graph_capacity(**layer, **size)
    else:
        capacity = paged.extend_graph_capacity(**layer, **size, total_q_capacity=rows)
    caps = paged.Caps(
        **layer,
        mode="decode" if decode else "extend",
        dtype=spec.dtype,
        max_total_q=rows,
        max_batch=seqs,
        max_page_table_width=width,
        max_work_items=capacity.max_work_items,
        max_partial_rows=capacity.max_partial_rows if decode else 0,
        num_cache_pages=len(problem.k_cache),
        use_cuda_graph=True,
        copy_runtime_metadata=decode,
    )
    plan = paged.plan(caps)
    if decode:
        plan.prepare_decode_graph_replay_state(
            batch=seqs,
            total_q_capacity=rows,
            max_page_table_width=width,
            max_cache_page_count=width,
        )
    else:
        plan.prepare_graph_replay_state(**tables, active_total_q=rows)
    return plan


def _attention(problem: AttentionProblem) -> Call:
    paged, spec = _load("attention.paged", problem), problem.spec
    if spec.head_dim not in (128, 192, 256):
        raise Unavailable(f"it needs head_dim to be 128, 192 or 256, got {spec.head_dim}")
    if spec.page_size not in (64, 128):
        raise Unavailable(f"it needs page_size to be 64 or 128, got {spec.page_size}")
    if not math.isclose(spec.softmax_scale, spec.head_dim**-0.5, rel_tol=1e-5):
        raise Unavailable("its softmax scale is fixed at head_dim ** -0.5")
    if spec.kv_dtype != spec.dtype:
        raise Unavailable("it needs the cache in the queries' dtype")
    if problem.case.tokens == 1:
        need_bf16(problem)
    tables = {
        "page_table": problem.page_table.clone(),
        "cache_seqlens": problem.seq_lens.clone(),
        "cu_seqlens_q": problem.cu_seqlens_q.clone(),
    }
    plan, out = _attention_plan(paged, problem, tables), torch.empty_like(problem.q)
    binding = plan.bind(
        scratch=out.new_zeros(plan.layout.nbytes, dtype=torch.uint8),
        q=problem.q,
        k_cache=problem.k_cache,
        v_cache=problem.v_cache,
        output=out,
        active_total_q=len(out),
        **tables,
    )
    return Call(lambda: paged.run(binding=binding)[0], note=PLANNED)


def _moe(problem: MoeProblem) -> Call:
    moe, spec, tokens = _load("moe.fused_moe", problem), problem.spec, problem.case.tokens
    need_format(problem.gate, "nvfp4")
    # b12x itself compiles sizes that end inside a block of scales.
    need_multiples(problem, hidden_size=128, intermediate_size=64)
    # It holds on to all weights that it has run, and each case brings a new copy.
    moe.clear_caches()
    first, second = nvfp4_experts(problem)
    weight_plan = moe.plan_weights(
        quant_modes="nvfp4",
        source_format="modelopt_nvfp4",
        activation=spec.act_fn,
        params_dtype=spec.dtype,
        num_experts=spec.num_experts,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        # This means up first. The other order is swapped in place, once for each address.
        w13_layout="w13",
    )
    experts = moe.prepare_weights(
        plan=weight_plan,
        params_dtype=spec.dtype,
        w1_fp4=first.values,
        w1_blockscale=first.swizzled_scales,
        w1_global_scale=first.global_scale,
        a1_gscale=1 / first.input_scale,
        w2_fp4=second.values,
        w2_blockscale=second.swizzled_scales,
        w2_global_scale=second.global_scale,
        a2_gscale=1 / second.input_scale,
    )
    caps = moe.Caps(
        max_tokens=tokens,
        num_topk=spec.top_k,
        device=problem.x.device,
        weight_plan=experts.plan,
        quant_mode="nvfp4",
        core_token_counts=(tokens,),
        route_num_experts=0,
    )
    plan = moe.plan(caps)
    (scratch,) = plan.scratch_specs()
    binding = moe.bind(
        plan,
        scratch=problem.x.new_zeros(scratch.shape, dtype=scratch.dtype),
        a=problem.x,
        experts=experts,
        topk_weights=problem.scores,
        topk_ids=problem.ids,
        output=torch.empty_like(problem.x),
        input_scales_static=True,
    )
    return Call(partial(moe.run, binding=binding), quantized=True, tolerance=NVFP4_MOE_TOLERANCE)


PEERS = [
    Peer(NAME, "gemm", _gemm),
    Peer(f"{NAME} a16", "gemm", _gemm_a16),
    Peer(NAME, "attention", _attention),
    Peer(NAME, "moe", _moe),
]
