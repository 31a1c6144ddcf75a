"""Fused MoE.

A route here is one of a token's `top_k` choices of expert, numbered `token * top_k + choice`.
`ids: [num_routes]` holds each route's expert. An id outside the layer's experts means no expert.
The ids come from an earlier kernel, so no kernel here knows what to prefetch before it waits.
"""

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.activations import activate
from glowplug.backends.triton.kernels.addresses import Inputs, TileConfig, Weights
from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.encode import Region, clamp_magnitude, store_fp8_tile
from glowplug.backends.triton.kernels.indices import load_indices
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
    PDL: tl.constexpr,
) -> None:
    """Turn global expert ids into this rank's, or -1. Grid: (blocks of routes,)."""
    wait_for_inputs(PDL)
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
    PDL: tl.constexpr,
) -> None:
    """Sort routes by expert into `order`, and cut them into tiles. Grid: (experts,).

    tiles: [num_routes // tile_rows + experts, 3] of (expert, start in `order`, routes left).
    An expert whose routes start at `s` owns the tiles from `s // tile_rows + expert`. Those ranges
    cannot overlap, so no program needs another's result.
    """
    TILES_AT_ONCE: tl.constexpr = 128
    TILE_FIELDS: tl.constexpr = 3
    wait_for_inputs(PDL)
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)

    # This expert's routes start after those of all earlier experts.
    earlier = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, num_routes, BLOCK):
        routes = base + lanes
        ids = load_indices(ids_ptr, routes, stride_ids, routes < num_routes)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for base in range(0, num_routes, BLOCK):
        routes = base + lanes
        ids = load_indices(ids_ptr, routes, stride_ids, routes < num_routes)
        matches = (ids == expert).to(tl.int32)
        tl.store(order_ptr + end + tl.cumsum(matches) - 1, routes, ids == expert)
        end += tl.sum(matches)

    # Every tile must be written, so the last expert also owns those after its own. They are empty.
    first_tile = start // tile_rows + expert
    is_last = expert == tl.num_programs(0) - 1
    num_tiles = tl.where(is_last, num_routes, end) // tile_rows + expert + 1 - first_tile
    for base in range(0, num_tiles, TILES_AT_ONCE):
        tile = base + tl.arange(0, TILES_AT_ONCE)
        entry_ptrs = tiles_ptr + (first_tile + tile) * TILE_FIELDS
        tl.store(entry_ptrs, expert, tile < num_tiles)
        tl.store(entry_ptrs + 1, start + tile * tile_rows, tile < num_tiles)
        tl.store(entry_ptrs + 2, end - start - tile * tile_rows, tile < num_tiles)


