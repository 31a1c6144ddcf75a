"""Find out which blocks of a decoder can run fused at present, and why the others cannot."""

import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from glowplug._util.modules import has_global_hook
from glowplug.blocks.forward import BlockForward
from glowplug.decoder import BlockFeatures, DecoderBlock
from glowplug.errors import NoBackendError
from glowplug.hf.adapters import AdapterWatch, has_active_adapter
from glowplug.hf.fused.families import Family, class_path_of
from glowplug.hf.fused.originals import ROPE_FUNCTION, NotFusable, check_class
from glowplug.hf.fused.recognition import READ_ATTRIBUTES, check_norm, recognize_block
from glowplug.hf.hooks import has_user_hook
from glowplug.hf.rotary import has_only_broadcast_wrapper
from glowplug.hf.watches import ModuleWatch
from glowplug.layers.base import Layer

# Where `nn.Module.compile` keeps its result.
_COMPILED_CALL = "_compiled_call_impl"


class Survey:
    """One look at a decoder's modules. It holds until `is_stale` says otherwise.

    It has no strong reference to the decoder, which may therefore hold it.

    Args:
        features: For each block, its features by the config, or the reason why it has none.

    Attributes:
        layer_types: For each block, the argument that its angles take from the rotary module.
        can_fuse_final_norm: `DecoderBlock.finish` can stand in for the decoder's last norm.
        parameters: The decoder's.
    """

    def __init__(
        self, decoder: Any, family: Family, features: Sequence[BlockFeatures | str]
    ) -> None:
        self._watch = ModuleWatch(decoder)
        self._values = _ValueWatch(decoder, family)
        self._adapters = AdapterWatch(decoder)
        self._adapter_settings = self._adapters.settings()
        embedding = getattr(decoder, "embed_tokens", None)
        self._embedding_weight = getattr(embedding, "weight", None)
        self._embeds_in_float32 = _is_float32(self._embedding_weight)
        self.parameters = list(decoder.parameters())
        self.layer_types: list[str | None] = [None] * len(features)
        if family.rope_by_layer_type:
            self.layer_types = list(decoder.config.layer_types)

        self._blocks: list[DecoderBlock | str]
        try:
            _check_decoder(decoder, family, len(features))
        except NotFusable as reason:
            self._blocks = [str(reason)] * len(features)
        else:
            self._blocks = [
                self._survey_block(decoder, index, family, block_features)
                for index, block_features in enumerate(features)
            ]
        self.can_fuse_final_norm = _can_fuse_final_norm(decoder, family, self._blocks)
        # The `Layer.rebind_count` at which the back ends last accepted all of `_blocks`.
        self._accepted_at: int | None = None

    def is_stale(self) -> bool:
        if self._watch.changed() or self._values.changed():
            return True
        if self._adapters.settings() is not self._adapter_settings:
            return True
        return _is_float32(self._embedding_weight) != self._embeds_in_float32

    def current_blocks(self) -> list[DecoderBlock | str]:
        """Return for each block the `DecoderBlock` that can run it now, or the reason why none."""
        if has_global_hook():
            return ["a hook is registered for all modules"] * len(self._blocks)
        return [
            block if isinstance(block, str) else _unless_refused(block) for block in self._blocks
        ]

    def blocks_for_step(self) -> list[DecoderBlock | str]:
        """As `current_blocks`, but if the back ends take all blocks, ask only after a rebind."""
        if self._accepted_at == Layer.rebind_count and not has_global_hook():
            return self._blocks
        blocks = self.current_blocks()
        if blocks == self._blocks:
            self._accepted_at = Layer.rebind_count
        return blocks

    def _survey_block(
        self, decoder: Any, index: int, family: Family, features: BlockFeatures | str
    ) -> DecoderBlock | str:
        if isinstance(features, str):
            return features
        block = decoder.layers[index]
        try:
            fused = recognize_block(block, family, features)
            _check_rotary_dim(decoder.rotary_emb, self.layer_types[index], fused)
            for path, module in block.named_modules():
                _check_can_be_skipped(path or "the block", module)
            _check_no_dropout(block, family)
            if self._embeds_in_float32 and fused.attention.dtype != torch.float32:
                raise NotFusable("the embedding has been cast to float32, as for training")
        except NotFusable as reason:
            return str(reason)
        return fused


def _is_float32(weight: Any) -> bool:
    return getattr(weight, "dtype", None) == torch.float32


