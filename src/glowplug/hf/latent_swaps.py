"""Plan the swaps that put a model's latent attention on `LatentAttention`. See `latent.py`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn

from glowplug.hf.latent import keep_latents
from glowplug.hf.report import ConversionReport
from glowplug.hf.swaps import Swap, SwapBuilder
from glowplug.layers import LatentAttention
from glowplug.models.latent import (
    KV_PROJECTION,
    NOT_BATCH_INVARIANT,
    latent_fields,
    why_not_absorbed,
)


@dataclass(frozen=True)
class LatentSwap(Swap):
    def apply(self, model: nn.Module) -> None:
        self.module.add_module("paged", self.layer)
        vars(self.module)["expand_kv"] = keep_latents


def why_not_paged(module: nn.Module, builder: SwapBuilder) -> str | None:
    """Return why a module with latent attention must stay as it is, or None if it need not."""
    if builder.settings.batch_invariant:
        return NOT_BATCH_INVARIANT
    return why_not_absorbed(module)


def plan_latent_attention(path: str, module: nn.Module, builder: SwapBuilder) -> LatentSwap:
    """The module of a split model has been cut down to this rank's heads already."""
    settings = builder.settings
    layer = LatentAttention(
        **latent_fields(module),
        page_size=settings.page_size,
        dtype=settings.dtype,
        kv_dtype=settings.kv_dtype,
        device="meta",
        backend=builder.backend,
    )
    return LatentSwap(path, module, layer, weights={})


def keep_absorbed_dense(
    swaps: Sequence[Swap], report: ConversionReport, quantized_paths: Collection[str]
) -> tuple[list[Swap], set[str]]:
    """Return `swaps` and `quantized_paths` without the projections that are absorbed."""
    absorbed = [f"{swap.path}.{KV_PROJECTION}" for swap in swaps if isinstance(swap, LatentSwap)]
    for path in absorbed:
        report.kept[path] = "latent attention absorbs it, and so holds it dense"
    return [swap for swap in swaps if swap.path not in absorbed], {*quantized_paths} - {*absorbed}
