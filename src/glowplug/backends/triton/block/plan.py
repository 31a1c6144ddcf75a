"""The plan of a fused decoder block."""

from glowplug.backends.base import Refusal


def TritonBlock(spec, plans, runtime):
    raise Refusal("the fused kernels are not built yet")
