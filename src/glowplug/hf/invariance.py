"""Make batch invariant what a transformers model computes outside Glowplug's layers."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from glowplug._util.messages import give_warning
from glowplug.blocks.forward import BlockForward
from glowplug.conversion.report import describe_by_reason, first_level_outside_libraries
from glowplug.errors import UnsupportedWarning
from glowplug.hf import structure
from glowplug.hf.report import ConversionReport
from glowplug.layers import Linear, PagedAttention
from glowplug.layers.base import Layer
from glowplug.layers.torch_ops import TorchOps
from glowplug.ops.spec import is_batch_invariant

# The child of a decoder or a head that holds its `TorchOps`.
_CHILD = "glowplug_torch_ops"


class InvariantLinear(nn.Linear):
    """A dense linear layer outside the decoder, such as the head. Its weight may be tied."""

    def forward(self, input: Tensor) -> Tensor:
        with invariant_torch_ops(self):
            # For a strided input, torch would add the bias only after it has rounded the product.
            return super().forward(input.contiguous())


def invariant_torch_ops(module: nn.Module) -> AbstractContextManager[Any]:
    """Return the context in which a decoder or a head runs torch's code. It may do nothing."""
    torch_ops: Any = module._modules.get(_CHILD)
    if torch_ops is None:
        return nullcontext()
    if is_compiling():
        _report_compiling(torch_ops)
        return nullcontext()
    return torch_ops.replacing()


@torch.compiler.disable
def _report_compiling(torch_ops: TorchOps) -> None:
    torch_ops.report("torch.compile writes its own sums, and chooses them by the batch's size")


class _DecoderTorchOps(TorchOps):
    """A decoder's `TorchOps`, which also reports later changes to the model around it."""

    def __init__(self, layer: Layer, model: nn.Module) -> None:
        super().__init__(layer)
        # Weak, so that a deleted model frees its memory at once.
        self._model_ref: Callable[[], Any] = weakref.ref(model)
        # The `Layer.rebind_count` at which the decoder's layers were last checked.
        self._layers_checked_at = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model_ref": self._model_ref(), "_layers_checked_at": -1}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = state["_model_ref"]
        model_ref = (lambda: None) if model is None else weakref.ref(model)
        super().__setstate__(state | {"_model_ref": model_ref})

    def check_layers(self, decoder: nn.Module) -> None:
        """Report ordinary layers, such as those of a later `gp.convert`."""
        rebind_count = Layer.rebind_count
        if rebind_count == self._layers_checked_at:
            return
        for module in decoder.modules():
            if isinstance(module, Layer) and not is_batch_invariant(module.spec):
                self.report(f"the layer {module.spec} was added without batch_invariant")
        self._layers_checked_at = rebind_count

    def check_heads(self, decoder: nn.Module) -> None:
        """An adapter may have wrapped a head, or `resize_token_embeddings` replaced it."""
        model = self._model_ref()
        if model is None:
            return
        head = model.get_output_embeddings()
        skipped = {decoder}
        if head is not None:
            skipped.add(head)
            if not _is_invariant_linear(head):
                kind = f"{type(head).__module__}.{type(head).__name__}"
                self.report(f"the head is a {kind}, whose kernels follow the batch")
        # Other heads, such as a classifier's.
        for path, module in model.named_modules(memo=skipped):
            if type(module) in (nn.Linear, Linear) and not _is_invariant_linear(module):
                self.report(f"{path} was added later, and its kernels follow the batch")


def _is_invariant_linear(module: nn.Module) -> bool:
    if isinstance(module, Linear):
        return module.spec.batch_invariant
    return isinstance(module, InvariantLinear)


def check_later_changes(decoder: nn.Module) -> None:
    """Report what has been done to a batch-invariant model since it was converted."""
    torch_ops: Any = decoder._modules.get(_CHILD)
    if torch_ops is None or is_compiling():
        return
    if any(map(_is_compiled, getattr(decoder, "layers", ()))):
        # Dynamo leaves alone whatever runs while torch's operators are being replaced.
        message = "compiled blocks run eagerly in a batch-invariant model"
        give_warning(message, UnsupportedWarning, stacklevel=2)
    torch_ops.check_layers(decoder)
    torch_ops.check_heads(decoder)


def _is_compiled(block: nn.Module) -> bool:
    forward = BlockForward.installed_on(block)
    is_compiled_by_us = forward is not None and forward.compiler is not None
    return is_compiled_by_us or block._compiled_call_impl is not None


def install_torch_ops(model: nn.Module, decoder: nn.Module) -> None:
    """Give a `TorchOps` to a decoder with paged attention, and to each dense layer outside it."""
    attention = next(each for each in decoder.modules() if isinstance(each, PagedAttention))
    in_decoder = set(decoder.modules())
    heads = [each for each in model.modules() if type(each) is nn.Linear and each not in in_decoder]
    for head in heads:
        # The same object stays in the model, with its parameters, ties and hooks.
        head.__class__ = InvariantLinear
        head.add_module(_CHILD, TorchOps(attention))
    decoder.add_module(_CHILD, _DecoderTorchOps(attention, model))


def check_invariance(model: Any, report: ConversionReport, *, strict: bool) -> None:
    """Before a model is changed, tell the user what `batch_invariant=True` cannot cover in it.

    Raises:
        ValueError: Its attention will not be paged, or with `strict` any other part is not covered.
    """
    attentions = [path for path, module in model.named_modules() if structure.is_attention(module)]
    if not any(path in report.converted for path in attentions):
        reasons = (report.kept[path] for path in (*attentions, "attention") if path in report.kept)
        raise ValueError(
            f"batch_invariant=True needs paged attention, which {type(model).__name__} does not "
            f"get: {next(reasons, 'it has no attention that Glowplug knows')}"
        )
    level = first_level_outside_libraries()
    for line in describe_by_reason(dict(_parts_not_covered(model))):
        if strict:
            raise ValueError(f"strict=True, and this is not batch invariant: {line}")
        give_warning(f"not batch invariant: {line}", UnsupportedWarning, stacklevel=level)


def _parts_not_covered(model: Any) -> Iterator[tuple[str, str]]:
    """Yield a path and a reason for each. `TorchOps` reports the operators that it cannot take."""
    in_decoder = set(structure.text_decoder(model).modules())
    for path, module in model.named_modules():
        rope_type = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_type or "longrope" in rope_type:
            yield path, "its RoPE changes with the longest sequence of the batch"
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and module not in in_decoder and type(module) is not nn.Linear:
            yield path, f"a {type(module).__name__} outside the decoder runs on torch's kernels"
