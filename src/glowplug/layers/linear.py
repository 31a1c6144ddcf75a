"""The linear layer."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from glowplug._util.checks import FLOAT_DTYPES, check_tensor
from glowplug.formats import QuantizedWeight
from glowplug.layers import custom_ops
from glowplug.layers.calls import run_gemm_into, run_plan_on
from glowplug.layers.gradients import LinearFunction
from glowplug.layers.outputs import check_out, needs_autograd
from glowplug.layers.storage import FusedNames
from glowplug.layers.weight_checks import as_weight, check_scales, spec_fields_of
from glowplug.layers.weight_stand_in import TracedStandIn, WeightStandIn, refuse_use_of_weight
from glowplug.layers.weighted import WeightedLayer
from glowplug.ops import GemmSpec
from glowplug.selection import BackendChoice

if TYPE_CHECKING:
    from glowplug.layers.staging.linear import LinearSlicer


class _LinearWithoutParameters(nn.Linear):
    """Makes a layer an `nn.Linear` for `isinstance`, which is how PEFT finds what it can adapt."""

    def __init__(self) -> None:
        nn.Module.__init__(self)


class Linear(WeightedLayer[GemmSpec], _LinearWithoutParameters):
    """Computes `x @ weight.T + bias` with a quantized weight.

    The layer keeps its own copies of the weight and the bias, on the weight's device. It is an
    `nn.Linear` for libraries that look for those, such as PEFT, but it has no parameters. A
    backward pass gives a gradient for `x` only.

    Args:
        weight: `[N, K]`. A plain tensor counts as unquantized.
        bias: `[N]`, on the weight's device.
        dtype: The dtype of the input and the output.
        backend: "auto" takes the first back end that can run the layer. A list of names is an
            order of preference. One name pins that back end, and never falls back.
        activations: "a16" never quantizes the input and "quantized" always does. "auto" does at
            the token counts where that is faster, if the checkpoint allows it.
        batch_invariant: A token's result has the same bits alone and in any batch, at a cost in
            speed. "auto" then quantizes activations at all token counts or at none.

    Attributes:
        in_features: K.
        out_features: N.
        parts: The rows of each weight that was fused into this one, if they are known.

    Raises:
        TypeError, ValueError: An argument has a wrong type, shape or value.
        NoBackendError: None of the requested back ends can run the layer.
    """

    # transformers' `init_weights` skips such a module. It would otherwise zero the bias.
    _is_hf_initialized = True
    takes_unread_tensors = True

    def __init__(
        self,
        weight: QuantizedWeight | Tensor,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        backend: BackendChoice = "auto",
        activations: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        weight = as_weight("weight", weight, ndim=2)
        n, k = weight.shape
        extras = {}
        if bias is not None:
            check_tensor("bias", bias, (n,), tuple(FLOAT_DTYPES.values()), weight.device)
            extras["bias"] = bias
        weights = check_scales({"weight": weight})
        spec = GemmSpec(
            n,
            k,
            dtype=dtype,
            activations=activations,
            batch_invariant=batch_invariant,
            **spec_fields_of(weights),
        )
        super().__init__(spec, backend, weights, extras)
        self.out_features = n
        self.in_features = k
        self.parts = weight.parts

    @property
    def weight(self) -> Tensor:
        """A stand-in with the weight's shape, `[N, K]`, and the layer's dtype and device.

        Any use of its values raises `RuntimeError`. `unpack` gives the values.
        """
        description = (self.out_features, self.in_features), self.spec.dtype, self._device
        if is_compiling():
            return cast(Tensor, TracedStandIn(*description))
        stand_in = WeightStandIn(*description)
        stand_in.layer_id = id(self)
        return stand_in

    @weight.setter
    def weight(self, values: Tensor) -> None:
        # When PEFT unloads an adapter, it may give a layer its own weight and bias again.
        if not isinstance(values, WeightStandIn) or values.layer_id != id(self):
            refuse_use_of_weight("an assignment")

    @property  # type: ignore[override]
    def bias(self) -> Tensor | None:
        """The bias, `[N]`, or None. It is a buffer, so it is not trained."""
        return self._buffers.get("bias")

    @bias.setter
    def bias(self, bias: Tensor | None) -> None:
        # torch itself replaces a buffer, so this is reached only if the layer has no bias.
        if bias is not None:
            raise ValueError("a Linear that was made without a bias cannot be given one")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # torch sends the assignment of a parameter here, and not to the property.
        if name == "weight":
            refuse_use_of_weight("an assignment")
        super().register_parameter(name, param)

    def make_slicer(self, path: str, fused: FusedNames) -> "LinearSlicer":
        from glowplug.layers.staging.linear import LinearSlicer

        return LinearSlicer(self, path, fused)

    def forward(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Multiply `x` by the weight, and add the bias.

        Args:
            x: `[..., K]`, of the layer's dtype and device. Under autocast, any float is cast to
                that dtype.
            out: Where to write the result. It may be strided, and may overlap `x`.

        Returns:
            `[..., N]`: `out` itself, if that is given.

        Raises:
            TypeError, ValueError: `x` or `out` has another shape, dtype or device.
            ReloadError: A reload has failed midway.
        """
        if self.reload_error is not None:
            self.check_usable()
        spec = self.spec
        shape = x.shape if isinstance(x, Tensor) else ()
        # `check_tensor` is slow for this path, so it is called only to word the error.
        if not shape or shape[-1] != spec.k or x.dtype != spec.dtype or x.device != self._device:
            if out is None and self.casts_input(x):
                return self.cast_result(Linear.forward(self, x.to(spec.dtype)), x)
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
            if x.requires_grad:
                y = LinearFunction.apply(plan, self._buffers, rows)
            elif 0 in shape:
                y = rows.new_empty((0, spec.n))
            else:
                y = run_plan_on(plan, self._buffers, rows)
        if self.sum_over is not None:
            y = self.sum_over.all_reduce(y)
        return y if is_matrix else y.view(*shape[:-1], spec.n)

    def _forward_into(self, out: Tensor, x: Tensor) -> Tensor:
        check_out(out, (*x.shape[:-1], self.spec.n), like=x)
        if needs_autograd(out, x) or self.sum_over is not None:
            out.copy_(Linear.forward(self, x))
        elif is_compiling():
            custom_ops.linear_into(out, x, list(self.buffers()), self.op_key)
        else:
            run_gemm_into(out, self.get_plan(), self._buffers, x)
        return out
