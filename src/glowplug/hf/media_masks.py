"""Attention both ways within an image, as Gemma 3 and 4 have it.

Their wrappers build the decoder's masks, unless they are given a dict, which they pass on. So a
hook puts the padding mask and the tokens' types in a dict, and the decoder takes them out again.
"""

import inspect
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug.models.wrappers import ImageAttention

_PADDING = "glowplug_padding_mask"
_TYPES = "glowplug_token_types"
_IMAGE_TYPES = "glowplug_image_types"


def carry_image_tokens(wrapper: nn.Module, images: ImageAttention) -> None:
    """Hook the module that calls the decoder."""
    wrapper.register_forward_pre_hook(partial(_pack_mask, images), with_kwargs=True)


def is_image_hook(hook: Any) -> bool:
    """Whether this is the hook of `carry_image_tokens`, which a decode step can do without."""
    return isinstance(hook, partial) and hook.func is _pack_mask


def _pack_mask(
    images: ImageAttention, wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # The first argument is `input_ids`. Any after it are passed by name from here on.
    if len(args) > 1:
        _self, _input_ids, *names = inspect.signature(type(wrapper).forward).parameters
        args, kwargs = args[:1], dict(**dict(zip(names, args[1:], strict=False)), **kwargs)
    mask = {
        _PADDING: kwargs.get("attention_mask"),
        _TYPES: kwargs.get(images.argument),
        _IMAGE_TYPES: images.token_types,
    }
    return args, {**kwargs, "attention_mask": mask}


def unpack_mask(arguments: dict[str, Any]) -> NDArray[np.bool_] | None:
    """Put the padding mask back among a decoder's arguments, if the hook has packed it.

    Returns `[batch, positions]`, true for image tokens, or None if the call gives no types.
    """
    mask = arguments.get("attention_mask")
    if not isinstance(mask, dict) or _PADDING not in mask:
        return None
    arguments["attention_mask"] = mask[_PADDING]
    types = mask[_TYPES]
    if types is None:
        return None
    if not isinstance(types, Tensor) or types.ndim != 2:
        found = list(types.shape) if isinstance(types, Tensor) else type(types).__name__
        raise ValueError(f"the tokens' types must be [batch, positions], got {found}")
    return np.isin(types.cpu().numpy(), mask[_IMAGE_TYPES])


def lookahead_within_images(
    is_image: NDArray[np.bool_] | None, input_mask: NDArray[np.bool_], num_cached: int
) -> NDArray[np.int64] | None:
    """Return for each new token how many later ones its image has, or None if that is always 0.

    Args:
        is_image: From `unpack_mask`. As in transformers, its first column is the first cached
            position, and positions past its end are text.
        input_mask: `[batch, new positions]`, true where the input holds a token.
        num_cached: The positions before the new ones.
    """
    if is_image is None:
        return None
    num_rows, num_new = input_mask.shape
    if len(is_image) != num_rows:
        raise ValueError(f"the tokens' types have {len(is_image)} rows; the batch has {num_rows}")
    # A last column of text ends every image.
    in_image = np.zeros((num_rows, num_new + 1), bool)
    given = is_image[:, num_cached : num_cached + num_new]
    in_image[:, : given.shape[1]] = given

    # Each position's image ends just before the next text. For text, that is the position itself.
    text_columns = np.where(in_image, num_new, np.arange(num_new + 1))
    ends = np.minimum.accumulate(text_columns[:, ::-1], axis=1)[:, ::-1][:, :-1]
    tokens_before = np.pad(input_mask.cumsum(1), ((0, 0), (1, 0)))
    later_tokens = np.take_along_axis(tokens_before, ends, axis=1) - tokens_before[:, 1:]
    lookahead = np.maximum(later_tokens, 0)[input_mask]
    return lookahead if lookahead.any() else None
