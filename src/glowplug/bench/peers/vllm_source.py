"""Load vLLM's Triton kernels and their launchers from its files, without importing vLLM.

The few modules that matter are run with their own `import`, which answers for the rest of vLLM.
So an unpacked wheel is enough, whatever torch it was built for, and `sys.modules` gains no `vllm`.
"""

import ast
import builtins
import enum
import importlib.util
import os
import re
import sys
from functools import cached_property
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

from glowplug.bench.peers.base import Unavailable
from glowplug.target import Target

GEMM = "vllm.model_executor.layers.quantization.utils.fp8_utils"
ATTENTION = "vllm.v1.attention.ops.triton_unified_attention"
MOE = "vllm.model_executor.layers.fused_moe.fused_moe"
NOT_FOUND = "vLLM is not installed, and --vllm names no unpacked wheel"
_REAL = {
    GEMM,
    ATTENTION,
    MOE,
    "vllm.model_executor.layers.fused_moe.utils",
    "vllm.triton_utils.allocation",
    "vllm.utils.math_utils",
    "vllm.v1.attention.ops.triton_attention_helpers",
}
# Imported by those files, but not used by their kernels.
_UNNEEDED = ("vllm", "regex")
_copies = count()


def find_package(folder: str | None) -> Path | None:
    """Return the `vllm` directory in an unpacked wheel, else that of an installed vLLM."""
    if folder is None:
        found = importlib.util.find_spec("vllm")
        return None if found is None or found.origin is None else Path(found.origin).parent
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    for package in (root / "vllm", root):
        if os.path.isfile(_file(package, MOE)):
            return package
    raise ValueError(f"{folder} is not an unpacked vLLM wheel: it lacks {_file(Path('vllm'), MOE)}")


def _file(package: Path, module: str) -> Path:
    return package.joinpath(*module.split(".")[1:]).with_suffix(".py")


def package_version(package: Path) -> str:
    file = package / "_version.py"
    found = file.is_file() and re.search(r"version = ['\"](.*?)['\"]", file.read_text())
    return found[1] if found else "unknown"


class _Platform:
    """vLLM's `current_platform`. Any other question is about another vendor."""

    def __init__(self, target: Target) -> None:
        def number(capability: int | tuple[int, int]) -> int:
            return capability if isinstance(capability, int) else capability[0] * 10 + capability[1]

        self.is_cuda = self.is_cuda_alike = lambda: True
        self.fp8_dtype = lambda: torch.float8_e4m3fn
        self.is_device_capability = lambda asked, *_: number(asked) == target.arch
        self.has_device_capability = lambda asked, *_: number(asked) <= target.arch
        self.is_device_capability_family = lambda asked, *_: asked // 10 == target.arch // 10
        self.is_integrated_gpu = lambda *_: target.arch == 121
        self.num_compute_units = lambda *_: target.sm_count

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, lambda *arguments, **options: False)


class _Unset:
    """vLLM's settings from the environment. An attribute costs no more than in vLLM itself."""

    def __getattr__(self, name: str) -> None:
        setattr(self, name, None)


class VllmSource:
    def __init__(self, package: Path | None, target: Target) -> None:
        self.target = target
        self._package = package
        self._prefix = f"_glowplug_peer{next(_copies)}"
        self._modules: dict[str, Any] = {}

    def module(self, name: str) -> Any:
        if name not in self._modules:
            self._modules[name] = self._run(name) if name in _REAL else self._stand_in(name)
        return self._modules[name]

    def _read(self, name: str) -> tuple[Path, ast.Module]:
        if self._package is None:
            raise Unavailable(NOT_FOUND)
        path = _file(self._package, name)
        return path, ast.parse(path.read_bytes())

    def _run(self, name: str) -> ModuleType:
        path, tree = self._read(name)
        module = sys.modules[f"{self._prefix}.{name}"] = ModuleType(f"{self._prefix}.{name}")
        module.__file__ = str(path)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        exec(compile(tree, path, "exec"), vars(module))
        return module

    def _import(
        self, name: str, scope: Any = None, local: Any = None, names: Any = (), *rest: Any
    ) -> Any:
        top = name.partition(".")[0]
        if top not in _UNNEEDED:
            return builtins.__import__(name, scope, local, names, *rest)
        return self.module(name if names else top)

    def _stand_in(self, name: str) -> Any:
        stand_in = MagicMock(name=name)
        for attribute, value in self._supplied.get(name, {}).items():
            setattr(stand_in, attribute, value)
        return stand_in

    @cached_property
    def _supplied(self) -> dict[str, dict[str, Any]]:
        import triton
        import triton.language as tl

        # The rest of that file would pull in most of vLLM.
        path, tree = self._read("vllm.v1.kv_cache_interface")
        tree.body = [node for node in tree.body if getattr(node, "name", None) == "KVQuantMode"]
        modes: dict[str, Any] = {"IntEnum": enum.IntEnum, "unique": enum.unique}
        exec(compile(tree, path, "exec"), modes)
        card = re.sub(r"[\s/]+", "_", self.target.name)
        quiet = SimpleNamespace(
            **{
                level + once: lambda *arguments, **options: None
                for level in ("debug", "info", "warning")
                for once in ("", "_once")
            }
        )
        return {
            "vllm": {"envs": _Unset()},
            "vllm.logger": {"init_logger": lambda name: quiet},
            "vllm.platforms": {"current_platform": _Platform(self.target)},
            "vllm.triton_utils": {"tl": tl, "triton": triton},
            "vllm.utils.platform_utils": {"get_device_name_as_file_name": lambda *_: card},
            "vllm.v1.kv_cache_interface": {"KVQuantMode": modes["KVQuantMode"]},
            "vllm.model_executor.layers.fused_moe": {"get_config": lambda: None},
        }
