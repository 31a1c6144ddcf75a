"""What every layer does: select a back end for its device, and offer a warmup unit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug.backends.base import Plan
from glowplug.backends.providers import WarmupProvider
from glowplug.backends.units import WarmupUnit
from glowplug.errors import AsleepError, NoBackendError, ReloadError
from glowplug.jit.runtime import Runtime, default_runtime, runtime_for
from glowplug.layers.accelerate_hooks import keep_buffers_resident
from glowplug.layers.calls import run_plan
from glowplug.layers.custom_ops import InferenceOnly, layer_key
from glowplug.ops import Spec
from glowplug.ops.limits import Limits
from glowplug.selection import (
    BackendChoice,
    Selection,
    check_backend_choice,
    reselection_listeners,
    select_on,
    warn_if_slow,
)

SpecT = TypeVar("SpecT", bound=Spec)
# What `Module.to`, `.half()` and the like apply to each tensor.
TensorConversion = Callable[[Tensor], Tensor]

# The `reload_error` of a sleeping layer that has no other.
_ASLEEP = str(AsleepError())

# All layers that have selected a back end.
_bound_layers: "WeakSet[Layer]" = WeakSet()


def _rebind_layers_of(spec: Spec) -> None:
    """Move layers off a back end that has been withdrawn for their spec.

    This cannot wait for a layer's next call. That may be under CUDA graph capture, where the layer
    cannot repack its weights.
    """
    for layer in list(_bound_layers):
        if layer.spec == spec:
            layer._rebind()


reselection_listeners.append(_rebind_layers_of)


def _is_under_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


class LayerWarmupProvider(WarmupProvider):
    """Offers a layer's warmup unit."""

    def get_unit_within(
        self, layer: "Layer", limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit:
        layer.check_awake()
        if layer.device.type == "meta":
            runtime = meta or runtime_for(layer.device)
            selection = select_on(layer.spec, runtime, layer.requested_backend)
            warn_if_slow(selection, on_gpu=runtime is not None, strict=layer.strict)
            return selection.warmup_unit(limits)
        layer._bind()
        buffers = None if layer.weights_on_host else layer._buffers
        return layer.selection.warmup_unit(limits, buffers)


class Layer(torch.nn.Module, Generic[SpecT]):
    """A torch module that runs one op, on the back end that suits its spec and device.

    The base class selects the back end, selects again after `.to(...)` or a copy, and lets
    `warm_up` find the layer. A subclass has two things to do:

    1. In `__init__`, build the spec and call `super().__init__(spec, backend, device)`.
    2. In `forward`, check the inputs and return `self.run(*inputs)`. A plan trusts its inputs and
       needs at least one token, so `forward` answers an empty batch itself.

    ```python
    class Softmax(Layer[SoftmaxSpec]):
        def __init__(self, size, device, backend="auto"):
            super().__init__(SoftmaxSpec(size), backend, torch.device(device))

        def forward(self, x):
            check_tensor("x", x, ("tokens", self.spec.size), (self.dtype,), self.device)
            return self.run(x) if len(x) else x.clone()
    ```

    `run` is `check_usable`, `get_plan` and `calls.run_plan` in one. The built-in layers spell those
    out, to save host time. To be one node of a `torch.compile` graph, a layer also needs a custom
    op: see `custom_ops.py`, and `Linear.forward` for its use.

    A layer with tensors of its own derives from `StatefulLayer`, and one with quantized weights
    from `WeightedLayer`. Both add a state dict and reloading.

    Attributes:
        spec: The shapes, dtypes and format of the layer.
        requested_backend: The `backend` argument: "auto", a name, or a tuple of names.
        op_key: Identifies the spec, back end and buffer names to a custom op.
        reload_error: Why the layer refuses to run, as after a reload that failed midway. It is
            set during sleep too, so that a call has only one thing to test.
        takes_float32: Whether `Linear` and `MoE` take float32 inputs even without autocast, as
            in a model whose other weights have been cast for training. They then return float32.
        strict: Whether a fall to a slow back end on a GPU makes calls raise `NoBackendError`.
    """

    b12x_warmup_provider = LayerWarmupProvider()
    # Rises whenever any layer may have got new buffers. Holders of CUDA graphs watch it.
    rebind_count = 0
    takes_float32 = False
    strict = False
    _weights_on_host = False
    _is_asleep = False

    def __init__(self, spec: SpecT, backend: BackendChoice, device: torch.device) -> None:
        super().__init__()
        self.spec = spec
        self.requested_backend = check_backend_choice(backend)
        self.reload_error: str | None = None
        if device.type == "cuda" and device.index is None:
            # Inputs are compared with it, and a tensor's device always has an index.
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        self._plan: Plan | None = None
        self._update_op_key()

    @property
    def device(self) -> torch.device:
        """The device that the layer runs on, and that its inputs must be on."""
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the layer's inputs and outputs."""
        return self.spec.dtype

    @property
    def selection(self) -> Selection:
        """The choice of back end for the layer's present device, with the others' refusals."""
        return select_on(self.spec, runtime_for(self._device), self.requested_backend)

    @property
    def backend(self) -> str:
        """The name of the back end that runs the layer."""
        return self.selection.backend

    def extra_repr(self) -> str:
        return f"{self.spec}, {dtype_name(self.dtype)}, backend={self.requested_backend}"

    # Running

    def run(self, *inputs: Any) -> Tensor:
        """Run the plan on the layer's buffers and on `inputs`, which the caller has checked."""
        self.check_usable()
        plan = self.get_plan()
        for value in inputs:
            if isinstance(value, Tensor) and value.requires_grad:
                return InferenceOnly.apply(run_plan, plan, self._buffers, *inputs)
        return run_plan(plan, self._buffers, *inputs)

    def check_usable(self) -> None:
        """Raise `AsleepError` during sleep, and `ReloadError` if the weights are not whole."""
        if self.reload_error is not None:
            self.check_awake()
            raise ReloadError(self.reload_error)

    def casts_input(self, x: object) -> bool:
        """Whether `x` has another float dtype, which the layer should cast instead of refusing."""
        if not isinstance(x, Tensor) or x.dtype == self.dtype:
            return False
        if _is_under_autocast(x):
            return x.dtype in FLOAT_DTYPES.values()
        return self.takes_float32 and x.dtype == torch.float32

    def cast_result(self, result: Tensor, x: Tensor) -> Tensor:
        """Return the result for a cast input in the dtype that `nn.Linear` would give it."""
        if _is_under_autocast(x):
            return result.to(torch.get_autocast_dtype(x.device.type))
        return result.to(x.dtype)

    def get_plan(self) -> Plan:
        """Return the plan for the layer's device. Selecting one may repack the buffers."""
        plan = self._plan
        return self._bind() if plan is None else plan

    # Selecting a back end

    def select_for_storage(self, spec: SpecT, storage_device: torch.device) -> Selection | None:
        """Select for `spec` as if the layer's buffers were on `storage_device`. Change nothing.

        Returns None if the requested back end refuses, but the layer may yet move to a device that
        suits it. A model is often built on the CPU or the meta device, and moved later.
        """
        device = self._compute_device_for(storage_device)
        runtime = runtime_for(device)
        try:
            return select_on(spec, runtime, self.requested_backend)
        except NoBackendError:
            if runtime is None and (device.type == "meta" or default_runtime() is not None):
                return None
            raise

    def _bind(self) -> Plan:
        """Select for the present device, make the layer ready to call, and return the plan."""
        selection = self.selection
        self._prepare_buffers(selection.plan)
        _bound_layers.add(self)
        self._update_op_key()
        warn_if_slow(selection, on_gpu=self._device.type not in ("cpu", "meta"), strict=self.strict)
        # `offline` changes which GPU the meta device stands for, so such layers select each time.
        self._plan = None if self._device.type == "meta" else selection.plan
        return selection.plan

    def _rebind(self) -> None:
        """Bind after the spec, device or buffers changed. A refusal is raised by the next call."""
        self._plan = None
        Layer.rebind_count += 1
        if self._is_asleep:
            # It has no values to repack. `set_asleep` binds it when it has.
            return
        try:
            self._bind()
        except NoBackendError:
            self._update_op_key()

    def _update_op_key(self) -> None:
        self.op_key = layer_key(self.spec, self.requested_backend, list(self._buffers))

    def _prepare_buffers(self, plan: Plan) -> None:
        """Hook: bring the buffers into the layout that `plan` reads."""

    # Sleeping

    def set_asleep(self, asleep: bool) -> None:
        """Refuse all use while the buffers are away, or note that they are back."""
        if asleep == self._is_asleep:
            return
        self._is_asleep = asleep
        Layer.rebind_count += 1
        if asleep:
            self.reload_error = self.reload_error or _ASLEEP
            return
        if self.reload_error == _ASLEEP:
            self.reload_error = None
        if self._plan is None and self._device.type != "meta":
            self._rebind()

    def check_awake(self) -> None:
        """Raise `AsleepError` between `sleep` and `wake`."""
        if self._is_asleep:
            raise AsleepError

    # Offloading

    @property
    def weights_on_host(self) -> bool:
        """Whether the buffers stay in host memory between calls. See `start_offloading`."""
        return self._weights_on_host

    @property
    def storage_device(self) -> torch.device:
        """Where the buffers are kept, and so where new weights are packed."""
        return torch.device("cpu") if self._weights_on_host else self._device

    def start_offloading(self, device: torch.device) -> None:
        """Select and pack for `device`, while the buffers stay in host memory.

        The caller must put copies on `device` in the buffers' place for each call.
        """
        self._weights_on_host = True
        self._device = device
        self._rebind()

    def stop_offloading(self) -> None:
        """Become an ordinary layer on the CPU again. Follow this with `.to(device)`."""
        if self._weights_on_host:
            del self._weights_on_host
            self._device = torch.device("cpu")

    def _compute_device_for(self, storage_device: torch.device) -> torch.device:
        """Return the device that the layer runs on once its buffers are on `storage_device`."""
        return self._device if self._weights_on_host else storage_device

    # Moving, casting and copying

    def _apply(self, fn: TensorConversion, recurse: bool = True) -> Self:
        """Follow a move or a cast. torch sends `.to`, `.cuda`, `.half` and the like here."""
        self.check_awake()
        if self._weights_on_host:
            return self
        probe = self._probe(fn)
        spec = self._spec_with_dtype(probe.dtype)
        converted = self._convert_packed_buffers(fn)
        original_buffers = dict(self._buffers)
        if self._device.type == "cuda" and probe.device.type == "cpu":
            # Repacking reads the copies, which `non_blocking=True` leaves in flight.
            torch.cuda.synchronize(self._device)

        # torch converts the remaining tensors. It skips buffers that are None.
        self._buffers.update(dict.fromkeys(converted, None))
        try:
            super()._apply(fn, recurse)
        except BaseException:
            self._buffers.update(original_buffers)
            raise
        self._buffers.update(converted)
        self.spec = spec
        self._device = probe.device
        self._rebind()
        return self

    def check_conversion(self, fn: TensorConversion) -> None:
        """Raise what `_apply` would if the layer cannot follow a move or a cast. Change nothing."""
        self.check_awake()
        if self._weights_on_host:
            return
        # A layer without values may leave the meta device, which torch refuses for any tensor.
        has_no_values = self._device.type == "meta" and not any(b.numel() for b in self.buffers())
        probe = fn(torch.empty(0, dtype=self.dtype)) if has_no_values else self._probe(fn)
        self._spec_with_dtype(probe.dtype)

    def _probe(self, fn: TensorConversion) -> Tensor:
        """`fn` is opaque, so an empty tensor shows which dtype and device it leads to."""
        return fn(torch.empty(0, dtype=self.dtype, device=self._device))

    def _convert_packed_buffers(self, fn: TensorConversion) -> dict[str, Tensor]:
        """Hook: return the converted form of each buffer that torch must not convert itself."""
        return {}

    def _spec_with_dtype(self, dtype: torch.dtype) -> SpecT:
        """Hook: return the layer's spec after `.to(dtype)`."""
        return replace(self.spec, dtype=dtype)

    def __getstate__(self) -> dict[str, Any]:
        self.check_awake()
        # A plan holds loaded binaries, which can be neither copied nor pickled.
        return {**super().__getstate__(), "_plan": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `torch.load(map_location=...)` may have put the buffers on another device.
        self._follow_buffers()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # accelerate sets this once its hook has moved the buffers, which it does without `_apply`.
        if name == "_hf_hook" and self._buffers and not self._weights_on_host:
            keep_buffers_resident(self, value)
            self._follow_buffers()

    def _follow_buffers(self) -> None:
        """Select and pack for the device that other code has put the buffers on."""
        first_buffer = next(self.buffers(), None)
        if first_buffer is not None:
            self._device = self._compute_device_for(first_buffer.device)
        self._rebind()
