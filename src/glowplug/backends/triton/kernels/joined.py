"""Products of several layers that read the same rows, in one launch. Each keeps its own buffers."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.activations import activate
from glowplug.backends.triton.kernels.add_norm import STREAM_MULTIPLES, prefetch_norm_weight
from glowplug.backends.triton.kernels.addresses import Inputs, TileConfig, Weights
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.gemm import Bias, Output, start_tile, write_tile
from glowplug.backends.triton.kernels.late_norm import EarlyHalf, Stream, add_and_weigh
from glowplug.backends.triton.kernels.parts import Parts
from glowplug.backends.triton.kernels.prefetch import prefetch_weights
from glowplug.backends.triton.kernels.tiles import grouped_tile, multiply
from glowplug.jit.binary import Kernel


@triton.jit
def _pick(layer: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """Return the argument of layer 0, 1 or 2. It keeps the alignment that all three have."""
    return tl.where(layer == 0, first, tl.where(layer == 1, second, third))


@triton.jit
def joined_gemm(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bias_size: tl.int32,
    n: tl.int32,
    second_x_ptr: tl.tensor,
    second_x_scale_ptr: tl.tensor,
    second_row_scale_ptr: tl.tensor,
    second_w_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    second_global_ptr: tl.tensor,
    second_bias_ptr: tl.tensor,
    second_bias_size: tl.int32,
    second_n: tl.int32,
    third_x_ptr: tl.tensor,
    third_x_scale_ptr: tl.tensor,
    third_row_scale_ptr: tl.tensor,
    third_w_ptr: tl.tensor,
    third_scale_ptr: tl.tensor,
    third_global_ptr: tl.tensor,
    third_bias_ptr: tl.tensor,
    third_bias_size: tl.int32,
    third_n: tl.int32,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    num_tokens: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    starts_early: tl.int32,
    starts_norm: tl.int32,
    hidden_ptr: tl.tensor,
    stride_hidden: tl.int64,
    sum_ptr: tl.tensor,
    narrow_parts_ptr: tl.tensor,
    wide_parts_ptr: tl.tensor,
    num_narrow: tl.int32,
    num_wide: tl.int32,
    stride_part: tl.int64,
    stride_token: tl.int64,
    branch_scale: tl.float32,
    norm_weight_ptr: tl.tensor,
    norm_weight_offset: tl.float32,
    squares_ptr: tl.tensor,
    NORM_BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`gemm` for three layers, whose results lie side by side. Grid: (output tiles, splits of K).

    out: [num_tokens, n + second_n + third_n]. With several splits, each writes that shape in
    float32 to its part of `partial` instead.

    Each layer has its own input, since a stored activation scale is a layer's own. To join only
    two layers, pass a `third_n` of 0.

    With `starts_norm`, the kernel makes its own input from the parameters that follow, as
    `late_norm.py` describes. All layers' `x` is then one scratch tensor, `[column tiles,
    num_tokens, k]`, and there is one tile of rows. A variant that cannot do this has None for those
    pointers.
    """
    # No tile spans two layers, so each layer's last one may be ragged.
    second_tile = tl.cdiv(n, BLOCK_N)
    third_tile = second_tile + tl.cdiv(second_n, BLOCK_N)
    column_tiles = third_tile + tl.cdiv(third_n, BLOCK_N)
    tile_m, tile_n = grouped_tile(tl.program_id(0), tl.cdiv(num_tokens, BLOCK_M), column_tiles)
    layer = (tile_n >= second_tile).to(tl.int32) + (tile_n >= third_tile).to(tl.int32)

    x_ptr = _pick(layer, x_ptr, second_x_ptr, third_x_ptr)
    if x_scale_ptr is not None:
        x_scale_ptr = _pick(layer, x_scale_ptr, second_x_scale_ptr, third_x_scale_ptr)
    if row_scale_ptr is not None:
        row_scale_ptr = _pick(layer, row_scale_ptr, second_row_scale_ptr, third_row_scale_ptr)
    w_ptr = _pick(layer, w_ptr, second_w_ptr, third_w_ptr)
    if scale_ptr is not None:
        scale_ptr = _pick(layer, scale_ptr, second_scale_ptr, third_scale_ptr)
    if global_ptr is not None:
        global_ptr = _pick(layer, global_ptr, second_global_ptr, third_global_ptr)
    bias_ptr = _pick(layer, bias_ptr, second_bias_ptr, third_bias_ptr)

    CONFIG: tl.constexpr = TileConfig(
        FORMAT=FORMAT,
        ROW_MAJOR=ROW_MAJOR,
        WGMMA_ORDER=WGMMA_ORDER,
        ROW_SCALES=ROW_SCALES,
        RAGGED_K=RAGGED_K,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
        SLICE_K=128 if BLOCK_K > 128 else BLOCK_K,
        SWAP=SWAP,
        STAGES=STAGES,
        WAIT_EACH_STEP=WAIT_EACH_STEP,
        UNIT_SCALES=UNIT_SCALES,
        GROUP=GROUP,
        ZERO_POINTS=ZERO_POINTS,
    )
    width = _pick(layer, n, second_n, third_n)
    weights = Weights(w_ptr, scale_ptr, global_ptr, width)
    tile_in_layer = tile_n - _pick(layer, 0, second_tile, third_tile)
    if hidden_ptr is not None:
        prefetch_norm_weight(norm_weight_ptr, tl.where(starts_norm != 0, k, 0), PDL)
    first_step, end_step = start_tile(weights, tile_m, tile_in_layer, k, starts_early, CONFIG, PDL)
    if hidden_ptr is not None:
        x_ptr += tl.where(starts_norm != 0, tile_n * num_tokens, 0) * stride_x
        if starts_norm != 0:
            add_and_weigh(
                Stream(hidden_ptr, stride_hidden, sum_ptr, branch_scale),
                Parts(
                    narrow_parts_ptr,
                    wide_parts_ptr,
                    num_narrow,
                    num_wide,
                    stride_part,
                    stride_token,
                ),
                EarlyHalf(norm_weight_ptr, norm_weight_offset, x_ptr, squares_ptr),
                num_tokens=num_tokens,
                k=k,
                first_column=first_step * BLOCK_K,
                end_column=tl.minimum(end_step * BLOCK_K, k),
                reports=tile_n == 0,
                BLOCK=NORM_BLOCK,
            )

    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    write_tile(
        inputs=Inputs(
            value_ptr=x_ptr,
            scale_ptr=x_scale_ptr,
            row_scale_ptr=row_scale_ptr,
            stride=stride_x,
            num_rows=num_tokens,
            rows=rows,
            live=rows < num_tokens,
        ),
        weights=weights,
        bias=Bias(bias_ptr, _pick(layer, bias_size, second_bias_size, third_bias_size)),
        output=Output(
            ptr=out_ptr,
            partial_ptr=partial_ptr,
            first_column=_pick(layer, 0, n, n + second_n),
            width=width,
            stride=n + second_n + third_n,
        ),
        tile_n=tile_in_layer,
        k=k,
        first_step=first_step,
        end_step=end_step,
        config=CONFIG,
    )


