"""What the specs of all ops share."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch

from glowplug._util.checks import check_choice, check_dtype, check_flag, dtype_name
from glowplug.formats import Format, get_format
from glowplug.ops.limits import Limits

ACTIVATIONS = ("auto", "a16", "quantized")
# Left out while unset, so that keys and files stay as they were before these fields existed.
_OPTIONAL_FIELDS = ("batch_invariant", "group_size", "zero_points", "act_order")


@dataclass(frozen=True)
class Spec:
    """A hashable description of one layer's shapes, dtypes and layout. It holds no tensors.

    A subclass is a frozen dataclass that sets `op`. Its fields are JSON values or dtypes.

    Attributes:
        op: The name of the op, as profiles and benchmark suites spell it.
        fields_not_in_str: Fields that `str(spec)` leaves out, but that `full_name` shows.
        dtype: The dtype of the layer's inputs and outputs.
    """

    op: ClassVar[str]
    fields_not_in_str: ClassVar[tuple[str, ...]] = ("dtype",)

    dtype: torch.dtype = field(default=torch.bfloat16, kw_only=True)

    def __post_init__(self) -> None:
        self._check(check_dtype, "dtype")

    def _check(self, check: Callable[[str, Any], Any], *names: str) -> None:
        """Validate fields, and keep them in their normal form so that equal specs hash alike."""
        for name in names:
            object.__setattr__(self, name, check(name, getattr(self, name)))

    def limits_of_call(self, *inputs: Any) -> Limits:
        """Return the least limits that cover a call. Its first input has a row for each token."""
        return Limits(max_tokens=len(inputs[0]), max_seqs=1, max_seq_len=1)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, which the constructor takes back."""
        values = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name in _OPTIONAL_FIELDS and not value:
                continue
            values[each.name] = dtype_name(value) if isinstance(value, torch.dtype) else value
        return values

    def __str__(self) -> str:
        words = [self.op]
        for name, value in self.to_dict().items():
            if name not in self.fields_not_in_str:
                words.append(f"{name}={value}")
        return " ".join(words)

    @property
    def full_name(self) -> str:
        """`str(spec)`, then the fields that it leaves out, unless they have their default."""
        words, values = [str(self)], self.to_dict()
        for each in fields(self):
            is_default = getattr(self, each.name) == each.default
            if each.name in self.fields_not_in_str and not is_default:
                value = values[each.name]
                words.append(each.name if value is True else f"{each.name}={value}")
        return " ".join(words)


def is_batch_invariant(spec: Spec) -> bool:
    """Whether `spec` asks for results that do not depend on the batch. Not every op has that."""
    return bool(getattr(spec, "batch_invariant", False))


@dataclass(frozen=True, kw_only=True)
class WeightedSpec(Spec):
    """The fields of an op that has weights.

    Attributes:
        format: The weights' format.
        activations: "quantized" always rounds the activations to that format, "a16" never does,
            and "auto" leaves it to the back end.
        calibrated: The checkpoint stores an activation scale.
        weight_only: The checkpoint asks for 16-bit activations.
        row_scales: Block scales differ by row, as after joining parts that end inside a block.
        mixed_scales: The parts of a matrix, or gate and up, have unequal global scales.
        group_size: For int4, the columns that share a scale: 32, 64, 128, or -1 for whole rows.
            It defaults to 128, and is None for other formats.
        zero_points: For int4, each group has a zero point.
        act_order: For int4, the columns are stored in another order than the inputs.
        batch_invariant: A token's result has the same bits in any batch.
    """

    fields_not_in_str: ClassVar[tuple[str, ...]] = (
        "dtype",
        "activations",
        "calibrated",
        "weight_only",
        "row_scales",
        "mixed_scales",
        "group_size",
        "zero_points",
        "act_order",
    )

    format: str = "bf16"
    activations: str = "auto"
    calibrated: bool = False
    weight_only: bool = False
    row_scales: bool = False
    mixed_scales: bool = False
    # Not in the `repr`, under which tuning records are stored: see `Subject.of`.
    batch_invariant: bool = field(default=False, repr=False)
    group_size: int | None = field(default=None, repr=False)
    zero_points: bool = field(default=False, repr=False)
    act_order: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        codec = self.codec
        object.__setattr__(self, "format", codec.name)
        object.__setattr__(self, "group_size", codec.group_size)
        check_choice("activations", self.activations, ACTIVATIONS)
        super().__post_init__()
        self._check(check_flag, "calibrated", "weight_only", "row_scales", "mixed_scales")
        self._check(check_flag, "batch_invariant", "zero_points", "act_order")
        if not codec.quantizes_activations:
            object.__setattr__(self, "weight_only", True)
        if codec.group_size is None and (self.zero_points or self.act_order):
            raise ValueError(f"zero_points and act_order do not apply to {self.format}")
        if self.calibrated and not codec.has_global_scale:
            raise ValueError(f"{self.format} has no calibrated activation scale")
        rows_per_block = codec.block[0]
        if self.row_scales and rows_per_block == 1:
            raise ValueError(f"row_scales does not apply to {self.format}")
        if self.mixed_scales and not codec.shares_global_scale:
            raise ValueError(f"mixed_scales does not apply to {self.format}")

    @property
    def codec(self) -> Format:
        """The codec of the weights' format, for their group size if they have one."""
        return get_format(self.format).with_group_size(self.group_size)

    @property
    def group_fields(self) -> dict[str, Any]:
        """The fields that describe int4's groups, as `empty_weight` takes them."""
        return {name: getattr(self, name) for name in ("group_size", "zero_points", "act_order")}

    @property
    def always_quantizes(self) -> bool:
        """Whether the activations are quantized at every token count."""
        return self.activations == "quantized" and self.why_16_bit is None

    @property
    def why_16_bit(self) -> str | None:
        """The reason that activations may never be quantized, if there is one."""
        codec = get_format(self.format)
        if not codec.quantized:
            return "the weights are not quantized"
        if not codec.quantizes_activations:
            return f"{self.format} is a format for weights only"
        if self.activations == "quantized":
            return None
        if self.activations == "a16":
            return "a16 was asked for"
        if self.weight_only:
            return "the checkpoint quantizes weights only"
        if codec.needs_calibration and not self.calibrated:
            return "the checkpoint has no input scale for 4-bit activations"
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """What selection tells the user if the activations cannot be quantized as asked."""
        could_have_quantized = self.activations != "a16" and get_format(self.format).quantized
        if could_have_quantized and self.why_16_bit is not None:
            return (f"activations stay in 16 bits: {self.why_16_bit}",)
        return ()
