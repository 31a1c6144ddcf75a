"""Build the Glowplug layer that replaces one module of a transformers model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from glowplug.conversion.places import hand_over
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.quantizer import empty_weight
from glowplug.hf.structure import is_llama4_experts
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.layers.stateful import StatefulLayer
from glowplug.layers.storage import StackLayout
from glowplug.models.describing.experts import has_norm_after_experts, read_experts
from glowplug.models.describing.tracing import NotShown
from glowplug.models.shapes import Settings, Shape
from glowplug.models.sharding import cuts_blocks
from glowplug.models.specs import block_layers
from glowplug.ops import MoeSpec
from glowplug.parallel.exchange import Exchange
from glowplug.selection import BackendChoice

_META = torch.device("meta")
_EXPERT_SIZES = ("num_experts", "hidden_size", "intermediate_size")
_ACTIVATION = ("act_fn", "swiglu_limit")


class UnsupportedModule(Exception):
    """No Glowplug layer can replace a module. The message says why."""


@dataclass(frozen=True)
class Swap:
    """A replacement that has been planned, and changes nothing until it is applied.

    Attributes:
        path: The path of `module` in the model.
        module: transformers' module.
        layer: The layer that takes over. It starts on the meta device, without weights.
        weights: The parameters of `module` that `layer` is to hold instead, by name.
    """

    path: str
    module: nn.Module
    layer: StatefulLayer
    weights: Mapping[str, Tensor]

    def apply(self, model: nn.Module) -> None:
        if isinstance(self.layer, Linear):
            model.set_submodule(self.path, self.layer)
            return
        # Attention and experts modules stay, and call the layer through transformers' interfaces.
        for name in self.weights:
            self.module.register_parameter(name, None)
        child_name = "moe" if isinstance(self.layer, MoE) else "paged"
        self.module.add_module(child_name, self.layer)


class Llama4Swap(Swap):
    """The block around the experts calls the layer."""

    def apply(self, model: nn.Module) -> None:
        from glowplug.hf.llama4 import RoutedLlama4Moe

        super().apply(model)
        model.get_submodule(self.path.rpartition(".")[0]).__class__ = RoutedLlama4Moe


@dataclass(frozen=True)
class SwapBuilder:
    """Makes a `Swap` from a module and the `Shape` that the model's config gives for it.

    Attributes:
        formats_from_config: No weights will be loaded, so layers take the formats that the config
            names. Otherwise a checkpoint's formats arrive with its weights.
        exchange: The ranks, if the model is split. Its linear and attention modules have then been
            cut down to this rank's share already. Its experts have not.
    """

    settings: Settings
    backend: BackendChoice
    formats_from_config: bool = False
    exchange: Exchange | None = None

    def linear(
        self, path: str, module: nn.Linear, shape: Shape | None, *, format_name: str | None
    ) -> Swap:
        """`format_name` is the format that a dense weight is quantized to, if any."""
        size = (module.out_features, module.in_features)
        weight = self._empty_weight(size, shape, format_name)
        row_split = vars(module).get("glowplug_row_split")
        if row_split is not None and cuts_blocks(row_split, get_format(weight.format)):
            weight = weight.with_row_scales()
        bias = None if module.bias is None else torch.empty_like(module.bias, device=_META)
        layer = Linear(
            weight,
            bias,
            dtype=self.settings.dtype,
            backend=self.backend,
            activations=self.settings.activations,
            batch_invariant=self.settings.batch_invariant,
        )
        if self.exchange is not None:
            hand_over(module, layer)
            layer.sum_over = vars(module).get("sum_over")
        return Swap(path, module, layer, dict(module.named_parameters()))

    def experts(self, path: str, module: Any, shape: Shape) -> Swap:
        # The module's own activation counts. Older transformers ignore gpt-oss's `swiglu_limit`.
        try:
            fields = read_experts(module)
        except NotShown as reason:
            raise UnsupportedModule(str(reason)) from reason
        if any(fields[size] != shape.fields[size] for size in _EXPERT_SIZES):
            raise UnsupportedModule("its weights are not of the shapes that the config gives")
        options: dict[str, Any] = {name: fields[name] for name in _ACTIVATION if name in fields}
        options["top_k"] = 1 if has_norm_after_experts(module) else shape.fields["top_k"]

        num_experts = fields["num_experts"]
        hidden_size = fields["hidden_size"]
        intermediate_size = fields["intermediate_size"]
        if self.exchange is not None:
            own = self._own_experts(shape)
            num_experts, intermediate_size = own.num_experts, own.intermediate_size
            if own.global_experts is not None:
                first = self.exchange.rank * num_experts
                options["expert_map"] = [
                    expert - first if first <= expert < first + num_experts else -1
                    for expert in range(own.global_experts)
                ]
        format_name = self.settings.quantize
        up = self._empty_weight((num_experts, intermediate_size, hidden_size), shape, format_name)
        down = self._empty_weight((num_experts, hidden_size, intermediate_size), shape, format_name)
        gate = up if fields["gated"] else None
        up_bias = None
        if fields["bias"]:
            up_bias = torch.empty(num_experts, intermediate_size, device=_META)
        layer = MoE(
            gate,
            up,
            down,
            up_bias=up_bias,
            dtype=self.settings.dtype,
            backend=self.backend,
            activations=self.settings.activations,
            batch_invariant=self.settings.batch_invariant,
            **options,
        )
        layer.sum_over = self.exchange
        layer.stack_layout = StackLayout.of(module)
        swap_type = Llama4Swap if is_llama4_experts(module) else Swap
        return swap_type(path, module, layer, dict(module.named_parameters(recurse=False)))

    def _own_experts(self, shape: Shape) -> MoeSpec:
        """Return this rank's share of the experts, as warming from the config finds it."""
        layers, left_out = block_layers([shape], self.settings)
        if left_out:
            raise UnsupportedModule(left_out[shape.name])
        ((_, spec),) = layers
        assert isinstance(spec, MoeSpec)
        return spec

    def attention(self, path: str, module: nn.Module, shape: Shape) -> Swap:
        fields = dict(shape.fields)
        if "glowplug_heads" in vars(module):
            fields |= vars(module)["glowplug_heads"]._asdict()
        weights = {}
        sinks = None
        if fields.pop("sinks", False):
            weights["sinks"] = module.get_parameter("sinks")
            sinks = torch.empty_like(weights["sinks"], device=_META)
        layer = PagedAttention(
            **fields,
            sinks=sinks,
            page_size=self.settings.page_size,
            dtype=self.settings.dtype,
            kv_dtype=self.settings.kv_dtype,
            device=_META,
            backend=self.backend,
            batch_invariant=self.settings.batch_invariant,
        )
        return Swap(path, module, layer, weights)

    def _empty_weight(
        self, size: tuple[int, ...], shape: Shape | None, format_name: str | None
    ) -> QuantizedWeight:
        """Return a weight on the meta device, in the format that its layer starts with."""
        configured: Mapping[str, Any] = {}
        if self.formats_from_config and shape is not None:
            configured = shape.fields

        if configured.get("format"):
            format_name = configured["format"]
        elif format_name is None:
            format_name = "bf16"
        group_fields = ("group_size", "zero_points", "act_order")
        groups = {name: configured[name] for name in group_fields if name in configured}
        try:
            weight = empty_weight(format_name, size, self.settings.dtype, _META, **groups)
        except ValueError as error:
            raise UnsupportedModule(str(error)) from error

        input_scale = None
        if configured.get("calibrated"):
            input_scale = torch.empty((), dtype=torch.float32, device=_META)
        weight_only = bool(configured.get("weight_only"))
        method = self.settings.method
        return replace(weight, input_scale=input_scale, weight_only=weight_only, method=method)
