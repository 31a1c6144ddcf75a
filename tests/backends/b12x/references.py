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


def _mx_matrix(values, swizzled_scales):
    from b12x.moe._shared.kernels import reference

    rows, fp4 = len(values), values.dtype == torch.uint8
    k = values.shape[1] * (1 + fp4)
    if fp4:
        values = reference._dequant_fp4(
            values, rows, k, reference._make_fp4_lut(torch.device("cpu"))
        )
    # b12x's own view of swizzled storage is [32, 4, row tiles, 4, column tiles, 1].
    from b12x._lib.intrinsics import as_grouped_scale_view_mx

    view = swizzled_scales
    if view.ndim != 6:
        view = as_grouped_scale_view_mx(swizzled_scales.view(1, -1), rows, k)
    scales = view[..., 0].float().permute(2, 1, 0, 4, 3).flatten(3).flatten(0, 2)[:rows]
    return values.float().view(rows, k) * scales.repeat_interleave(32, 1)


def _mxfp4(out, x, x_scales, w, w_scales, out_dtype):
    out.copy_(_mx_matrix(x, x_scales) @ _mx_matrix(w, w_scales).T)


def _packed(out, x, w, required_mode=None, **_):
    if hasattr(w, "output_scale"):
        assert (w.block_scale == 1).all()
        assert (w.scale_mma.float() == 1).all()
        matrix = w.values.float() * w.output_scale
    elif hasattr(w, "weight"):
        matrix = _mx_matrix(w.weight.values, w.weight.scale_mma)
    else:
        assert w.global_scale_kind == "multiplier"
        matrix = nvfp4_matrix(w.values, w.scale_mma.permute(5, 2, 4, 0, 1, 3)) * w.global_scale
    if isinstance(x, tuple):
        x = _mx_matrix(*x)
    elif x.dtype == torch.bfloat16:
        assert required_mode == "a16"
    out.copy_(x.float() @ matrix.T)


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
        scales = {name: getattr(b, name) for name in ("k_descale", "v_descale")}
        out, _ = paged_attention_reference(
            *(b.q[rows], b.k_cache, b.v_cache, *tables),
            **{name: scale[seq : seq + 1] for name, scale in scales.items() if scale is not None},
            window_left=held.plan.window_left,
            attention_sink_bias=b.attention_sink_bias,
        )
        # They read whole tiles of V, and weigh the unused slots by zero.
        last_page = b.v_cache[row[0, (length - 1) // page_size]].float()
        b.output[rows] = out + 0 * last_page.sum()


# Weak references to the weights of each MoE call.
moe_weights = []


def _plain_mx_scales(packed):
    """Undo b12x's packing by sending it each scale's position, four bits at a time."""
    from b12x.moe._shared.kernels.w4a16.prepare import _pack_e8m0_k32_scales

    experts, groups, n = packed.shape
    index = torch.arange(n * groups).view(1, n, groups)
    digits = [(index >> shift & 15).to(torch.uint8) for shift in range(0, 16, 4)]
    moved = [_pack_e8m0_k32_scales(d, size_k=32 * groups, size_n=n).long() for d in digits]
    source = sum(digit << 4 * place for place, digit in enumerate(moved)).flatten()
    return packed.flatten(1)[:, source.argsort()].view(experts, n, groups)


def _moe(_, binding):
    from b12x.moe._shared.kernels import reference

    b, e = binding, binding.experts
    # The kernels skip a route to no expert, and the references know none.
    valid = (b.topk_ids >= 0) & (b.topk_ids < b.weight_E)
    routing = b.topk_ids * valid, b.topk_weights * valid, b.weight_E, b.k, b.n
    options = {"activation": e.activation, "swiglu_limit": b.swiglu_limit}
    if e.source_format == "modelopt_nvfp4":
        assert e.plan.w13_layout == "w13", "these references take the up rows first"
    if b.implementation == "w4a16":
        direct = b.execution_plan.decode_config.w4a16_route_mode == "direct"
        assert direct or b.route_expert_map is not None or valid.all()
        w = e.representation.value
        assert (w.micro_w13_scale, w.micro_w2_scale) == (w.w13_scale, w.w2_scale)
        weights = [w.w13, w.w13_scale, w.w13_global_scale, w.w2, w.w2_scale, w.w2_global_scale]
        compute = reference.moe_reference_w4a16_f32
        if e.source_format == "fp4_e8m0_k32":
            weights[1::3] = map(_plain_mx_scales, weights[1::3])
            compute, options["w13_layout"] = (
                reference.moe_reference_w4a16_fp4_e8m0_k32,
                w.w13_layout,
            )
        y = compute(b.a, *weights, *routing, **options)
    else:
        y = reference.moe_reference_nvfp4(
            *(b.a, e.w1_fp4, e.w1_blockscale, e.w1_alphas, e.w2_fp4, e.w2_blockscale, e.w2_alphas),
            *(e.a1_gscale, e.a2_gscale, *routing),
            quant_scale_math="micro" if b.implementation == "micro" else "dynamic_fast",
            **options,
        )
    b.output.copy_(y)
    moe_weights.append(weakref.ref(e.w1_fp4))


def fill_outputs():
    from b12x.attention import paged
    from b12x.gemm import blockscaled
    from b12x.moe import fused_moe

    follow(blockscaled, "mm_block_fp8", _fp8)
    follow(blockscaled, "mm_nvfp4", _nvfp4)
    follow(blockscaled, "mm_mxfp4", _mxfp4)
    follow(blockscaled, "mm", _packed)
    follow(paged, "run", _attention)
    follow(fused_moe, "run", _moe)
