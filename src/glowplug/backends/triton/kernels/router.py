"""An MoE layer's router: each token's logits, its `top_k` experts and their weights."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.add_norm import (
    STREAM_MULTIPLES,
    add_norm,
    prefetch_norm_weight,
)
from glowplug.backends.triton.kernels.dependent import prefetch_to_l2, wait_for_inputs
from glowplug.jit.binary import Kernel


@triton.jit
def _prefetch_weight(w_ptr: tl.tensor, num_values: tl.tensor, PDL: tl.constexpr) -> None:
    """Every program reads the whole weight, so they take turns at asking for its pieces."""
    PIECE_BYTES: tl.constexpr = 64 * 1024
    VALUE_BYTES: tl.constexpr = 2
    if PDL:
        num_bytes = num_values * VALUE_BYTES
        num_pieces = tl.cdiv(num_bytes, PIECE_BYTES).to(tl.int32)
        for piece in range(tl.program_id(0), num_pieces, tl.num_programs(0)):
            prefetch_to_l2(w_ptr, piece * PIECE_BYTES, PIECE_BYTES, num_bytes, PDL)


@triton.jit
def _multiply(
    x_ptrs: tl.tensor,
    w_ptrs: tl.tensor,
    live: tl.tensor,
    is_expert: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return float32 `x @ w.T`. The pointers are those of the first value of each row."""
    columns = tl.arange(0, BLOCK_K)[None, :]
    x_ptrs = x_ptrs[:, None] + columns
    w_ptrs = w_ptrs[:, None] + columns
    acc = tl.zeros((live.shape[0], is_expert.shape[0]), tl.float32)
    for first in range(0, k, BLOCK_K):
        within_k = columns < k - first
        x = tl.load(x_ptrs + first, live[:, None] & within_k, other=0.0)
        w = tl.load(w_ptrs + first, is_expert[:, None] & within_k, other=0.0)
        acc = tl.dot(x, w.T, acc)
    return acc


