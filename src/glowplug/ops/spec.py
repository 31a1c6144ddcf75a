"""What the specs of all ops share."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch

from glowplug._util.checks import check_choice, check_dtype, check_flag, dtype_name
from glowplug.formats import get_format
from glowplug.ops.limits import Limits

ACTIVATIONS = ("auto", "a16", "quantized")


@dataclass(frozen=True)
class Spec:
    """A hashable description of one layer's shapes, dtypes and layout."""

    op: ClassVar[str]

    dtype: torch.dtype = field(default=torch.bfloat16, kw_only=True)

    def _check(self, check: Callable[[str, Any], Any], *names: str) -> None:
        """Validate fields, and keep them in their normal form so that equal specs hash alike."""
        for name in names:
            object.__setattr__(self, name, check(name, getattr(self, name)))

    def limits_of_call(self, *inputs: Any) -> Limits:
        """Return the least limits that cover a call. Its first input has a row for each token."""
        return Limits(max_tokens=len(inputs[0]), max_seqs=1, max_seq_len=1)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, which the constructor takes back."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {k: dtype_name(v) if isinstance(v, torch.dtype) else v for k, v in values.items()}


@dataclass(frozen=True, kw_only=True)
class WeightedSpec(Spec):
    """The fields of an op that has weights.

    calibrated: the checkpoint stores an activation scale.
    weight_only: the checkpoint asks for 16-bit activations.
    row_scales: block scales differ by row, as after joining parts that end inside a block.
    mixed_scales: the parts of a matrix, or gate and up, have unequal global scales.
    """

    format: str = "bf16"
    activations: str = "auto"
    calibrated: bool = False
    weight_only: bool = False
    row_scales: bool = False
    mixed_scales: bool = False

    def __post_init__(self) -> None:
        form = get_format(self.format)
        object.__setattr__(self, "format", form.name)
        check_choice("activations", self.activations, ACTIVATIONS)
        self._check(check_dtype, "dtype")
        self._check(check_flag, "calibrated", "weight_only", "row_scales", "mixed_scales")
        if self.calibrated and not form.has_global_scale:
            raise ValueError(f"{self.format} has no calibrated activation scale")
        if self.row_scales and form.block[0] == 1:
            raise ValueError(f"row_scales does not apply to {self.format}")
        if self.mixed_scales and not form.shares_global_scale:
            raise ValueError(f"mixed_scales does not apply to {self.format}")

    @property
    def always_quantizes(self) -> bool:
        return self.activations == "quantized" and get_format(self.format).quantized

    @property
    def why_16_bit(self) -> str | None:
        """The reason that activations may never be quantized, if there is one."""
        form = get_format(self.format)
        if not form.quantized:
            return "the weights are not quantized"
        if self.activations == "quantized":
            return None
        if self.activations == "a16":
            return "a16 was asked for"
        if self.weight_only:
            return "the checkpoint quantizes weights only"
        if form.needs_calibration and not self.calibrated:
            return "the checkpoint has no input scale for 4-bit activations"
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """What selection says if `activations="auto"` cannot quantize them."""
        if self.activations == "auto" and get_format(self.format).quantized and self.why_16_bit:
            return (f"activations stay in 16 bits: {self.why_16_bit}",)
        return ()
