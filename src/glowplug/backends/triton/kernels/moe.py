"""Fused MoE. A route is one choice of one token: `token * top_k + choice`."""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.indices import load_indices
from glowplug.backends.triton.kernels.quantize import store_fp8_tile
from glowplug.backends.triton.kernels.tiles import grouped_tile, multiply
from glowplug.jit.binary import Kernel


@triton.jit
def map_routes(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_routes: tl.int32,
    stride_ids: tl.int32,
    map_size: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Turn global expert ids into this rank's, or -1. Grid: (blocks of routes,)."""
    routes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = load_indices(ids_ptr, routes, stride_ids, routes < num_routes)
    local = tl.load(map_ptr + ids, (ids >= 0) & (ids < map_size), other=-1)
    tl.store(out_ptr + routes, local, routes < num_routes)


@triton.jit
def sort_routes(
    ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_routes: tl.int32,
    stride_ids: tl.int32,
    tile_rows: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Sort routes by expert into `order`, and cut them into tiles. Grid: (experts,).

    tiles: [num_routes // tile_rows + experts, 3] of (expert, start in `order`, routes left).
    An expert whose routes start at `s` owns the tiles from `s // tile_rows + expert`. Those ranges
    cannot overlap, so no program needs another's result.
    """
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, num_routes, BLOCK):
        ids = load_indices(ids_ptr, base + lanes, stride_ids, base + lanes < num_routes)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for base in range(0, num_routes, BLOCK):
        ids = load_indices(ids_ptr, base + lanes, stride_ids, base + lanes < num_routes)
        mine = (ids == expert).to(tl.int32)
        tl.store(order_ptr + end + tl.cumsum(mine) - 1, base + lanes, ids == expert)
        end += tl.sum(mine)
    first = start // tile_rows + expert
    is_last = expert == tl.num_programs(0) - 1
    owned = tl.where(is_last, num_routes, end) // tile_rows + expert + 1 - first
    for base in range(0, owned, 128):
        tile = base + tl.arange(0, 128)
        entry = tiles_ptr + (first + tile) * 3
        tl.store(entry, expert, tile < owned)
        tl.store(entry + 1, start + tile * tile_rows, tile < owned)
        tl.store(entry + 2, end - start - tile * tile_rows, tile < owned)


@triton.jit
def _sorted_tile(
    order_ptr: tl.tensor, tiles_ptr: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    start, count = tl.load(tiles_ptr + tile * 3 + 1), tl.load(tiles_ptr + tile * 3 + 2)
    lanes = tl.arange(0, BLOCK_M)
    routes = tl.load(order_ptr + start + lanes, lanes < count, other=0)
    return tl.load(tiles_ptr + tile * 3), routes, count


@triton.jit
def _unsorted_tile(
    ids_ptr: tl.tensor,
    route: tl.tensor,
    num_routes: tl.tensor,
    stride_ids: tl.tensor,
    num_experts: tl.tensor,
    BLOCK_M: tl.constexpr,
    MAX_ROUTES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give the first of every BLOCK_M routes to one expert all of them, so it is read once."""
    expert = load_indices(ids_ptr, route, stride_ids, route < num_routes)
    every = tl.arange(0, MAX_ROUTES)
    same = load_indices(ids_ptr, every, stride_ids, every < num_routes) == expert
    before = tl.sum((same & (every < route)).to(tl.int32))
    later = (same & (every >= route)).to(tl.int32)
    # The route in lane i is the number of routes that come before the (i + 1)th match.
    routes = tl.sum((tl.cumsum(later)[None, :] <= tl.arange(0, BLOCK_M)[:, None]).to(tl.int32), 1)
    leads = (before % BLOCK_M == 0) & (expert >= 0) & (expert < num_experts)
    return expert, routes, tl.where(leads, tl.sum(later), 0)


@triton.jit
def _activate(x: tl.tensor, limit: tl.tensor, ACT_FN: tl.constexpr) -> tl.tensor:
    """Each keeps NaN, and maps zero to zero, which the padded columns rely on."""
    if ACT_FN == "silu":
        factor = tl.sigmoid(x)
    elif ACT_FN == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACT_FN == "gelu_tanh":
        factor = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACT_FN == "relu2":
        factor = tl.maximum(x, 0.0)
    else:
        x = tl.where(x > limit, limit, x)
        factor = tl.sigmoid(1.702 * x)
    return x * factor


@triton.jit
def expert_gemm(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    global_ptr: tl.tensor,
    up_ptr: tl.tensor,
    up_scale_ptr: tl.tensor,
    up_global_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    route_weight_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_routes: tl.int32,
    routes_per_row: tl.int32,
    num_experts: tl.int32,
    n: tl.int32,
    k: tl.int32,
    stride_x: tl.int64,
    stride_ids: tl.int32,
    bias_size: tl.int32,
    limit: tl.float32,
    FORMAT: tl.constexpr,
    ACT_FN: tl.constexpr,
    WGMMA_ORDER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
    UNSORTED_ROUTES: tl.constexpr,
) -> None:
    """out: [num_routes, n], from row `route // routes_per_row` of `x`. Grid: (tiles * n tiles,).

    With ACT_FN the result is act(x @ w.T), times `x @ up.T` if given, and is quantized to FP8 if
    `out_scale_ptr` is given. Otherwise it is `x @ w.T` times the route's weight. Biases are
    `[experts, bias_size]`. Up to UNSORTED_ROUTES routes need no `sort_routes`: there is one tile
    per route. Rows of routes to no expert are left unwritten.
    """
    n_tiles = tl.cdiv(n, BLOCK_N)
    tile, tile_n = grouped_tile(tl.program_id(0), tl.num_programs(0) // n_tiles, n_tiles)
    if UNSORTED_ROUTES > 0 and num_routes <= UNSORTED_ROUTES:
        expert, routes, count = _unsorted_tile(
            ids_ptr, tile, num_routes, stride_ids, num_experts, BLOCK_M, UNSORTED_ROUTES
        )
    else:
        expert, routes, count = _sorted_tile(order_ptr, tiles_ptr, tile, BLOCK_M)
    if count <= 0:
        return
    live = tl.arange(0, BLOCK_M) < count
    acc, up = multiply(
        x_ptr, x_scale_ptr, row_scale_ptr, w_ptr, scale_ptr, global_ptr,
        up_ptr, up_scale_ptr, up_global_ptr,
        routes // routes_per_row, live, num_routes // routes_per_row, stride_x,
        expert * (tl.cdiv(n, 128) * 128) + tile_n * BLOCK_N, k, 0, tl.cdiv(k, BLOCK_K),
        FORMAT, WGMMA_ORDER, ROW_SCALES, RAGGED_K, BLOCK_N, BLOCK_K, SWAP, STAGES, WAIT_EACH_STEP,
    )  # fmt: skip
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    if bias_ptr is not None:
        bias_at, has_bias = expert * bias_size + columns, columns < bias_size
        acc += tl.load(bias_ptr + bias_at, has_bias, other=0.0).to(tl.float32)
        if up_ptr is not None:
            up += tl.load(up_bias_ptr + bias_at, has_bias, other=0.0).to(tl.float32)
    if route_weight_ptr is not None:
        acc *= tl.load(route_weight_ptr + routes, live, other=0.0)[:, None]
    else:
        acc = _activate(acc, limit, ACT_FN)
        if ACT_FN == "swigluoai":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        if up_ptr is not None:
            acc *= up
    if out_scale_ptr is None:
        at = routes[:, None].to(tl.int64) * n + columns
        tl.store(out_ptr + at, acc.to(out_ptr.dtype.element_ty), live[:, None] & (columns < n))
    else:
        # Round as the unfused path does, so that a token's result does not depend on the variant.
        acc = acc.to(tl.bfloat16).to(tl.float32)
        scale_ptrs = out_scale_ptr + tile_n * num_routes + routes
        store_fp8_tile(acc, out_ptr, scale_ptrs, routes, live, tile_n, n, WGMMA_ORDER)


@triton.jit
def sum_routes(
    routed_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.int32,
    stride_ids: tl.int32,
    num_experts: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out: [tokens, n], the sum of each token's routes in order. Grid: (tokens, column blocks)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        expert = load_indices(ids_ptr, route, stride_ids, True)
        mask = (columns < n) & (expert >= 0) & (expert < num_experts)
        total += tl.load(routed_ptr + route * n + columns, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * n + columns, total.to(out_ptr.dtype.element_ty), columns < n)


MAP_ROUTES = Kernel(map_routes, unaligned=("ids_ptr",))
SORT_ROUTES = Kernel(sort_routes, unaligned=("ids_ptr", "tiles_ptr"))
EXPERT_GEMM = Kernel(
    expert_gemm,
    multiples={"n": 8, "k": 8, "stride_x": 8},
    unaligned=("route_weight_ptr", "ids_ptr", "order_ptr", "tiles_ptr"),
)
SUM_ROUTES = Kernel(sum_routes, multiples={"n": 8}, unaligned=("ids_ptr",))
