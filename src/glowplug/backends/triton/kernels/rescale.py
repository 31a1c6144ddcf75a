"""The pass that follows the vendor's NVFP4 product, which takes one scale for each matrix."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.jit.binary import Kernel


@triton.jit
def rescale(
    product_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    applied_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    num_rows: tl.int32,
    n: tl.int32,
    bias_size: tl.int32,
    is_scaled: tl.int32,
    in_place: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out: [num_rows, n] = product * row_scale[:, None] * global_scale + bias`.

    Grid: (blocks of columns, any number of programs to share the rows).

    With `is_scaled`, the product has the row scales in it already, and the one value at
    `applied_ptr` in place of each column's global scale. If `out` is the product itself, a program
    whose columns all have that scale and no bias ends without touching it.
    """
    wait_for_inputs(PDL)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    applied = tl.load(applied_ptr, mask=is_scaled != 0, other=1.0)
    global_scales = tl.load(global_ptr + columns, mask=columns < n, other=0.0)
    differs = (global_scales != applied) & (columns < n)
    is_finished = (is_scaled != 0) & (in_place != 0) & (bias_size == 0)
    is_finished &= tl.max(differs.to(tl.int32)) == 0
    if not is_finished:
        factors = tl.div_rn(global_scales, tl.broadcast_to(applied, (COLUMNS,)))
        biases = tl.load(bias_ptr + columns, mask=columns < bias_size, other=0.0).to(tl.float32)
        for block in range(tl.program_id(1), tl.cdiv(num_rows, ROWS), tl.num_programs(1)):
            rows = block * ROWS + tl.arange(0, ROWS)
            live = rows < num_rows
            mask = live[:, None] & (columns < n)[None, :]
            offsets = rows[:, None].to(tl.int64) * n + columns[None, :]
            y = tl.load(product_ptr + offsets, mask, other=0.0).to(tl.float32)
            row_scales = tl.load(row_scale_ptr + rows, mask=live & (is_scaled == 0), other=1.0)
            y = y * row_scales[:, None] * factors[None, :] + biases[None, :]
            tl.store(out_ptr + offsets, y.to(out_ptr.dtype.element_ty), mask)


RESCALE = Kernel(rescale, multiples={"n": 16})
