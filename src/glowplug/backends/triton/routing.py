"""Launchers that prepare an MoE call's routes: they map expert ids, and group routes by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.triton.base import index_words
from glowplug.backends.triton.kernels.moe import MAP_ROUTES, SORT_ROUTES
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime

# `sort_routes` describes a tile by its expert, its start and its number of routes.
_TILE_FIELDS = 3
_MAP_BLOCK = 1024


class ExpertMapper:
    """Turns global expert ids into this rank's."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.binary = MAP_ROUTES.binary(
            ids_ptr=torch.int32,
            map_ptr=torch.int32,
            out_ptr=torch.int32,
            BLOCK=_MAP_BLOCK,
            PDL=has_dependent_launch(runtime),
            warps=4,
        )

    def local_ids(self, topk_ids: Tensor, expert_map: Tensor) -> Tensor:
        """Return int32 ids, in which an expert on another rank is -1."""
        ids, stride_ids = index_words(topk_ids)
        num_routes = topk_ids.numel()
        out = ids.new_empty(topk_ids.shape)
        grid = ceil_div(num_routes, _MAP_BLOCK), 1, 1
        map_size = len(expert_map)
        self._runtime.launch(
            self.binary, grid, ids, expert_map, out, num_routes, stride_ids, map_size
        )
        return out


class Routing(NamedTuple):
    """One call's routes, grouped into tiles that each belong to one expert."""

    ids: Tensor
    stride_ids: int
    num_routes: int
    # The outputs of `sort_routes`. Without a sort, the kernels do not read them.
    order: Tensor
    tiles: Tensor
    num_tiles: int


class RouteSorter:
    """Groups routes by expert, into tiles of `tile_rows`. Up to `unsorted_routes` need no sort."""

    def __init__(
        self, num_experts: int, tile_rows: int, unsorted_routes: int, runtime: Runtime
    ) -> None:
        self._num_experts = num_experts
        self._tile_rows = tile_rows
        self.unsorted_routes = unsorted_routes
        self._runtime = runtime
        self.binary = SORT_ROUTES.binary(
            ids_ptr=torch.int32,
            order_ptr=torch.int32,
            tiles_ptr=torch.int32,
            BLOCK=4096,
            PDL=has_dependent_launch(runtime),
            warps=16,
        )

    def _num_sorted_tiles(self, num_routes: int) -> int:
        """Each expert's routes may end in one tile that is not full."""
        return num_routes // self._tile_rows + self._num_experts

    def scratch_bytes(self, num_routes: int) -> int:
        """Return a bound on the memory that `group` allocates."""
        indices = num_routes + _TILE_FIELDS * self._num_sorted_tiles(num_routes)
        return indices * torch.int32.itemsize

    def group(self, topk_ids: Tensor, num_routes: int) -> Routing:
        ids, stride_ids = index_words(topk_ids)
        if num_routes <= self.unsorted_routes:
            # Each route has a tile. The order and the tiles are not read, but need a tensor.
            order, tiles, num_tiles = ids, ids, num_routes
            return Routing(ids, stride_ids, num_routes, order, tiles, num_tiles)
        num_tiles = self._num_sorted_tiles(num_routes)
        order = ids.new_empty((num_routes,))
        tiles = ids.new_empty((num_tiles, _TILE_FIELDS))
        self._runtime.launch(
            self.binary,
            (self._num_experts, 1, 1),
            ids,
            order,
            tiles,
            num_routes,
            stride_ids,
            self._tile_rows,
        )
        return Routing(ids, stride_ids, num_routes, order, tiles, num_tiles)
