"""The main loop that GEMM and MoE share: load a weight tile, decode it, multiply.

Weights lie as `layout.TiledLayout` packs them: panels of 128 rows, each a run of 128 x 128 tiles.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.decode import (
    decode_fp4,
    decode_fp8,
    mx_factors,
    mx_remainder,
    nvfp4_factors,
)


@triton.jit
def grouped_tile(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Walk bands of 8 row tiles, so that programs which run together share operands in L2."""
    first = index // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    index -= first * column_tiles
    return first + index % height, index // height


@triton.jit
def _tile_start(
    first_row: tl.tensor,
    k_tiles: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    STEPS: tl.constexpr = 128 // BLOCK_K
    panel = ((first_row >> 7).to(tl.int64) * k_tiles * 128 + (first_row & 127)) * WIDTH
    return panel + (step // STEPS * (128 * WIDTH) + step % STEPS * (WIDTH // STEPS))


@triton.jit
def _load_tile(
    ptr: tl.tensor,
    first_row: tl.tensor,
    k_tiles: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_N, BLOCK_K] weights' worth from an array with WIDTH elements per tile row."""
    SPAN: tl.constexpr = WIDTH * BLOCK_K // 128
    ptr += _tile_start(first_row, k_tiles, step, WIDTH, BLOCK_K)
    return tl.load(ptr + (tl.arange(0, BLOCK_N)[:, None] * WIDTH + tl.arange(0, SPAN)[None, :]))


@triton.jit
def _scale_bytes(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Split words into scales. Triton fetches ahead only what has four bytes or more per thread."""
    even, odd = tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)
    scales = tl.join(even, odd).to(tl.uint8).reshape(words.shape[0], words.shape[1] * 4)
    if FORMAT == "nvfp4":
        scales = scales.to(tl.float8e4nv, bitcast=True)
    return scales


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        return tl.dot(w, x.T, acc)
    else:
        return tl.dot(x, w.T, acc)


@triton.jit
def _wait_for(acc: tl.tensor) -> tl.tensor:
    """Triton waits for a product before any use of its result. The assembler removes the copy."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [acc], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _along_rows(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Shape one value per token to broadcast over the accumulator."""
    if SWAP:
        return values[None, :]
    else:
        return values[:, None]


@triton.jit
def _accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    w_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    first_row: tl.tensor,
    k_tiles: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Add one K step to `acc`."""
    FP4: tl.constexpr = FORMAT == "nvfp4" or FORMAT == "mxfp4"
    if NATIVE and (FP4 or FORMAT == "mxfp8"):
        WORDS: tl.constexpr = 2 if FORMAT == "nvfp4" else 1
        KIND: tl.constexpr = "e2m1" if FP4 else "e4m3"
        word_ptr = scale_ptr.to(tl.pointer_type(tl.uint32))
        words = _load_tile(word_ptr, first_row, k_tiles, step, WORDS, BLOCK_N, BLOCK_K)
        scales = _scale_bytes(words, FORMAT)
        if FORMAT != "nvfp4":
            scales = (tl.maximum(scales.to(tl.int32), 127) - 127).to(tl.uint8)
        w = _load_tile(w_ptr, first_row, k_tiles, step, 64 if FP4 else 128, BLOCK_N, BLOCK_K)
        if SWAP:
            acc = tl.dot_scaled(w, scales, KIND, x.T, x_scales, KIND, acc)
        else:
            acc = tl.dot_scaled(x, x_scales, KIND, w.T, scales, KIND, acc)
    elif FP4 or FORMAT == "mxfp8":
        if FORMAT == "nvfp4":
            scales = _load_tile(scale_ptr, first_row, k_tiles, step, 8, BLOCK_N, BLOCK_K)
            factors = nvfp4_factors(scales, x.dtype)
        elif FP4 and not WGMMA_ORDER:
            # Only a load of bytes makes Triton give each thread whole words of weights. Each is
            # read twice, so that there are enough for it to fetch ahead.
            at = _tile_start(first_row, k_tiles, step, 4, BLOCK_K) + tl.arange(0, BLOCK_N) * 4
            twice = tl.arange(0, 8) % 4
            scales = tl.load(scale_ptr + at[:, None] + twice[None, :])
            scales = scales.reshape(BLOCK_N, 2, 4).permute(0, 2, 1).reshape(BLOCK_N, 8)
            factors = mx_factors(scales, x.dtype, FP4)
        else:
            word_ptr = scale_ptr.to(tl.pointer_type(tl.uint32))
            words = _load_tile(word_ptr, first_row, k_tiles, step, 1, BLOCK_N, BLOCK_K)
            factors = mx_factors(_scale_bytes(words, FORMAT), x.dtype, FP4)
        if FP4:
            value_ptr = w_ptr.to(tl.pointer_type(tl.uint32))
            packed = _load_tile(value_ptr, first_row, k_tiles, step, 16, BLOCK_N, BLOCK_K)
            w = decode_fp4(packed, factors, WGMMA_ORDER)
        else:
            packed = _load_tile(w_ptr, first_row, k_tiles, step, 128, BLOCK_N, BLOCK_K)
            w = decode_fp8(packed, factors, x.dtype, WGMMA_ORDER)
        acc = _dot(x, w, acc, SWAP)
    elif FORMAT == "fp8_channel":
        w = _load_tile(w_ptr, first_row, k_tiles, step, 128, BLOCK_N, BLOCK_K)
        if not NATIVE:
            acc = _dot(x, decode_fp8(w, None, x.dtype, WGMMA_ORDER), acc, SWAP)
        elif WGMMA_ORDER:
            # Hopper's FP8 products keep only about 14 bits of a running sum, so end it each step.
            acc += _dot(x, w, None, SWAP)
        else:
            acc = _dot(x, w, acc, SWAP)
    elif FORMAT == "fp8_block":
        w = _load_tile(w_ptr, first_row, k_tiles, step, 128, BLOCK_N, BLOCK_K)
        tile = (first_row >> 7) * k_tiles + step // (128 // BLOCK_K)
        if ROW_SCALES:
            scale = tl.load(scale_ptr + tile * 128 + (first_row & 127) + tl.arange(0, BLOCK_N))
            scale = _along_rows(scale, not SWAP)
        else:
            scale = tl.load(scale_ptr + tile)
        if NATIVE:
            scale *= _along_rows(x_scales, SWAP)
        else:
            w = decode_fp8(w, None, x.dtype, WGMMA_ORDER)
        acc += _dot(x, w, None, SWAP) * scale
    else:
        acc = _dot(x, _load_tile(w_ptr, first_row, k_tiles, step, 128, BLOCK_N, BLOCK_K), acc, SWAP)
    return acc


@triton.jit
def _finish(
    acc: tl.tensor,
    row_scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_row: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Apply the scales of whole rows, and return [BLOCK_M, BLOCK_N]. DTYPE is the activations'."""
    if SWAP:
        acc = acc.T
    if global_ptr is not None:
        scale = tl.load(global_ptr + first_row + tl.arange(0, acc.shape[1]))
        if FORMAT == "mxfp4" or FORMAT == "mxfp8":
            scale = mx_remainder(scale, DTYPE, FORMAT == "mxfp4")
        elif FORMAT == "nvfp4" and DTYPE.primitive_bitwidth == 16:
            scale *= 256.0  # `nvfp4_factors` leaves this out.
        acc *= scale[None, :]
    if row_scale_ptr is not None:
        acc *= tl.load(row_scale_ptr + rows, mask=live, other=0.0)[:, None]
    return acc


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    scale2_ptr: tl.tensor,
    global2_ptr: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    num_rows: tl.tensor,
    stride_x: tl.tensor,
    first_row: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    FORMAT: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return float32 `x[rows] @ w[first_row : first_row + BLOCK_N].T` over a range of K steps.

    The second result is the same for `w2`, if given. Rows that are not `live` count as zero.
    With 8-bit elements, `x` is as `quantize.py` writes it and the tensor cores take the packed
    operands. SWAP makes the weights the left operand, which alone may come from registers in
    `wgmma` and whose side of the instruction is too tall for a few tokens. WAIT_EACH_STEP
    lets no product run on into the next step: see `jit.toolchain.reuses_wgmma_registers`.
    """
    BLOCK_M: tl.constexpr = rows.shape[0]
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    NATIVE: tl.constexpr = DTYPE.primitive_bitwidth == 8
    SPAN: tl.constexpr = BLOCK_K // 2 if tl.uint8 == DTYPE else BLOCK_K
    STEPS: tl.constexpr = 128 // BLOCK_K
    WORDS: tl.constexpr = 2 if FORMAT == "nvfp4" else 1
    k_tiles = tl.cdiv(k, 128)
    columns = tl.arange(0, SPAN)[None, :]
    if NATIVE:
        stride_x = k_tiles * (STEPS * SPAN)  # The same value, but known to be aligned.
    x_ptrs = x_ptr + rows[:, None].to(tl.int64) * stride_x + columns
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    acc2 = acc
    # A path around the loop would write `acc` while products may be in flight, and ptxas would
    # answer by waiting after every `wgmma`.
    steps = tl.maximum(end_step - first_step, 1)
    # With the stages named here, Triton also fetches the scales ahead, not only the operands.
    for index in tl.range(0, steps, num_stages=STAGES):
        step = first_step + index
        mask = live[:, None]
        if RAGGED_K:
            mask &= columns < k - step * BLOCK_K
        x = tl.load(x_ptrs + step * SPAN, mask=mask, other=0.0)
        if x_scale_ptr is None:
            x_scales = None
        elif FORMAT == "fp8_block":
            x_scales = tl.load(x_scale_ptr + step // STEPS * num_rows + rows, mask=live, other=0.0)
        else:
            word_ptr = x_scale_ptr.to(tl.pointer_type(tl.uint32))
            at = (step // STEPS * num_rows + rows[:, None]) * WORDS + step % STEPS
            at += tl.arange(0, WORDS // STEPS)[None, :]
            x_scales = _scale_bytes(tl.load(word_ptr + at, mask=live[:, None], other=0), FORMAT)
        acc = _accumulate(
            acc, x, x_scales, w_ptr, scale_ptr, first_row, k_tiles, step,
            FORMAT, NATIVE, WGMMA_ORDER, ROW_SCALES, BLOCK_N, BLOCK_K, SWAP,
        )  # fmt: skip
        if w2_ptr is not None:
            acc2 = _accumulate(
                acc2, x, x_scales, w2_ptr, scale2_ptr, first_row, k_tiles, step,
                FORMAT, NATIVE, WGMMA_ORDER, ROW_SCALES, BLOCK_N, BLOCK_K, SWAP,
            )  # fmt: skip
        if WAIT_EACH_STEP:
            acc = _wait_for(acc)
            if w2_ptr is not None:
                acc2 = _wait_for(acc2)
    return (
        _finish(acc, row_scale_ptr, global_ptr, rows, live, first_row, FORMAT, DTYPE, SWAP),
        _finish(acc2, row_scale_ptr, global2_ptr, rows, live, first_row, FORMAT, DTYPE, SWAP),
    )
