"""Build and load everything before serving, and enforce that nothing compiles afterwards.

`api.py` has `warm_up`. It turns its arguments into a `request`, which fills a `registry` with
units. The `scheduler` builds their `workload` in parallel, runs each unit, and writes a `report`.
Before that, `measured` puts tuning's stored choices in force for the `roster` of layers, and `tune`
measures new ones.
"""

from glowplug.warmup.registry import WarmupRegistry
from glowplug.warmup.report import UnitReport, WarmupError, WarmupReport

__all__ = ["UnitReport", "WarmupError", "WarmupRegistry", "WarmupReport"]
