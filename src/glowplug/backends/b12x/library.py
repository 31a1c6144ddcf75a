"""Find out whether b12x can be used, and hand out its modules. It is imported only on demand."""

import importlib
import importlib.machinery
import importlib.util
import logging
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from types import ModuleType

from glowplug._util.environment import is_switched_off
from glowplug._util.text import printable
from glowplug.backends.b12x.requirements import first_missing
from glowplug.target import Target

logger = logging.getLogger(__name__)

ARCHITECTURES = (120, 121)
# The environment variable that turns b12x off.
SWITCH = "GLOWPLUG_B12X"


class State(StrEnum):
    """Whether b12x can be used, or what prevents it. Each member equals its string."""

    ABSENT = "absent"
    BROKEN = "broken"
    UNSUPPORTED_VERSION = "unsupported version"
    UNSUPPORTED_GPU = "unsupported GPU"
    TURNED_OFF = "turned off"
    USABLE = "usable"


@dataclass(frozen=True)
class Probe:
    """The result of `probe`.

    Attributes:
        state: Whether b12x can be used, or what prevents it.
        reason: Why it cannot be used, in words for a user. None if it can.
    """

    state: State
    reason: str | None = None


def has_b12x() -> bool:
    """Return whether b12x is installed, without importing it.

    An installed b12x may still be broken, too old or unable to run on this GPU.
    `glowplug.backends.b12x.probe` tells these cases apart.
    """
    try:
        module_spec = importlib.util.find_spec("b12x")
    except (ImportError, ValueError):
        return False
    return module_spec is not None and not _is_bare_folder(module_spec)


def _is_bare_folder(module_spec: importlib.machinery.ModuleSpec) -> bool:
    """Whether this is a folder with no `__init__.py`, which Python takes for a namespace."""
    return module_spec.origin is None and bool(module_spec.submodule_search_locations)


def probe(target: str | Target | None) -> Probe:
    """Say whether b12x can run on a GPU, and if not, why.

    The GPU need not be present. b12x is imported only if the GPU is an SM120 or SM121 and
    `GLOWPLUG_B12X` does not turn it off. That takes some seconds, once in a process. An error
    during the import is reported in the result, not raised.

    Args:
        target: A `Target`, or a name such as `"rtx5090"` or `"sm120"`. None means no GPU.

    Returns:
        An object with two attributes. `state` equals one of `"usable"`, `"absent"`, `"broken"`,
        `"unsupported version"`, `"unsupported GPU"` and `"turned off"`. `reason` explains the
        state in words, and is None if b12x is usable.

    Raises:
        ValueError: `target` names no known GPU or architecture.
        TypeError: `target` is not a string, a `Target` or None.
    """
    if target is None:
        return _unsupported_gpu("this device is no NVIDIA GPU")
    gpu = Target.parse(target)
    if gpu.arch not in ARCHITECTURES:
        return _unsupported_gpu(f"{gpu} is SM{gpu.arch}")
    if is_switched_off(SWITCH):
        return Probe(State.TURNED_OFF, f"b12x is turned off by {SWITCH}")
    return _probe_installation()


def _unsupported_gpu(fact: str) -> Probe:
    return Probe(State.UNSUPPORTED_GPU, f"b12x needs SM120 or SM121; {fact}")


@cache
def _probe_installation() -> Probe:
    try:
        module_spec = importlib.util.find_spec("b12x")
        if module_spec is None:
            return Probe(State.ABSENT, "b12x is not installed")
        if _is_bare_folder(module_spec):
            folder = next(iter(module_spec.submodule_search_locations or ()))
            return Probe(State.BROKEN, f"b12x is broken: {folder} is a folder with no package")
        missing = first_missing()
    except (Exception, SystemExit) as error:
        logger.debug("importing b12x failed", exc_info=True)
        cause = printable(f"{type(error).__name__}: {error}")
        return Probe(State.BROKEN, f"b12x is broken: importing it raises {cause}")
    if missing is not None:
        reason = f"b12x must be 1.5.1 or FlashInfer's copy; this version lacks {missing}"
        return Probe(State.UNSUPPORTED_VERSION, reason)
    logger.debug("using b12x from %s", module_spec.origin)
    return Probe(State.USABLE)


def _import_or_none(module_name: str) -> ModuleType | None:
    try:
        return importlib.import_module(module_name)
    except (Exception, SystemExit):
        return None


def get_b12x_blockscaled() -> ModuleType | None:
    """Import b12x's block-scaled GEMMs.

    Returns:
        The module `b12x.gemm.blockscaled`, or None if it cannot be imported.
    """
    return _import_or_none("b12x.gemm.blockscaled")


def get_b12x_intrinsics() -> ModuleType | None:
    """Import b12x's helpers for quantizing and for swizzling scales.

    Returns:
        The module `b12x._lib.intrinsics`, or None if it cannot be imported.
    """
    return _import_or_none("b12x._lib.intrinsics")


def get_b12x_mxfp8_linear() -> ModuleType | None:
    """Import b12x's MXFP8 linear layer.

    Returns:
        The module `b12x.gemm.mxfp8_linear`, or None if it cannot be imported.
    """
    return _import_or_none("b12x.gemm.mxfp8_linear")


def get_b12x_tensor_fp8_linear() -> ModuleType | None:
    """Import b12x's FP8 linear layer with one scale per tensor.

    Returns:
        The module `b12x.gemm.tensor_fp8_linear`, or None if it cannot be imported.
    """
    return _import_or_none("b12x.gemm.tensor_fp8_linear")


def get_b12x_fused_moe() -> ModuleType | None:
    """Import b12x's fused MoE.

    Returns:
        The module `b12x.moe.fused_moe`, or None if it cannot be imported.
    """
    return _import_or_none("b12x.moe.fused_moe")


def get_b12x_paged_attention() -> ModuleType | None:
    """Import b12x's paged attention.

    Returns:
        The module `b12x.attention.paged`, or None if it cannot be imported.
    """
    return _import_or_none("b12x.attention.paged")


def get_b12x_dense_mla() -> ModuleType | None:
    """Import b12x's paged attention for MLA, in the absorbed form.

    Returns:
        The module `b12x.attention.dense_mla`, or None if it cannot be imported.
    """
    return _import_or_none("b12x.attention.dense_mla")
