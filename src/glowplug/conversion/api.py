"""`convert`: replace the linear layers of any torch model."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar, cast

import torch
from torch import nn

from glowplug._util.checks import check_dtype, check_flag, resolve_device
from glowplug._util.messages import give_warning, with_printable_errors
from glowplug._util.text import printable
from glowplug.conversion.checks import check_strictly, check_values, why_slow
from glowplug.conversion.module_methods import adapt_module_methods
from glowplug.conversion.offload import (
    DenseWeights,
    accelerate_hooks,
    check_not_offloaded_otherwise,
    copy_offload_tables,
)
from glowplug.conversion.places import become, hand_over
from glowplug.conversion.planner import Candidate, LinearPlanner, check_formats, disable_fast_path
from glowplug.conversion.report import ModuleReport, describe_by_reason, warn_of_unsupported
from glowplug.conversion.saving import prepare_saving
from glowplug.errors import UnsupportedWarning
from glowplug.formats import get_format, quantize
from glowplug.layers import Linear
from glowplug.layers.storage import join_names
from glowplug.layers.torch_ops import TorchOps
from glowplug.models.shapes import Settings
from glowplug.ops import GemmSpec
from glowplug.selection import BackendChoice, check_backend_choice

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


@with_printable_errors
def convert(
    module: M,
    format: str | Mapping[str, str | None],
    *,
    ignore: Sequence[str] | str | None = None,
    method: str = "max",
    backend: BackendChoice = "auto",
    activations: str = "auto",
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    strict: bool = False,
    batch_invariant: bool = False,
) -> M:
    """Replace the `nn.Linear` layers of any torch model with quantized ones, in place.

    Everything is checked first, so a refused model is unchanged. Each dense weight is then freed as
    soon as it has been packed. A layer that Glowplug cannot take stays as it is, with an
    `UnsupportedWarning`. LoRA adapters, hooks and accelerate's offload keep working.

    Args:
        module: The model, or a single `nn.Linear`. On the meta device it gets empty layers.
        format: A format such as `"nvfp4"`, or a dict from glob patterns to formats, in which the
            first pattern that matches a layer's path counts. A layer stays dense if that gives
            None, or if no pattern matches.
        ignore: Glob patterns of the modules that stay as they are, such as `"*.head"`.
        method: How scales are chosen: `"max"` or `"search"`, as for `quantize`.
        backend: `"auto"`, the name of the one back end to use, or a list of names in order of
            preference.
        activations: Whether the layers quantize their inputs, as for `Linear`.
        device: Where the model is to end up. Its layers are quantized there, so the dense model
            need not fit. By default each layer stays where it is.
        dtype: The dtype that the layers compute in. By default that of each dense weight. Give it
            for a float32 model: its layers then cast their inputs, and their results back.
        strict: Raise for a layer that would stay dense against the request, or would run on a slow
            back end on a GPU.
        batch_invariant: Make the new layers batch invariant, as for `Linear`. The rest of the model
            is still torch's, and a warning names each linear layer that stays dense.

    Returns:
        `module`. Its `glowplug_report` has `converted`, the paths of the layers on Glowplug;
        `kept`, the reason for each other layer; and `unsupported`, those not kept on purpose.

    Raises:
        TypeError: `module` is no torch module, or an argument has a wrong type.
        ValueError: An argument is invalid, a weight has no values or holds NaN or infinity, the
            model is offloaded by a tool other than accelerate or is split over ranks, or `strict`
            finds a slow path.
        NoBackendError: No back end that `backend` allows can run one of the layers.
    """
    started = time.perf_counter()
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch module, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("the layers of a TorchScript module cannot be replaced; convert its source")
    # Paths are those of the model within the wrapper that `torch.compile` returns.
    model: nn.Module = module._modules.get("_orig_mod") or module
    if any("glowplug_row_split" in vars(each) for each in model.modules()):
        # Each rank would choose scales from its own share alone.
        raise ValueError(
            "a model that is split over ranks cannot be converted; give quantize or quantize_head "
            "to gp.hf.load"
        )
    formats = check_formats("format", format)
    check_flag("strict", strict)
    check_flag("batch_invariant", batch_invariant)
    settings = Settings(activations=activations, method=method, ignore=ignore)  # type: ignore[arg-type]
    builder = _LayerBuilder(
        method=settings.method,
        backend=check_backend_choice(backend),
        activations=settings.activations,
        device=None if device is None else resolve_device(device),
        dtype=None if dtype is None else check_dtype("dtype", dtype),
        strict=strict,
        batch_invariant=batch_invariant,
    )
    check_not_offloaded_otherwise(model, will_move=builder.device is not None)

    planner = LinearPlanner(model, formats, settings.ignore)
    candidates = planner.plan()
    report = planner.report
    _check_has_values(model, candidates, builder.device)
    slow = {each.path: reason for each in candidates if (reason := builder.check(each))}
    if strict:
        check_strictly(report.unsupported | slow)
    # These come before any change too, since the program may have made warnings errors.
    planner.warn_of_unused_patterns()
    warn_of_unsupported(report)
    if batch_invariant:
        for line in describe_by_reason(_not_invariant(model, report)):
            give_warning(f"not batch invariant: {line}", UnsupportedWarning, stacklevel=2)
    if not report.converted and not report.unsupported:
        message = f"{type(model).__name__} has no nn.Linear to convert"
        if strict and not report.kept:
            raise ValueError(printable(message))
        give_warning(message, UnsupportedWarning, stacklevel=2)

    prepare_saving(place for candidate in candidates for place in candidate.places)
    copy_offload_tables(model)
    # New storage must be ordinary tensors, even if the caller is in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        # A candidate refers to its dense weights. Popping it lets them be freed once packed.
        while candidates:
            builder.replace(candidates.pop())
        if builder.device is not None:
            nn.Module.to(model, builder.device)
    _attach_report(model, report)
    if report.converted:
        adapt_module_methods(model)
    seconds = time.perf_counter() - started
    logger.info("Converted %s in %.1f s: %s", type(model).__name__, seconds, report.summary())
    return module


@dataclass(frozen=True, kw_only=True)
class _LayerBuilder:
    """The checked arguments of `convert` that say how to make each layer."""

    method: str
    backend: BackendChoice
    activations: str
    device: torch.device | None
    dtype: torch.dtype | None
    strict: bool
    batch_invariant: bool

    def check(self, candidate: Candidate) -> str | None:
        """Raise if the layer could not be made. Return why it would be slow, if it would."""
        weights = DenseWeights.of(candidate.module, candidate.places[0])
        dtype = self.dtype or candidate.module.weight.dtype
        is_quantized = get_format(candidate.format).quantized
        for name, parameter in candidate.module.named_parameters():
            will_quantize = is_quantized and name == "weight"
            if will_quantize or parameter.dtype != dtype:
                stored_as = None if will_quantize else dtype
                check_values(join_names(candidate.path, name), weights.read(name), stored_as)
        n, k = candidate.module.weight.shape
        spec = GemmSpec(
            n,
            k,
            format=candidate.format,
            dtype=dtype,
            activations=self.activations,
            batch_invariant=self.batch_invariant,
        )
        return why_slow(spec, self.device or weights.device, self.backend)

    def replace(self, candidate: Candidate) -> None:
        dense = candidate.module
        weights = DenseWeights.of(dense, candidate.places[0])
        device = self.device or weights.device
        layer = Linear(
            quantize(weights.read("weight").to(device), candidate.format, method=self.method),
            None if dense.bias is None else weights.read("bias").to(device),
            dtype=self.dtype or dense.weight.dtype,
            backend=self.backend,
            activations=self.activations,
            batch_invariant=self.batch_invariant,
        )
        layer.strict = self.strict
        hand_over(dense, layer)
        hooks = list(accelerate_hooks(dense))
        for place in candidate.places:
            if place.ancestors:
                place.put(layer)
            else:
                become(dense, layer)
                layer = cast(Linear, dense)
            for ancestor in place.ancestors:
                disable_fast_path(ancestor)
        weights.hand_over(layer, ["weight", "bias"], hooks)


def _not_invariant(model: nn.Module, report: ModuleReport) -> dict[str, str]:
    """Return, by path, why each linear layer that is not replaced now is not batch invariant."""
    # A batch-invariant transformers model has its dense layers covered already.
    covers_dense_layers = any(isinstance(module, TorchOps) for module in model.modules())
    reasons = {} if covers_dense_layers else dict(report.kept)
    for path, module in model.named_modules():
        if not isinstance(module, Linear):
            continue
        if module.spec.batch_invariant:
            reasons.pop(path, None)
        else:
            reasons[path] = "it was converted before, without batch_invariant"
    return reasons


def _check_has_values(
    model: nn.Module, candidates: Sequence[Candidate], device: torch.device | None
) -> None:
    """Only a model that is wholly on the meta device, and stays there, may have no values."""
    stays_on_meta = device is None or device.type == "meta"
    if stays_on_meta and all(parameter.is_meta for parameter in model.parameters()):
        return
    for candidate in candidates:
        weights = DenseWeights.of(candidate.module, candidate.places[0])
        for name, parameter in candidate.module.named_parameters():
            if parameter.is_meta and weights.hook is None:
                _refuse_meta(join_names(candidate.path, name))
    if not stays_on_meta:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                _refuse_meta(name)


def _refuse_meta(name: str) -> NoReturn:
    raise ValueError(
        f"{printable(name)} is on the meta device, and has no values. Load the weights first; or "
        "convert a model that is wholly on the meta device with no device, and fill it with "
        "WeightManager.load"
    )


def _attach_report(model: nn.Module, report: ModuleReport) -> None:
    """Add to the report of an earlier conversion, which may list more than linear layers."""
    earlier = vars(model).setdefault("glowplug_report", ModuleReport())
    earlier.converted[:] = dict.fromkeys([*earlier.converted, *report.converted])
    for path in (*report.converted, *report.kept):
        earlier.kept.pop(path, None)
        earlier.unsupported.pop(path, None)
    on_glowplug = set(earlier.converted)
    for table, new in (earlier.kept, report.kept), (earlier.unsupported, report.unsupported):
        table.update({path: reason for path, reason in new.items() if path not in on_glowplug})
