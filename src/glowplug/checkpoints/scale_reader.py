"""Read a module's scales, in the shapes and dtypes that exporters give them."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from glowplug.checkpoints import suffixes
from glowplug.checkpoints.module_tensors import ModuleTensors
from glowplug.checkpoints.unread import UnreadTensor
from glowplug.formats import Format
from glowplug.formats.base import EXPONENT_DTYPES, FLOAT_SCALE_DTYPES
from glowplug.formats.mx import powers_of_two
from glowplug.formats.scales import is_valid_range, scale_range

_SINGLE_EXPERT = re.compile(r"experts\.\d")
# The shapes that a scale may be stored in. The first is the one that it is brought to.
_Shapes = Sequence[tuple[int, ...]]


def per_matrix(weight_shape: tuple[int, ...]) -> _Shapes:
    experts = weight_shape[:-2]
    return [experts, (*experts, 1), (*experts, 1, 1), (), (1,), (1, 1)]


def per_row(weight_shape: tuple[int, ...]) -> _Shapes:
    rows = weight_shape[:-1]
    return [rows, (*rows, 1)]


def per_block(codec: Format, weight_shape: tuple[int, ...]) -> _Shapes:
    *experts, rows, columns = codec.scales_shape(weight_shape)
    return [(*experts, rows, columns), (*experts, rows, 1, columns, 1)]


class ScaleReader:
    """Reads a module's scales as multipliers on `device`, and checks them."""

    def __init__(self, module: ModuleTensors, codec: Format, device: torch.device) -> None:
        self._module = module
        self._codec = codec
        self._device = device

    def block_scales(self, suffix: str, shapes: _Shapes) -> Tensor:
        """Return block scales in the codec's dtype."""
        scales = self._load(suffix, shapes, self._codec.checkpoint_scale_dtypes)
        if self._codec.scale_dtype == torch.float32:
            scales = _to_float32(scales)
        return self._checked(suffix, scales, shapes[0])

    def float_scale(self, suffix: str, shapes: _Shapes) -> Tensor:
        """Return a float32 scale."""
        scale = self._load_float(suffix, shapes)
        if suffix in suffixes.DIVISORS:
            scale = scale.reciprocal().float()
        return self._checked(suffix, scale, shapes[0])

    def input_scale(self, suffix: str, weight_shape: tuple[int, ...]) -> Tensor | None:
        """Return the input scale, or None if calibration never reached the module.

        Calibration then leaves a scale of zero, or a divisor of zero or infinity. For an expert,
        which no token need reach, it may leave anything that is not finite.
        """
        module, shapes = self._module, per_matrix(weight_shape)
        is_stacked = len(weight_shape) == 3
        # A single expert keeps its zero. The MoE layer gives it the largest scale of the others.
        is_single_expert = not is_stacked and _SINGLE_EXPERT.search(module.prefix)
        scale = self._load_float(suffix, shapes)
        if is_stacked or is_single_expert:
            scale = scale.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        if suffix in suffixes.DIVISORS:
            scale = scale.masked_fill(scale == 0, torch.inf).reciprocal().float()
        scale = self._checked(suffix, scale, shapes[0])
        if scale.is_meta or module.get(suffix).is_meta or is_single_expert or scale.any():
            return scale
        module.warnings.append(
            f"{module.name(suffix)}: the input scale is zero, "
            "so the layer is read as not calibrated"
        )
        return None

    def _load_float(self, suffix: str, shapes: _Shapes) -> Tensor:
        """Return float32, but leave a divisor in float64 if it is: see `divisors.py`."""
        if suffix in suffixes.DIVISORS and self._module.get(suffix).dtype == torch.float64:
            return self._load(suffix, shapes, (torch.float64,))
        return _to_float32(self._load(suffix, shapes, FLOAT_SCALE_DTYPES))

    def _load(self, suffix: str, shapes: _Shapes, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """Check a scale's dtype and shape. Exponents are returned as bytes."""
        codec = self._codec
        scale = self._module.get_typed(suffix, dtypes, codec)
        if scale.shape not in shapes:
            expected = str(list(shapes[0]))
            if suffix in suffixes.SCALES and codec.scale_dtype is not None:
                expected += f" (blocks of {codec.block[0]}x{codec.block[1]})"
            cause = f"{codec.name} needs {expected}, got {list(scale.shape)}"
            raise self._module.error(suffix, cause)
        scale = scale.to(self._device)
        if scale.numel() == 1 and scale.shape != shapes[0]:
            scale = scale.reshape(()).expand(shapes[0]).contiguous()
        if scale.dtype in EXPONENT_DTYPES:
            scale = scale.view(torch.uint8)
        return scale

    def _checked(self, suffix: str, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Check a scale's values, and return it in `shape`."""
        if isinstance(scale, UnreadTensor):
            # Each rank checks the share that it reads.
            scale = scale.checked_by(partial(_check_values, self._module.name(suffix), suffix))
        elif not scale.is_meta:
            _check_values(self._module.name(suffix), suffix, scale)
        return scale if scale.shape == shape else scale.reshape(shape)


def _check_values(name: str, suffix: str, scale: Tensor) -> None:
    if not is_valid_range(*scale_range(scale)):
        rule = "above zero" if suffix in suffixes.DIVISORS else "finite and not negative"
        raise ValueError(f"{name}: scales must be {rule}")


def _to_float32(scale: Tensor) -> Tensor:
    return powers_of_two(scale) if scale.dtype == torch.uint8 else scale.float()
