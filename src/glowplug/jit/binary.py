"""Descriptions of kernels and of the binaries that are built from them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from glowplug._util.checks import dtype_name

POINTER_ALIGNMENT = 16
_TRITON_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int32: "i32",
    torch.uint8: "u8",
}
_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "fp32": "fp32"}


@dataclass(eq=False)
class Kernel:
    """A `@triton.jit` function and what its launchers promise about every call.

    Pointers end in `_ptr` and are 16-byte aligned unless listed in `unaligned`. Scalars carry a
    type annotation, and `multiples` says which are divisible by what. Constexprs are in capitals
    and come last. Nothing is specialised on a value seen at run time.
    """

    function: Any
    multiples: Mapping[str, int] = field(default_factory=dict)
    unaligned: tuple[str, ...] = ()
    _binaries: dict[tuple, "Binary"] = field(default_factory=dict, repr=False)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function.fn).parameters

    def binary(self, **arguments: Any) -> "Binary":
        """Describe one build, given a dtype for each pointer and a value for each constexpr.

        `warps` is required; `stages` and `all_registers` are optional. A pointer that this build
        never reads is None, here and in launches. Equal descriptions give the same object.
        """
        warps, stages = arguments.pop("warps"), arguments.pop("stages", 1)
        all_registers = arguments.pop("all_registers", False)
        pointers = tuple((n, arguments.pop(n)) for n in self.parameters if n.endswith("_ptr"))
        constants = tuple((n, arguments.pop(n)) for n in self.parameters if n.isupper())
        assert not arguments, f"unknown arguments {list(arguments)}"
        key = pointers, constants, warps, stages, all_registers
        new = Binary(self, dict(pointers), dict(constants), warps, stages, all_registers)
        return self._binaries.setdefault(key, new)


@dataclass(frozen=True, eq=False, repr=False)
class Binary:
    """Everything that decides a cubin, apart from the architecture and the toolchain."""

    kernel: Kernel
    pointers: Mapping[str, torch.dtype | None]
    constants: Mapping[str, Any]
    warps: int
    stages: int
    # Left to itself, the assembler may spill in a loop to fit one more program on an SM.
    all_registers: bool = False

    @cached_property
    def name(self) -> str:
        dtypes = "/".join(dict.fromkeys(_TRITON_TYPES[t] for t in self.pointers.values() if t))
        settings = [
            key.lower() if value is True else f"{key.lower()}={value}"
            for key, value in self.constants.items()
            if value is not False
        ]
        launch = f"stages={self.stages}", f"warps={self.warps}"
        details = ", ".join(dict.fromkeys([dtypes, *settings, *launch]))
        return f"{self.kernel.function.fn.__name__}[{details}]"

    @cached_property
    def signature(self) -> dict[str, str]:
        """Triton's name for the type of each parameter, in order."""
        types = {}
        for name, parameter in self.kernel.parameters.items():
            if dtype := self.pointers.get(name):
                types[name] = "*" + _TRITON_TYPES[dtype]
            elif name in self.pointers or name in self.constants:
                types[name] = "constexpr"
            else:
                types[name] = _SCALAR_TYPES[parameter.annotation.name]
        return types

    @cached_property
    def divisibility(self) -> dict[str, int]:
        """What the compiler may assume each argument to be a multiple of."""
        aligned = [n for n, t in self.pointers.items() if t and n not in self.kernel.unaligned]
        return {**dict.fromkeys(aligned, POINTER_ALIGNMENT), **self.kernel.multiples}

    @property
    def constexprs(self) -> dict[str, Any]:
        return {**{n: None for n, t in self.pointers.items() if t is None}, **self.constants}

    def check_arguments(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Check a launch against the promises that it was compiled under. A GPU checks none."""
        limits = zip(grid, (2**31, 2**16, 2**16), strict=True)
        assert all(0 < size < limit for size, limit in limits), (self, grid)
        assert len(arguments) + len(self.constants) == len(self.signature), self
        for (name, kind), value in zip(self.signature.items(), arguments, strict=False):
            if kind == "constexpr":
                assert value is None, (self, name)
            elif name in self.pointers:
                assert value.dtype == self.pointers[name], (self, name, dtype_name(value.dtype))
                value = value.data_ptr()
            elif kind != "fp32":
                assert isinstance(value, int), (self, name, value)
                assert kind == "i64" or abs(value) < 2**31, (self, name, value)
            if name in self.divisibility:
                assert value % self.divisibility[name] == 0, (self, name, value)

    def describe_call(self, arguments: Sequence[Any]) -> str:
        named = zip(self.signature, arguments, strict=False)
        sizes = [f"{n}={v}" for n, v in named if isinstance(v, int) and "stride" not in n]
        return ", ".join(sizes)

    def __repr__(self) -> str:
        return self.name
