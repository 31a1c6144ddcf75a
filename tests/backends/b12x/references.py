"""Give a dry run values: b12x's own CPU references compute what its kernels would have.

A dry run launches nothing, so b12x's functions return unwritten memory. After `fill_outputs`, each
of them is followed by one of the `_fill_*` functions here, which writes the result.
"""

import math
import weakref
from functools import wraps

import torch

FP8_BLOCK = 128
NVFP4_BLOCK = 16
MX_BLOCK = 32

# Weak references to the weights of each MoE call, for a test that they are freed.
moe_weights = []


def fill_outputs():
    """Patch b12x for the rest of this process."""
    from b12x.attention import paged
    from b12x.gemm import blockscaled
    from b12x.moe import fused_moe

    follow(blockscaled, "mm_block_fp8", _fill_mm_block_fp8)
    follow(blockscaled, "mm_nvfp4", _fill_mm_nvfp4)
    follow(blockscaled, "mm_mxfp4", _fill_mm_mxfp4)
    follow(blockscaled, "mm", _fill_mm)
    follow(paged, "run", _fill_attention)
    follow(fused_moe, "run", _fill_moe)


def follow(owner, name, after):
    """Let the real function `owner.name` run, then hand its result and arguments to `after`."""
    real = getattr(owner, name)

    @wraps(real)
    def both(*args, **kwargs):
        result = real(*args, **kwargs)
        after(result, *args, **kwargs)
        return result

    setattr(owner, name, both)


def _decode_fp4(values):
    """uint8 [rows, K / 2] -> float32 [rows, K], by b12x's reference code."""
    from b12x.moe._shared.kernels import reference

    rows, k = len(values), 2 * values.shape[1]
    table = reference._make_fp4_lut(torch.device("cpu"))
    return reference._dequant_fp4(values, rows, k, table).view(rows, k)


