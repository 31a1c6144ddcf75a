"""Give a transformers model on the meta device Glowplug's layers, and a checkpoint's weights.

`from_pretrained` and `load` both end here.
"""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from glowplug._util.garbage import postponing_full_collections
from glowplug._util.text import printable
from glowplug.checkpoints.schemes import Packing, Quantization
from glowplug.checkpoints.share_source import ShareSource
from glowplug.checkpoints.sources import FileSource, Source
from glowplug.checkpoints.suffixes import FIELD_OF_SUFFIX, QSCALES, QWEIGHT
from glowplug.conversion.checks import check_strictly
from glowplug.conversion.report import warn_of_unsupported
from glowplug.hf import stock_rules
from glowplug.hf.checks import check_backend_accepts, forbid_slow_backends
from glowplug.hf.converted_source import ConvertedSource
from glowplug.hf.fused.families import find_family
from glowplug.hf.fused.install import fuse_blocks
from glowplug.hf.install import install
from glowplug.hf.invariance import check_invariance
from glowplug.hf.names import Renamer
from glowplug.hf.parallel.plan import plan_split
from glowplug.hf.parallel.splitting import finish_split, split_modules
from glowplug.hf.planner import Planner
from glowplug.hf.quantization_config import GlowplugConfig
from glowplug.hf.report import ConversionReport
from glowplug.hf.structure import text_decoder
from glowplug.hf.swaps import Swap, SwapBuilder
from glowplug.hf.unused import find_stray_scales, find_unused_names
from glowplug.layers import GatedDeltaNet, LatentAttention, Linear, PagedAttention
from glowplug.models.shapes import ModelShapes, Settings
from glowplug.models.specs import to_specs
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.ranks import RankGroup
from glowplug.parallel.shards import Shard
from glowplug.selection import check_backend_choice
from glowplug.warmup.background import WarmupHandle
from glowplug.warmup.head_start import head_starts, start_building
from glowplug.weights import WeightManager

logger = logging.getLogger(__name__)
# Glowplug's own log is silent by default. This one shows where transformers' report of a load does.
_load_report = logging.getLogger("transformers.glowplug")

_MAX_NAMES_SHOWN = 5
# These keep what they know of earlier tokens in Glowplug's cache, so they need its attention.
_CACHED_LAYERS = (PagedAttention, LatentAttention, GatedDeltaNet)


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """What one load is to make.

    Attributes:
        name: What messages call the model.
        config: The user's options.
        shapes: The layers that the model's config describes.
        quantization: What the checkpoint's config says of its formats.
        device: Where the model goes. On the meta device it gets no weights.
        own_attention: The attention implementation that the user has asked transformers for.
        exchange: The ranks that the model is to be split over, if there are several.
        expert_parallel: How they share experts, as in `Settings`.
    """

    name: str
    config: GlowplugConfig
    shapes: ModelShapes
    quantization: Quantization
    device: torch.device
    own_attention: str | None = None
    exchange: Exchange | None = None
    expert_parallel: bool | None = None

    @property
    def ranks(self) -> RankGroup:
        return RankGroup(None) if self.exchange is None else self.exchange.ranks

    def check_formats(self) -> None:
        """Raise `ValueError` if the checkpoint has a format that Glowplug cannot read."""
        for scheme in self.quantization.used():
            if scheme.refusal:
                raise ValueError(f"{self.name}: {scheme.refusal}")

    def settings(self, dtype: torch.dtype | str) -> Settings:
        settings = self.config.to_settings(self.shapes.settings, dtype)
        return replace(settings, tp=self.ranks.size, expert_parallel=self.expert_parallel)


@contextmanager
def head_start(request: LoadRequest, dtype: torch.dtype | str) -> Iterator[WarmupHandle | None]:
    """Check the request, and compile its kernels in the background unless the block fails."""
    specs = to_specs(request.shapes, request.settings(dtype))
    request.check_formats()
    build = None
    if request.device.type != "meta":
        wanted = [group.spec for group in specs.layers] + [group.spec for group in specs.blocks]
        build = start_building(wanted, request.device, check_backend_choice(request.config.backend))
    try:
        yield build
    except BaseException:
        if build is not None:
            build.cancel()
        raise