def _unless_refused(block: DecoderBlock) -> DecoderBlock | str:
    """A move, a cast or a reload may have taken the block's layers to another back end."""
    try:
        return block.why_unfused() or block
    except (NoBackendError, ValueError) as error:
        # The layers raise this themselves if they are called.
        return str(error)


def _check_decoder(decoder: Any, family: Family, num_blocks: int) -> None:
    check_class("the decoder", decoder, family.class_path(family.decoder_suffix))
    if type(decoder.layers) is not nn.ModuleList:
        raise NotFusable(f"the decoder's layers are in a {class_path_of(type(decoder.layers))}")
    if not len(decoder.layers) == decoder.config.num_hidden_layers == num_blocks:
        raise NotFusable("the number of blocks has changed since the model was converted")

    # The kernels read one angle for each pair, where transformers gives each value its own. Only
    # the untouched module is known to repeat them.
    rotary = decoder.rotary_emb
    check_class("rotary_emb", rotary, family.class_path("RotaryEmbedding"))
    if has_user_hook(rotary):
        raise NotFusable("rotary_emb has a hook")
    if not has_only_broadcast_wrapper(rotary):
        raise NotFusable("the forward of rotary_emb has been replaced")


def _check_rotary_dim(rotary: Any, layer_type: str | None, block: DecoderBlock) -> None:
    expected = block.features.rotated_dim(block.attention.spec.head_dim)
    frequencies = getattr(rotary, "inv_freq" if layer_type is None else f"{layer_type}_inv_freq")
    found = 2 * len(frequencies)
    if expected not in (0, found):
        raise NotFusable(f"rotary_emb rotates {found} values, but the config gives {expected}")


def _check_can_be_skipped(name: str, module: nn.Module) -> None:
    """Raise if a call of `module` runs more than the `forward` that was recognised."""
    if has_user_hook(module):
        raise NotFusable(f"{name} has a hook")
    if has_active_adapter(module):
        raise NotFusable(f"{name} has an active adapter")
    if vars(module).get(_COMPILED_CALL) is not None:
        raise NotFusable(f"{name} is compiled")
    if "forward" not in vars(module):
        return
    forward = BlockForward.installed_on(module)
    if forward is not None and forward.streamer is not None:
        raise NotFusable(f"{name} is offloaded")
    if forward is not None and forward.compiler is not None:
        raise NotFusable(f"{name} is compiled")
    if forward is not None and forward.slicer is not None:
        raise NotFusable(f"{name} is chunked")
    # A library that removes its wrapper may assign the class's own method in its place.
    if module.forward != type(module).forward.__get__(module):
        raise NotFusable(f"the forward of {name} has been replaced")


def _check_no_dropout(block: Any, family: Family) -> None:
    """Raise if a module that may add noise in training is in training mode."""
    noisy_modules = [block.get_submodule(name) for name in (family.mlp, *family.dropouts)]
    if any(module.training for module in (block.self_attn, *noisy_modules)):
        raise NotFusable("the block is in training mode")


def _can_fuse_final_norm(
    decoder: Any, family: Family, blocks: Sequence[DecoderBlock | str]
) -> bool:
    last_block = blocks[-1]
    if isinstance(last_block, str):
        return False
    try:
        check_norm("norm", decoder.norm, family, last_block.features)
        _check_can_be_skipped("norm", decoder.norm)
    except NotFusable:
        return False
    return True


class _ValueWatch:
    """Notices what `ModuleWatch` does not: a changed attribute, or a patch to a class."""

    def __init__(self, decoder: Any, family: Family) -> None:
        entries: list[tuple[Mapping[str, Any], str]] = [
            (vars(sys.modules[family.module_name]), ROPE_FUNCTION),
            (vars(decoder.config), "num_hidden_layers"),
        ]
        modules = list(decoder.modules())
        entries += [(vars(cls), "forward") for cls in {type(module) for module in modules}]
        for module in (*decoder.layers.modules(), decoder.norm):
            attributes = vars(module)
            entries.append((attributes, _COMPILED_CALL))
            if not isinstance(module, Layer):
                names = ("training", *READ_ATTRIBUTES)
                entries += [(attributes, name) for name in names if name in attributes]
        self._entries = entries
        self._values = self._read()

    def _read(self) -> list[Any]:
        return [table.get(name) for table, name in self._entries]

    def changed(self) -> bool:
        return not all(map(operator.is_, self._read(), self._values))
