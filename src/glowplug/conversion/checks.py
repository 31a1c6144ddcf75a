"""What every conversion checks before it changes the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug._util.text import printable
from glowplug.conversion.report import describe_by_reason
from glowplug.jit.runtime import runtime_for
from glowplug.ops import Spec
from glowplug.selection import BackendChoice, describe_slow_fallback, select_on


def check_values(name: str, tensor: Tensor, stored_as: torch.dtype | None = None) -> None:
    """Raise `ValueError` unless the tensor is finite, also after a cast to `stored_as`."""
    if tensor.is_meta:
        return
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        raise ValueError(f"{printable(name)} holds NaN or infinity")
    if stored_as is not None and not extremes.to(stored_as).isfinite().all():
        raise ValueError(f"{printable(name)} has values that overflow {dtype_name(stored_as)}")


def why_slow(spec: Spec, device: torch.device, backend: BackendChoice) -> str | None:
    """Return why a layer on a GPU would fall back to a slow back end, if it would.

    Raises:
        NoBackendError: None of the chosen back ends can run the layer on `device`.
    """
    runtime = runtime_for(device)
    if device.type == "meta" and runtime is None:
        return None
    selection = select_on(spec, runtime, backend)
    return None if device.type == "cpu" else describe_slow_fallback(selection)


def check_strictly(reasons: Mapping[str, str]) -> None:
    """Raise `ValueError` for `strict=True`, if any module has a reason to be on a slow path."""
    if reasons:
        listed = "; ".join(describe_by_reason(reasons))
        raise ValueError(
            f"strict=True, and these would be on a slow path: {listed:.2000}. "
            "Name them in ignore to accept that"
        )
