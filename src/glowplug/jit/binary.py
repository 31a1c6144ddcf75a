"""Descriptions of Triton kernels, and of the binaries that are built from them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from glowplug._util.checks import check_count, dtype_name

POINTER_ALIGNMENT = 16
_POINTEE_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
}
# The kind of a parameter, by its annotation. Triton calls `tl.float32` "fp32".
_POINTER, _CONSTEXPR = "pointer", "constexpr"
_KINDS = {
    "": _POINTER,
    "tensor": _POINTER,
    "constexpr": _CONSTEXPR,
    "int32": "i32",
    "int64": "i64",
    "fp32": "fp32",
    "float32": "fp32",
}
_OPTIONS = ("warps", "stages", "all_registers")
_INTEGER_BITS = {"i32": 32, "i64": 64}
# CUDA's limits on the three axes of a grid.
_MAX_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)


@dataclass(eq=False)
class Kernel:
    """A `@triton.jit` function with a declared, closed set of variants.

    Triton's own launcher compiles again whenever an argument's value or alignment falls in a new
    class. A `Kernel` is never specialised on anything seen at run time, so warmup can build all of
    it. Declare each variant with `binary`, and run one with `glowplug.extend.launch`.

    The function's annotations tell its parameters apart. A pointer has none, or `tl.tensor`. A
    scalar has `tl.int32`, `tl.int64` or `tl.float32`. Constexprs have `tl.constexpr` and come last.

    Args:
        function: the `@triton.jit` function.
        multiples: integer parameters that every call keeps divisible, such as `{"width": 16}`.
            That lets the compiler use wide loads.
        unaligned: pointers that may have any address. All others must be 16-byte aligned.

    Raises:
        TypeError: if the function is not jitted, or its parameters break these rules.
    """

    function: Any
    multiples: Mapping[str, int] = field(default_factory=dict)
    unaligned: tuple[str, ...] = ()
    _binaries: dict[tuple, "Binary"] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        # Autotuning and heuristics wrap the jitted function in one more object.
        if not inspect.isfunction(getattr(self.function, "fn", None)):
            raise TypeError(
                "a Kernel needs a plain @triton.jit function, with no autotuning or heuristics, "
                f"got {type(self.function).__name__}"
            )
        constexprs = self._names_of(_CONSTEXPR)
        if constexprs and list(self._kinds)[-len(constexprs) :] != constexprs:
            raise TypeError(f"the constexprs of {self.name} must be its last parameters")
        for name in _OPTIONS:
            if self._kinds.get(name) in (_POINTER, _CONSTEXPR):
                raise TypeError(f"rename {name} of {self.name}: Kernel.binary has such an option")
        for name in (*self.multiples, *self.unaligned):
            if name not in self._kinds:
                raise TypeError(f"{self.name} has no parameter {name!r}")

    @property
    def name(self) -> str:
        """The function's name."""
        return self.function.fn.__name__

    @property
    def binaries(self) -> tuple["Binary", ...]:
        """The variants that `binary` has declared so far. Warming the kernel builds these."""
        return tuple(self._binaries.values())

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The function's parameters, by name."""
        return inspect.signature(self.function.fn).parameters

    @cached_property
    def _kinds(self) -> dict[str, str]:
        kinds = {}
        for name, parameter in self.parameters.items():
            annotation = _annotation_name(parameter)
            if annotation not in _KINDS:
                raise TypeError(
                    f"{name} of {self.name} must be a pointer, tl.int32, tl.int64, tl.float32 or "
                    f"tl.constexpr, but is annotated as {annotation}"
                )
            kinds[name] = _KINDS[annotation]
        return kinds

    def _names_of(self, wanted: str) -> list[str]:
        return [name for name, kind in self._kinds.items() if kind == wanted]

    def binary(
        self, *, warps: int = 4, stages: int = 1, all_registers: bool = False, **arguments: Any
    ) -> "Binary":
        """Declare one variant. This compiles nothing, and equal calls give the same object.

        Args:
            warps: Triton's `num_warps`.
            stages: Triton's `num_stages`.
            all_registers: let a program use as many registers as an SM allows it. Left to itself,
                the assembler may spill in a loop to fit one more program on an SM.
            **arguments: a torch dtype for each pointer, and a value for each constexpr that has no
                default. A pointer that this variant never reads is None, here and in launches.

        Raises:
            TypeError: if an argument is missing, unknown or of the wrong kind.
        """
        pointers = {name: self._take(arguments, name) for name in self._names_of(_POINTER)}
        constants = {name: self._take(arguments, name) for name in self._names_of(_CONSTEXPR)}
        if arguments:
            raise TypeError(f"{self.name} has no pointer or constexpr {next(iter(arguments))!r}")
        # 1 and 1.0 are equal, but compile to different code.
        exact_values = tuple((value, isinstance(value, float)) for value in constants.values())
        key = tuple(pointers.values()), exact_values, warps, stages, all_registers
        if key in self._binaries:
            return self._binaries[key]

        check_count("warps", warps)
        check_count("stages", stages)
        for name, dtype in pointers.items():
            if dtype is not None and dtype not in _POINTEE_TYPES:
                known = ", ".join(map(dtype_name, _POINTEE_TYPES))
                raise TypeError(f"{name} of {self.name} must be None or one of {known}: {dtype!r}")
        new = Binary(self, pointers, constants, warps, stages, all_registers)
        # Another thread may have declared it meanwhile.
        return self._binaries.setdefault(key, new)

    def _take(self, arguments: dict[str, Any], name: str) -> Any:
        if name in arguments:
            return arguments.pop(name)
        if self._kinds[name] == _CONSTEXPR:
            default = self.parameters[name].default
            if default is not inspect.Parameter.empty:
                return default
            raise TypeError(f"{self.name} needs a value for the constexpr {name}")
        raise TypeError(
            f"{self.name} needs a dtype for the pointer {name}; "
            "if that is a scalar, annotate it as tl.int32, tl.int64 or tl.float32"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        """Copies of a module share its kernels, since what is warm is known by their identity."""
        return self


def _annotation_name(parameter: inspect.Parameter) -> str:
    """Return "int32" for `tl.int32`, also if the annotation is a string."""
    annotation = parameter.annotation
    if annotation is inspect.Parameter.empty:
        return ""
    if isinstance(annotation, type):
        return annotation.__name__
    return str(annotation).rpartition(".")[2]


@dataclass(frozen=True, eq=False, repr=False)
class Binary:
    """One variant of a kernel: all that decides its machine code, but for target and toolchain.

    `Kernel.binary` makes it, and explains the fields.
    """

    kernel: Kernel
    pointers: Mapping[str, torch.dtype | None]
    constants: Mapping[str, Any]
    warps: int
    stages: int
    all_registers: bool = False

    @cached_property
    def name(self) -> str:
        """Such as `gemm[bf16/u8, block_m=16, swap, stages=3, warps=4]`."""
        dtypes = [_POINTEE_TYPES[dtype] for dtype in self.pointers.values() if dtype is not None]
        details = ["/".join(dict.fromkeys(dtypes))]
        for name, value in self.constants.items():
            if value is True:
                details.append(name.lower())
            elif value is not False:
                details.append(f"{name.lower()}={value}")
        details += [f"stages={self.stages}", f"warps={self.warps}"]
        # A kernel may also have its stages as a constexpr.
        return f"{self.kernel.name}[{', '.join(dict.fromkeys(details))}]"

    @cached_property
    def signature(self) -> dict[str, str]:
        """Triton's name for the type of each parameter, in order."""
        types = dict(self.kernel._kinds)
        for name, dtype in self.pointers.items():
            types[name] = _CONSTEXPR if dtype is None else "*" + _POINTEE_TYPES[dtype]
        return types

    @cached_property
    def divisibility(self) -> dict[str, int]:
        """What the compiler may assume each argument to be a multiple of."""
        aligned = {
            name: POINTER_ALIGNMENT
            for name, dtype in self.pointers.items()
            if dtype is not None and name not in self.kernel.unaligned
        }
        return {**aligned, **self.kernel.multiples}

    @property
    def constexprs(self) -> dict[str, Any]:
        """The values that are compiled in: the constants, and None for each unused pointer."""
        unused = {name: None for name, dtype in self.pointers.items() if dtype is None}
        return {**unused, **self.constants}

    def check_arguments(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Check a launch against what the binary was compiled for. A GPU checks none of it."""
        if not all(0 < size <= most for size, most in zip(grid, _MAX_GRID, strict=True)):
            raise ValueError(f"{self} cannot run on a grid of {tuple(grid)}")
        expected_count = len(self.signature) - len(self.constants)
        if len(arguments) != expected_count:
            raise TypeError(
                f"{self} takes {expected_count} arguments, without its constexprs; "
                f"got {len(arguments)}"
            )
        for name, value in zip(self.signature, arguments, strict=False):
            if name in self.pointers:
                self._check_pointer(name, value)
            else:
                self._check_scalar(name, value)

    def _check_pointer(self, name: str, value: Any) -> None:
        dtype = self.pointers[name]
        if dtype is None:
            if value is not None:
                raise TypeError(f"{name} of {self} must be None, as it was declared")
            return
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        if found != dtype:
            raise TypeError(f"{name} of {self} must be a {dtype_name(dtype)} tensor, got {found}")
        alignment = self.divisibility.get(name, 1)
        if value.data_ptr() % alignment:
            raise ValueError(f"{name} of {self} must be aligned to {alignment} bytes")

    def _check_scalar(self, name: str, value: Any) -> None:
        bits = _INTEGER_BITS.get(self.signature[name])
        if not isinstance(value, int if bits else int | float):
            wanted = "an integer" if bits else "a number"
            raise TypeError(f"{name} of {self} must be {wanted}, got {type(value).__name__}")
        if bits and not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
            raise ValueError(f"{name} of {self} must fit in {bits} bits, got {value}")
        multiple = self.divisibility.get(name)
        if multiple is not None and value % multiple:
            raise ValueError(f"{name} of {self} must be a multiple of {multiple}, got {value}")

    def describe_call(self, arguments: Sequence[Any]) -> str:
        """Return the sizes among a launch's arguments, for a message."""
        return ", ".join(
            f"{name}={value}"
            for name, value in zip(self.signature, arguments, strict=False)
            if isinstance(value, int) and "stride" not in name
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Binary":
        return self

    def __repr__(self) -> str:
        return self.name
