"""PTX's floating-point formats: from bits to float32, which holds them all, and back."""

import numpy as np

BITS = {"f32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "ue4m3": 8, "ue8m0": 8, "e2m1": 4}
UNSIGNED = {4: np.uint8, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
# The NaN that instructions give, whatever NaN they were given.
NAN_16, NAN_32 = np.uint16(0x7FFF), np.uint32(0x7FFFFFFF)
_SMALLEST_NORMAL_F32 = np.float32(2.0**-126)


def _magnitudes(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Return the value of every code whose sign bit is clear, in a format with no infinity."""
    bias = 2 ** (exponent_bits - 1) - 1
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = np.divmod(codes, 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits
    normal, subnormal = (1 + fraction) * 2.0 ** (exponent - bias), fraction * 2.0 ** (1 - bias)
    return np.where(exponent > 0, normal, subnormal)


# The last code of E4M3 is NaN.
_FINITE = {"e4m3": _magnitudes(4, 3)[:-1], "e2m1": _magnitudes(2, 1)}
# Values up to a boundary round to the code below it. Nothing finite lies past the last.
_BOUNDARIES = {kind: np.append((v[:-1] + v[1:]) / 2, np.inf) for kind, v in _FINITE.items()}
_VALUES = {
    "e4m3": np.float32([*_FINITE["e4m3"], np.nan, *-_FINITE["e4m3"], np.nan]),
    "e2m1": np.float32([*_FINITE["e2m1"], *-_FINITE["e2m1"]]),
    "ue4m3": np.float32([*_FINITE["e4m3"], *[np.nan] * 129]),
    "ue8m0": np.float32([*2.0 ** np.arange(-127, 128), np.nan]),
}
# The two values in each byte of E2M1, the low one first.
_E2M1_PAIRS = _VALUES["e2m1"][[(byte & 15, byte >> 4) for byte in range(256)]]


def unpack(words: np.ndarray, kind: str) -> np.ndarray:
    """Decode the values that are packed in `words`, lowest bits first, along the last axis."""
    codes = words.view(UNSIGNED[BITS[kind]])
    if kind == "f32":
        return codes.view(np.float32)
    if kind == "bf16":
        return np.left_shift(codes, 16, dtype=np.uint32).view(np.float32)
    if kind == "f16":
        return codes.view(np.float16).astype(np.float32)
    if kind == "e2m1":
        return _E2M1_PAIRS.take(codes, axis=0).reshape(*codes.shape[:-1], -1)
    return _VALUES[kind].take(codes)


def encode(values: np.ndarray, kind: str) -> np.ndarray:
    """Round float32 or float64 values to the nearest code of a narrow format, ties to even.

    FP8 and FP4 saturate, as `.satfinite` asks. E2M1 gives one code in each byte.
    """
    if kind == "bf16":
        bits = _to_float32_round_to_odd(values).view(np.uint32)
        codes = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        nan_code = NAN_16
    elif kind == "f16":
        codes, nan_code = values.astype(np.float16).view(np.uint16), NAN_16
    else:
        codes = _encode_saturating(values, kind)
        # E2M1 has no NaN, and gives its largest number instead.
        nan_code = 0x7F if kind == "e4m3" else 0x7
    codes[np.isnan(values)] = nan_code
    return codes


def _to_float32_round_to_odd(values: np.ndarray) -> np.ndarray:
    """Truncate, and set the last bit if anything was lost. A second rounding is then correct."""
    if values.dtype == np.float32:
        return values
    nearest = values.astype(np.float32)
    inexact = nearest != values
    if not inexact.any():
        return nearest
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(values))
    return (truncated | inexact).view(np.float32)


def _encode_saturating(values: np.ndarray, kind: str) -> np.ndarray:
    boundaries = _BOUNDARIES[kind]
    magnitudes = np.fmin(np.abs(values), _FINITE[kind][-1])
    codes = np.searchsorted(boundaries, magnitudes)
    is_tie = boundaries[codes] == magnitudes
    codes += is_tie & (codes % 2 == 1)
    sign_bit = 1 << (BITS[kind] - 1)
    return (codes + np.signbit(values) * sign_bit).astype(np.uint8)


def flush_subnormals(values: np.ndarray) -> np.ndarray:
    """`.ftz`: subnormal float32 numbers become zeros of the same sign."""
    return np.where(np.abs(values) < _SMALLEST_NORMAL_F32, values * 0, values)
