"""`load`: `from_pretrained` with Glowplug's defaults, and with kernels that compile meanwhile."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils.logging import set_tqdm_hook

from glowplug._util.checks import resolve_device
from glowplug._util.messages import with_printable_errors
from glowplug._util.text import lower_if_text
from glowplug.checkpoints.sources import SOURCE_FLOATS, FileSource
from glowplug.hf.filling import LoadRequest, fill_model, head_start
from glowplug.hf.hub import HubOptions, find_folder, open_weights
from glowplug.hf.parallel.joining import describe_checkpoint, describe_request, take_device
from glowplug.hf.parallel.plan import plan_split
from glowplug.hf.quantization_config import GlowplugConfig
from glowplug.hf.quantizer import Prepared, prepared_as
from glowplug.hf.skeleton import build_skeleton, read_generation_config, read_model_config
from glowplug.models.config_files import read_folder
from glowplug.models.describing.skeleton import building
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.ranks import RankGroup
from glowplug.parallel.thresholds import thresholds_of
from glowplug.selection import BackendChoice


@with_printable_errors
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
    method: str = "max",
    ignore: Sequence[str] | str | None = None,
    strict: bool = False,
    batch_invariant: bool = False,
    group: Any = None,
    expert_parallel: bool | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
) -> PreTrainedModel:
    """Load a language model from a folder or the hub, with its layers on Glowplug.

    It calls `from_pretrained` with a `GlowplugConfig`, on the Auto class that fits the model. A
    quantized checkpoint stays packed, and a dense one is quantized a layer at a time. Only
    safetensors files are read, and a folder's own code is never run. On a GPU, the model's kernels
    compile in the background from before the download. A module that Glowplug cannot take stays as
    it is, with an `UnsupportedWarning`.

    Args:
        model: A folder, its `config.json`, or a hub id.
        quantize: The format for an unquantized checkpoint, such as `"nvfp4"`. The head and routers
            stay as they are. By default nothing is quantized.
        device: By default the GPU, if there is one, and with a `group` the rank's own. With
            `"meta"`, only the config is read.
        dtype: The dtype of activations and of unquantized weights. `"auto"` is the checkpoint's.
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
        method: How `quantize` and `quantize_head` choose scales: `"max"` or `"search"`.
        ignore: Glob patterns of the modules that stay transformers' own, such as `"*.down_proj"`.
        strict: Raise `ValueError` if a module is not supported, attention is not paged, or a layer
            on a GPU falls back to a slow back end, now or later.
        batch_invariant: Give a token's logits the same bits alone and in any batch, and in prefill,
            chunked prefill or decode, at a cost in speed. It needs the Triton back end.
        group: A `torch.distributed` process group to split the model over. All its ranks must call
            this with the same settings, and then make the same calls of the model. If one rank
            fails to load, all raise. A rank's GPU becomes its current device.
        expert_parallel: With a `group`, whether each rank holds some experts whole, and not a slice
            of each. By default it does only where a slice would be uneven, or would cut a block of
            scales.
        revision: The branch, tag or commit of a model on the hub.
        subfolder: The folder within `model` that holds the checkpoint.
        cache_dir: Where the hub's files are kept, if not in its usual cache.
        token: The hub's access token. By default it is the one that `hf auth login` has stored.
        local_files_only: Use only what the hub's cache has.
        force_download: Fetch the files again, even if the cache has them.

    Returns:
        A transformers model, set up for inference. Its `glowplug_report` lists the modules that
        were converted and the blocks that are fused, and gives the reason for each that is not.

    Raises:
        TypeError: `model` is neither a path nor a string.
        ValueError: An argument is invalid, the config or its quantization is not supported, the
            weights do not fit the config, the model cannot be split over the ranks of `group`, or
            those ranks differ in their settings.
        NoBackendError: No back end that `backend` allows can run one of the layers.
        OSError: The hub did not give one of the files.
    """
    ranks = RankGroup(group)
    is_split = ranks.size > 1
    with ranks.together():
        device = take_device(group, device) if is_split else resolve_device(device)
        config = GlowplugConfig(
            quantize=quantize,
            method=method,
            ignore=ignore,
            quantize_head=quantize_head,
            activations=activations,
            backend=backend,
            kv_dtype=kv_dtype,
            page_size=page_size,
            cache_tokens=cache_tokens,
            fuse=fuse,
            pdl=pdl,
            strict=strict,
            batch_invariant=batch_invariant,
        )
        hub = HubOptions(
            revision=revision,
            subfolder=subfolder,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
            force_download=force_download,
        )
        folder, hub_id = find_folder(model, hub)
        shapes, quantization = read_folder(hub_id or folder.name, folder)
        exchange = Exchange.of(group, in_rank_order=batch_invariant) if is_split else None
        request = LoadRequest(
            name=hub_id or os.fspath(folder),
            config=config,
            shapes=shapes,
            quantization=quantization,
            device=device,
            exchange=exchange,
            expert_parallel=expert_parallel,
        )
        model_config = read_model_config(folder)
        wanted_dtype: torch.dtype | str | None = dtype or shapes.settings.dtype
        if lower_if_text(dtype) == "auto":
            wanted_dtype = model_config.dtype
            if wanted_dtype is None and device.type != "meta":
                wanted_dtype = _dtype_of_weights(open_weights(folder, hub_id, hub, model_config))
        dtype = request.settings(wanted_dtype or shapes.settings.dtype).dtype
    if exchange is not None:
        ranks.check_same(describe_request(request, dtype, model_config))
        # This compares them now, so that the first step need not.
        thresholds_of(exchange, device)
        with ranks.together(), building:
            request.check_formats()
            skeleton = build_skeleton(folder, model_config, dtype)
            plan_split(skeleton, shapes, quantization, request.settings(dtype))

    # `reporting` covers what transformers does between the steps that the ranks take together.
    with ranks.reporting(), ExitStack() as stack:
        with ranks.together():
            build = stack.enter_context(head_start(request, dtype))
            # The skeleton comes first, so that a bad config is refused before any download.
            with building:
                network: Any = build_skeleton(folder, model_config, dtype)
            source = None
            if device.type != "meta":
                source = open_weights(folder, hub_id, hub, model_config)
            generation_config = read_generation_config(folder)
            checkpoint = describe_checkpoint(source, generation_config) if is_split else {}
        ranks.check_same(checkpoint)
        with building:
            if source is None:
                if generation_config is not None:
                    network.generation_config = generation_config
                fill_model(network, request, None, get_model_conversion_mapping(network), None)
            else:
                network = _from_pretrained(
                    network, Prepared(request, source, build), generation_config
                )
    network.name_or_path = network.config.name_or_path = request.name
    return network


def _from_pretrained(
    skeleton: PreTrainedModel, prepared: Prepared, generation_config: GenerationConfig | None
) -> PreTrainedModel:
    """transformers gets no path, so it can run nothing that the folder has or names."""
    # It would take the user's default device for a `device_map`, which needs accelerate.
    with prepared_as(prepared), torch.device("cpu"), _no_progress_bar():
        model = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict={},
            dtype=skeleton.config.dtype,
            quantization_config=prepared.request.config,
            generation_config=generation_config,
            use_kernels=False,
        )
    # transformers refuses `half()` on a quantized model, but Glowplug's layers can be cast.
    model.is_quantized = False  # type: ignore[assignment]
    return model


def _dtype_of_weights(source: FileSource) -> torch.dtype | None:
    """Return the dtype of the first matrix that is not quantized, which is often the embedding."""
    for name in source.names:
        dtype, shape = source.describe(name)
        if name.endswith(".weight") and len(shape) == 2 and dtype in SOURCE_FLOATS:
            return dtype
    return None


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    """transformers would show one for the weights that it reads, which are none."""
    previous = set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