@postponing_full_collections()
def fill_model(
    model: Any,
    request: LoadRequest,
    source: FileSource | None,
    transforms: Sequence[Any],
    build: WarmupHandle | None,
) -> None:
    """Swap the model's layers, read the checkpoint into it, and set it up for inference.

    Args:
        model: Its parameters are on the meta device, and its computed buffers on their own.
        request: What to make of it.
        source: The checkpoint, or None for a model that is to stay on the meta device.
        transforms: transformers' renamings and converters for the model.
        build: The result of `head_start`.
    """
    started = time.perf_counter()
    config = request.config
    settings = request.settings(model.config.dtype)
    ranks = request.ranks
    with ranks.together():
        rename = Renamer(model, transforms)
        stray = [] if source is None else find_stray_scales(source, request.quantization, rename)
        rename.skip(stray)
        if source is not None and ranks.size > 1:
            contents = _Contents.of(ShareSource(source, validates_floats=False), rename)
        else:
            contents = _Contents.of(source, rename)
        declared_ties = dict(model.all_tied_weights_keys)
        broken_ties = stock_rules.find_broken_ties(
            model,
            contents.source,
            contents.dense_names,
            contents.present_names,
            Shard(ranks.rank, ranks.size),
        )
    broken_ties = list(chain.from_iterable(ranks.gather(broken_ties)))

    with ExitStack() as new_heads:
        with ranks.together():
            float32_paths = _apply_stock_rules(model, request, settings, contents, broken_ties)
            report = _swap_layers(model, request, settings, contents, float32_paths)
            report.unused = stray

            # Names lead to other places, now that the model has Glowplug's layers.
            rename = Renamer(model, transforms, None if source is None else source.folder)
            rename.skip(stray)
            if source is not None:
                report.initialized = new_heads.enter_context(
                    stock_rules.making_new_heads(model, contents.present_names, request.device)
                )
                _check_names(model, request, source, rename, contents.quantized_paths, report)
        if source is not None:
            WeightManager(model, rename=rename).load(source, request.device)

    with ranks.together():
        if source is not None:
            stock_rules.tie_quantized_layers(model, declared_ties)
            _log_mismatches(request.name, report)
        if config.strict:
            forbid_slow_backends(request.name, model)
        install(model, report, settings, config.cache_tokens)
        model.glowplug_rename = rename
        fuse_blocks(model, request.shapes, report, fuse=settings.fuse)
        warn_of_unsupported(report)
    if build is not None:
        # `warm_up` finds it here, and takes over.
        head_starts[model] = build
    seconds = time.perf_counter() - started
    logger.info(
        "Loaded %s on %s in %.1f s: %s", request.name, request.device, seconds, report.summary()
    )


@dataclass(frozen=True)
class _Contents:
    """What a checkpoint has, in the model's names.

    Attributes:
        source: The checkpoint, after transformers' converters.
        present_names: All of its tensors.
        dense_names: For each that is no part of a quantized weight, its name in `source`.
        quantized_paths: The modules for which it stores weight scales.
    """

    source: Source | None
    present_names: set[str]
    dense_names: dict[str, str]
    quantized_paths: set[str]

    @classmethod
    def of(cls, source: Source | None, rename: Renamer) -> "_Contents":
        if source is None:
            return cls(None, set(), {}, set())
        source = rename.convert_source(source, stack_experts=False)
        stored_names = {name: stored for stored in source.names if (name := rename(stored))}
        quantized_paths = set()
        for name in stored_names:
            path, _, leaf = name.rpartition(".")
            if leaf == "glowplug_version":
                raise ValueError(
                    "the checkpoint holds a state dict of Glowplug's, which names no formats; load "
                    "the original checkpoint, and give this folder to WeightManager.reload"
                )
            if FIELD_OF_SUFFIX.get(f".{leaf}") == "scales" and not rename.is_own_name(name):
                quantized_paths.add(path)
        dense_names = {
            name: stored
            for name, stored in stored_names.items()
            if name.rpartition(".")[0] not in quantized_paths
        }
        present_names = {*stored_names, *(f"{path}.weight" for path in quantized_paths)}
        return cls(source, present_names, dense_names, quantized_paths)


def _apply_stock_rules(
    model: Any,
    request: LoadRequest,
    settings: Settings,
    contents: _Contents,
    broken_ties: list[str],
) -> set[str]:
    """Give the model's tensors their dtypes and ties. Return the modules that stay in float32."""
    may_fuse = settings.fuse and request.device.type != "cpu" and request.own_attention is None
    fuses_norms = may_fuse and find_family(text_decoder(model)) is not None
    float32_paths = stock_rules.keep_in_float32(model, settings.dtype, fuses_norms=fuses_norms)
    stock_rules.tie_weights(model, broken_ties)
    if contents.source is not None:
        stock_rules.compute_optional_tensors(model, contents.present_names, request.device)
    return float32_paths


