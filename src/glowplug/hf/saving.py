"""Make `save_pretrained` write a compressed-tensors checkpoint for a model that is on Glowplug.

Importing this wraps the method of `PreTrainedModel`. Every other model is saved as before.

Nothing narrower would do. transformers' hook for quantizers takes all tensors at once, renames only
some of a quantized weight's, and is missing from models that were converted in memory. A method on
the instance would bypass a subclass's own, and would miss a model that merely contains one of ours.
transformers would save that model's packed buffers, and later load it with random weights.
"""

import logging
import os
import time
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import HfApi
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from glowplug._util.drafts import updating_folder
from glowplug._util.messages import give_warning, printable_errors
from glowplug.checkpoints.shard_writer import WeightFiles
from glowplug.hf.exporting import Exporter
from glowplug.hf.parallel.refusals import check_is_whole
from glowplug.layers.stateful import StatefulLayer
from glowplug.models.config_files import MODELOPT_FILE
from glowplug.weights.wrappers import unwrapped_modules

logger = logging.getLogger(__name__)

# A shard is held in host memory until it is full, so this is far below transformers' default.
_DEFAULT_SHARD_SIZE = "2GB"
# Without this file, no loader takes a folder for a checkpoint.
CONFIG_FILE = "config.json"

_stock_save_pretrained = PreTrainedModel.save_pretrained


def shard_bytes(name: str, size: int | str | None) -> int:
    """Read the argument `name`: a number of bytes, or a size such as "2GB" or "500MiB"."""
    if size is None:
        size = _DEFAULT_SHARD_SIZE
    try:
        is_number = isinstance(size, str) and size.isdecimal()
        num_bytes = int(size) if is_number else convert_file_size_to_int(size)
    except (AttributeError, ValueError):
        num_bytes = 0
    if num_bytes <= 0:
        raise ValueError(f"{name} must be a size such as 2GB or 500MB, got {size!r:.60}")
    return num_bytes


@wraps(_stock_save_pretrained)
def _save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    # After `load_adapter` or `add_adapter`, transformers saves only the adapter.
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter or not _is_on_glowplug(model):
        return _stock_save_pretrained(model, *args, **kwargs)
    arguments = signature(_stock_save_pretrained).bind(model, *args, **kwargs).arguments
    del arguments["self"]
    hub_options = arguments.pop("kwargs", {})
    with printable_errors():
        return _save(model, hub_options, **arguments)


PreTrainedModel.save_pretrained = _save_pretrained  # type: ignore[method-assign,assignment]


def _is_on_glowplug(model: PreTrainedModel) -> bool:
    if "glowplug_report" in vars(model):
        return True
    return any(isinstance(module, StatefulLayer) for module in model.modules())


def _save(
    model: PreTrainedModel,
    hub_options: dict[str, Any],
    *,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,
    **unsupported: Any,
) -> None:
    """Take transformers' arguments. `save_peft_format` concerns only adapters."""
    check_is_whole(model, "be saved", "save it from one rank, or with glowplug quantize")
    for name, value in unsupported.items():
        if value:
            raise ValueError(f"a model on Glowplug cannot be saved with {name}={value!r:.60}")
    max_shard_bytes = shard_bytes("max_shard_size", max_shard_size)
    files = WeightFiles(variant)
    if not os.fspath(save_directory):
        raise ValueError("save_directory is empty")
    # As in transformers, every rank may call this, and only the first writes.
    is_first_rank = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
    if not (is_main_process and is_first_rank):
        return
    if state_dict is not None:
        _check_is_own_state(model, state_dict)
    if any(each.is_adapter for each in unwrapped_modules(model)):
        give_warning(
            "the checkpoint holds the base model without its adapters; the PeftModel's own "
            "save_pretrained writes those",
            UserWarning,
            stacklevel=3,
        )

    def is_stale(name: str) -> bool:
        # ModelOpt's file would overrule the new quantization config.
        return name in files or name.lower() in (MODELOPT_FILE, CONFIG_FILE)

    started = time.perf_counter()
    folder = Path(save_directory)
    with updating_folder(folder, last=CONFIG_FILE, is_stale=is_stale) as draft:
        exporter = Exporter(
            model,
            draft,
            max_shard_bytes=max_shard_bytes,
            files=files,
            published_names=save_original_format,
        )
        for block in exporter.blocks:
            exporter.write_block(block)
        exporter.finish()
        names = os.listdir(draft)
    seconds = time.perf_counter() - started
    logger.info("Saved %s to %s in %.1f s", type(model).__name__, folder, seconds)

    if push_to_hub:
        _upload(folder, names, token, hub_options)


def _upload(
    folder: Path, names: list[str], token: str | bool | None, options: dict[str, Any]
) -> None:
    """Push the files that were just written, and none of the folder's others."""
    api = HfApi(token=token)
    name = options.get("repo_id", folder.resolve().name)
    repo_id = api.create_repo(name, private=options.get("private"), exist_ok=True).repo_id
    api.upload_folder(
        repo_id=repo_id,
        folder_path=folder,
        allow_patterns=names,
        commit_message=options.get("commit_message"),
        create_pr=options.get("create_pr"),
    )


def _check_is_own_state(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> None:
    """Trainers pass the model's own state dict. Any other would be ignored, so it is refused."""
    own = model.state_dict()
    differing = sorted(own.keys() ^ state_dict.keys())
    if not differing:
        differing = [name for name in own if not _has_same_bytes(own[name], state_dict[name])]
    if differing:
        raise ValueError(
            f"state_dict differs from the model's own in {differing[0]}, and a model on Glowplug "
            "saves the weights that it holds; give it the new ones with WeightManager.reload first"
        )


def _has_same_bytes(own: Tensor, given: Tensor) -> bool:
    if (own.shape, own.dtype) != (given.shape, given.dtype):
        return False
    given = given.to(own.device)
    return torch.equal(own.reshape(-1).view(torch.uint8), given.reshape(-1).view(torch.uint8))
