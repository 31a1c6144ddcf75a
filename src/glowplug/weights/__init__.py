"""Reloading weights in place.

- `manager.py`: `WeightManager`, its arguments and the version count.
- `job.py`: the steps of one reload: match names, validate everything, write.
- `names.py`: which layer or tensor each name of a checkpoint belongs to.
- `wrappers.py`: the paths that modules had before PEFT wrapped them.
- `tensors.py`: the update of a plain parameter or buffer.
- `dequantizing.py`: a quantized weight for a plain parameter, such as an embedding's table.
- `broadcast.py`: one rank's source, read by all ranks.
- `failure.py`: what keeps a model from running after a reload that failed midway.
- `storage.py`, `matching.py`, `overlap.py`: `reuse_packed_weight_storage`, for any packed object.

This package knows layers only through the contract in `layers/storage.py`.
"""

from glowplug.weights.manager import WeightManager
from glowplug.weights.report import ReloadReport
from glowplug.weights.storage import reuse_packed_weight_storage

__all__ = ["ReloadReport", "WeightManager", "reuse_packed_weight_storage"]
