"""Recognise the parts of a transformers model, which share no base classes, by convention."""

import re
from typing import TypeGuard, cast

from torch import nn
from transformers import PreTrainedModel

_BLOCK_INDEX = re.compile(r"(?:^|\.)([0-9]+)\.")
_ROUTER = re.compile(r"(^|\.)(gate|router(\.\w+)?|shared_expert_gate)$")
# Subclasses of `nn.Linear` whose own `forward` is known to compute `x @ weight.T + bias`.
_PLAIN_LINEARS = ("transformers.models.falcon.modeling_falcon.FalconLinear",)

_LLAMA4_EXPERTS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
# A parameter with a shorter side than this, such as a convolution's, is no GEMM's weight.
_MIN_MATRIX_SIZE = 16


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Return the part of `model` that holds the decoder blocks."""
    decoder = model.get_decoder()
    if isinstance(decoder, PreTrainedModel):
        return decoder
    # `get_decoder` goes by the attribute's name, and some models call their head "decoder".
    return cast(PreTrainedModel, model.base_model)


def block_index(path: str) -> int | None:
    """Return the 3 of `model.layers.3.mlp`, or None for a module that is in no block."""
    found = _BLOCK_INDEX.search(path)
    return None if found is None else int(found[1])


def is_router(path: str) -> bool:
    """Whether the module at `path` chooses or weights the experts of an MoE block."""
    return _ROUTER.search(path) is not None


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether `module` is a dense linear layer. An unknown subclass may compute anything."""
    return type(module) is nn.Linear or _class_path(module) in _PLAIN_LINEARS


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Attention", "MLA")) and hasattr(module, "layer_idx")


def is_unconverted_experts(module: nn.Module) -> bool:
    """Whether `module` holds an MoE block's experts, and has not been given a Glowplug `MoE`."""
    # transformers' decorator `use_experts_implementation` sets `is_concatenated`.
    return hasattr(module, "is_concatenated") and not hasattr(module, "moe")


def is_llama4_experts(module: nn.Module) -> bool:
    """These have no such decorator. They run every expert on every token."""
    return _class_path(module) == _LLAMA4_EXPERTS


def _class_path(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_unknown_layer(path: str, module: nn.Module) -> bool:
    """Whether a module of a block holds a weight matrix that users expect to be quantized."""
    if block_index(path) is None or is_router(path):
        return False
    if isinstance(module, nn.Embedding):
        return False
    return any(
        parameter.ndim >= 2 and min(parameter.shape[-2:]) >= _MIN_MATRIX_SIZE
        for parameter in module.parameters(recurse=False)
    )
