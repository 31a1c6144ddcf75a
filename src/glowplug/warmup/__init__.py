"""Collect warmup units, build what they need, and report on it."""

from glowplug.warmup.registry import WarmupRegistry
from glowplug.warmup.report import UnitReport, WarmupError, WarmupReport

__all__ = ["UnitReport", "WarmupError", "WarmupRegistry", "WarmupReport"]
