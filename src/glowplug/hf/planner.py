"""Decide which modules of a transformers model are replaced by Glowplug's layers."""

from collections.abc import Collection, Mapping

from torch import nn
from transformers import PreTrainedModel

from glowplug._util.messages import give_warning
from glowplug._util.module_patterns import first_match, matches
from glowplug.hf import media, structure
from glowplug.hf.dequantized import report_dequantized
from glowplug.hf.head import HeadSwap, check_has_linear_head, plan_quantized_head
from glowplug.hf.latent_swaps import keep_absorbed_dense, plan_latent_attention, why_not_paged
from glowplug.hf.recurrent_swaps import is_delta_net, matches_shape, recurrent_swap
from glowplug.hf.report import ConversionReport
from glowplug.hf.stock_code import is_transformers_code
from glowplug.hf.swaps import Swap, SwapBuilder, UnsupportedModule
from glowplug.hf.weight_readers import find_weight_reader
from glowplug.models.latent import is_latent_attention
from glowplug.models.shapes import ModelShapes, Shape, is_attention


class Planner:
    """Plans the swaps for one model, and notes in `report` why any other module stays.

    Args:
        model: The model. Planning does not change it.
        shapes: The layers that the model's config describes. `glowplug warmup` builds its binaries
            from the same description.
        builder: Makes the layers.
        quantized_paths: The modules whose weights the checkpoint stores quantized. They are
            replaced wherever they are. Any that cannot be, or that is ignored, is dequantized.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        shapes: ModelShapes,
        builder: SwapBuilder,
        quantized_paths: Collection[str] = (),
    ) -> None:
        self.report = ConversionReport()
        self._model = model
        self._decoder = structure.text_decoder(model)
        self._shapes = shapes
        self._builder = builder
        self._quantized_paths = quantized_paths
        # The last entry of `shapes.blocks` holds the head.
        self._num_blocks = len(shapes.blocks) - 1

    def plan(self) -> list[Swap]:
        if self._builder.settings.quantize_head is not None:
            check_has_linear_head(self._model)
        self._warn_of_unused_patterns()
        decoder_module_ids = {id(module) for module in self._decoder.modules()}
        swaps: list[Swap] = []
        attentions: dict[str, nn.Module] = {}
        for path, module in self._model.named_modules():
            in_decoder = id(module) in decoder_module_ids
            try:
                if structure.is_plain_linear(module):
                    swap = self._plan_linear(path, module, in_decoder=in_decoder)
                    if swap is not None:
                        swaps.append(swap)
                elif not in_decoder:
                    continue
                elif structure.is_unconverted_experts(module) or structure.is_llama4_experts(
                    module
                ):
                    if not self._keep_if_ignored(path):
                        swaps.append(self._plan_experts(path, module))
                elif structure.is_attention(module) or is_delta_net(module):
                    attentions[path] = module
                elif structure.is_unknown_layer(path, module) and not self._keep_if_ignored(path):
                    kind = type(module).__name__
                    raise UnsupportedModule(f"{kind} is no layer that Glowplug knows")
            except UnsupportedModule as error:
                self.report.add_unsupported(path, str(error))
        swaps += self._plan_attention(attentions)
        swaps, quantized_paths = keep_absorbed_dense(swaps, self.report, self._quantized_paths)
        self.report.converted += [swap.path for swap in swaps]
        ignore = self._builder.settings.ignore
        report_dequantized(self._model, self.report, quantized_paths, ignore)
        return swaps

    def _warn_of_unused_patterns(self) -> None:
        paths = [path for path, _ in self._model.named_modules(remove_duplicate=False) if path]
        for pattern in self._builder.settings.ignore:
            if not any(matches(path, pattern) for path in paths):
                message = f"the ignore pattern {pattern!r:.200} matches no module"
                give_warning(message, UserWarning, stacklevel=2)

    def _keep_if_ignored(self, path: str) -> bool:
        """Return whether `ignore` names the module, and if so report it as kept on purpose."""
        pattern = first_match(path, self._builder.settings.ignore)
        if pattern is not None:
            self.report.kept[path] = f"it matches the ignore pattern {pattern!r}"
        return pattern is not None

    def _plan_linear(self, path: str, module: nn.Linear, *, in_decoder: bool) -> Swap | None:
        """Return None for a linear layer that is kept on purpose."""
        if self._keep_if_ignored(path):
            return None
        if module.weight.numel() == 0:
            # Such as the shared experts of a config with `n_shared_experts=0`.
            self.report.kept[path] = "it has no weights"
            return None
        is_head = module is self._model.get_output_embeddings()
        shape = find_shape(self._shapes, path, "gemm") if in_decoder or is_head else None
        is_stored_quantized = self._is_stored_quantized(path, shape)
        if is_head and self._builder.settings.quantize_head is not None:
            return plan_quantized_head(
                self._model, path, shape, self._builder, is_stored_quantized=is_stored_quantized
            )

        if shape is not None:
            quantize = not shape.keep
        else:
            quantize = structure.block_index(path) is not None and not structure.is_router(path)

        if not is_stored_quantized:
            reason = None
            if is_head and self._builder.settings.batch_invariant:
                reason = "a batch-invariant kernel reads an unquantized head as it is"
            elif is_head:
                reason = "an unquantized head runs on cuBLAS as it is"
            elif not in_decoder:
                reason = "it is outside the text decoder"
            elif not quantize:
                reason = "it steers other layers, or is outside the blocks, so it stays unquantized"
            if reason is not None:
                self.report.kept[path] = reason
                return None

        reader = find_weight_reader(self._model, path)
        if reader is not None:
            raise UnsupportedModule(f"{type(reader).__name__} reads its weight directly")
        format_name = self._builder.settings.quantize if quantize else None
        swap = self._builder.linear(path, module, shape, format_name=format_name)
        return HeadSwap(path, module, swap.layer, swap.weights, tied_to=None) if is_head else swap

    def _is_stored_quantized(self, path: str, shape: Shape | None) -> bool:
        if path in self._quantized_paths:
            return True
        return self._builder.formats_from_config and shape is not None and "format" in shape.fields

    def _plan_experts(self, path: str, module: nn.Module) -> Swap:
        shape = find_shape(self._shapes, path, "moe")
        if shape is None:
            raise UnsupportedModule(self._why_not_in_config("experts"))
        block = self._model.get_submodule(path.rpartition(".")[0])
        if structure.is_llama4_experts(module) and not is_transformers_code(block.forward):
            raise UnsupportedModule("the block around them has a forward of its own")
        return self._builder.experts(path, module, shape)

    def _plan_attention(self, attentions: Mapping[str, nn.Module]) -> list[Swap]:
        """One cache serves the whole model, so either all of its attention is paged or none.

        So `ignore` has to name all of it. A pattern for one block leaves that block's weights
        unquantized, and does not cost the model its paged cache and its CUDA graphs.
        """
        ignore = self._builder.settings.ignore
        if attentions and all(first_match(path, ignore) for path in attentions):
            for path in attentions:
                self._keep_if_ignored(path)
            return []
        is_known_family = self._shapes.blocks and not self._shapes.is_described
        if not is_known_family and not self._model.can_generate():
            # Such as a pipeline's T5 or CLIP. A paged cache has nothing to offer it.
            self.report.kept |= dict.fromkeys(attentions, "the model generates no text")
            return []
        reason = self._why_no_paged_attention(attentions)
        if reason is not None:
            paths = list(attentions) if attentions else ["attention"]
            for path in paths:
                self.report.add_unsupported(path, reason)
            return []
        if any(hasattr(module, "paged") for module in attentions.values()):
            return []
        return [self._attention_swap(*each) for each in _with_own_cache(attentions).items()]

    def _attention_swap(self, path: str, module: nn.Module) -> Swap:
        if is_delta_net(module):
            return recurrent_swap(self._builder, path, module)
        if is_latent_attention(module):
            return plan_latent_attention(path, module, self._builder)
        shape = find_shape(self._shapes, path, "attention")
        assert shape is not None
        return self._builder.attention(path, module, shape)

    def _is_in_config(self, path: str, module: nn.Module) -> bool:
        """Whether the config describes a module of attention, of any kind."""
        if is_delta_net(module):
            shape = find_shape(self._shapes, path, "delta_net")
            return shape is not None and matches_shape(module, shape)
        op = "latent_attention" if is_latent_attention(module) else "attention"
        return find_shape(self._shapes, path, op) is not None

    def _has_all_attention(self, attentions: Mapping[str, nn.Module]) -> bool:
        """Whether the config's attention is these modules, no more and no less."""
        own_caches = _with_own_cache(attentions)
        if not own_caches or not all(self._is_in_config(*each) for each in own_caches.items()):
            return False
        if self._shapes.is_described:
            # What has been shown holds for the model as transformers builds it.
            described = [s for _, block in self._shapes.blocks for s in block if is_attention(s)]
            is_stock = all(is_transformers_code(type(each).forward) for each in attentions.values())
            return is_stock and len(described) == len(attentions)
        return [each.layer_idx for each in attentions.values()] == list(range(self._num_blocks))

    def _why_no_paged_attention(self, attentions: Mapping[str, nn.Module]) -> str | None:
        if attentions and not _with_own_cache(attentions):
            return "it is a draft model, which attends to the keys and values of another"
        if not self._has_all_attention(attentions):
            return self._why_not_in_config("self_attn", "linear_attn")
        if all(map(is_delta_net, attentions.values())):
            return "none of its blocks has full attention"
        for module in filter(is_latent_attention, attentions.values()):
            if reason := why_not_paged(module, self._builder):
                return reason

        if reason := media.why_not_paged(self._model, self._decoder):
            return reason

        devices = set()
        for module in attentions.values():
            devices |= {parameter.device for parameter in module.parameters()}
        if len(devices) > 1:
            return "its layers are on several devices"
        return None

    def _why_not_in_config(self, *part_names: str) -> str:
        """Return the config reader's reason for leaving out one of the parts, or the model."""
        for name in (*part_names, "model"):
            reason = self._shapes.unsupported.get(name)
            if reason:
                # What follows a semicolon is advice for users of `glowplug warmup`.
                return reason.partition(";")[0]
        return "the config does not describe it"


def _with_own_cache(attentions: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The others get no layer of their own: `install_media` gives them an earlier one."""
    return {path: each for path, each in attentions.items() if not media.reads_earlier_cache(each)}


def find_shape(shapes: ModelShapes, path: str, op: str) -> Shape | None:
    """Return the config's description of the module at `path`, if it has one."""
    if not shapes.blocks:
        return None
    # The last entry holds the head.
    *blocks, head = shapes.blocks
    index = structure.block_index(path)
    if index is None:
        _, block_shapes = head
    elif index < len(blocks):
        _, block_shapes = blocks[index]
    else:
        return None

    candidates = [shape for shape in block_shapes if shape.op == op]
    if shapes.is_described:
        candidates = [shape for shape in candidates if path in shape.paths]
    elif op == "gemm":
        # A block has several GEMMs. Nearly every one's name is the end of its module's path.
        candidates = [
            shape
            for shape in candidates
            if f".{path}".endswith(f".{shape.name}") or path in shape.paths
        ]
    return max(candidates, key=lambda shape: len(shape.name), default=None)
