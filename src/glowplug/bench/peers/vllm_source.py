"""Load vLLM's Triton kernels and their launchers from its files, without importing vLLM.

Importing vLLM needs its compiled extensions and the torch that they were built for. Its Triton
kernels need neither. So the few files that hold them are run here with an `import` of their own,
which gives a mock for every other module of vLLM. An unpacked wheel is then enough, and
`sys.modules` gains no `vllm`.
"""

import ast
import builtins
import enum
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch

from glowplug.bench.peers.base import Unavailable
from glowplug.target import Target

GEMM = "vllm.model_executor.layers.quantization.utils.fp8_utils"
ATTENTION = "vllm.v1.attention.ops.triton_unified_attention"
MOE = "vllm.model_executor.layers.fused_moe.fused_moe"
NOT_FOUND = "vLLM is not installed, and --vllm names no unpacked wheel"
# The modules that are run from vLLM's files.
_REAL_MODULES = {
    GEMM,
    ATTENTION,
    MOE,
    "vllm.model_executor.layers.fused_moe.utils",
    "vllm.triton_utils.allocation",
    "vllm.utils.math_utils",
    "vllm.v1.attention.ops.triton_attention_helpers",
}
# Those files import these packages, but their kernels need no more of them than the mocks give.
_MOCKED_PACKAGES = ("vllm", "regex")
_source_numbers = count()


def find_package(folder: str | None) -> Path | None:
    """Return the `vllm` directory in an unpacked wheel, or with no `folder` an installed vLLM's."""
    if folder is None:
        installed = importlib.util.find_spec("vllm")
        if installed is None or installed.origin is None:
            return None
        return Path(installed.origin).parent
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    for package in (root / "vllm", root):
        if os.path.isfile(_module_path(package, MOE)):
            return package
    missing = _module_path(Path("vllm"), MOE)
    raise ValueError(f"{folder} is not an unpacked vLLM wheel: it lacks {missing}")


def package_version(package: Path) -> str:
    """Return the version in vLLM's `_version.py`, or "unknown"."""
    file = package / "_version.py"
    if not file.is_file():
        return "unknown"
    match = re.search(r"version = ['\"](.*?)['\"]", file.read_text())
    return "unknown" if match is None else match[1]


def _module_path(package: Path, module: str) -> Path:
    _vllm, *parts = module.split(".")
    return package.joinpath(*parts).with_suffix(".py")


class VllmSource:
    """One private copy of vLLM's kernel modules, which believe that they run on `target`."""

    def __init__(self, package: Path | None, target: Target) -> None:
        self.target = target
        self._package = package
        # The real modules must be in `sys.modules`, where this keeps them from any other copy.
        self._prefix = f"_glowplug_peer{next(_source_numbers)}"
        self._modules: dict[str, Any] = {}

    def module(self, name: str) -> Any:
        """Return one of vLLM's modules: the real one if it holds kernels, and otherwise a mock."""
        if name not in self._modules:
            is_real = name in _REAL_MODULES
            self._modules[name] = self._run_module(name) if is_real else self._mock_module(name)
        return self._modules[name]

    def _path(self, name: str) -> Path:
        if self._package is None:
            raise Unavailable(NOT_FOUND)
        return _module_path(self._package, name)

    def _run_module(self, name: str) -> ModuleType:
        path = self._path(name)
        code = compile(path.read_bytes(), path, "exec")
        module = ModuleType(f"{self._prefix}.{name}")
        module.__file__ = str(path)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        sys.modules[module.__name__] = module
        exec(code, vars(module))
        return module

    def _import(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: dict[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        """What an `import` statement calls in the real modules, in place of `__import__`."""
        package = name.partition(".")[0]
        if package not in _MOCKED_PACKAGES:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        # `from a.b import c` wants the module `a.b`, and `import a.b` wants the package `a`.
        return self.module(name if fromlist else package)

    def _mock_module(self, name: str) -> MagicMock:
        mock = MagicMock(name=name)
        for attribute, value in self._working_attributes.get(name, {}).items():
            setattr(mock, attribute, value)
        return mock

    @cached_property
    def _working_attributes(self) -> dict[str, dict[str, Any]]:
        """By module, what the launchers really use of the mocks."""
        import triton
        import triton.language as tl

        # vLLM finds its tuned tile sizes in files that are named after the GPU.
        gpu_name = re.sub(r"[\s/]+", "_", self.target.name)
        return {
            "vllm": {"envs": _UnsetEnvironment()},
            "vllm.logger": {"init_logger": lambda name: _SilentLogger()},
            "vllm.platforms": {"current_platform": _Platform(self.target)},
            "vllm.triton_utils": {"tl": tl, "triton": triton},
            "vllm.utils.platform_utils": {"get_device_name_as_file_name": lambda *_: gpu_name},
            "vllm.v1.kv_cache_interface": {"KVQuantMode": self._kv_quant_mode()},
            "vllm.model_executor.layers.fused_moe": {"get_config": lambda: None},
        }

    def _kv_quant_mode(self) -> type:
        """Run only the definition of this enum. The rest of its file would need most of vLLM."""
        path = self._path("vllm.v1.kv_cache_interface")
        tree = ast.parse(path.read_bytes())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        tree.body = [node for node in classes if node.name == "KVQuantMode"]
        namespace: dict[str, Any] = {"IntEnum": enum.IntEnum, "unique": enum.unique}
        exec(compile(tree, path, "exec"), namespace)
        return namespace["KVQuantMode"]


# The launch suite times vLLM's launchers, so these stand-ins must cost no more than the originals.
# That is why each `__getattr__` stores its answer: it then runs only once for a name.


class _Platform:
    """vLLM's `current_platform`, for an NVIDIA GPU that need not be present."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def is_cuda(self) -> bool:
        return True

    def is_cuda_alike(self) -> bool:
        return True

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def is_device_capability(self, capability: int | tuple[int, int], device_id: int = 0) -> bool:
        return self._target.arch == _as_arch(capability)

    def has_device_capability(self, capability: int | tuple[int, int], device_id: int = 0) -> bool:
        return self._target.arch >= _as_arch(capability)

    def is_device_capability_family(self, capability: int, device_id: int = 0) -> bool:
        return self._target.arch // 10 == capability // 10

    def is_integrated_gpu(self, device_id: int = 0) -> bool:
        return self._target.arch == 121

    def num_compute_units(self, device_id: int = 0) -> int:
        return self._target.sm_count

    def __getattr__(self, name: str) -> Callable[..., bool]:
        """Any other question, such as `is_rocm()`, is about another vendor."""
        setattr(self, name, _answer_no)
        return _answer_no


def _as_arch(capability: int | tuple[int, int]) -> int:
    if isinstance(capability, int):
        return capability
    major, minor = capability
    return 10 * major + minor


def _answer_no(*arguments: object, **options: object) -> bool:
    return False


class _UnsetEnvironment:
    """vLLM's `envs`, with no variable set."""

    def __getattr__(self, name: str) -> None:
        setattr(self, name, None)


class _SilentLogger:
    def _ignore(self, *arguments: object, **options: object) -> None:
        pass

    debug = debug_once = info = info_once = warning = warning_once = _ignore
