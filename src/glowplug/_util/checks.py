"""Argument checks, so that the same mistake gets the same message everywhere."""

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

FLOAT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SHORT_NAMES |= dict.fromkeys(("fp8", "fp8_e4m3"), "float8_e4m3fn")
# Kernels take sizes and counts as 32-bit integers.
MAX_COUNT = 2**31 - 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    count = int(value)
    if not minimum <= count <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, got {count}")
    return count


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, got {reprlib.repr(value)}")
    return value


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {reprlib.repr(value)}; choose from {', '.join(choices)}")
    return value


def check_dtype(
    name: str, value: Any, choices: Mapping[str, torch.dtype] = FLOAT_DTYPES
) -> torch.dtype:
    """Return the dtype that `value` is or names."""
    if isinstance(value, str):
        value = choices.get(_SHORT_NAMES.get(value.lower(), value.lower()), value)
    if not isinstance(value, torch.dtype) or value not in choices.values():
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r:.60}")
    return value


def check_cache_dtype(name: str, value: Any) -> torch.dtype:
    return check_dtype(name, value, {**FLOAT_DTYPES, "float8_e4m3fn": torch.float8_e4m3fn})


def check_device(value: Any) -> torch.device:
    try:
        return torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"unknown device {value!r:.60}") from error


def check_tensor(
    name: str,
    value: Any,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """Check a tensor's type, shape, dtype and device. A string in `shape` matches any size."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], got {list(sizes)}")
    if value.dtype not in dtypes:
        allowed = " or ".join(map(dtype_name, dtypes))
        raise TypeError(f"{name} must be {allowed}, got {dtype_name(value.dtype)}")
    if value.device != device:
        raise ValueError(f"{name} must be on {device}, got {value.device}")
