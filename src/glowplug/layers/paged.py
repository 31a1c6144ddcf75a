"""What the layers that attend over a paged cache share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from glowplug._util.checks import check_positive, check_tensor
from glowplug._util.modules import is_to_empty
from glowplug.checkpoints.sources import SOURCE_FLOATS
from glowplug.layers.anchored import AnchoredLayer
from glowplug.layers.base import TensorConversion
from glowplug.ops import AttentionSpec, LatentAttentionSpec
from glowplug.selection import BackendChoice

PagedSpecT = TypeVar("PagedSpecT", bound=AttentionSpec | LatentAttentionSpec)


class PagedLayer(AnchoredLayer[PagedSpecT]):
    """The base of `PagedAttention` and `LatentAttention`. It keeps the scales of an FP8 cache.

    Args:
        spec: The layer's spec.
        backend: The requested back end.
        device: Defaults to that of the first of `tensors` and `scales`, else to torch's default.
        scales: By name, each scale that an FP8 cache has, or None where the caller gave none.
        tensors: The layer's other tensors, by name.
        cache_follows_dtype: Whether `.to(dtype)` changes the cache's dtype too.
    """

    def __init__(
        self,
        spec: PagedSpecT,
        backend: BackendChoice,
        device: torch.device | str | int | None,
        *,
        scales: Mapping[str, Tensor | float | None],
        tensors: Mapping[str, Tensor],
        cache_follows_dtype: bool,
    ) -> None:
        values: dict[str, Any] = dict(tensors)
        for name, scale in scales.items():
            if spec.fp8_cache:
                values[name] = 1.0 if scale is None else scale
            elif scale is not None:
                raise ValueError(f"{name} applies only to an FP8 cache; set kv_dtype")
        if device is None:
            device = _device_of_first_tensor(*tensors.values(), *scales.values())
        super().__init__(spec, backend, device, tensors=values)
        self._cache_follows_dtype = cache_follows_dtype

    def check_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        """Take all the tensors for scales. A layer that has others overrides this."""
        return {name: as_scale(name, value) for name, value in tensors.items()}

    def _apply(self, fn: TensorConversion, recurse: bool = True) -> Self:
        if self.spec.fp8_cache and is_to_empty(fn):
            # A reload keeps the scales that its source lacks, so they must not become garbage.
            names = [name for name in self.packed_names if name.endswith("_scale")]
            scales = {name: self.get_buffer(name) for name in names}
            super()._apply(fn, recurse)
            for name, old in scales.items():
                self.get_buffer(name).fill_(1.0 if old.is_meta else old.item())
            return self
        return super()._apply(fn, recurse)

    def _spec_with_dtype(self, dtype: torch.dtype) -> PagedSpecT:
        kv_dtype = None if self._cache_follows_dtype else self.spec.kv_dtype
        return replace(self.spec, dtype=dtype, kv_dtype=kv_dtype)


def as_scale(name: str, value: Tensor | float) -> Tensor:
    """Check a positive number or a tensor of one, and return it as a float32 scalar."""
    if not isinstance(value, Tensor):
        value = torch.tensor(check_positive(name, value), device="cpu")
    check_tensor(name, value, (1,) * value.ndim, SOURCE_FLOATS, value.device)
    scale = value.detach().float().reshape(())
    if not scale.is_meta:
        check_positive(name, scale.item())
    return scale


def _device_of_first_tensor(*values: object) -> torch.device | None:
    for value in values:
        if isinstance(value, Tensor):
            return value.device
    return None
