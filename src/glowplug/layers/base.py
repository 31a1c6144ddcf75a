"""What every layer does: select a back end for its device, and offer a warmup unit."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug.backends.base import Plan
from glowplug.backends.units import WarmupUnit
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime, default_runtime, runtime_for
from glowplug.layers.custom_ops import layer_key
from glowplug.ops import Spec
from glowplug.ops.limits import Limits
from glowplug.selection import (
    Selection,
    check_backend_choice,
    select_on,
    warn_if_slow,
    withdrawal_listeners,
)

S = TypeVar("S", bound=Spec)

_bound: "WeakSet[Layer]" = WeakSet()


def _select_again(spec: Spec) -> None:
    """At once, since a layer's next call may be under graph capture, where it cannot repack."""
    for layer in list(_bound):
        if layer.spec == spec:
            layer._rebind()


withdrawal_listeners.append(_select_again)


class LayerWarmupProvider:
    """Offers a layer's warmup unit by the convention that vLLM uses."""

    def get_b12x_warmup_unit(
        self, layer: "Layer", token_counts: Iterable[int], output_dtype: torch.dtype | None
    ) -> WarmupUnit:
        """`output_dtype` is not needed: a layer always returns its own dtype."""
        return self.get_unit_within(layer, Limits(1, tuple(token_counts)))

    def get_unit_within(
        self, layer: "Layer", limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit:
        """What `WarmupRegistry.collect` asks instead, since token counts are not all the limits."""
        if layer.device.type != "meta":
            layer._bind()
            buffers = None if layer._weights_on_host else layer._buffers
            return layer.selection.warmup_unit(limits, buffers)
        runtime = meta or runtime_for(layer.device)
        selection = select_on(layer.spec, runtime, layer.requested_backend)
        warn_if_slow(selection, on_gpu=runtime is not None)
        return selection.warmup_unit(limits)


class Layer(torch.nn.Module, Generic[S]):
    b12x_warmup_provider = LayerWarmupProvider()
    # Rises whenever any layer may have got new buffers, so that holders of graphs know to look.
    rebind_count = 0
    bindings = 0
    # Set by `offload_blocks`: between calls the buffers are in host memory, packed for `device`.
    _weights_on_host = False

    def __init__(self, spec: S, backend: str, device: torch.device) -> None:
        super().__init__()
        self.spec = spec
        self.requested_backend = check_backend_choice(backend)
        self._device = device
        self._plan: Any = None
        self.op_key = ""
        # Why the layer refuses to run, after a reload that failed midway.
        self.reload_error: str | None = None

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def weights_on_host(self) -> bool:
        """Whether the buffers stay in host memory between calls. See `start_offloading`."""
        return self._weights_on_host

    def start_offloading(self, device: torch.device) -> None:
        """Select and pack for `device`, while the buffers stay in host memory."""
        self._weights_on_host = True
        self._device = device
        self._rebind()

    def stop_offloading(self) -> None:
        """Become an ordinary layer on the CPU again. Follow this with `.to(device)`."""
        if self._weights_on_host:
            del self._weights_on_host
            self._device = torch.device("cpu")

    def get_plan(self) -> Any:
        """Return the plan for the layer's device. Selecting one may repack the buffers."""
        plan = self._plan
        return self._bind() if plan is None else plan

    # Former names, for the packages that still use them.
    _requested = property(lambda self: self.requested_backend)
    _key = property(lambda self: self.op_key)
    _fault = property(lambda self: self.reload_error)
    _packed_names = property(lambda self: self.packed_names)

    @property
    def _home(self) -> torch.device:
        """Where the buffers are kept, and so where new weights are packed."""
        return torch.device("cpu") if self._weights_on_host else self._device

    def _runs_on(self, home: torch.device) -> torch.device:
        """Return the layer's device once it has buffers on `home`."""
        return self._device if self._weights_on_host else home

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def selection(self) -> Selection:
        """The choice of back end for the layer's present device."""
        return select_on(self.spec, runtime_for(self._device), self.requested_backend)

    @property
    def backend(self) -> str:
        return self.selection.backend

    def _first_selection(self, spec: S, device: torch.device) -> Selection | None:
        """Select for new weights. A pinned layer may wait on a device that it can yet leave."""
        device = self._runs_on(device)
        runtime = runtime_for(device)
        try:
            return select_on(spec, runtime, self.requested_backend)
        except NoBackendError:
            if runtime is None and (device.type == "meta" or default_runtime() is not None):
                return None
            raise

    def _bind(self) -> Any:
        """Select for the present device and make the layer ready to call."""
        selection = self.selection
        self._adopt(selection.plan)
        _bound.add(self)
        self.op_key = layer_key(self.spec, self.requested_backend, list(self._buffers))
        warn_if_slow(selection, on_gpu=self._device.type not in ("cpu", "meta"))
        # What the meta device stands for changes with `offline`, so those layers ask each time.
        self._plan = None if self._device.type == "meta" else selection.plan
        return selection.plan

    def _rebind(self) -> None:
        """Bind after a move. If a pinned back end refuses the new place, the next call says so."""
        self._plan = None
        Layer.rebind_count += 1
        Layer.bindings = Layer.rebind_count
        try:
            self._bind()
        except NoBackendError:
            self.op_key = layer_key(self.spec, self.requested_backend, list(self._buffers))

    def _adopt(self, plan: Plan) -> None:
        """Bring the buffers into the form that `plan` reads."""

    def _convert(self, fn: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Apply a `Module.to`-style function to those buffers that need special care."""
        return {}

    def _with_dtype(self, dtype: torch.dtype) -> S:
        return replace(self.spec, dtype=dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._weights_on_host:
            return self
        moved = fn(torch.empty(0, dtype=self.dtype, device=self._device))
        spec = self._with_dtype(moved.dtype)
        converted, before = self._convert(fn), dict(self._buffers)
        if self._device.type == "cuda" and moved.device.type == "cpu":
            # Repacking reads the copies, which `non_blocking=True` leaves in flight.
            torch.cuda.synchronize(self._device)
        self._buffers.update(dict.fromkeys(converted))
        try:
            super()._apply(fn, recurse)
        except BaseException:
            self._buffers.update(before)
            raise
        self._buffers.update(converted)
        self.spec, self._device = spec, moved.device
        self._rebind()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plan": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._device = self._runs_on(next((b.device for b in self.buffers()), self._device))
        self._rebind()

    def extra_repr(self) -> str:
        return f"{self.spec}, {dtype_name(self.dtype)}, backend={self.requested_backend}"
