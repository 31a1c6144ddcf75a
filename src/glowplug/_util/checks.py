"""Argument checks, so that the same mistake gets the same message everywhere.

Each check takes the argument's name, for the message, and returns the value in its normal form.
"""

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

FLOAT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_CACHE_DTYPES = {**FLOAT_DTYPES, "float8_e4m3fn": torch.float8_e4m3fn}
_SHORT_DTYPE_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
}
# `int` comes first because it is much quicker to test for, and every attention call does.
_INTEGER_TYPES = (int, numbers.Integral)
# Kernels take sizes and counts as 32-bit integers.
MAX_COUNT = 2**31 - 1


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without `torch.`."""
    return str(dtype).removeprefix("torch.")


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    """Check an integer within a range. NumPy's integers pass, and booleans do not."""
    if isinstance(value, bool) or not isinstance(value, _INTEGER_TYPES):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    count = int(value)
    if not minimum <= count <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, got {count}")
    return count


def check_positive(name: str, value: Any) -> float:
    """Check a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    """Check a boolean. 0 and 1 do not pass."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, got {reprlib.repr(value)}")
    return value


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Check a string that is exactly one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {reprlib.repr(value)}; choose from {', '.join(choices)}")
    return value


def check_dtype(
    name: str, value: Any, choices: Mapping[str, torch.dtype] = FLOAT_DTYPES
) -> torch.dtype:
    """Return the dtype that `value` is or names."""
    if isinstance(value, str):
        full_name = _SHORT_DTYPE_NAMES.get(value.lower(), value.lower())
        value = choices.get(full_name, value)
    if not isinstance(value, torch.dtype) or value not in choices.values():
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r:.60}")
    return value


def check_cache_dtype(name: str, value: Any) -> torch.dtype:
    """Like `check_dtype`, for a KV cache, which may also be FP8."""
    return check_dtype(name, value, _CACHE_DTYPES)


def check_device(value: Any) -> torch.device:
    """Return the device that `value` is or names. It need not exist on this machine."""
    try:
        return torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"unknown device {value!r:.60}") from error


def resolve_device(device: Any) -> torch.device:
    """Return the device with its index filled in. None means the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    checked = check_device(f"cuda:{device}" if type(device) is int else device)
    if checked.type == "cuda":
        index = 0 if checked.index is None else checked.index
        if index >= torch.cuda.device_count():
            raise ValueError(f"there is no {checked}: torch finds {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=checked).device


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
        if not isinstance(wanted, str) and size != wanted:
            fits = False
    if not fits:
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], got {list(sizes)}")
    if value.dtype not in dtypes:
        allowed = " or ".join(map(dtype_name, dtypes))
        raise TypeError(f"{name} must be {allowed}, got {dtype_name(value.dtype)}")
    if value.device != device:
        raise ValueError(f"{name} must be on {device}, got {value.device}")
