"""Quantized GEMM, paged attention and fused MoE for PyTorch that never compile while serving."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from glowplug._util.counters import counters
from glowplug._util.messages import PrintableRecords
from glowplug._util.version import __version__ as __version__
from glowplug.backends.b12x import has_b12x
from glowplug.backends.units import WarmupUnit
from glowplug.errors import AsleepError, FallbackWarning, LateCompileError, ReloadError
from glowplug.formats import QuantizedWeight, quantize
from glowplug.jit.runtime import offline
from glowplug.layers import GatedDeltaNet, LatentAttention, Linear, MoE, PagedAttention
from glowplug.ops import AttentionSpec, DeltaNetSpec, GemmSpec, LatentAttentionSpec, MoeSpec
from glowplug.ops.limits import b12x_warmup_token_counts
from glowplug.selection import register_backend, select
from glowplug.target import Target
from glowplug.warmup import WarmupError, WarmupRegistry
from glowplug.warmup.api import start_warm_up, warm_up
from glowplug.warmup.freeze import freeze

if TYPE_CHECKING:
    from glowplug.conversion.api import convert
    from glowplug.sleeping.api import sleep, wake
    from glowplug.weights import WeightManager, reuse_packed_weight_storage

# vLLM's name for the same class.
B12xWarmupUnit = WarmupUnit

# Silent unless the program sets up logging.
logging.getLogger(__name__).addHandler(PrintableRecords())

__all__ = [
    "AsleepError",
    "AttentionSpec",
    "B12xWarmupUnit",
    "DeltaNetSpec",
    "FallbackWarning",
    "GatedDeltaNet",
    "GemmSpec",
    "LateCompileError",
    "LatentAttention",
    "LatentAttentionSpec",
    "Linear",
    "MoE",
    "MoeSpec",
    "PagedAttention",
    "QuantizedWeight",
    "ReloadError",
    "Target",
    "WarmupError",
    "WarmupRegistry",
    "WarmupUnit",
    "WeightManager",
    "b12x_warmup_token_counts",
    "convert",
    "counters",
    "freeze",
    "has_b12x",
    "offline",
    "quantize",
    "register_backend",
    "reuse_packed_weight_storage",
    "select",
    "sleep",
    "start_warm_up",
    "wake",
    "warm_up",
]


# These are imported at their first use. Many programs need none, and `hf` imports transformers.
_LAZY_PACKAGES = ("blocks", "decoder", "diffusers", "extend", "hf", "weights")
_MODULE_OF_LAZY_NAME = {
    "WeightManager": "weights",
    "convert": "conversion.api",
    "reuse_packed_weight_storage": "weights",
    "sleep": "sleeping.api",
    "wake": "sleeping.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_OF_LAZY_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF_LAZY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
