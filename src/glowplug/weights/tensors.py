"""Updates of the parameters and buffers that belong to no Glowplug layer."""

import weakref

import torch
from torch import Tensor

from glowplug._util.modules import is_dtensor
from glowplug.checkpoints.sources import check_castable
from glowplug.layers.storage import CheckpointModule, LoadOptions, StagedUpdate, leaf_of, parent_of

# The dimensions of a `torch.nn.Linear`'s weight, counted from the end.
_OUTPUT_DIM = -2
_INPUT_DIM = -1


class TensorUpdate(StagedUpdate):
    """New values for one plain tensor. `values` is None if the source has none."""

    def __init__(self, target: Tensor, values: Tensor | None, options: LoadOptions) -> None:
        super().__init__(target.device, options)
        self._target = target
        self._values = values

    def commit(self) -> None:
        assert self._values is not None
        if self.allocates:
            _give_storage(self._target, self.device)
        # Only this mode can write to both inference tensors and ordinary ones.
        with torch.inference_mode():
            self._target.copy_(self._values)


def _give_storage(meta_tensor: Tensor, device: torch.device) -> None:
    """Move a meta tensor to `device`. It stays the same object, so tied weights stay tied."""
    allocated = torch.empty_like(meta_tensor, device=device)
    if isinstance(meta_tensor, torch.nn.Parameter):
        allocated = torch.nn.Parameter(allocated, meta_tensor.requires_grad)
    vars(allocated).update(vars(meta_tensor))
    torch.utils.swap_tensors(meta_tensor, allocated)


class TensorStager:
    """Stages a model's plain tensors. A module's weight must come before its bias."""

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        # The paths of linear modules of which each rank holds only some inputs.
        self._row_parallel_modules: set[str] = set()

    def stage(self, path: str, target: Tensor, given: CheckpointModule | None) -> TensorUpdate:
        """Validate what the source has for the tensor at `path`, and take this rank's shard."""
        if given is None:
            update = TensorUpdate(target, None, self._options)
            update.missing.append(path)
            return update

        check_castable(given.prefix, given.tensor, target.dtype)
        if is_dtensor(target):
            raise TypeError(f"the model's {path} is a DTensor, which cannot be reloaded")
        update = TensorUpdate(target, self._take_shard(path, target, given), self._options)
        # `torch.utils.swap_tensors` would refuse this in the middle of writing.
        if update.allocates and weakref.getweakrefs(target):
            raise ValueError(f"{path} cannot be given storage while weak references to it exist")
        return update

    def _take_shard(self, path: str, target: Tensor, given: CheckpointModule) -> Tensor:
        """Return this rank's part of the tensor. Call it for a module's weight before its bias.

        If ranks split a weight by its inputs, their outputs are summed. The module is then noted,
        so that its bias becomes zero on every rank but the first.
        """
        shard = self._options.shard
        module_path, leaf = parent_of(path), leaf_of(path)
        own_range = shard.locate(given.prefix, given.tensor.shape, target.shape)
        if own_range is not None:
            if own_range.dim == _OUTPUT_DIM and leaf_of(module_path) in self._options.fused:
                raise ValueError(
                    f"{path} is fused, and only a glowplug Linear can be split by parts"
                )
            if own_range.dim == _INPUT_DIM and leaf == "weight" and target.ndim == 2:
                self._row_parallel_modules.add(module_path)

        values = shard.take(given.prefix, given.tensor, target.shape)
        if leaf == "bias" and module_path in self._row_parallel_modules and shard.index > 0:
            return torch.zeros_like(values)
        return values
