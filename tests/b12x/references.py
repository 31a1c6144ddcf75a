"""Give a dry run values: b12x's own CPU references compute what its kernels would have."""

import weakref
from functools import wraps

import torch


def follow(owner, name, after):
    """Let the real function run, then hand its result and arguments to `after`."""
    real = getattr(owner, name)

    @wraps(real)
    def both(*args, **kwargs):
        result = real(*args, **kwargs)
        after(result, *args, **kwargs)
        return result

    setattr(owner, name, both)


def nvfp4_matrix(values, swizzled_scales):
    """Decode with b12x's reference code, which FlashInfer ships too."""
    from b12x.moe._shared.kernels import reference

    rows, k = len(values), 2 * values.shape[1]
    codes = reference._dequant_fp4(values, rows, k, reference._make_fp4_lut(torch.device("cpu")))
    scales = reference.unswizzle_block_scale(swizzled_scales, rows, k // 16)
    return codes.view(rows, k) * scales.repeat_interleave(16, 1)


def _fp8(out, x, x_scales, w, w_scales, out_dtype):
    # b12x has no reference for this one.
    x = x.float() * x_scales.repeat_interleave(128, 1)
    out.copy_(x @ (w.float() * torch.kron(w_scales, torch.ones(128, 128))).T)


def _nvfp4(out, x, x_scales, w, w_scales, alpha, out_dtype):
    out.copy_(nvfp4_matrix(x, x_scales) @ nvfp4_matrix(w, w_scales).T * alpha)


def _a16(out, x, w, required_mode):
    assert (required_mode, w.global_scale_kind) == ("a16", "multiplier")
    scales = w.scale_mma.permute(5, 2, 4, 0, 1, 3)
    out.copy_(x.float() @ nvfp4_matrix(w.values, scales).T * w.global_scale)


def _attention(_, binding):
    from b12x.attention.paged.reference import paged_attention_reference

    b, held = binding, binding.scratch
    starts, page_size = held.cu_seqlens_q.tolist(), b.k_cache.shape[1]
    assert held.page_table.min() >= 0
    assert held.page_table.max() < len(b.k_cache)
    for seq, length in enumerate(held.cache_seqlens.tolist()):
        # The kernels leave the rows of queries that see no key to chance.
        rows = slice(max(starts[seq], starts[seq + 1] - length), starts[seq + 1])
        if rows.start == rows.stop:
            continue
        row, ends = held.page_table[seq : seq + 1], torch.tensor([0, rows.stop - rows.start]).int()
        tables = row, held.cache_seqlens[seq : seq + 1], ends
        out, _ = paged_attention_reference(b.q[rows], b.k_cache, b.v_cache, *tables)
        # They read whole tiles of V, and weigh the unused slots by zero.
        last_page = b.v_cache[row[0, (length - 1) // page_size]].float()
        b.output[rows] = out + 0 * last_page.sum()


# Weak references to the weights of each MoE call.
moe_weights = []


def _moe(_, binding):
    from b12x.moe._shared.kernels.reference import moe_reference_nvfp4, moe_reference_w4a16_f32

    b, e = binding, binding.experts
    assert e.plan.w13_layout == "w13", "the references take the up rows first"
    # The kernels skip a route to no expert, and the references know none.
    valid = (b.topk_ids >= 0) & (b.topk_ids < b.weight_E)
    routing = b.topk_ids * valid, b.topk_weights * valid, b.weight_E, b.k, b.n
    if b.implementation == "w4a16":
        direct = b.execution_plan.decode_config.w4a16_route_mode == "direct"
        assert direct or b.route_expert_map is not None or valid.all()
        w = e.representation.value
        weights = w.w13, w.w13_scale, w.w13_global_scale, w.w2, w.w2_scale, w.w2_global_scale
        y = moe_reference_w4a16_f32(b.a, *weights, *routing)
    else:
        y = moe_reference_nvfp4(
            *(b.a, e.w1_fp4, e.w1_blockscale, e.w1_alphas, e.w2_fp4, e.w2_blockscale, e.w2_alphas),
            *(e.a1_gscale, e.a2_gscale, *routing),
            quant_scale_math="micro" if b.implementation == "micro" else "dynamic_fast",
        )
    b.output.copy_(y)
    moe_weights.append(weakref.ref(e.w1_fp4))


def fill_outputs():
    from b12x.attention import paged
    from b12x.gemm import blockscaled
    from b12x.moe import fused_moe

    follow(blockscaled, "mm_block_fp8", _fp8)
    follow(blockscaled, "mm_nvfp4", _nvfp4)
    follow(blockscaled, "mm", _a16)
    follow(paged, "run", _attention)
    follow(fused_moe, "run", _moe)
