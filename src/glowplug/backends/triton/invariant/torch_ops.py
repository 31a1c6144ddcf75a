"""The plan that stands in for torch's own matrix products and sums."""

import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug._util.integers import ceil_div
from glowplug.backends.base import Refusal, Route
from glowplug.backends.triton.base import TritonPlan, aligned
from glowplug.backends.triton.kernels.torch_ops import DENSE_GEMM, SUM_ROWS
from glowplug.backends.triton.tables import Table, Variant
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits
from glowplug.ops.torch_ops import TorchOpsSpec

# These are unmeasured. The first two add in the same order, by the rules of `variants.py`.
_SHORT_TILE = Variant(block_m=16, block_n=64, block_k=64, warps=4, stages=6)
_TALL_TILE = Variant(block_m=64, block_n=128, block_k=64, warps=4, stages=3)
# Only routers and adapters are in float32. They are small, and get no tensor cores.
_FLOAT32_TILE = Variant(block_m=16, block_n=32, block_k=32, warps=4, stages=3)
_SUM_BLOCK = 1024


class TritonTorchOps(TritonPlan[TorchOpsSpec]):
    """Its sizes are all run-time arguments, so the same few binaries serve any model."""

    batch_invariant = True

    def __init__(self, spec: TorchOpsSpec, runtime: Runtime, table: Table) -> None:
        super().__init__(spec, runtime, table)
        self._short = _gemm_binary(spec.dtype, _SHORT_TILE)
        self._tall = _gemm_binary(spec.dtype, _TALL_TILE)
        self._float32 = _gemm_binary(torch.float32, _FLOAT32_TILE)
        self._sum = SUM_ROWS.binary(
            x_ptr=torch.float32, out_ptr=torch.float32, BLOCK=_SUM_BLOCK, warps=4
        )
        method = "products and row sums of torch's own tensors"
        self.routes = (Route(1, None, activations="a16", method=method),)

    def binaries(self, limits: Limits) -> list[Binary]:
        # A product's rows need not be tokens: they may be heads, for example.
        return [self._short, self._tall, self._float32, self._sum]

    def scratch_bytes(self, limits: Limits) -> int:
        return 0

    def run(self, buffers: Buffers, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, n = x.shape[0], weight.shape[0]
        if x.dtype == torch.float32:
            binary = self._float32
        elif x.dtype == self.spec.dtype:
            binary = self._short if rows <= _SHORT_TILE.block_m else self._tall
        else:
            built_for = dtype_name(self.spec.dtype)
            raise Refusal(f"it is in {dtype_name(x.dtype)}, and the model in {built_for}")
        x, weight = aligned(x), aligned(weight)
        out = x.new_empty((rows, n))
        tile = binary.constants
        self.runtime.launch(
            binary,
            (ceil_div(rows, tile["BLOCK_M"]) * ceil_div(n, tile["BLOCK_N"]), 1, 1),
            x,
            weight,
            # A bias of size 0 is not read, so any tensor of the right dtype will do.
            out if bias is None else bias.contiguous(),
            out,
            rows,
            n,
            # `aligned` may have padded only one of them, and with zeros.
            min(x.shape[1], weight.shape[1]),
            x.stride(0),
            weight.stride(0),
            0 if bias is None else n,
        )
        return out

    def sum_rows(self, x: Tensor) -> Tensor:
        x = aligned(x)
        rows, width = x.shape
        out = x.new_empty((rows,))
        self.runtime.launch(self._sum, (rows, 1, 1), x, out, width, x.stride(0))
        return out


def _gemm_binary(dtype: torch.dtype, tile: Variant) -> Binary:
    return DENSE_GEMM[dtype.itemsize].binary(
        x_ptr=dtype,
        w_ptr=dtype,
        bias_ptr=dtype,
        out_ptr=dtype,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        warps=tile.warps,
        stages=tile.stages,
    )