def nvfp4_matrix(values, swizzled_scales):
    """Decode with b12x's reference code, which FlashInfer ships too."""
    from b12x.moe._shared.kernels import reference

    decoded = _decode_fp4(values)
    rows, k = decoded.shape
    scales = reference.unswizzle_block_scale(swizzled_scales, rows, k // NVFP4_BLOCK)
    return decoded * scales.repeat_interleave(NVFP4_BLOCK, 1)


def _mx_matrix(values, swizzled_scales):
    """Decode MXFP4 or MXFP8. The scales may be plain storage, or b12x's 6-D view of it."""
    from b12x._lib.intrinsics import as_grouped_scale_view_mx

    is_fp4 = values.dtype == torch.uint8
    decoded = _decode_fp4(values) if is_fp4 else values.float()
    rows, k = decoded.shape
    # The view is [32 rows, 4 row groups, row tiles, 4 columns, column tiles, 1].
    view = swizzled_scales
    if view.ndim != 6:
        view = as_grouped_scale_view_mx(swizzled_scales.view(1, -1), rows, k)
    by_row = view[..., 0].float().permute(2, 1, 0, 4, 3)
    scales = by_row.flatten(3).flatten(0, 2)[:rows]
    return decoded * scales.repeat_interleave(MX_BLOCK, 1)


def _fill_mm_block_fp8(out, x, x_scales, w, w_scales, out_dtype):
    # b12x has no reference for this one.
    x = x.float() * x_scales.repeat_interleave(FP8_BLOCK, 1)
    w = w.float() * torch.kron(w_scales, torch.ones(FP8_BLOCK, FP8_BLOCK))
    out.copy_(x @ w.T)


def _fill_mm_nvfp4(out, x, x_scales, w, w_scales, alpha, out_dtype):
    out.copy_(nvfp4_matrix(x, x_scales) @ nvfp4_matrix(w, w_scales).T * alpha)


def _fill_mm_mxfp4(out, x, x_scales, w, w_scales, out_dtype):
    out.copy_(_mx_matrix(x, x_scales) @ _mx_matrix(w, w_scales).T)


def _fill_mm(out, x, packed_weight, required_mode=None, **_):
    if isinstance(x, tuple):
        values, scales = x
        x = _mx_matrix(values, scales)
    elif x.dtype == torch.bfloat16:
        assert required_mode == "a16"
    out.copy_(x.float() @ _decode_packed_weight(packed_weight).T)


def _decode_packed_weight(packed):
    """Decode any of the three classes that `pack_weight` returns."""
    is_fp8_tensor = hasattr(packed, "output_scale")
    if is_fp8_tensor:
        assert (packed.block_scale == 1).all()
        assert (packed.scale_mma.float() == 1).all()
        return packed.values.float() * packed.output_scale
    is_mxfp8 = hasattr(packed, "weight")
    if is_mxfp8:
        return _mx_matrix(packed.weight.values, packed.weight.scale_mma)
    assert packed.global_scale_kind == "multiplier"
    scales_in_storage_order = packed.scale_mma.permute(5, 2, 4, 0, 1, 3)
    return nvfp4_matrix(packed.values, scales_in_storage_order) * packed.global_scale


def _fill_attention(result, binding):
    _, lse_in_scratch = result
    tables = binding.scratch
    assert tables.page_table.min() >= 0
    assert tables.page_table.max() < len(binding.k_cache)
    starts = tables.cu_seqlens_q.tolist()
    page_size = binding.k_cache.shape[1]
    for seq, length in enumerate(tables.cache_seqlens.tolist()):
        # The kernels leave the rows of queries that see no key unwritten.
        end = starts[seq + 1]
        start = max(starts[seq], end - length)
        if start == end:
            continue
        out, lse = _attend_one_sequence(binding, seq, binding.q[start:end])
        # The reference's log-sum-exp is natural, and that of the kernels is in base 2.
        lse_in_scratch[start:end] = lse / math.log(2)
        # They read whole tiles of V and weigh the unused slots by zero, so a NaN there spreads.
        last_page = tables.page_table[seq, (length - 1) // page_size]
        binding.output[start:end] = out + 0 * binding.v_cache[last_page].float().sum()


def _attend_one_sequence(binding, seq, q):
    from b12x.attention.paged.reference import paged_attention_reference

    tables, only_seq = binding.scratch, slice(seq, seq + 1)
    return paged_attention_reference(
        q,
        binding.k_cache,
        binding.v_cache,
        page_table=tables.page_table[only_seq],
        cache_seqlens=tables.cache_seqlens[only_seq],
        cu_seqlens_q=torch.tensor([0, len(q)]).int(),
        k_descale=None if binding.k_descale is None else binding.k_descale[only_seq],
        v_descale=None if binding.v_descale is None else binding.v_descale[only_seq],
        window_left=tables.plan.window_left,
        attention_sink_bias=binding.attention_sink_bias,
    )


def _fill_moe(_, binding):
    experts = binding.experts
    if experts.source_format == "modelopt_nvfp4":
        assert experts.plan.w13_layout == "w13", "these references take the up rows first"
    # The kernels skip an id of no expert. The references cannot, so it is given a weight of zero.
    is_expert = (binding.topk_ids >= 0) & (binding.topk_ids < binding.weight_E)
    arguments = {
        "x": binding.a,
        "topk_ids": torch.where(is_expert, binding.topk_ids, 0),
        "topk_weights": torch.where(is_expert, binding.topk_weights, 0),
        "E": binding.weight_E,
        "K": binding.k,
        "I_tp": binding.n,
        "activation": experts.activation,
        "swiglu_limit": binding.swiglu_limit,
    }
    if binding.implementation == "w4a16":
        # Some of these kernels only skip such an id if they are given an expert map.
        direct = binding.execution_plan.decode_config.w4a16_route_mode == "direct"
        assert direct or binding.route_expert_map is not None or is_expert.all()
        out = _moe_with_16_bit_activations(experts, arguments)
    else:
        out = _moe_with_nvfp4_activations(experts, binding.implementation, arguments)
    binding.output.copy_(out)
    moe_weights.append(weakref.ref(experts.w1_fp4))


def _moe_with_nvfp4_activations(experts, implementation, arguments):
    from b12x.moe._shared.kernels import reference

    return reference.moe_reference_nvfp4(
        w1_fp4=experts.w1_fp4,
        w1_blockscale=experts.w1_blockscale,
        w1_alphas=experts.w1_alphas,
        w2_fp4=experts.w2_fp4,
        w2_blockscale=experts.w2_blockscale,
        w2_alphas=experts.w2_alphas,
        a1_gscale=experts.a1_gscale,
        a2_gscale=experts.a2_gscale,
        quant_scale_math="micro" if implementation == "micro" else "dynamic_fast",
        **arguments,
    )


def _moe_with_16_bit_activations(experts, arguments):
    from b12x.moe._shared.kernels import reference

    packed = experts.representation.value
    assert packed.micro_w13_scale is packed.w13_scale
    assert packed.micro_w2_scale is packed.w2_scale
    weights = {
        "w1_fp4": packed.w13,
        "w1_alphas": packed.w13_global_scale,
        "w2_fp4": packed.w2,
        "w2_alphas": packed.w2_global_scale,
    }
    if experts.source_format == "fp4_e8m0_k32":
        return reference.moe_reference_w4a16_fp4_e8m0_k32(
            w1_e8m0_scale=_unpack_mx_scales(packed.w13_scale),
            w2_e8m0_scale=_unpack_mx_scales(packed.w2_scale),
            w13_layout=packed.w13_layout,
            **weights,
            **arguments,
        )
    return reference.moe_reference_w4a16_f32(
        w1_blockscale=packed.w13_scale, w2_blockscale=packed.w2_scale, **weights, **arguments
    )


def _unpack_mx_scales(packed):
    """[experts, K / 32, N] -> [experts, N, K / 32], without relying on our own layout code.

    b12x has no inverse of its packing. So it is made to pack each scale's own position, which shows
    where that scale goes. A position does not fit in a scale, and is sent four bits at a time.
    """
    from b12x.moe._shared.kernels.w4a16.prepare import _pack_e8m0_k32_scales

    num_experts, blocks, n = packed.shape
    positions = torch.arange(n * blocks).view(1, n, blocks)
    source_positions = torch.zeros(n * blocks, dtype=torch.int64)
    for shift in (0, 4, 8, 12):
        four_bits = ((positions >> shift) & 0xF).to(torch.uint8)
        moved = _pack_e8m0_k32_scales(four_bits, size_k=MX_BLOCK * blocks, size_n=n)
        source_positions |= moved.long().flatten() << shift
    return packed.flatten(1)[:, source_positions.argsort()].view(num_experts, n, blocks)
