"""The q/k norm, RoPE and the write to the KV cache, in one launch."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.heads import (
    Angles,
    HeadNorm,
    HeadShape,
    finish_heads,
    load_angles,
    load_weight,
    normalize_values,
)
from glowplug.backends.triton.kernels.indices import load_indices
from glowplug.backends.triton.kernels.kv_cache import (
    CacheLayout,
    kernels_by_itemsize,
    store_in_slot,
)
from glowplug.backends.triton.kernels.operands import narrow
from glowplug.backends.triton.kernels.parts import Parts, load_sums


@triton.jit
def norm_rope(
    q_ptr: tl.tensor,
    q_wide_ptr: tl.tensor,
    q_num_narrow: tl.int32,
    q_num_wide: tl.int32,
    stride_q_part: tl.int64,
    stride_q_token: tl.int64,
    k_ptr: tl.tensor,
    k_wide_ptr: tl.tensor,
    k_num_narrow: tl.int32,
    k_num_wide: tl.int32,
    stride_k_part: tl.int64,
    stride_k_token: tl.int64,
    v_ptr: tl.tensor,
    v_wide_ptr: tl.tensor,
    v_num_narrow: tl.int32,
    v_num_wide: tl.int32,
    stride_v_part: tl.int64,
    stride_v_token: tl.int64,
    q_weight_ptr: tl.tensor,
    q_norm_kind: tl.int32,
    q_eps: tl.float32,
    k_weight_ptr: tl.tensor,
    k_norm_kind: tl.int32,
    k_eps: tl.float32,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    stride_cos: tl.int64,
    stride_sin: tl.int64,
    second_angle_offset: tl.int32,
    stride_q_head: tl.int64,
    stride_k_head: tl.int64,
    stride_v_head: tl.int64,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    num_heads: tl.int32,
    num_kv_heads: tl.int32,
    blocks_per_token: tl.int32,
    writes_cache: tl.int32,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    stride_slots: tl.int32,
    num_slots: tl.int64,
    stride_page: tl.int64,
    stride_slot: tl.int32,
    stride_head: tl.int64,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    V_NORM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finish the heads of q, k and v, each of which comes as `Parts`.

    v is only summed, and with V_NORM normalized, by k's epsilon and with no weight.

    Grid: (tokens * blocks_per_token,). A token's blocks of heads are those of q, of k and then of
    v, so a launch with fewer blocks leaves v out.

    q goes to `q_out: [tokens, num_heads, HEAD_DIM]`. With `writes_cache`, k and v go to their
    slots. Otherwise they go to `k_out` and `v_out: [tokens, num_kv_heads, HEAD_DIM]`.
    """
    wait_for_inputs(PDL)
    token = tl.program_id(0) // blocks_per_token
    block = tl.program_id(0) % blocks_per_token
    first_k_block = tl.cdiv(num_heads, BLOCK_HEADS)
    first_v_block = first_k_block + tl.cdiv(num_kv_heads, BLOCK_HEADS)
    is_q = block < first_k_block
    is_v = block >= first_v_block

    # Choosing the tensors first lets the three kinds of block share one copy of the code.
    if is_q:
        parts = Parts(q_ptr, q_wide_ptr, q_num_narrow, q_num_wide, stride_q_part, stride_q_token)
        norm = HeadNorm(q_weight_ptr, q_norm_kind, q_eps)
        stride_source = stride_q_head
        out_ptr = q_out_ptr
    elif is_v:
        parts = Parts(v_ptr, v_wide_ptr, v_num_narrow, v_num_wide, stride_v_part, stride_v_token)
        norm = HeadNorm(k_weight_ptr, tl.zeros_like(k_norm_kind), k_eps)
        stride_source = stride_v_head
        out_ptr = v_out_ptr
        block -= first_v_block
    else:
        parts = Parts(k_ptr, k_wide_ptr, k_num_narrow, k_num_wide, stride_k_part, stride_k_token)
        norm = HeadNorm(k_weight_ptr, k_norm_kind, k_eps)
        stride_source = stride_k_head
        out_ptr = k_out_ptr
        block -= first_k_block
    count = tl.where(is_q, num_heads, num_kv_heads)
    to_cache = (writes_cache != 0) & ~is_q
    slot = load_indices(slots_ptr, token, stride_slots, to_cache)

    heads = block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = (heads < count) & (dims < HEAD_DIM)
    SHAPE: tl.constexpr = HeadShape(HEAD_DIM, BLOCK_D, ROTARY_DIM, INTERLEAVED)
    weight = load_weight(norm, SHAPE)
    angles = Angles(cos_ptr, sin_ptr, stride_cos, stride_sin, second_angle_offset)
    cos_and_sin = load_angles(angles, token, SHAPE)
    # Long batches have a single part, so more at once would only cost them registers.
    sums = load_sums((parts,), token, (heads * stride_source + dims,), (mask,), AT_ONCE=1)
    x = narrow(sums[0], q_ptr.dtype.element_ty)
    if not is_v:
        x = finish_heads(x, norm, weight, cos_and_sin, SHAPE)
    elif V_NORM:
        x = normalize_values(x, k_eps, HEAD_DIM)

    if to_cache:
        cache_ptr = v_cache_ptr if is_v else k_cache_ptr
        if k_scale_ptr is None:
            scale_ptr: tl.constexpr = None
        else:
            scale_ptr = v_scale_ptr if is_v else k_scale_ptr
        layout = CacheLayout(num_slots, stride_page, stride_slot, stride_head)
        store_in_slot(x, cache_ptr, scale_ptr, slot, heads, dims, mask, layout, PAGE_SIZE)
    else:
        tl.store(out_ptr + (token.to(tl.int64) * count + heads) * HEAD_DIM + dims, x, mask)


# What `Kernel` may assume of the parameters up to `stride_sin`. `rope_attention` has them too.
HEAD_MULTIPLES = {f"stride_{name}_{axis}": 8 for name in "qkv" for axis in ("part", "token")}
UNALIGNED_HEAD_POINTERS = ("q_weight_ptr", "k_weight_ptr", "cos_ptr", "sin_ptr")

NORM_ROPE = kernels_by_itemsize(
    norm_rope,
    multiples={**HEAD_MULTIPLES, "stride_q_head": 8, "stride_k_head": 8, "stride_v_head": 8},
    unaligned=(*UNALIGNED_HEAD_POINTERS, "slots_ptr"),
)
