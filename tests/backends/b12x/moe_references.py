"""Compute an MoE binding's result with b12x's CPU references, from the tensors that it was given.

The references take weights as a checkpoint has them, and b12x has no inverse of its packing. So its
packing code is made to pack each element's own position, which shows where that element goes. None
of this uses our layouts.
"""

import weakref
from functools import cache

import torch

MX_BLOCK = 32

# Weak references to the weights of each MoE call, for a test that they are freed.
moe_weights = []


def fill_moe(_, binding):
    experts = binding.experts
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
    if binding.quant_mode == "w4a16":
        # All but one of these kernels only skip such an id if they are given an expert map.
        is_direct = binding.execution_plan.decode_config.w4a16_route_mode == "direct"
        checks_ids = is_direct and experts.plan.w4a16_weight_layout == "modelopt"
        assert checks_ids or binding.route_expert_map is not None or is_expert.all()
        out = _with_16_bit_activations(experts, arguments)
    elif binding.quant_mode == "w4a8_mx":
        out = _with_mxfp8_activations(experts, binding.implementation, arguments)
    else:
        out = _with_nvfp4_activations(experts, binding, arguments)
    binding.output.copy_(out)
    moe_weights.append(weakref.ref(experts.w1_fp4))


def _with_nvfp4_activations(experts, binding, arguments):
    from b12x.moe._shared.kernels import reference

    assert experts.plan.w13_layout == "w13", "this reference takes the up rows first"
    a1_gscale = experts.a1_gscale
    if binding.decode_config.nvfp4_share_input:
        # The kernel then reads only the first expert's.
        a1_gscale = a1_gscale[0].expand_as(a1_gscale)
    return reference.moe_reference_nvfp4(
        w1_fp4=experts.w1_fp4,
        w1_blockscale=experts.w1_blockscale,
        w1_alphas=experts.w1_alphas,
        w2_fp4=experts.w2_fp4,
        w2_blockscale=experts.w2_blockscale,
        w2_alphas=experts.w2_alphas,
        a1_gscale=a1_gscale,
        a2_gscale=experts.a2_gscale,
        quant_scale_math="micro" if binding.implementation == "micro" else "dynamic_fast",
        **arguments,
    )


def _with_16_bit_activations(experts, arguments):
    from b12x._lib.intrinsics import swizzle_block_scale
    from b12x.moe._shared.kernels import reference

    packed = experts.representation.value
    first, down = packed.w13, packed.w2
    if packed.weight_layout == "packed":
        first, down = _unpack_a16_values(first), _unpack_a16_values(down)
    else:
        assert packed.micro_w13_scale is packed.w13_scale
        assert packed.micro_w2_scale is packed.w2_scale
        assert packed.w13_layout == "w31"
    first_scales = _unpack_a16_scales(packed.w13_scale)
    down_scales = _unpack_a16_scales(packed.w2_scale)
    if experts.source_format == "fp4_e8m0_k32":
        return reference.moe_reference_w4a16_fp4_e8m0_k32(
            w1_fp4=first,
            w1_e8m0_scale=first_scales,
            w1_alphas=packed.w13_global_scale,
            w2_fp4=down,
            w2_e8m0_scale=down_scales,
            w2_alphas=packed.w2_global_scale,
            w13_layout="w31",
            **arguments,
        )
    if packed.is_gated:
        # The kernels take the gate's rows first, and this reference takes those of up.
        first = first.roll(packed.intermediate_size, 1)
        first_scales = first_scales.roll(packed.intermediate_size, 1)
    # The kernels leave FP4 values 2 ** 126 too small. 2 ** 7 of that is put into the block scales.
    return reference.moe_reference_w4a16_f32(
        w1_fp4=first,
        w1_blockscale=swizzle_block_scale(_as_e4m3(decode_a16_scales(first_scales) / 2**7)),
        w1_alphas=packed.w13_global_scale * 2.0**-119,
        w2_fp4=down,
        w2_blockscale=swizzle_block_scale(_as_e4m3(decode_a16_scales(down_scales) / 2**7)),
        w2_alphas=packed.w2_global_scale * 2.0**-119,
        **arguments,
    )