def _swap_layers(
    model: Any,
    request: LoadRequest,
    settings: Settings,
    contents: _Contents,
    float32_paths: Collection[str],
) -> ConversionReport:
    backend = check_backend_choice(request.config.backend)
    split = None
    if request.exchange is not None:
        split = plan_split(model, request.shapes, request.quantization, settings)
        split_modules(model, split, request.exchange)
    builder = SwapBuilder(
        settings, backend, formats_from_config=contents.source is None, exchange=request.exchange
    )
    planner = Planner(model, request.shapes, builder, _quantized_modules(model, contents))
    report = planner.report

    swaps = []
    for swap in planner.plan():
        is_dense_linear = (
            isinstance(swap.layer, Linear) and swap.path not in contents.quantized_paths
        )
        if is_dense_linear and swap.path in float32_paths:
            report.converted.remove(swap.path)
            report.kept[swap.path] = "transformers keeps it in float32"
        elif isinstance(swap.layer, _CACHED_LAYERS) and request.own_attention is not None:
            report.converted.remove(swap.path)
            reason = f"attn_implementation={request.own_attention!r} was given, so it is not paged"
            report.add_unsupported(swap.path, reason)
        else:
            swaps.append(swap)

    if settings.batch_invariant:
        check_invariance(model, report, strict=request.config.strict)
    if request.config.strict:
        check_strictly(report.unsupported)
    for swap in swaps:
        check_backend_accepts(swap, request.device, backend)
    for swap in _share_tied_layers(swaps):
        swap.apply(model)
    if split is not None:
        finish_split(model, split, report)
    return report


def _quantized_modules(model: Any, contents: _Contents) -> set[str]:
    """A quantized head that is stored without its tied table counts as that table."""
    table_of_head = {
        name.removesuffix(".weight"): origin.removesuffix(".weight")
        for name, origin in model.all_tied_weights_keys.items()
        if origin not in contents.present_names
    }
    return {table_of_head.get(path, path) for path in contents.quantized_paths}


def _share_tied_layers(swaps: Sequence[Swap]) -> Iterator[Swap]:
    """Give linear modules that have all their weights in common one layer."""
    layers: dict[tuple[int, ...], Any] = {}
    for swap in swaps:
        if isinstance(swap.layer, Linear) and swap.weights:
            key = tuple(id(weight) for weight in swap.weights.values())
            yield replace(swap, layer=layers.setdefault(key, swap.layer))
        else:
            yield swap


def _check_names(
    model: Any,
    request: LoadRequest,
    source: Source,
    rename: Renamer,
    quantized_paths: Collection[str],
    report: ConversionReport,
) -> None:
    """Report the tensors that will be dequantized, and have `rename` skip those with no place."""
    converted = rename.convert_source(source)
    if isinstance(converted, ConvertedSource):
        for name in converted.dequantized_names:
            path = name.rpartition(".")[0]
            if path not in report.kept and request.config.quantize is None:
                report.add_unsupported(path, "transformers rearranges it, so it is dequantized")
        if request.config.strict:
            check_strictly(report.unsupported)

    report.unused += find_unused_names(model, converted, rename, quantized_paths)
    _refuse_scaled_activations(request, report.unused)
    rename.skip(report.unused)
    # Saving restores the prefixes that the checkpoint had.
    model.glowplug_renamings = rename.used_renamings()


def _refuse_scaled_activations(request: LoadRequest, unused: Sequence[str]) -> None:
    """Where an MLP has no gate, AutoAWQ divides the activation's output by a tensor of its own."""
    if not any(scheme.packing == Packing.AWQ for scheme in request.quantization.used()):
        return
    stored = set(unused)
    for name in unused:
        if name.endswith(QSCALES) and name.removesuffix(QSCALES) + QWEIGHT not in stored:
            raise ValueError(f"{name}: AWQ's scaled activation functions are not supported")


def _log_mismatches(name: str, report: ConversionReport) -> None:
    for tensors, what in (
        (report.unused, "the model does not use {} of the checkpoint's tensors"),
        (report.initialized, "{} tensors are newly initialized and need training"),
    ):
        if tensors:
            shown = ", ".join(tensors[:_MAX_NAMES_SHOWN])
            message = f"{name}: {what.format(len(tensors))}, such as {shown:.1000}"
            _load_report.warning("%s", printable(message))
