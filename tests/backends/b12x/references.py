"""Give a dry run values: b12x's own CPU references compute what its kernels would have.

A dry run launches nothing, so b12x's functions return unwritten memory. After `fill_outputs`, each
of them is followed by a function that writes the result. That of MoE is in `moe_references`.
"""

import math
from functools import wraps

import torch

from tests.backends.b12x.moe_references import fill_moe

FP8_BLOCK = 128
NVFP4_BLOCK = 16
MX_BLOCK = 32


def fill_outputs():
    """Patch b12x for the rest of this process."""
    from b12x.attention import dense_mla, paged
    from b12x.gemm import blockscaled
    from b12x.moe import fused_moe

    follow(blockscaled, "mm_block_fp8", _fill_mm_block_fp8)
    follow(blockscaled, "mm_nvfp4", _fill_mm_nvfp4)
    follow(blockscaled, "mm_mxfp4", _fill_mm_mxfp4)
    follow(blockscaled, "mm", _fill_mm)
    follow(paged, "run", _fill_attention)
    follow(dense_mla, "run", _fill_latent_attention)
    follow(fused_moe, "run", fill_moe)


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


def _fill_latent_attention(result, *, binding):
    """As b12x's kernel does without splits, this leaves alone a row that sees no key."""
    from b12x.attention import dense_mla

    starts = binding.cu_seqlens_q.tolist()
    assert starts == list(range(len(binding.q) + 1))
    for row in binding.cache_seqlens.nonzero().flatten().tolist():
        rows = slice(row, row + 1)
        binding.output[rows], _ = dense_mla.reference(
            binding.q[rows],
            binding.kv_cache,
            binding.page_table[rows],
            binding.cache_seqlens[rows],
            binding.cu_seqlens_q[:2],
            sm_scale=binding.sm_scale,
        )
