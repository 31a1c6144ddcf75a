"""Updates of the parameters and buffers that belong to no Glowplug layer."""

import weakref
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from glowplug._util.modules import is_dtensor
from glowplug.checkpoints.sources import SOURCE_FLOATS, check_castable
from glowplug.checkpoints.suffixes import GPT_OSS_VALUES
from glowplug.checkpoints.unread import read_now
from glowplug.formats import QuantizedWeight
from glowplug.layers.staging.peaks import check_finite, without_repeats
from glowplug.layers.staging.shares import padded_rows
from glowplug.layers.storage import (
    CheckpointModule,
    LoadOptions,
    StackLayout,
    StagedUpdate,
    leaf_of,
    parent_of,
)
from glowplug.parallel.shards import RowSplit
from glowplug.weights.dequantizing import dequantize_into, read_quantized

# The dimensions of a `torch.nn.Linear`'s weight, counted from the end.
_OUTPUT_DIM = -2
_INPUT_DIM = -1


class TensorUpdate(StagedUpdate):
    """New values for one plain tensor. `values` is None if the source has none."""

    def __init__(
        self, target: Tensor, values: Tensor | QuantizedWeight | None, options: LoadOptions
    ) -> None:
        super().__init__(target.device, options)
        self._target = target
        self._values = values
        # The target holds a quantized weight as `[..., K, N]`.
        self.is_transposed = False

    def commit(self) -> None:
        assert self._values is not None
        if self.allocates:
            _give_storage(self._target, self.device)
        # Only this mode can write to both inference tensors and ordinary ones.
        with torch.inference_mode():
            if isinstance(self._values, QuantizedWeight):
                target = self._target.detach()
                dequantize_into(target.mT if self.is_transposed else target, self._values)
            else:
                self._target.copy_(self._values)


def _check_finite(name: str, values: Tensor, target: Tensor) -> None:
    """Refuse NaN, and infinity too unless the target has some already, as a mask does."""
    if values.dtype not in SOURCE_FLOATS or values.is_meta or values.numel() == 0:
        return
    extremes = torch.stack(without_repeats(values).aminmax())
    peaks = np.abs(extremes.tolist())
    try:
        check_finite(name, peaks, target.dtype)
    except ValueError:
        # Only now is the target read, which a good reload need not wait for.
        if np.isnan(peaks).any() or target.is_meta or not target.isinf().any():
            raise


def _give_storage(meta_tensor: Tensor, device: torch.device) -> None:
    """Move a meta tensor to `device`. It stays the same object, so tied weights stay tied."""
    allocated = torch.empty_like(meta_tensor, device=device)
    if isinstance(meta_tensor, torch.nn.Parameter):
        allocated = torch.nn.Parameter(allocated, meta_tensor.requires_grad)
    vars(allocated).update(vars(meta_tensor))
    torch.utils.swap_tensors(meta_tensor, allocated)


class TensorStager:
    """Stages a model's plain tensors. A module's weight must come before its bias."""

    def __init__(self, options: LoadOptions, row_splits: Mapping[str, RowSplit]) -> None:
        self._options = options
        self._row_splits = row_splits
        # The paths of linear modules of which each rank holds only some inputs.
        self._row_parallel_modules: set[str] = set()

    def stage(
        self, path: str, target: Tensor, given: CheckpointModule | None, layout: StackLayout
    ) -> TensorUpdate:
        """Validate what the source has for the tensor at `path`, and take this rank's shard."""
        if given is None:
            update = TensorUpdate(target, None, self._options)
            update.missing.append(path)
            return update

        is_quantized = given.tensors.keys() != {""}
        if not is_quantized:
            check_castable(given.prefix, given.tensor, target.dtype)
        if is_dtensor(target):
            raise TypeError(f"the model's {path} is a DTensor, which cannot be reloaded")
        transposed = layout.is_transposed or GPT_OSS_VALUES in given.tensors
        values: Tensor | QuantizedWeight
        if is_quantized:
            values = self._take_quantized_shard(path, target, given, transposed=transposed)
        else:
            values = read_now(self._take_shard(path, target, given))
            # A first load takes a checkpoint as it is, as transformers does.
            if self._options.device is None:
                _check_finite(given.prefix, values, target)
        update = TensorUpdate(target, values, self._options)
        update.is_transposed = transposed
        # `torch.utils.swap_tensors` would refuse this in the middle of writing.
        if update.allocates and weakref.getweakrefs(target):
            raise ValueError(f"{path} cannot be given storage while weak references to it exist")
        return update

    def _take_quantized_shard(
        self, path: str, target: Tensor, given: CheckpointModule, *, transposed: bool
    ) -> QuantizedWeight | Tensor:
        """As `_take_shard`. A whole weight, or a vocabulary's share, stays packed until written."""
        if "" in given.tensors:
            raise ValueError(f"{path} is tied, but only one of its names is stored quantized")
        weight = read_quantized(given, transposed=transposed)
        *experts, n, k = weight.shape
        shape = (*experts, k, n) if transposed else weight.shape
        split = self._row_splits.get(path)
        if split is None and tuple(shape) == target.shape:
            return weight.map(read_now)
        if split is not None and not transposed and shape[1:] == target.shape[1:]:
            ranges = self._options.shard.locate_rows(given.prefix, n, split)
            if ranges is not None and len(ranges) == 1:
                return padded_rows(weight, ranges[0].whole, len(target)).map(read_now)
        dense = weight.dequantize().mT if transposed else weight.dequantize()
        return self._take_shard(path, target, replace(given, tensors={"": dense}))

    def _take_shard(self, path: str, target: Tensor, given: CheckpointModule) -> Tensor:
        """Return this rank's part of the tensor. Call it for a module's weight before its bias.

        If ranks split a weight by its inputs, their outputs are summed. The module is then noted,
        so that its bias becomes zero on every rank but the first.
        """
        shard = self._options.shard
        if path in self._row_splits:
            return shard.take(given.prefix, given.tensor, target.shape, self._row_splits[path])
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
