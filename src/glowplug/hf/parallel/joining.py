"""The start of a load on several ranks: each takes its GPU, and all must want the same model."""

import hashlib
import json
import os
from importlib.metadata import PackageNotFoundError, version
from math import prod
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

import glowplug
from glowplug._util.checks import dtype_name, resolve_device
from glowplug.checkpoints.sources import FileSource
from glowplug.hf.dependent_launch import resolve_pdl
from glowplug.hf.filling import LoadRequest
from glowplug.parallel.messages import as_bytes

_LIBRARIES = ("torch", "triton", "transformers", "b12x")
# Keys of a config that tell where it is from, and not what the model is.
_ORIGIN_KEYS = ("_name_or_path", "_commit_hash", "transformers_version")
_MAX_VALUES_COMPARED = 2**16


def take_device(group: Any, device: Any) -> torch.device:
    """Return this rank's device. A GPU becomes the current one, where NCCL expects the rank."""
    try:
        chosen = resolve_device(_default_device(group) if device is None else device)
    except (TypeError, ValueError):
        if device is not None:
            # The rank needs a GPU of its own to tell the others of this error.
            take_device(group, None)
        raise
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    elif device is not None and torch.cuda.is_available() and "nccl" in _backends_of(group):
        take_device(group, None)
    return chosen


def _backends_of(group: Any) -> str:
    return str(torch.distributed.get_backend_config(group))


def _default_device(group: Any) -> torch.device | int | None:
    if not torch.cuda.is_available():
        return None
    if group.bound_device_id is not None:
        return group.bound_device_id
    local_rank = os.environ.get("LOCAL_RANK", "")
    # A launcher may instead show each rank only its own GPU.
    if local_rank.isdecimal() and torch.cuda.device_count() > 1:
        return int(local_rank)
    return torch.cuda.current_device()


def describe_request(
    request: LoadRequest, dtype: torch.dtype, model_config: PreTrainedConfig
) -> dict[str, Any]:
    """Return all that ranks must agree on before they start, by what a refusal calls it."""
    description: dict[str, Any] = {f"version of {name}": _version_of(name) for name in _LIBRARIES}
    description["version of glowplug"] = glowplug.__version__
    description |= request.config.to_dict()
    description |= {
        "pdl": resolve_pdl(str(request.config.pdl)),
        "dtype": dtype_name(dtype),
        "expert_parallel": request.expert_parallel,
        "type of device": request.device.type,
    }
    return description | _entries("config.json", model_config)


def describe_checkpoint(
    source: FileSource | None, generation_config: GenerationConfig | None
) -> dict[str, Any]:
    """Return what tells two checkpoints of one config apart, without reading much of them."""
    description = _entries("generation_config.json", generation_config)
    if source is not None:
        layouts = {name: source.describe(name) for name in sorted(source.names)}
        digest = hashlib.sha256(repr(layouts).encode())
        vectors = [
            name
            for name, (_, shape) in layouts.items()
            if len(shape) == 1 and 0 < prod(shape) <= _MAX_VALUES_COMPARED
        ]
        # Usually the last norm, which training changes too.
        for tensor in source.read(vectors[-1:]).values():
            digest.update(as_bytes(tensor).cpu().numpy().tobytes())
        description["checkpoint"] = f"tensors with the digest {digest.hexdigest()[:16]}"
    return description


def _entries(file_name: str, config: PreTrainedConfig | GenerationConfig | None) -> dict[str, str]:
    values = {} if config is None else config.to_dict()
    return {
        f"{key} in {file_name}": json.dumps(value, default=str)
        for key, value in values.items()
        if key not in _ORIGIN_KEYS
    }


def _version_of(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
