"""A brute-force search, block by block, in NumPy. It shares no code with the formats.

It rounds by looking through a table of all codes, and adds up errors exactly.
"""

import math

import numpy as np
import torch

F32 = np.float32
FP4_CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
# The E4M3 numbers from 0 to 448, by their bytes.
FP8_CODES = np.array(
    [
        (m / 8 if e == 0 else 1 + m / 8) * 2.0 ** (max(e, 1) - 7)
        for e in range(16)
        for m in range(8)
    ],
    F32,
)[:-1]
BLOCKS = {
    "nvfp4": (1, 16),
    "mxfp4": (1, 32),
    "mxfp8": (1, 32),
    "fp8_channel": (1, 2**30),
    "fp8_block": (128, 128),
}
_TINY = F32(2.0**-126)


def nearest(table, numbers):
    """Return the index of the nearest entry. Of two, it is the even one."""
    distances = np.abs(np.minimum(numbers, table[-1]).astype(float)[..., None] - table)
    is_nearest = distances == distances.min(-1, keepdims=True)
    return (is_nearest * (2 - np.arange(len(table)) % 2)).argmax(-1)


def round_trip(form, block, multiplier):
    if multiplier == 0:
        return np.zeros_like(block)
    table = FP4_CODES if form.endswith("fp4") else FP8_CODES
    with np.errstate(over="ignore"):
        return np.sign(block) * table[nearest(table, np.abs(block) / multiplier)] * multiplier


def multipliers(form, block, matrix_amax, largest_number):
    """Return the candidates in their order of precedence."""
    amax = np.abs(block).max()
    if form == "nvfp4":
        global_scale = max(matrix_amax / F32(2688), _TINY)
        byte = int(nearest(FP8_CODES, amax / (F32(6) * global_scale)))
        nearby = [byte, *(other for other in range(byte - 2, byte + 7) if other != byte)]
        return [FP8_CODES[each] * global_scale for each in nearby if 0 <= each < len(FP8_CODES)]
    if form.startswith("mx"):
        top = 6 if form == "mxfp4" else 448
        exponent = -127
        while top * 2.0**exponent < float(amax) and top * 2.0 ** (exponent + 1) <= largest_number:
            exponent += 1
        return [F32(2.0**each) for each in (exponent, exponent - 1) if each >= -127]
    return [max(amax / F32(448), _TINY) * F32(eighths / 8) for eighths in range(8, 16)]


def exact_error(decoded, block):
    return math.fsum(((decoded.astype(float) - block.astype(float)) ** 2).ravel())


def stated_error(decoded, block):
    """The error as `formats/search.py` defines it, in float32."""
    amax = max(float(np.abs(block).max()), float(_TINY))
    unit = F32(2.0 ** (math.frexp(amax)[1] - 1))
    terms = np.square((decoded - block).ravel() / unit)
    terms = np.pad(terms, (0, 2 ** math.ceil(math.log2(len(terms))) - len(terms)))
    while len(terms) > 1:
        first_half, second_half = np.split(terms, 2)
        terms = first_half + second_half
    return terms[0]


def blocks_of(form, shape):
    rows, columns = BLOCKS[form]
    for row in range(0, shape[0], rows):
        for column in range(0, shape[1], columns):
            yield np.s_[row : row + rows, column : column + columns]


def search(form, dense, error=stated_error):
    """Return what a search decodes the matrix `dense` to."""
    largest_number = torch.finfo(dense.dtype).max
    matrix = dense.float().numpy()
    matrix_amax = np.abs(matrix).max()
    result = np.empty_like(matrix)
    for index in blocks_of(form, matrix.shape):
        block = matrix[index]
        height, width = block.shape
        if form == "fp8_block":
            block = np.pad(block, ((0, 128 - height), (0, 128 - width)))
        candidates = multipliers(form, block, matrix_amax, largest_number)
        best, *others = (round_trip(form, block, each) for each in candidates)
        least = error(best, block) * (1 - 2**-16)
        for decoded in others:
            if np.abs(decoded).max() <= largest_number and error(decoded, block) < least:
                best, least = decoded, error(decoded, block)
        result[index] = best[:height, :width]
    return torch.from_numpy(result)
