"""Run the decoder of a multimodal model on paged attention, while its towers run as they are.

`models/wrappers.py` lists the models. `hf/media_masks.py` has Gemma's attention within an image.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from glowplug.hf.cache import CACHE_ARGUMENTS
from glowplug.hf.media_masks import carry_image_tokens
from glowplug.hf.structure import is_attention
from glowplug.models.wrappers import IMAGE_ATTENTION, KNOWN_WRAPPERS, why_masks_are_unknown

# Arguments that describe a prompt's media. `generate` may pass them at every step, but a step of
# one token that is given its position, and no media, does not depend on them.
_MEDIA_DESCRIPTIONS = frozenset(
    {
        "batch_num_images",
        "batch_num_videos",
        "image_grid_thw",
        "image_position_ids",
        "image_sizes",
        "image_sizes_videos",
        "input_features_mask",
        "mm_token_type_ids",
        "num_frames_per_video",
        "pixel_attention_mask",
        "second_per_grid_ts",
        "token_type_ids",
        "video_grid_thw",
        "video_position_ids",
    }
)
# The media themselves, which `generate` gives only to the prefill.
_MEDIA = frozenset({"input_features", "mm_encoder_outputs", "pixel_values", "pixel_values_videos"})
# Multimodal RoPE has a position in time, in height and in width. Position ids may have one more
# axis before those, with the positions in the text.
ROPE_AXES = 3
_GEMMA4_DECODER = "gemma4_text"


def is_wrapper(model: Any) -> bool:
    """Whether `model` is a multimodal model, with a decoder inside."""
    return model.config.get_text_config() is not model.config


def is_known_wrapper(model: Any) -> bool:
    """Whether `model` is one of the multimodal models whose decoder can be paged."""
    return model.config.model_type in KNOWN_WRAPPERS


def why_not_paged(model: Any, decoder: Any) -> str | None:
    """Return why what surrounds the decoder's blocks keeps them from paged attention, if so."""
    may_skip_positions = "logits_to_keep" in inspect.signature(decoder.forward).parameters
    # Gemma 4 does so only to save time, and `drop_unused_arguments` turns it off.
    if may_skip_positions and decoder.config.model_type != _GEMMA4_DECODER:
        return "its later blocks may run on only some of the positions"
    if not is_wrapper(model):
        return None
    wrapper_type = model.config.model_type
    reason = why_masks_are_unknown(wrapper_type)
    if reason is not None:
        return reason
    package = f"transformers.models.{wrapper_type}."
    for module in _wrappers_around(model, decoder):
        if not any(cls.__module__.startswith(package) for cls in type(module).__mro__):
            return f"the multimodal {type(module).__name__} may need masks that are not causal"
    return None


def _wrappers_around(model: nn.Module, decoder: nn.Module) -> list[nn.Module]:
    """Return `model` and the modules between it and its decoder, from the outside in."""
    path = next(path for path, module in model.named_modules() if module is decoder)
    names = path.split(".") if path else []
    return [model.get_submodule(".".join(names[:depth])) for depth in range(len(names))]


def reads_earlier_cache(attention: nn.Module) -> bool:
    """Whether this is an attention module of Gemma 4 that has no keys and values of its own."""
    is_gemma4 = getattr(getattr(attention, "config", None), "model_type", None) == _GEMMA4_DECODER
    return is_gemma4 and bool(attention.is_kv_shared_layer)


def install_media(model: Any, decoder: Any) -> None:
    """Finish a model whose attention modules have been given their paged layers."""
    _share_caches(decoder)
    images = IMAGE_ATTENTION.get(model.config.model_type) if is_wrapper(model) else None
    if images is not None:
        carry_image_tokens(_wrappers_around(model, decoder)[-1], images)


def _share_caches(decoder: nn.Module) -> None:
    """Give each module that reads an earlier one's cache the very same layer, and so its pages."""
    last_of_type: dict[Any, nn.Module] = {}
    for module in filter(is_attention, decoder.modules()):
        layer_type = getattr(module, "layer_type", None)
        if reads_earlier_cache(module):
            # It is no child of this module, so that state dicts hold its scales only once.
            vars(module)["paged"] = last_of_type[layer_type].paged
        else:
            last_of_type[layer_type] = module


def drop_unused_arguments(arguments: dict[str, Any]) -> None:
    """Remove from the arguments of a decoder's call what would only keep it from its fast paths."""
    # The head picks those positions, unless the decoder has done so.
    arguments.pop("logits_to_keep", None)


def is_only_for_prefill(model: Any, name: str) -> bool:
    """Whether the decode steps of `generate` can do without this argument of a multimodal model."""
    return (name in _MEDIA or name in _MEDIA_DESCRIPTIONS) and is_known_wrapper(model)


def as_text_step(model: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of a model's call as a decode graph takes them.

    Media stay among them, and so keep the call from a graph. Returns None if only the model's own
    code can tell the positions.
    """
    if not is_known_wrapper(model):
        return arguments
    result = dict(arguments)
    if result.get("position_ids") is None and hasattr(model.base_model, "rope_deltas"):
        position_ids = _positions_after_images(model.base_model.rope_deltas, arguments)
        if position_ids is None:
            return None
        result["position_ids"] = position_ids
    return {name: value for name, value in result.items() if name not in _MEDIA_DESCRIPTIONS}


def _positions_after_images(deltas: Tensor | None, arguments: Mapping[str, Any]) -> Tensor | None:
    """Return `[rows, 1]`: the positions that Qwen's models give the next token of a cached batch.

    An image takes fewer positions than it has tokens, and `deltas: [rows, 1]` is the difference.
    Returns None in the cases that are left to the model's own code.
    """
    caches = [arguments[name] for name in CACHE_ARGUMENTS if arguments.get(name) is not None]
    input_ids = arguments.get("input_ids")
    if not caches or not isinstance(input_ids, Tensor) or input_ids.shape[1:] != (1,):
        return None
    num_cached = caches[0].get_seq_length()
    if num_cached == 0:
        return None
    if deltas is None:
        has_grids = any(
            arguments.get(f"{kind}_grid_thw") is not None for kind in ("image", "video")
        )
        return None if has_grids else torch.full_like(input_ids, num_cached)
    if arguments.get("attention_mask") is not None or deltas.shape != input_ids.shape:
        return None
    return deltas + num_cached


def text_positions(position_ids: Tensor) -> Tensor | None:
    """Return the `[batch, positions]` that show where packed sequences start, if there are any."""
    if position_ids.ndim == 3 and len(position_ids) == ROPE_AXES + 1:
        return position_ids[0]
    return position_ids if position_ids.ndim == 2 else None


def tower_modules(model: Any, decoder: nn.Module) -> set[nn.Module]:
    """Return the modules of the encoders and projectors, which a step without media never calls."""
    if not is_known_wrapper(model):
        return set()
    wrappers = _wrappers_around(model, decoder)
    in_use = {*wrappers, decoder, model.get_output_embeddings()}
    towers = [child for wrapper in wrappers for child in wrapper.children() if child not in in_use]
    return {module for tower in towers for module in tower.modules()}
