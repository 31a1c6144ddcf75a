"""Find out whether b12x can be used. Nothing is imported until someone asks."""

import importlib
import importlib.machinery
import importlib.util
import os
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from types import ModuleType

from glowplug._util.text import printable
from glowplug.target import Target

ARCHITECTURES = (120, 121)
SWITCH = "GLOWPLUG_B12X"
# What the adapters call. b12x has no version attribute, and FlashInfer's copy no package record.
_NEEDED = {
    "gemm.blockscaled": ("mm", "mm_block_fp8", "mm_mxfp4", "mm_nvfp4", "pack_weight"),
    "attention.paged": ("Caps", "decode_graph_capacity", "extend_graph_capacity", "plan", "run"),
    "moe.fused_moe": ("Caps", "bind", "plan", "plan_weights", "prepare_weights", "run"),
}


class State(StrEnum):
    ABSENT = "absent"
    BROKEN = "broken"
    UNSUPPORTED_VERSION = "unsupported version"
    UNSUPPORTED_GPU = "unsupported GPU"
    TURNED_OFF = "turned off"
    USABLE = "usable"


@dataclass(frozen=True)
class Probe:
    """`reason` is None only if b12x is usable."""

    state: State
    reason: str | None = None


def has_b12x() -> bool:
    """Whether b12x is installed, working or not. This does not import it."""
    try:
        found = importlib.util.find_spec("b12x")
    except (ImportError, ValueError):
        return False
    return found is not None and not _is_bare_folder(found)


def _is_bare_folder(found: importlib.machinery.ModuleSpec) -> bool:
    return found.origin is None and bool(found.submodule_search_locations)


def probe(target: str | Target | None) -> Probe:
    """Say whether b12x can run on `target`; None means no GPU. Only SM12x makes this import it."""
    gpu = None if target is None else Target.parse(target)
    if gpu is None or gpu.arch not in ARCHITECTURES:
        fact = "this device is no NVIDIA GPU" if gpu is None else f"{gpu} is SM{gpu.arch}"
        return Probe(State.UNSUPPORTED_GPU, f"b12x needs SM120 or SM121; {fact}")
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return Probe(State.TURNED_OFF, f"b12x is turned off by {SWITCH}")
    return _probe_installation()


@cache
def _probe_installation() -> Probe:
    try:
        found = importlib.util.find_spec("b12x")
        if found is None:
            return Probe(State.ABSENT, "b12x is not installed")
        if _is_bare_folder(found):
            folder = next(iter(found.submodule_search_locations or ()))
            return Probe(State.BROKEN, f"b12x is broken: {folder} is a folder with no package")
        missing = _first_missing()
    except (Exception, SystemExit) as error:
        cause = printable(f"{type(error).__name__}: {error}")
        return Probe(State.BROKEN, f"b12x is broken: importing it raises {cause}")
    if missing:
        reason = f"b12x must be 1.5.1 or FlashInfer's copy; this version lacks b12x.{missing}"
        return Probe(State.UNSUPPORTED_VERSION, reason)
    return Probe(State.USABLE)


def _first_missing() -> str | None:
    for module in ("preparation", *_NEEDED):
        try:
            loaded = importlib.import_module(f"b12x.{module}")
        except ModuleNotFoundError as error:
            if not f"b12x.{module}.".startswith(f"{error.name}."):
                raise
            return module
        for name in _NEEDED.get(module, ()):
            if name not in dir(loaded):
                return f"{module}.{name}"
            # An op imports CUTLASS at the first use of an attribute.
            getattr(loaded, name)
    return None


def _submodule(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"b12x.{name}")
    except (Exception, SystemExit):
        return None


def get_b12x_blockscaled() -> ModuleType | None:
    return _submodule("gemm.blockscaled")


def get_b12x_intrinsics() -> ModuleType | None:
    return _submodule("_lib.intrinsics")


def get_b12x_mxfp8_linear() -> ModuleType | None:
    return _submodule("gemm.mxfp8_linear")


def get_b12x_tensor_fp8_linear() -> ModuleType | None:
    return _submodule("gemm.tensor_fp8_linear")


def get_b12x_fused_moe() -> ModuleType | None:
    return _submodule("moe.fused_moe")


def get_b12x_paged_attention() -> ModuleType | None:
    return _submodule("attention.paged")
