"""Load a checkpoint into a transformers model that never holds dense weights."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from glowplug._util.checks import resolve_device
from glowplug.checkpoints.sources import FileSource
from glowplug.checkpoints.suffixes import FIELD_OF_SUFFIX
from glowplug.errors import UnknownNamesError
from glowplug.hf.checks import check_backend_accepts, check_cache_tokens, check_pdl_variable
from glowplug.hf.conversion import swap_dense_layers
from glowplug.hf.fused.install import fuse_blocks
from glowplug.hf.hub import download_weights, find_folder
from glowplug.hf.install import install
from glowplug.hf.names import Renamer
from glowplug.hf.planner import Planner
from glowplug.hf.report import ConversionReport, warn_of_unsupported
from glowplug.hf.skeleton import build_skeleton, load_with_transformers, read_generation_config
from glowplug.hf.swaps import SwapBuilder
from glowplug.models.config_files import read_folder
from glowplug.models.shapes import ModelShapes
from glowplug.models.specs import to_specs
from glowplug.selection import BackendChoice, check_backend_choice
from glowplug.warmup.head_start import head_starts, start_building
from glowplug.weights import WeightManager

logger = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
    kv_dtype: torch.dtype | str | None = None,
    backend: BackendChoice = "auto",
    activations: str = "auto",
    page_size: int = 64,
    cache_tokens: int | None = None,
    fuse: bool = True,
    quantize_head: str | None = None,
    pdl: str | bool = "auto",
) -> PreTrainedModel:
    """Load a causal language model from a folder or the hub, with its layers on Glowplug.

    A quantized checkpoint stays packed, and a dense one is quantized a layer at a time. Only
    safetensors files are read, and a folder's own code is never run. On a GPU, the model's kernels
    compile in the background meanwhile. A module that Glowplug cannot take stays as it is, with an
    `UnsupportedWarning`.

    Args:
        model: A folder, its `config.json`, or a hub id.
        quantize: The format for an unquantized checkpoint, such as `"nvfp4"`. The head and routers
            stay as they are. By default nothing is quantized.
        device: By default the GPU, if there is one. With `"meta"`, only the config is read.
        dtype: The dtype of activations and of unquantized weights.
        kv_dtype: The dtype of the KV cache. By default FP8 if the checkpoint says so, else `dtype`.
        backend: `"auto"`, the name of the one back end to use, or a list of names in order of
            preference.
        activations: Whether the layers quantize their inputs, as for `Linear`.
        page_size: The number of tokens in a page of the KV cache.
        cache_tokens: A fixed size for the KV cache of all sequences. By default it grows as needed.
        fuse: Run each decoder block that is known to match as a few fused kernels. Module names,
            state dicts and hooks work as they do without it.
        quantize_head: The format for an unquantized head, such as `"fp8_channel"`. By default it
            stays as it is.
        pdl: Whether decode steps use programmatic dependent launch: `"on"` or True, `"off"` or
            False, or `"auto"`, for only where warmup has checked it on the GPU.

    Returns:
        A transformers model, set up for inference. Its `glowplug_report` lists the modules that
        were converted and the blocks that are fused, and gives the reason for each that is not.

    Raises:
        TypeError: `model` is neither a path nor a string.
        ValueError: An argument is invalid, the config or its quantization is not supported, or the
            weights do not fit the config.
        NoBackendError: No back end that `backend` allows can run one of the layers.
        OSError: The hub did not give one of the files.
    """
    started = time.perf_counter()
    device = resolve_device(device)
    backend = check_backend_choice(backend)
    check_cache_tokens(cache_tokens)
    folder, hub_id = find_folder(model)
    name = hub_id or os.fspath(folder)

    shapes, quantization = read_folder(hub_id or folder.name, folder)
    # Where one of these is None, the config's setting stays.
    given = {
        "dtype": dtype,
        "kv_dtype": kv_dtype,
        "quantize": quantize,
        "page_size": page_size,
        "quantize_head": quantize_head,
    }
    overrides: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    overrides |= {"activations": activations, "fuse": fuse, "pdl": pdl}
    settings = replace(shapes.settings, **overrides)
    check_pdl_variable(settings.pdl)
    specs = to_specs(shapes, settings)
    for scheme in quantization.used():
        if scheme.refusal:
            raise ValueError(f"{name}: {scheme.refusal}")

    has_weights = device.type != "meta"
    builder = SwapBuilder(settings, backend, formats_from_config=not has_weights)
    background_build = None
    if has_weights:
        layer_specs = [layers.spec for layers in specs.layers]
        block_specs = [blocks.spec for blocks in specs.blocks]
        background_build = start_building([*layer_specs, *block_specs], device, backend)
    try:
        network, report = _build_model(folder, hub_id, shapes, builder, device)
        install(network, report, settings, cache_tokens)
        fuse_blocks(network, shapes, report, fuse=settings.fuse)
        warn_of_unsupported(report)
    except BaseException:
        if background_build is not None:
            background_build.cancel()
        raise
    if background_build is not None:
        # `warm_up` finds it here, and takes over.
        head_starts[network] = background_build

    network.name_or_path = name
    network.config.name_or_path = name
    seconds = time.perf_counter() - started
    logger.info("Loaded %s on %s in %.1f s: %s", name, device, seconds, report.summary())
    return network


def _build_model(
    folder: Path,
    hub_id: str | None,
    shapes: ModelShapes,
    builder: SwapBuilder,
    device: torch.device,
) -> tuple[PreTrainedModel, ConversionReport]:
    """Build the model without weights, swap its layers, and then read the checkpoint into it."""
    has_weights = device.type != "meta"
    # The skeleton comes first, so that a bad config is refused before any download.
    model = build_skeleton(folder, builder.settings.dtype, device)
    if has_weights and hub_id is not None:
        download_weights(hub_id, folder)
    quantized_paths = _find_quantized_modules(model, folder) if has_weights else set()

    planner = Planner(model, shapes, builder, quantized_paths)
    swaps = planner.plan()
    for swap in swaps:
        check_backend_accepts(swap, device, builder.backend)
    for swap in swaps:
        swap.apply(model)

    if has_weights:
        try:
            WeightManager(model, rename=Renamer.for_model(model)).load(folder, device)
        except UnknownNamesError as error:
            # transformers knows more of the older names, but can only read dense weights.
            dense_model = None
            if not quantized_paths:
                dense_model = load_with_transformers(folder, builder.settings.dtype)
            if dense_model is None:
                hint = _first_unsupported(planner.report)
                raise ValueError(f"{hub_id or folder}: {error}{hint}") from error
            logger.debug("transformers has read %s, since some of its names are unknown", folder)
            return dense_model, swap_dense_layers(dense_model, builder, device)

    generation_config = read_generation_config(folder)
    if generation_config is not None:
        model.generation_config = generation_config
    return model, planner.report


def _first_unsupported(report: ConversionReport) -> str:
    """Return the end of an error message: an unsupported module is a likely cause of bad names."""
    if not report.unsupported:
        return ""
    path, reason = next(iter(report.unsupported.items()))
    return f"; {path} is not supported: {reason}"


def _find_quantized_modules(model: PreTrainedModel, folder: Path) -> set[str]:
    """Return the paths of the modules for which the checkpoint stores weight scales."""
    rename = Renamer.for_model(model)
    paths = set()
    for stored_name in FileSource(folder).names:
        name = rename(stored_name)
        if name is None:
            continue
        path, _, suffix = name.rpartition(".")
        if suffix == "glowplug_version":
            raise ValueError(
                f"{folder} holds a state dict of Glowplug's, which names no formats; load the "
                "original checkpoint, and give this folder to WeightManager.reload"
            )
        if FIELD_OF_SUFFIX.get(f".{suffix}") == "scales":
            paths.add(path)
    return paths
