"""Run each launch of another runtime in the simulator too, and compare what the two have written.

The simulator starts every launch from a copy of the other runtime's tensors. So a difference
belongs to one binary, and is not carried on into the next.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Launcher, Runtime
from tests.simulator.runtime import simulator_for

# These use only instructions whose results the PTX ISA defines to the last bit.
_EXACT_KERNELS = ("quantize_fp8", "quantize_rows", "quantize_mx", "write_kv")
# These round the result of an approximate instruction to 16 bits, and then go on with it.
_TWICE_ROUNDED_KERNELS = (
    "add_norm",
    "attention",
    "gated_activation",
    "gated_gemm",
    "merge_quantize",
    "norm_rope",
    "rms_norm_quantize",
    "rope_attention",
    "route_tokens",
    "silu_mul_quantize",
)
# How far a float may be off before its last rounding, as a share of its tensor's largest value.
# Both come from the number formats, and were not fitted to measurements.
_FLOAT32_NOISE = 2.0**-12
_NARROW_NOISE = 2.0**-7
# A split with no keys has a log-sum-exp of -1e30, which must not count as the largest value.
_LARGEST_ORDINARY_VALUE = 1e29
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Comparison:
    """One tensor of one launch. The counts are of the elements that either side has changed.

    error: the largest difference, as a share of the largest value.
    too_far: how many elements differ by more than rounding explains.
    """

    binary: str
    argument: str
    elements: int
    equal_bits: int
    too_far: int
    error: float

    @property
    def kernel(self) -> str:
        return self.binary.partition("[")[0]

    def __str__(self) -> str:
        return (
            f"{self.argument} of {self.binary}: {self.too_far} of {self.elements} elements differ "
            f"by more than rounding, and the largest error is {self.error:.3g}"
        )


@contextmanager
def comparing(runtime: Runtime) -> Iterator[list[Comparison]]:
    """Yield a list that grows with each launch on `runtime`. Its own watcher keeps working."""
    comparisons: list[Comparison] = []
    simulator, outer_watcher = simulator_for(runtime.target), runtime.watcher

    def launch_twice(binary: Binary, launcher: Launcher, grid: Grid, arguments: tuple) -> None:
        before, simulated = _copy_to_cpu(arguments), _copy_to_cpu(arguments)
        if outer_watcher is None:
            launcher(grid, arguments)
        else:
            outer_watcher(binary, launcher, grid, arguments)
        actual = _copy_to_cpu(arguments)
        simulator.launch(binary, grid, *simulated)
        for name, *versions in zip(binary.signature, before, actual, simulated, strict=False):
            if not isinstance(versions[0], Tensor) or _is_never_written(binary, grid, name):
                continue
            if found := _compare(binary, name, *versions):
                comparisons.append(found)

    runtime.watcher = launch_twice
    try:
        yield comparisons
    finally:
        runtime.watcher = outer_watcher


def _is_never_written(binary: Binary, grid: Grid, name: str) -> bool:
    """A GEMM's absent bias and its unused output may be its real output, seen in another dtype."""
    if binary.kernel.name not in ("gemm", "joined_gemm", "gated_gemm"):
        return False
    _, splits, _ = grid
    return name.endswith("bias_ptr") or name == ("out_ptr" if splits > 1 else "partial_ptr")


def _copy_to_cpu(arguments: Sequence[Any]) -> list[Any]:
    """Copy whole storages, so that the tensors keep their strides, alignment and shared bytes."""
    storages: dict[int, torch.UntypedStorage] = {}
    copies = []
    for value in arguments:
        if not isinstance(value, Tensor):
            copies.append(value)
            continue
        storage = value.untyped_storage()
        if storage.data_ptr() not in storages:
            all_bytes = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            storages[storage.data_ptr()] = all_bytes.to("cpu", copy=True).untyped_storage()
        layout = value.storage_offset(), value.shape, value.stride()
        copies.append(torch.empty(0, dtype=value.dtype).set_(storages[storage.data_ptr()], *layout))
    return copies


def _compare(
    binary: Binary, name: str, before: Tensor, actual: Tensor, simulated: Tensor
) -> Comparison | None:
    """Return None for a tensor that neither side has changed."""
    bits = _INTEGER_OF_SIZE[before.itemsize]
    old_bits, actual_bits, simulated_bits = (t.view(bits) for t in (before, actual, simulated))
    changed = (actual_bits != old_bits) | (simulated_bits != old_bits)
    if not changed.any():
        return None
    has_equal_bits = (actual_bits == simulated_bits)[changed]

    found, expected = actual.double()[changed], simulated.double()[changed]
    # Equal infinities agree, and so do any two NaNs. Either against a number is infinitely far.
    same = (found == expected) | (found.isnan() & expected.isnan())
    distance = (found - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    distance[same] = 0
    sizes = torch.maximum(found.abs(), expected.abs()).nan_to_num(nan=0, posinf=0)
    largest = torch.where(sizes > _LARGEST_ORDINARY_VALUE, 0, sizes).max()
    too_far = distance > _allowed_distance(binary, before.dtype, sizes, largest)
    error = distance.max() / largest if distance.any() else 0
    return Comparison(
        binary.name, name, len(found), int(has_equal_bits.sum()), int(too_far.sum()), float(error)
    )


def _allowed_distance(binary: Binary, dtype: torch.dtype, sizes: Tensor, largest: Tensor) -> Tensor:
    """Return, for each element, one step of its dtype plus the noise of the kernel's arithmetic."""
    kernel = binary.kernel.name
    if kernel in _EXACT_KERNELS or not dtype.is_floating_point:
        return torch.zeros_like(sizes)
    # The FP8 tensor cores of SM89 and SM90 keep only about 14 bits of a sum.
    multiplies_fp8 = binary.pointers.get("x_ptr") == torch.float8_e4m3fn
    is_narrow = multiplies_fp8 or kernel in _TWICE_ROUNDED_KERNELS
    noise = _NARROW_NOISE if is_narrow else _FLOAT32_NOISE
    return torch.finfo(dtype).eps * sizes + noise * largest
