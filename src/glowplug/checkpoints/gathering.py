"""Read the DTensors of a sharded trainer, such as FSDP2's, gathering each of them once.

A reload reads its source twice: to validate all of it, and then to write. For a matrix, validation
needs only the largest magnitude, and the ranks can agree on that without gathering anything.
Whatever it does need whole is kept until it has been written.

Every read is a collective operation, so all ranks must make the same reads in the same order.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug._util.modules import is_dtensor


def may_stand_in_for(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a matrix and no scale. See `Source.read`."""
    return tensor.ndim >= 2 and tensor.numel() > 0 and not is_scale_name(name)


def is_scale_name(name: str) -> bool:
    """Whether a name is that of a scale or a zero point."""
    leaf = name.rpartition(".")[2]
    return "scale" in leaf or "zero_point" in leaf or leaf == "qzeros"


def gather(dtensor: Any) -> Tensor:
    """Return all of a DTensor."""
    if dtensor.is_meta:
        return torch.empty(dtensor.shape, dtype=dtensor.dtype, device="meta")
    # FSDP may have offloaded the shard to the host, where its process group cannot reach it.
    whole: Tensor = dtensor.detach().to(dtensor.device_mesh.device_type).full_tensor()
    return whole


class Gatherer:
    """Gathers the DTensors of one reload."""

    def __init__(self) -> None:
        self._all_ranks_read = True
        self._is_validating = True
        # For all names of a tied tensor, the first of them.
        self._first_names: dict[str, str] = {}
        # Writing repeats each read of validation.
        self._reads_to_come: Counter[str] = Counter()
        # Gathered tensors that will be read again, each with the device that it was gathered to.
        self._kept: dict[str, tuple[Tensor, torch.device]] = {}

    def expect_all_ranks(self, all_ranks_read: bool) -> None:
        """Note whether all ranks read the source. A rank that reads alone cannot gather."""
        self._all_ranks_read = all_ranks_read

    def find_ties(self, tensors: Mapping[str, Any]) -> None:
        """Note the names under which `tensors` has one and the same DTensor."""
        names_by_shard: dict[tuple[object, ...], list[str]] = {}
        for name, tensor in tensors.items():
            if is_dtensor(tensor):
                shard = tensor.to_local()
                place = id(shard.untyped_storage()), shard.storage_offset(), shard.stride()
                names_by_shard.setdefault((*place, tensor.shape, tensor.dtype), []).append(name)
        for names in names_by_shard.values():
            if len(names) == 1:
                continue
            self._first_names |= dict.fromkeys(names, names[0])
            if not self._is_validating:
                # A stream has no validation to count its reads. It reads each name once.
                self._reads_to_come[names[0]] = len(names)

    def start_writing(self) -> None:
        """Note that validation is over."""
        self._is_validating = False

    def read(self, name: str, dtensor: Any, *, for_validation: bool = False) -> Tensor:
        """Return the whole tensor or, `for_validation`, perhaps a stand-in."""
        if not self._all_ranks_read:
            raise TypeError(
                f"{name} is a DTensor, which only all its ranks together can read, and here only "
                "the rank src reads. Give the source on every rank, to a manager that has no group"
            )
        key = self._first_names.get(name, name)
        self._reads_to_come[key] += 1 if self._is_validating else -1

        if key in self._kept:
            # It must be on the same device as when it was validated, beside its scales.
            kept, device = self._kept.pop(key)
            whole = kept.to(device)
        elif for_validation and _has_stand_in(name, dtensor):
            return _largest_magnitude(dtensor).expand(dtensor.shape)
        else:
            whole = gather(dtensor)
        if self._reads_to_come[key] > 0:
            # Few weights are tied, but validation may have to keep most of the others.
            stays_on_device = key in self._first_names or not self._is_validating or whole.is_meta
            self._kept[key] = (whole if stays_on_device else whole.cpu()), whole.device
        return whole


def _has_stand_in(name: str, dtensor: Any) -> bool:
    is_partial_sum = any(placement.is_partial() for placement in dtensor.placements)
    is_float = dtensor.is_floating_point() and dtensor.itemsize > 1
    return is_float and not (is_partial_sum or dtensor.is_meta) and may_stand_in_for(name, dtensor)


def _largest_magnitude(dtensor: Any) -> Tensor:
    """Return it on every rank. It is NaN if the tensor holds one."""
    shard, mesh = dtensor.to_local(), dtensor.device_mesh
    if shard.numel() == 0:
        shard = shard.new_zeros(1)
    smallest, largest = shard.aminmax()
    peak = torch.maximum(largest, -smallest).double()
    # A maximum over ranks may lose NaN, so that travels as a flag.
    summary = torch.stack([peak, peak.isnan().double()]).to(mesh.device_type)
    for dim in range(mesh.ndim):
        dist.all_reduce(summary, dist.ReduceOp.MAX, mesh.get_group(dim))
    peak, has_nan = summary
    return torch.where(has_nan > 0, torch.nan, peak).to(dtensor.dtype)
