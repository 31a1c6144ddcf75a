"""Launchers that reorder the inputs of act-order weights, whose columns are sorted by group.

A product cannot gather its own inputs: loads of single values are not pipelined, and every tile of
outputs would repeat them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.backends.triton.kernels.permute import PERMUTE_COLUMNS
from glowplug.backends.triton.routing import Routing
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers

# Each thread makes one 16-byte store. These have not been timed.
_BLOCK = 2048
_WARPS = 8


def _binary(dtype: torch.dtype, runtime: Runtime, by_expert: bool) -> Binary:
    return PERMUTE_COLUMNS.binary(
        x_ptr=dtype,
        order_ptr=torch.int32,
        second_order_ptr=torch.int32,
        third_order_ptr=torch.int32,
        ids_ptr=torch.int32 if by_expert else None,
        out_ptr=dtype,
        BLOCK=_BLOCK,
        PDL=has_dependent_launch(runtime),
        warps=_WARPS,
    )


class InputPermuter:
    """Reorders the rows that up to three linear layers read, each in its own order."""

    def __init__(self, dtype: torch.dtype, runtime: Runtime) -> None:
        self._runtime = runtime
        self.binary = _binary(dtype, runtime, by_expert=False)

    def run(self, x: Tensor, layers: Sequence[Buffers]) -> Sequence[Tensor]:
        """x: aligned [tokens, k] -> the same shape for each layer, in one launch."""
        tokens, k = x.shape
        orders = [layer["weight_input_order"] for layer in layers]
        out = x.new_empty((len(orders), tokens, k))
        # The kernel takes three orders however many it uses, so the last fills the gap.
        first, second, third = (*orders, orders[-1], orders[-1])[:3]
        grid = tokens, ceil_div(k, _BLOCK), len(orders)
        pointers = x, first, second, third, None, out
        self._runtime.launch(self.binary, grid, *pointers, k, k, x.stride(0), 1, 0, 0)
        return out.unbind()


class RoutePermuter:
    """Gives each route of an MoE its input, in the order of the route's expert."""

    def __init__(self, dtype: torch.dtype, runtime: Runtime) -> None:
        self._runtime = runtime
        self.binary = _binary(dtype, runtime, by_expert=True)

    def run(self, x: Tensor, orders: Sequence[Any], routing: Routing) -> Tensor:
        """Return `[routes, width]` for each of one or two `orders`, one below the other.

        x: aligned `[tokens or routes, width]`. An order is `[experts, k]`.
        """
        rows, width = x.shape
        first, second = orders[0], orders[-1]
        num_experts, k = first.shape
        out = x.new_empty((len(orders) * routing.num_routes, width))
        grid = routing.num_routes, ceil_div(width, _BLOCK), len(orders)
        pointers = x, first, second, second, routing.ids, out
        routes_per_row = routing.num_routes // rows
        sizes = k, width, x.stride(0), routes_per_row, routing.stride_ids, num_experts
        self._runtime.launch(self.binary, grid, *pointers, *sizes)
        return out