@triton.jit
def _rank(logits: tl.tensor, is_expert: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Return each 16-bit logit's place among the `top_k` largest of its row, or else -1.

    The rows are ranked by integer keys, with the logit in the upper half and the expert in the
    lower. No two keys of a row are equal, so each place is given exactly once, even among NaNs.
    """
    MAGNITUDE: tl.constexpr = 0x7FFF
    HALF_RANGE: tl.constexpr = 1 << 16
    BELOW_ALL: tl.constexpr = -(1 << 31)
    bits = logits.to(tl.int16, bitcast=True).to(tl.int32)
    # These integers are in the order of the floats, and both zeros become 0.
    ordered = tl.where(bits < 0, -(bits & MAGNITUDE), bits)
    # Of equal logits, that of the lower expert gets the larger key.
    tie_breaks = HALF_RANGE - 1 - tl.arange(0, logits.shape[1])
    keys = tl.where(is_expert[None, :], ordered * HALF_RANGE + tie_breaks[None, :], BELOW_ALL)
    ranks = tl.full(logits.shape, -1, tl.int32)
    for rank in range(top_k):
        is_largest = keys == tl.max(keys, 1)[:, None]
        ranks = tl.where(is_largest, rank, ranks)
        keys = tl.where(is_largest, BELOW_ALL, keys)
    return ranks


@triton.jit
def route_tokens(
    hidden_ptr: tl.tensor,
    stride_hidden: tl.int64,
    sum_ptr: tl.tensor,
    adds: tl.int32,
    narrow_parts_ptr: tl.tensor,
    wide_parts_ptr: tl.tensor,
    num_narrow: tl.int32,
    num_wide: tl.int32,
    stride_part: tl.int64,
    stride_token: tl.int64,
    branch_scale: tl.float32,
    has_post_norm: tl.int32,
    post_weight_ptr: tl.tensor,
    post_weight_offset: tl.float32,
    post_eps: tl.float32,
    post_rounds_twice: tl.int32,
    weight_ptr: tl.tensor,
    weight_offset: tl.float32,
    eps: tl.float32,
    rounds_twice: tl.int32,
    normalizes: tl.int32,
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    route_weight_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_experts: tl.int32,
    top_k: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    has_bias: tl.int32,
    renormalize: tl.int32,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Choose the experts with the largest logits, `x @ w.T + bias`. Grid: (blocks of tokens,).

    x: [num_tokens, k]; w: contiguous [num_experts, k]; bias: [num_experts].
    ids, route_weight: [num_tokens, top_k], from the largest logit down. The weights are a softmax
    over the chosen experts if `renormalize`, and otherwise over all.

    One tile holds all experts, and `top_k` is at most their number.

    With `normalizes`, the grid is (tokens,). A program first makes its own row of `x`, which must
    be contiguous, as `add_norm` does from the parameters and constexprs of the same names.
    """
    _prefetch_weight(w_ptr, num_experts.to(tl.int64) * k, PDL)
    prefetch_norm_weight(weight_ptr, tl.where(normalizes != 0, k, 0), PDL)
    wait_for_inputs(PDL)
    if normalizes != 0:
        add_norm(
            hidden_ptr,
            stride_hidden,
            sum_ptr,
            adds,
            narrow_parts_ptr,
            wide_parts_ptr,
            num_narrow,
            num_wide,
            stride_part,
            stride_token,
            branch_scale,
            has_post_norm,
            post_weight_ptr,
            post_weight_offset,
            post_eps,
            post_rounds_twice,
            weight_ptr,
            weight_offset,
            eps,
            rounds_twice,
            stream_scale_ptr=None,
            scales_stream=0,
            rows_ptr=None,
            keeps_rows=0,
            out_ptr=x_ptr,
            scale_ptr=None,
            row_scale_ptr=None,
            input_scale_ptr=None,
            second_scale_ptr=None,
            third_scale_ptr=None,
            copies=1,
            stride_out=0,
            stride_scale=0,
            num_rows=num_tokens,
            k=k,
            FORMAT="a16",
            WGMMA_ORDER=False,
            PLAIN=False,
            CHUNKS=CHUNKS,
            BLOCK=BLOCK,
            PARTS_AT_ONCE=PARTS_AT_ONCE,
            # This program has waited already.
            PDL=False,
        )
        # The threads that load the row are not those that stored it.
        tl.debug_barrier()

    tokens_per_program = tl.where(normalizes != 0, 1, BLOCK_TOKENS)
    rows = tl.arange(0, BLOCK_TOKENS)
    tokens = tl.program_id(0).to(tl.int64) * tokens_per_program + rows
    experts = tl.arange(0, BLOCK_EXPERTS)
    live = (rows < tokens_per_program) & (tokens < num_tokens)
    is_expert = experts < num_experts

    bias = tl.load(bias_ptr + experts, is_expert & (has_bias != 0), other=0.0)
    x_ptrs = x_ptr + tokens * stride_x
    w_ptrs = w_ptr + experts.to(tl.int64) * k
    acc = _multiply(x_ptrs, w_ptrs, live, is_expert, k, BLOCK_K)
    # A 16-bit linear layer rounds here, and the rounding can decide between two experts.
    logits = (acc + bias.to(tl.float32)[None, :]).to(x_ptr.dtype.element_ty)

    ranks = _rank(logits, is_expert, top_k)
    chosen = ranks >= 0
    in_softmax = tl.where(renormalize != 0, chosen, is_expert[None, :])
    scores = tl.where(in_softmax, logits.to(tl.float32), -float("inf"))
    exponentials = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = exponentials / tl.sum(exponentials, 1)[:, None]

    routes = tokens[:, None] * top_k + ranks
    tl.store(ids_ptr + routes, experts[None, :], live[:, None] & chosen)
    tl.store(route_weight_ptr + routes, weights, live[:, None] & chosen)


ROUTE_TOKENS = Kernel(
    route_tokens, multiples=STREAM_MULTIPLES | {"k": 8, "stride_x": 8}, unaligned=("bias_ptr",)
)
