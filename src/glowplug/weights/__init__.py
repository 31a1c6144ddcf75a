"""Reloading weights in place.

- `manager.py`: `WeightManager` and its arguments.
- `job.py`: the steps of one reload: match names, validate everything, write.
- `update.py`, `stream.py`, `waiting.py`: a reload in buckets: reading them, writing each layer once
  it is complete, and holding what must wait.
- `naming.py`: the caller's or the model's rules for a source's names.
- `names.py`: which layer or tensor each name of a checkpoint belongs to.
- `wrappers.py`: the paths that modules had before PEFT wrapped them.
- `trainers.py`: a trainer's model as a source, with its adapters merged.
- `broadcast.py`: one rank's source, read by all ranks.
- `targets.py`: stages one layer or tensor.
- `tensors.py`, `expert_stacks.py`: the update of a plain parameter or buffer.
- `dequantizing.py`: a quantized weight for a plain parameter, such as an embedding's table.
- `guard.py`, `threads.py`, `failure.py`: what keeps a model from running with mixed weights.
- `versions.py`: the count of a model's reloads.
- `storage.py`, `matching.py`, `overlap.py`: `reuse_packed_weight_storage`, for any packed object.

This package knows layers only through the contract in `layers/storage.py`.
"""

from glowplug.weights.manager import WeightManager
from glowplug.weights.report import ReloadReport
from glowplug.weights.storage import reuse_packed_weight_storage
from glowplug.weights.update import WeightUpdate

__all__ = ["ReloadReport", "WeightManager", "WeightUpdate", "reuse_packed_weight_storage"]