def _with_mxfp8_activations(experts, implementation, arguments):
    from b12x.moe._shared.kernels import reference

    packed = experts.representation.value
    first, first_scales = _unpack_a8(packed.w13_rp, packed.w13_sfb)
    down, down_scales = _unpack_a8(packed.w2_rp, packed.w2_sfb)
    weights = {
        "w1_fp4": first,
        "w1_alphas": experts.w1_alphas,
        "w2_fp4": down,
        "w2_alphas": experts.w2_alphas,
        # The kernels take the rows of up first.
        "w13_layout": "w13",
    }
    if implementation == "micro":
        # This kernel neither quantizes nor clamps.
        return reference.moe_reference_w4a16_fp4_e8m0_k32(
            w1_e8m0_scale=first_scales,
            w2_e8m0_scale=down_scales,
            **weights,
            **arguments | {"swiglu_limit": None},
        )
    return reference.moe_reference_w4a8_mx(
        w1_mx_scales=first_scales,
        w1_residual=None,
        w2_mx_scales=down_scales,
        w2_residual=None,
        **weights,
        **arguments,
    )


def decode_a16_scales(codes):
    """Move the bits of packed NVFP4 block scales into bfloat16, as the 16-bit kernels do."""
    codes = codes.view(torch.uint8).to(torch.int16)
    return ((codes & 0x80) << 7 | (codes & 0x7F) << 4).view(torch.bfloat16).float()


def _as_e4m3(scales):
    return scales.to(torch.float8_e4m3fn)


def _nibbles(values):
    return torch.stack([values & 0xF, values >> 4], -1).flatten(-2)


def _bytes(nibbles):
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _trace(pack, rows, columns):
    """Return where `pack` puts each element of `[rows, columns]`. It need only keep four bits."""
    positions = torch.arange(rows * columns).view(rows, columns)
    sources = torch.zeros(rows * columns, dtype=torch.int64)
    for shift in range(0, (rows * columns).bit_length(), 4):
        four_bits = ((positions >> shift) & 0xF).to(torch.uint8)
        sources |= pack(four_bits).long().flatten() << shift
    return sources.argsort().view(rows, columns)


@cache
def _a16_value_places(n, k):
    from b12x.moe._shared.kernels.w4a16.prepare import _repack_weight

    def pack(nibbles):
        packed = _repack_weight(_bytes(nibbles)[None], size_k=k, size_n=n)
        return _nibbles(packed.view(torch.uint8))

    return _trace(pack, n, k)


def _unpack_a16_values(packed):
    n, k = packed.shape[2] // 2, 16 * packed.shape[1]
    nibbles = _nibbles(packed.view(torch.uint8).flatten(1))
    return _bytes(nibbles[:, _a16_value_places(n, k)])


@cache
def _a16_scale_places(n, blocks):
    from b12x.moe._shared.kernels.w4a16.prepare import _pack_e8m0_k32_scales

    def pack(scales):
        return _pack_e8m0_k32_scales(scales[None], size_k=MX_BLOCK * blocks, size_n=n)

    return _trace(pack, n, blocks)


def _unpack_a16_scales(packed):
    """Both formats have their scales in one order."""
    _, blocks, n = packed.shape
    return packed.flatten(1)[:, _a16_scale_places(n, blocks)]


def pack_a8_values(values):
    """b12x's packing of one expert, by its code for the CPU."""
    from b12x.moe.fused_moe import _impl

    n, k = len(values), 2 * values.shape[1]
    packed = torch.empty(_impl._w4a8_rp_shape(n, k), dtype=torch.int32)
    _impl._copy_qweight_to_w4a8_rp_inplace(packed, values.view(torch.int32), size_k=k, size_n=n)
    return packed


def pack_a8_scales(scales):
    from b12x.moe.fused_moe import _impl

    n, k = len(scales), MX_BLOCK * scales.shape[1]
    packed = torch.empty(_impl._w4a8_sfb_shape(n, k), dtype=torch.int32)
    _impl._copy_scale_grid_to_w4a8_sfb_inplace(packed, scales, rows=n, k_dim=k)
    return packed


@cache
def _a8_places(n, k):
    value_places = _trace(lambda values: pack_a8_values(values).view(torch.uint8), n, k // 2)
    scale_places = _trace(lambda scales: pack_a8_scales(scales).view(torch.uint8), n, k // MX_BLOCK)
    return value_places, scale_places


def _unpack_a8(values, scales):
    value_places, scale_places = _a8_places(256 * values.shape[1], 128 * values.shape[2])
    values, scales = values.view(torch.uint8).flatten(1), scales.view(torch.uint8).flatten(1)
    return values[:, value_places], scales[:, scale_places]
