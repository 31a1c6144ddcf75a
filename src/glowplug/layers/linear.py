"""The linear layer."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_compiling

from glowplug._util.checks import FLOAT_DTYPES, check_tensor
from glowplug.errors import ReloadError
from glowplug.formats import QuantizedWeight
from glowplug.layers import custom_ops
from glowplug.layers.calls import run_gemm_into, run_plan, run_plan_on
from glowplug.layers.outputs import check_out, needs_autograd
from glowplug.layers.storage import FusedNames
from glowplug.layers.weight_checks import as_weight, check_scales, spec_fields_of
from glowplug.layers.weighted import WeightedLayer
from glowplug.ops import GemmSpec
from glowplug.selection import BackendChoice

if TYPE_CHECKING:
    from glowplug.layers.staging.linear import LinearSlicer


class Linear(WeightedLayer[GemmSpec]):
    """Computes `x @ weight.T + bias` with a quantized weight, for inference.

    The layer keeps its own copies of the weight and the bias, on the weight's device.

    Args:
        weight: `[N, K]`. A plain tensor counts as unquantized.
        bias: `[N]`, on the weight's device.
        dtype: The dtype of the input and the output.
        backend: "auto" takes the first back end that can run the layer. A list of names is an
            order of preference. One name pins that back end, and never falls back.
        activations: "a16" never quantizes the input and "quantized" always does. "auto" does at
            the token counts where that is faster, if the checkpoint allows it.

    Attributes:
        in_features: K.
        out_features: N.
        parts: The rows of each weight that was fused into this one, if they are known.

    Raises:
        TypeError, ValueError: An argument has a wrong type, shape or value.
        NoBackendError: None of the requested back ends can run the layer.
    """

    def __init__(
        self,
        weight: QuantizedWeight | Tensor,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        backend: BackendChoice = "auto",
        activations: str = "auto",
    ) -> None:
        weight = as_weight("weight", weight, ndim=2)
        n, k = weight.shape
        extras = {}
        if bias is not None:
            check_tensor("bias", bias, (n,), tuple(FLOAT_DTYPES.values()), weight.device)
            extras["bias"] = bias
        weights = check_scales({"weight": weight})
        spec = GemmSpec(n, k, dtype=dtype, activations=activations, **spec_fields_of(weights))
        super().__init__(spec, backend, weights, extras)
        self.out_features = n
        self.in_features = k
        self.parts = weight.parts

    def make_slicer(self, path: str, fused: FusedNames) -> "LinearSlicer":
        from glowplug.layers.staging.linear import LinearSlicer

        return LinearSlicer(self, path, fused)

    def forward(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Multiply `x` by the weight, and add the bias.

        Args:
            x: `[..., K]`, of the layer's dtype and device.
            out: Where to write the result. It may be strided, and may overlap `x`.

        Returns:
            `[..., N]`: `out` itself, if that is given.

        Raises:
            TypeError, ValueError: `x` or `out` has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            raise ReloadError(self.reload_error)
        spec = self.spec
        shape = x.shape if isinstance(x, Tensor) else ()
        # `check_tensor` is slow for this path, so it is called only to word the error.
        if not shape or shape[-1] != spec.k or x.dtype != spec.dtype or x.device != self._device:
            check_tensor("x", x, (*shape[:-1], spec.k), (spec.dtype,), self._device)
        if out is not None:
            return self._forward_into(out, x)

        is_matrix = len(shape) == 2
        rows = x if is_matrix else x.reshape(-1, spec.k)
        if is_compiling():
            y = custom_ops.linear(rows, list(self.buffers()), self.op_key)
        else:
            plan = self._plan
            if plan is None:
                plan = self.get_plan()
            if 0 in shape:
                y = rows.new_empty((0, spec.n))
            elif x.requires_grad:
                y = custom_ops.InferenceOnly.apply(run_plan, plan, self._buffers, rows)
            else:
                y = run_plan_on(plan, self._buffers, rows)
        return y if is_matrix else y.view(*shape[:-1], spec.n)

    def _forward_into(self, out: Tensor, x: Tensor) -> Tensor:
        check_out(out, (*x.shape[:-1], self.spec.n), like=x)
        if needs_autograd(out, x):
            out.copy_(Linear.forward(self, x))
        elif is_compiling():
            custom_ops.linear_into(out, x, list(self.buffers()), self.op_key)
        else:
            run_gemm_into(out, self.get_plan(), self._buffers, x)
        return out
