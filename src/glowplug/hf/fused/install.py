"""Set a converted model up to run its blocks fused, or report why it does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from glowplug.backends.providers import WarmupProvider
from glowplug.backends.units import WarmupUnit
from glowplug.decoder import BlockFeatures
from glowplug.hf.fused.decoder import FusedDecoder
from glowplug.hf.fused.families import Family, class_path_of, find_family
from glowplug.hf.fused.originals import NotFusable
from glowplug.hf.fused.recognition import recognize_block
from glowplug.hf.report import ConversionReport
from glowplug.hf.structure import IMPLEMENTATION, text_decoder
from glowplug.jit.runtime import Runtime
from glowplug.models.shapes import ModelShapes
from glowplug.ops import Spec
from glowplug.ops.limits import Limits


@dataclass(frozen=True)
class BlockWarmupProvider(WarmupProvider):
    """Offers the unit of a transformers block's fused kernels.

    A block that only a hook, an adapter or the like keeps unfused has one too, so that nothing
    compiles when that is gone.
    """

    family: Family
    features: BlockFeatures

    def get_unit_within(
        self, layer: nn.Module, limits: Limits, meta: Runtime | None = None
    ) -> WarmupUnit | None:
        try:
            block = recognize_block(layer, self.family, self.features)
        except NotFusable:
            return None
        return block.b12x_warmup_provider.get_unit_within(block, limits, meta)

    def joined_specs(self, layer: nn.Module, meta: Runtime | None = None) -> Sequence[Spec]:
        try:
            block = recognize_block(layer, self.family, self.features)
        except NotFusable:
            return ()
        return block.b12x_warmup_provider.joined_specs(block, meta)


def fuse_blocks(model: Any, shapes: ModelShapes, report: ConversionReport, *, fuse: bool) -> None:
    """Give the model's decoder a `FusedDecoder` if it can have one, and fill in the report."""
    decoder: Any = text_decoder(model)
    paths = _block_paths(model, decoder)
    family = find_family(decoder)
    states = report.block_states
    # The last entry is the head's.
    features: Sequence[BlockFeatures | str] = shapes.features[:-1]

    if not fuse:
        reason = "fuse=False was given"
    elif decoder.config._attn_implementation != IMPLEMENTATION:
        reason = "its attention is not on Glowplug"
    elif family is None:
        reason = f"the blocks of {class_path_of(type(decoder))} are not known"
    elif not paths or len(features) != len(paths):
        reason = "the config does not describe it"
    else:
        for block, block_features in zip(decoder.layers, features, strict=True):
            if isinstance(block_features, BlockFeatures):
                block.b12x_warmup_provider = BlockWarmupProvider(family, block_features)
        fused = decoder.glowplug_fused = FusedDecoder(decoder, family, features, states)
        states.reasons = dict(zip(paths, fused.why_unfused(), strict=True))
        return
    states.reasons = dict.fromkeys(paths, reason)


def _block_paths(model: nn.Module, decoder: Any) -> list[str]:
    """Return the paths in `model` of the decoder's blocks, whichever family it is of."""
    num_blocks = getattr(decoder.config, "num_hidden_layers", None)
    decoder_modules = set(decoder.modules())
    for path, module in model.named_modules():
        is_list_of_blocks = isinstance(module, nn.ModuleList) and len(module) == num_blocks
        if is_list_of_blocks and module in decoder_modules:
            return [f"{path}.{name}" for name in module._modules]
    return []
