"""The residual addition and the norm, where the result stays in 16 bits."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.backends.units import LoadBinaries
from glowplug.fusion.kinds import KINDS
from glowplug.fusion.op import Launch, compute_with_torch
from glowplug.layers.custom_ops import resolve_key
from glowplug.ops import GemmSpec
from glowplug.ops.limits import Limits

if TYPE_CHECKING:
    from glowplug.backends.triton.fused import RmsNormQuantizer

RMS_NORM = KINDS["rms_norm"]


@cache
def rows_launcher(leading: Plan, width: int) -> "RmsNormQuantizer | str | None":
    """Return the kernel's launcher, why it has none, or None where torch's operations serve.

    Warmup asks here too, so it builds the binaries that calls launch.

    leading: the plan of the model's leading layer, whose warmup unit has the binary.
    """
    if leading.is_fallback or leading.runtime is None:
        return None
    if not isinstance(leading.warmup_unit(Limits(max_tokens=1)).compile, LoadBinaries):
        return None
    from glowplug.backends.triton.activations import Activations
    from glowplug.backends.triton.fused import RmsNormQuantizer

    spec = GemmSpec(width, width, dtype=leading.spec.dtype)
    reason = RmsNormQuantizer.why_not(spec)
    return reason or RmsNormQuantizer(spec, Activations(spec, leading.runtime))


def launcher_for(leading_layer: str | None, device: torch.device, width: int) -> Any:
    """`rows_launcher` for the key of a leading layer, if there is one."""
    if leading_layer is None:
        return None
    plan, _ = resolve_key(leading_layer, device, [])
    return rows_launcher(plan, width)


def normalize(
    leading_layer: str | None,
    inputs: dict[str, Tensor],
    options: Mapping[str, Any],
    sum_out: Tensor | None = None,
) -> Tensor:
    """Return the normalized rows. A sum with a residual is left in `inputs`, as "x".

    sum_out: where the kernel may write that sum.
    """
    x = inputs["x"]
    width = x.shape[1]
    launcher = launcher_for(leading_layer, x.device, width)
    # A graph fuses no rows that are too wide, but the layer may have changed its back end since.
    if launcher is None or isinstance(launcher, str):
        return compute_with_torch(RMS_NORM, inputs, options).contiguous()
    ((rows, _, _),) = Launch(launcher, []).run(inputs, {**options, "sum_out": sum_out})
    return rows if rows.shape[1] == width else rows[:, :width].contiguous()