@triton.jit
def gated_gemm(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bias_size: tl.int32,
    up_ptr: tl.tensor,
    up_scale_ptr: tl.tensor,
    up_global_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    up_bias_size: tl.int32,
    up_first_row: tl.int32,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    n: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    starts_early: tl.int32,
    ACT_FN: tl.constexpr,
    FORMAT: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out: [num_tokens, n] = act(x @ w.T + bias) * (x @ up.T + up_bias)`. Grid: (column tiles,).

    `x` has at most BLOCK_M rows, in 16 bits. The rows of up start at `up_first_row` of its
    buffers, which BLOCK_N divides: one layer may store gate above up. Both bias sizes are `n`, or
    0 for no bias.
    """
    rows = tl.arange(0, BLOCK_M)
    live = rows < num_tokens
    first_row = tl.program_id(0) * BLOCK_N
    gate, up = _gate_and_up(
        inputs=Inputs(
            value_ptr=x_ptr,
            scale_ptr=None,
            row_scale_ptr=None,
            stride=stride_x,
            num_rows=num_tokens,
            rows=rows,
            live=live,
        ),
        gate=Weights(w_ptr, scale_ptr, global_ptr, up_first_row + n),
        up=Weights(up_ptr, up_scale_ptr, up_global_ptr, up_first_row + n),
        first_row=first_row,
        up_first_row=up_first_row,
        k=k,
        starts_early=starts_early,
        config=TileConfig(
            FORMAT=FORMAT,
            ROW_MAJOR=ROW_MAJOR,
            WGMMA_ORDER=WGMMA_ORDER,
            ROW_SCALES=ROW_SCALES,
            RAGGED_K=RAGGED_K,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            SLICE_K=128 if BLOCK_K > 128 else BLOCK_K,
            SWAP=SWAP,
            STAGES=STAGES,
            WAIT_EACH_STEP=WAIT_EACH_STEP,
            UNIT_SCALES=UNIT_SCALES,
            GROUP=GROUP,
            ZERO_POINTS=ZERO_POINTS,
        ),
        PDL=PDL,
    )

    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    columns = first_row + tl.arange(0, BLOCK_N)[None, :]
    gate += tl.load(bias_ptr + columns, columns < bias_size, other=0.0).to(tl.float32)
    up_bias_ptrs = up_bias_ptr + up_first_row + columns
    up += tl.load(up_bias_ptrs, columns < up_bias_size, other=0.0).to(tl.float32)
    # Round after each step, as separate layers and torch's activation do.
    gate = activate(gate.to(DTYPE).to(tl.float32), 0.0, ACT_FN)
    out = gate.to(DTYPE).to(tl.float32) * up.to(DTYPE).to(tl.float32)
    tl.store(out_ptr + rows[:, None] * n + columns, out.to(DTYPE), live[:, None] & (columns < n))


@triton.jit
def _gate_and_up(
    inputs: Inputs,
    gate: Weights,
    up: Weights,
    first_row: tl.tensor,
    up_first_row: tl.tensor,
    k: tl.tensor,
    starts_early: tl.tensor,
    config: TileConfig,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Wait for the inputs, and return a tile of both products over the whole of K."""
    steps = tl.cdiv(k, config.BLOCK_K)
    prefetch_weights(gate, first_row, k, 0, steps, starts_early, config, PDL)
    prefetch_weights(up, up_first_row + first_row, k, 0, steps, starts_early, config, PDL)
    wait_for_inputs(PDL)
    return multiply(
        inputs=inputs,
        weights=gate,
        second_weights=up,
        first_row=first_row,
        k=k,
        first_step=0,
        end_step=steps,
        config=config,
        second_offset=up_first_row,
    )


JOINED_GEMM = Kernel(
    joined_gemm,
    multiples=STREAM_MULTIPLES | {"n": 8, "second_n": 8, "third_n": 8, "k": 8, "stride_x": 8},
)
GATED_GEMM = Kernel(gated_gemm, multiples={"up_first_row": 64, "n": 8, "k": 8, "stride_x": 8})
