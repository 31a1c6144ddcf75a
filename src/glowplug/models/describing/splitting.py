"""How ranks split an unknown family, whose `tp_plan` names the layers to split."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from glowplug.models.shapes import Shape
from glowplug.models.sharding import Heads

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
# A tensor of a query or key norm that all heads share. StableLM has a list of norms instead.
_SHARED_NORM = re.compile(r"(q|k|query|key)_\w+\.\w+")


def style_of(model: Any, path: str) -> str:
    """Return the entry of the model's `tp_plan` for a module, such as "colwise", or ""."""
    styles = model.tp_plan or {}
    return str(styles.get(_NUMBER.sub("*", path), styles.get(path, "")))


def shard_of(style: str) -> str | None:
    """Return the `Shape.shard` of a linear layer that has this style."""
    if "colwise" in style:
        return "n"
    return "k" if "rowwise" in style else None


def other_tensors(module: nn.Module, layers: Mapping[str, Shape]) -> dict[str, Tensor]:
    """Return a module's tensors that belong to none of `layers`, and are no single number."""
    return {
        name: tensor
        for name, tensor in module.state_dict(keep_vars=True).items()
        if name.split(".")[0] not in layers and tensor.numel() > 1
    }


def heads_of_plain_attention(module: nn.Module, layers: Mapping[str, Shape]) -> Heads | None:
    """Return the heads of attention like Llama's, which may normalize each head on its own."""
    head_dim = getattr(module, "head_dim", None)
    if not isinstance(head_dim, int) or not {"q_proj", "k_proj", "v_proj"} <= layers.keys():
        return None
    widths = {name: shape.fields[str(shape.shard)] for name, shape in layers.items()}
    key_width, value_width = widths.pop("k_proj"), widths.pop("v_proj")
    query_width = widths["q_proj"]
    has_plain_sizes = key_width == value_width and set(widths.values()) == {query_width}
    has_only_head_norms = all(
        _SHARED_NORM.fullmatch(name) and tensor.shape == (head_dim,)
        for name, tensor in other_tensors(module, layers).items()
    )
    if not has_plain_sizes or not has_only_head_norms:
        return None
    if query_width % head_dim or key_width % head_dim:
        return None
    return Heads(query_width // head_dim, key_width // head_dim)