@triton.jit
def _sorted_tile(
    order_ptr: tl.tensor, tiles_ptr: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the expert of a tile from `sort_routes`, its routes, and how many of them count."""
    TILE_FIELDS: tl.constexpr = 3
    entry_ptr = tiles_ptr + tile * TILE_FIELDS
    start = tl.load(entry_ptr + 1)
    count = tl.load(entry_ptr + 2)
    lanes = tl.arange(0, BLOCK_M)
    routes = tl.load(order_ptr + start + lanes, lanes < count, other=0)
    expert = tl.load(entry_ptr)
    return expert, routes, count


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
    """Return the same as `_sorted_tile`, where there was no sort and each route has a tile.

    Of every BLOCK_M routes to one expert, the first takes them all and the other tiles stay empty,
    so that the expert's weights are read once.
    """
    expert = load_indices(ids_ptr, route, stride_ids, route < num_routes)
    all_routes = tl.arange(0, MAX_ROUTES)
    matches = load_indices(ids_ptr, all_routes, stride_ids, all_routes < num_routes) == expert
    num_earlier = tl.sum((matches & (all_routes < route)).to(tl.int32))
    remaining = (matches & (all_routes >= route)).to(tl.int32)
    # The route in lane i is the number of routes that come before the (i + 1)th remaining match.
    comes_before = tl.cumsum(remaining)[None, :] <= tl.arange(0, BLOCK_M)[:, None]
    routes = tl.sum(comes_before.to(tl.int32), 1)
    is_first = (num_earlier % BLOCK_M == 0) & (expert >= 0) & (expert < num_experts)
    return expert, routes, tl.where(is_first, tl.sum(remaining), 0)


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
    UNIT_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    UNSORTED_ROUTES: tl.constexpr,
    SECOND_INPUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out: [num_routes, n], from row `route // routes_per_row` of `x`. Grid: (tiles * n tiles,).

    This one kernel is both of an expert's products:

    - Gate and up, with ACT_FN: `act(x @ w.T)`, times `x @ up.T` if `up_ptr` is given. With
      `out_scale_ptr`, the result is quantized to FP8. With SECOND_INPUT, `x` is two matrices, of
      which up reads the second.
    - Down, with `route_weight_ptr`: `x @ w.T` times the route's weight.

    Biases are `[experts, bias_size]`. Up to UNSORTED_ROUTES routes need no `sort_routes`: there is
    one tile per route. Rows of routes to no expert are left unwritten. `addresses.TileConfig`
    explains the other constexprs.
    """
    n_tiles = tl.cdiv(n, BLOCK_N)
    tile, tile_n = grouped_tile(tl.program_id(0), tl.num_programs(0) // n_tiles, n_tiles)
    wait_for_inputs(PDL)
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
        inputs=Inputs(
            value_ptr=x_ptr,
            scale_ptr=x_scale_ptr,
            row_scale_ptr=row_scale_ptr,
            stride=stride_x,
            rows=routes // routes_per_row,
            live=live,
            num_rows=num_routes // routes_per_row,
        ),
        weights=Weights(w_ptr, scale_ptr, global_ptr, n),
        second_weights=Weights(up_ptr, up_scale_ptr, up_global_ptr, n),
        # The experts' matrices follow one another, each padded to whole panels of 128 rows.
        first_row=expert * (tl.cdiv(n, 128) * 128) + tile_n * BLOCK_N,
        k=k,
        first_step=0,
        end_step=tl.cdiv(k, BLOCK_K),
        config=TileConfig(
            FORMAT=FORMAT,
            ROW_MAJOR=False,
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
        SECOND_INPUT=SECOND_INPUT,
    )

    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    if bias_ptr is not None:
        bias_offsets = expert * bias_size + columns
        has_bias = columns < bias_size
        acc += tl.load(bias_ptr + bias_offsets, has_bias, other=0.0).to(tl.float32)
        if up_ptr is not None:
            up += tl.load(up_bias_ptr + bias_offsets, has_bias, other=0.0).to(tl.float32)
    if route_weight_ptr is not None:
        acc *= tl.load(route_weight_ptr + routes, live, other=0.0)[:, None]
    else:
        acc = activate(acc, limit, ACT_FN)
        if ACT_FN == "swigluoai":
            up = clamp_magnitude(up, limit) + 1.0
        elif ACT_FN == "clamped_silu":
            up = clamp_magnitude(up, limit)
        if up_ptr is not None:
            acc *= up

    if out_scale_ptr is None:
        offsets = routes[:, None].to(tl.int64) * n + columns
        tl.store(out_ptr + offsets, acc.to(out_ptr.dtype.element_ty), live[:, None] & (columns < n))
    else:
        # Round as the unfused path does, so that a token's result does not depend on the variant.
        acc = acc.to(tl.bfloat16).to(tl.float32)
        scale_ptrs = out_scale_ptr + tile_n * num_routes + routes
        region = Region(routes, live, num_routes, first_column=tile_n * BLOCK_N, width=n)
        store_fp8_tile(acc, out_ptr, scale_ptrs, region, WGMMA_ORDER)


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
    PDL: tl.constexpr,
) -> None:
    """out: [tokens, n], the sum of each token's routes in order. Grid: (tokens, column blocks)."""
    wait_for_inputs(PDL)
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
