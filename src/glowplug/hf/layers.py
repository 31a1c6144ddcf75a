"""Which modules of a transformers model become which of Glowplug's layers."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from glowplug.formats import QuantizedWeight
from glowplug.formats.quantizer import empty_weight
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.layers.stateful import StatefulLayer
from glowplug.models.shapes import ModelShapes, Settings, Shape

_META = torch.device("meta")
_BLOCK = re.compile(r"(?:^|\.)([0-9]+)\.")
_STEERING = re.compile(r"(^|\.)(gate|router(\.\w+)?|shared_expert_gate)$")


def decoder_of(model: Any) -> Any:
    """`get_decoder` goes by name, and some models call their head so."""
    decoder = model.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else model.base_model


@cache
def _weights_read_by(kind: type) -> frozenset[str]:
    """Return the names of the modules whose `weight` a class reads itself."""
    try:
        return frozenset(re.findall(r"(\w+)\.weight\b", inspect.getsource(kind)))
    except (OSError, TypeError):
        return frozenset()


@dataclass
class ConversionReport:
    """converted: the paths of the modules that run on Glowplug.

    kept: by path, why a module was left as it is. `unsupported` is the part of those that Glowplug
    would run if it could.
    """

    converted: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Swap:
    """`layer`, which is on the meta device, takes over from `module` and its `weights`."""

    path: str
    module: nn.Module
    layer: StatefulLayer
    weights: Mapping[str, Tensor]

    def apply(self, model: nn.Module) -> None:
        if isinstance(self.layer, Linear):
            model.set_submodule(self.path, self.layer)
            return
        for name in self.weights:
            self.module.register_parameter(name, None)
        self.module.add_module("moe" if isinstance(self.layer, MoE) else "paged", self.layer)


@dataclass
class Planner:
    """shapes: what the config says of the model, in the terms that `glowplug warmup` uses too.

    stored: the paths of the modules that a checkpoint has quantized.
    as_configured: no weights will come, so layers take the formats that the config names.
    """

    model: Any
    shapes: ModelShapes
    settings: Settings
    backend: str
    stored: Collection[str] = ()
    as_configured: bool = False
    report: ConversionReport = field(default_factory=ConversionReport)

    def swaps(self) -> list[Swap]:
        decoder = decoder_of(self.model)
        inside = {id(module) for module in decoder.modules()}
        swaps: list[Swap] = []
        attentions = []
        for path, module in self.model.named_modules():
            within = id(module) in inside
            if type(module) is nn.Linear:
                swaps += self._try(self._linear, path, module, within)
            elif within and hasattr(module, "is_concatenated") and not hasattr(module, "moe"):
                swaps += self._try(self._experts, path, module)
            elif (
                within
                and type(module).__name__.endswith("Attention")
                and hasattr(module, "layer_idx")
            ):
                attentions.append((path, module))
            elif within and _BLOCK.search(path) and not _STEERING.search(path):
                sizes = (p.shape[-2:] for p in module.parameters(recurse=False) if p.ndim > 1)
                if any(min(size) >= 16 for size in sizes) and not isinstance(module, nn.Embedding):
                    self._keep([path], f"{type(module).__name__} is no layer that Glowplug knows")
        if reason := self._why_no_pages(attentions):
            self._keep([path for path, _ in attentions] or ["attention"], reason)
        elif not any(hasattr(module, "paged") for _, module in attentions):
            swaps += [self._attention(path, module) for path, module in attentions]
        self.report.converted += [swap.path for swap in swaps]
        return swaps

    def _keep(self, paths: list[str], reason: str) -> None:
        for table in self.report.kept, self.report.unsupported:
            table |= dict.fromkeys(paths, reason)

    def _try(self, make: Callable[..., Swap | str], path: str, *arguments: Any) -> Iterator[Swap]:
        """`make` returns a reason if the module is best left alone, and raises if it has to be."""
        try:
            made = make(path, *arguments)
        except _Unsupported as error:
            self._keep([path], str(error))
        else:
            if isinstance(made, str):
                self.report.kept[path] = made
            else:
                yield made

    def _shape(self, path: str, op: str) -> Shape | None:
        """The config's blocks end with one for the head."""
        blocks, number = self.shapes.blocks, _BLOCK.search(path)
        if not blocks or (number and int(number[1]) >= len(blocks) - 1):
            return None
        shapes = (s for s in blocks[int(number[1]) if number else -1][1] if s.op == op)
        named = (s for s in shapes if op != "gemm" or f".{path}".endswith(f".{s.name}"))
        return max(named, key=lambda shape: len(shape.name), default=None)

    def _weight(self, shape: Shape | None, keep: bool, *size: int) -> QuantizedWeight:
        facts = shape.fields if shape is not None and self.as_configured else {}
        name = facts.get("format") or (None if keep else self.settings.quantize) or "bf16"
        try:
            weight = empty_weight(name, size, self.settings.dtype, _META)
        except ValueError as error:
            raise _Unsupported(str(error)) from error
        scale = (
            torch.empty((), dtype=torch.float32, device=_META) if facts.get("calibrated") else None
        )
        return replace(weight, input_scale=scale, weight_only=bool(facts.get("weight_only")))

    @property
    def _options(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "dtype": settings.dtype,
            "backend": self.backend,
            "activations": settings.activations,
        }

    def _linear(self, path: str, module: nn.Linear, within: bool) -> Swap | str:
        is_head = module is self.model.get_output_embeddings()
        shape = self._shape(path, "gemm") if within or is_head else None
        keep = shape.keep if shape else bool(_STEERING.search(path)) or not _BLOCK.search(path)
        configured = self.as_configured and shape is not None and "format" in shape.fields
        if path not in self.stored and not configured:
            if is_head:
                return "an unquantized head runs on cuBLAS as it is"
            if not within:
                return "it is outside the text decoder"
            if keep:
                return "it steers other layers, or is outside the blocks, so it stays unquantized"
        *owners, leaf = path.split(".")
        for depth in range(1, len(owners) + 1):
            kind: Any = type(self.model.get_submodule(".".join(owners[:depth])))
            if leaf in _weights_read_by(kind):
                raise _Unsupported(f"{kind.__name__} reads its weight directly")
        weight = self._weight(shape, keep, module.out_features, module.in_features)
        bias = None if module.bias is None else torch.empty_like(module.bias, device=_META)
        weights = dict(module.named_parameters())
        return Swap(path, module, Linear(weight, bias, **self._options), weights)

    def _experts(self, path: str, module: Any) -> Swap:
        if (shape := self._shape(path, "moe")) is None:
            raise _Unsupported(self._reason("experts"))
        facts, weights = shape.fields, dict(module.named_parameters())
        if gpt_oss := facts["act_fn"] == "swigluoai":
            # Older transformers ignore the config's.
            facts = facts | {"swiglu_limit": getattr(module, "limit", facts["swiglu_limit"])}
        if (module.is_transposed, module.is_concatenated) != (gpt_oss, not gpt_oss):
            raise _Unsupported("the order of its weights is not supported")
        if getattr(module, "has_post_expert_norm", False):
            raise _Unsupported("a norm after each expert is not supported")
        count, hidden, width = (
            facts[n] for n in ("num_experts", "hidden_size", "intermediate_size")
        )
        stored = (width, hidden) if gpt_oss else (hidden, width)
        if getattr(weights.get("down_proj"), "shape", None) != (count, *stored):
            raise _Unsupported("its weights are not of the shapes that the config gives")
        up, down = (
            self._weight(shape, False, count, *size) for size in ((width, hidden), (hidden, width))
        )
        layer = MoE(
            up if module.has_gate else None,
            up,
            down,
            up_bias=torch.empty(count, width, device=_META) if module.has_bias else None,
            **{name: facts[name] for name in ("top_k", "act_fn", "swiglu_limit") if name in facts},
            **self._options,
        )
        return Swap(path, module, layer, weights)

    def _reason(self, *names: str) -> str:
        known = self.shapes.unsupported
        reason = next((known[name] for name in (*names, "model") if name in known), None)
        return (reason or "the config does not describe it").partition(";")[0]

    def _why_no_pages(self, attentions: list[tuple[str, Any]]) -> str | None:
        """One cache serves the whole model, so either all of its attention is paged or none."""
        config, count = self.model.config, len(self.shapes.blocks) - 1
        indices = [module.layer_idx for _, module in attentions]
        if (
            indices != list(range(count))
            or not attentions
            or not all(self._shape(p, "attention") for p, _ in attentions)
        ):
            return self._reason("self_attn", "linear_attn")
        if config.get_text_config() is not config:
            return "a model with other media may need masks that are not causal"
        if "logits_to_keep" in inspect.signature(decoder_of(self.model).forward).parameters:
            return "its later blocks may run on only some of the positions"
        if len({t.device for _, m in attentions for t in m.parameters()}) > 1:
            return "its layers are on several devices"
        return None

    def _attention(self, path: str, module: nn.Module) -> Swap:
        shape, settings = self._shape(path, "attention"), self.settings
        assert shape is not None
        facts = dict(shape.fields)
        weights = {"sinks": module.get_parameter("sinks")} if facts.pop("sinks", False) else {}
        layer = PagedAttention(
            **facts,
            sinks=torch.empty_like(weights["sinks"], device=_META) if weights else None,
            page_size=settings.page_size,
            dtype=settings.dtype,
            kv_dtype=settings.kv_dtype,
            device=_META,
            backend=self.backend,
        )
        return Swap(path, module, layer, weights)


class _Unsupported(Exception):
    pass
