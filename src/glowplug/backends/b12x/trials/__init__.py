"""Trial runs: call each bucket of a plan on random inputs, and compare it with the reference.

A trial makes b12x compile the bucket's kernels, and finds wrong results before a model is served.
The layer's own weights are not used: they may not be loaded yet, and zeros would pass any check.

`base`, `graphs` and `weighted` hold what the trials share. Each op has a module of its own.
"""

from glowplug.backends.b12x.trials.base import Trial

__all__ = ["Trial"]
