"""Decide how much of a model a CUDA graph may stand in for: the decoder, all of it, or nothing."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from glowplug._util.messages import give_warning
from glowplug._util.modules import has_global_hook
from glowplug.conversion.adapters import is_adapter_wrapper
from glowplug.errors import UnsupportedWarning
from glowplug.hf.adapters import AdapterWatch, can_capture_adapter
from glowplug.hf.hooks import asks_for_input_gradients, has_user_hook
from glowplug.hf.media import tower_modules
from glowplug.hf.stock_code import is_transformers_code
from glowplug.hf.structure import is_unconverted_experts
from glowplug.hf.watches import ModulesAndConfigWatch
from glowplug.layers.base import Layer
from glowplug.models.memory import is_paged

# Options, in a call or in the config, that ask for outputs which the graphs do not have.
EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
# Outside the decoder, only modules from here are captured. Others may read values on the host.
_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "glowplug.")
_requires_grad = operator.attrgetter("requires_grad")


class GraphScope:
    """What graphs may cover while the model stays as it is.

    Args:
        model: The language model around `decoder`, if there is one.
        decoder: The module that holds the blocks.
        decoder_forward: What Glowplug has put in the place of `decoder.forward`.

    Attributes:
        can_capture: Whether all that the decoder does could be captured, if it had no hooks.
        default_outputs: The extra outputs that the config asks for.
        towers: The modules of a multimodal model that no decode step calls.
        takes_embeddings: Whether a graph of the decoder alone starts from `inputs_embeds`.
        adapters: The settings of the model's adapters. Each needs graphs of its own.
    """

    def __init__(
        self, model: nn.Module | None, decoder: Any, decoder_forward: Callable[..., Any] | None
    ) -> None:
        _, *inside = decoder.modules()
        if model is not None and decoder not in model.modules():
            model = None
        self.towers = set() if model is None else tower_modules(model, decoder)
        root = decoder if model is None else model
        self._watch = ModulesAndConfigWatch(root, hooks=True, skipped=self.towers)
        # A multimodal model embeds the tokens itself. Gemma 4's decoder may need more than that.
        self.takes_embeddings = bool(self.towers) and not getattr(
            decoder.config, "hidden_size_per_layer_input", None
        )
        self.can_capture = not any(map(_prevents_capture, inside))
        self.default_outputs = [
            name
            for name in EXTRA_OUTPUTS
            if getattr(decoder.config, name, None) not in (None, False)
        ]
        # The hooks of the outermost module run around its `forward`, and so around a replay.
        self._covers_decoder = self.can_capture and not any(map(has_user_hook, inside))
        self._decoder_parameters = list(decoder.parameters())
        self._inputs_need_gradients = any(map(asks_for_input_gradients, inside))

        self.adapters = AdapterWatch(root)
        self._warning: str | None = None
        adapter = next(filter(_is_unknown_adapter, inside), None)
        if adapter is not None:
            self._covers_decoder = False
            self._warning = (
                "decode steps run without CUDA graphs, and so more slowly, while the model has an "
                f"adapter in a {type(adapter).__module__}.{type(adapter).__name__}: only plain "
                "LoRA adapters are captured"
            )

        self._model_ref = weakref.ref(root)
        # The `forward` of the model's class, when it was last found to be transformers' own.
        self._stock_forward: Callable[..., Any] | None = None
        self._covers_head = False
        self._head_parameters: list[nn.Parameter] = []
        if model is not None and self._covers_decoder:
            not_head = {model, decoder, *inside, *self.towers}
            head = [module for module in model.modules() if module not in not_head]
            is_wrapped = has_user_hook(decoder) or decoder.forward is not decoder_forward
            self._covers_head = not is_wrapped and all(map(_is_plain, head))
            self._head_parameters = [p for module in head for p in module.parameters(recurse=False)]

    def changed(self) -> bool:
        return self._watch.changed()

    def allows(self, with_head: bool) -> bool:
        """Whether a graph may stand in for the decoder, or for the whole model, in this call."""
        if self._warning is not None:
            warning, self._warning = self._warning, None
            give_warning(warning, UnsupportedWarning, stacklevel=2)
        if has_global_hook():
            return False
        if torch.is_grad_enabled() and self._decoder_needs_gradients():
            return False
        if not with_head:
            return self._covers_decoder
        if torch.is_grad_enabled() and any(map(_requires_grad, self._head_parameters)):
            return False
        if not self._covers_head or torch.is_autocast_enabled():
            return False
        return self._has_stock_forward()

    def _decoder_needs_gradients(self) -> bool:
        return self._inputs_need_gradients or any(map(_requires_grad, self._decoder_parameters))

    def _has_stock_forward(self) -> bool:
        """A replay runs no Python, so it cannot stand in for a patched class or a subclass."""
        forward = getattr(type(self._model_ref()), "forward", None)
        if forward is not self._stock_forward and is_transformers_code(forward):
            self._stock_forward = forward
        return forward is not None and forward is self._stock_forward


def _is_plain(module: nn.Module) -> bool:
    """Whether a module outside the decoder runs only library code that can be captured."""
    runs_users_code = has_user_hook(module) or "forward" in vars(module)
    is_known = type(module).__module__.startswith(_KNOWN_PACKAGES) or can_capture_adapter(module)
    return is_known and not runs_users_code and not _prevents_capture(module)


def _is_unknown_adapter(module: nn.Module) -> bool:
    return is_adapter_wrapper(module) and not can_capture_adapter(module)


def _prevents_capture(module: nn.Module) -> bool:
    rope_type = str(getattr(module, "rope_type", ""))
    if "dynamic" in rope_type or "longrope" in rope_type:
        # These read the largest position on the host.
        return True
    if is_unconverted_experts(module):
        # transformers' experts read the routing on the host.
        return True
    if getattr(module, "weights_on_host", False):
        # An offloaded layer or block. A replay would not bring its weights to the device.
        return True
    if isinstance(module, Layer) and is_paged(module.spec) and module.device.type == "cuda":
        # Plain PyTorch would gather every page that the graph's page table has room for.
        return module.selection.plan.is_fallback
    return False
