"""Reloading weights in place."""

from glowplug.weights.manager import WeightManager
from glowplug.weights.report import ReloadReport
from glowplug.weights.storage import reuse_packed_weight_storage

__all__ = ["ReloadReport", "WeightManager", "reuse_packed_weight_storage"]
