"""Bring the columns of an input into the order in which an act-order weight stores its own."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.indices import load_indices
from glowplug.jit.binary import Kernel


@triton.jit
def permute_columns(
    x_ptr: tl.tensor,
    order_ptr: tl.tensor,
    second_order_ptr: tl.tensor,
    third_order_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    k: tl.int32,
    width: tl.int32,
    stride_x: tl.int64,
    routes_per_row: tl.int32,
    stride_ids: tl.int32,
    num_experts: tl.int32,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out[layer, row, j] = x[row, order[j]]`. Grid: (rows, column blocks, up to three layers).

    out: [layers, rows, width], with zeros from column `k` on. Each layer has an order, `[k]`.

    With `ids_ptr`, a row of `out` is a route, which reads row `route // routes_per_row` of `x` in
    its expert's order, from `[experts, k]`. A route to no expert gets zeros.
    """
    row = tl.program_id(0)
    layer = tl.program_id(2)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    order_ptr = tl.where(
        layer == 0, order_ptr, tl.where(layer == 1, second_order_ptr, third_order_ptr)
    )
    wait_for_inputs(PDL)
    live = columns < k
    x_row = row
    if ids_ptr is not None:
        expert = load_indices(ids_ptr, row, stride_ids, True)
        live &= (expert >= 0) & (expert < num_experts)
        order_ptr += expert.to(tl.int64) * k
        x_row = row // routes_per_row
    sources = tl.load(order_ptr + columns, live, other=-1)
    values = tl.load(x_ptr + x_row * stride_x + sources, (sources >= 0) & (sources < k), other=0.0)
    out_row = layer.to(tl.int64) * tl.num_programs(0) + row
    tl.store(out_ptr + out_row * width + columns, values, columns < width)


PERMUTE_COLUMNS = Kernel(permute_columns, multiples={"k": 8, "width": 8}, unaligned=("ids_ptr",))
