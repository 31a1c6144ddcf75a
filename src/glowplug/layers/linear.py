"""The linear layer."""

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, check_tensor
from glowplug.errors import ReloadError
from glowplug.formats import QuantizedWeight
from glowplug.layers import custom_ops
from glowplug.layers.calls import run_plan
from glowplug.layers.weighted import WeightedLayer, as_weight, checked, weight_facts
from glowplug.ops import GemmSpec


class Linear(WeightedLayer[GemmSpec]):
    """`x @ weight.T + bias`, from `[..., K]` to `[..., N]`. The layer keeps its own copies."""

    def __init__(
        self,
        weight: QuantizedWeight | Tensor,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        backend: str = "auto",
        activations: str = "auto",
    ) -> None:
        weight = as_weight("weight", weight, ndim=2)
        n, k = weight.shape
        if bias is not None:
            check_tensor("bias", bias, (n,), tuple(FLOAT_DTYPES.values()), weight.device)
        weights = checked({"weight": weight})
        spec = GemmSpec(n, k, dtype=dtype, activations=activations, **weight_facts(weights))
        super().__init__(spec, backend, weights, {} if bias is None else {"bias": bias})
        self.out_features, self.in_features, self.parts = n, k, weight.parts

    def forward(self, x: Tensor) -> Tensor:
        if self.reload_error is not None:
            raise ReloadError(self.reload_error)
        spec = self.spec
        shape = x.shape if isinstance(x, Tensor) else ()
        if not shape or shape[-1] != spec.k or x.dtype != spec.dtype or x.device != self._device:
            check_tensor("x", x, (*shape[:-1], spec.k), (spec.dtype,), self._device)
        rows = x if len(shape) == 2 else x.reshape(-1, spec.k)
        if torch.compiler.is_compiling():
            y = custom_ops.linear(rows, list(self.buffers()), self.op_key)
        else:
            plan = self._plan or self._bind()
            if 0 in shape:
                y = rows.new_empty((0, spec.n))
            elif x.requires_grad:
                y = custom_ops.InferenceOnly.apply(run_plan, plan, self._buffers, rows)
            else:
                y = run_plan(plan, self._buffers, rows)
        return y if len(shape) == 2 else y.view(*shape[:-1], spec.n)
