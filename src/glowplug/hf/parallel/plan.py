"""Decide how each module of a transformers model is split over ranks.

The model's `tp_plan` says which linear layers are split by outputs ("colwise") and which by inputs
("rowwise"). For a family that `glowplug.models` knows, the shapes from the config say so instead.
They agree with the plan and fill its gaps, and `glowplug warmup --tp` reads the same ones.

The layers of one module, such as an MLP, are split in one of two ways. If the module is known to
treat each head or each value of its width on its own, every rank runs it on a slice, and only the
last layer communicates. Otherwise each layer gathers its result, so that the module's own code
sees whole tensors. That is right for any module, and costs a collective for each layer.

A rowwise layer with act-order keeps its place in the plan, but is split by outputs: it gathers its
input, and then its result. See `needs_whole_input`.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from glowplug._util.module_patterns import first_match
from glowplug.checkpoints.schemes import Quantization
from glowplug.formats import get_format
from glowplug.hf import structure
from glowplug.hf.planner import find_shape
from glowplug.hf.weight_readers import find_weight_reader
from glowplug.models.describing.splitting import (
    heads_of_plain_attention,
    other_tensors,
    shard_of,
    style_of,
)
from glowplug.models.ignoring import as_dense
from glowplug.models.rank_counts import check_can_split, why_not_split
from glowplug.models.roles import HEAD
from glowplug.models.shapes import ModelShapes, Settings, Shape
from glowplug.models.sharding import Heads

# The styles of a `tp_plan` under which a module's own code runs on one rank's slice.
_SLICED_STYLES = ("colwise", "rowwise")


@dataclass
class SplitPlan:
    """How a model is split. All keys are paths of modules.

    Attributes:
        linears: The linear layers that are split. Each one's `Shape.shard` says along which size.
        gathering: Those of `linears` that take a whole input and give a whole result.
        heads: The attention modules of which a rank runs only some heads, with all their heads.
        embedding: The embedding, if it is split by vocabulary.
        whole: For modules that might have been split and are not, the reason.
    """

    linears: dict[str, Shape] = field(default_factory=dict)
    gathering: set[str] = field(default_factory=set)
    heads: dict[str, Heads] = field(default_factory=dict)
    embedding: str | None = None
    whole: dict[str, str] = field(default_factory=dict)


def plan_split(
    model: Any, shapes: ModelShapes, quantization: Quantization, settings: Settings
) -> SplitPlan:
    """Plan the split of a model that has transformers' own modules. It does not change the model.

    Raises:
        ValueError: The model cannot be split at all, or not over `settings.tp` ranks.
    """
    return _SplitPlanner(model, shapes, quantization, settings).run()


class _SplitPlanner:
    def __init__(
        self, model: Any, shapes: ModelShapes, quantization: Quantization, settings: Settings
    ) -> None:
        self._model = model
        self._shapes = shapes
        self._quantization = quantization
        self._settings = settings
        self._is_known_family = bool(shapes.blocks) and not shapes.is_described
        self._plan = SplitPlan()

    def run(self) -> SplitPlan:
        plan = self._plan
        in_decoder = set(structure.text_decoder(self._model).modules())
        layers_by_parent: dict[str, dict[str, Shape]] = defaultdict(dict)
        experts = {}
        for path, module in self._model.named_modules():
            if module not in in_decoder or structure.block_index(path) is None:
                continue
            if structure.is_plain_linear(module):
                if shape := self._linear_shape(path, module):
                    parent, _, name = path.rpartition(".")
                    layers_by_parent[parent][name] = shape
            elif structure.is_unconverted_experts(module):
                shape = find_shape(self._shapes, path, "moe")
                if shape is not None and not self._stays_dense(path, shape):
                    experts[path] = shape

        for parent, layers in layers_by_parent.items():
            self._plan_module(parent, layers)
        if not any(shape.shard == "k" for shape in plan.linears.values()):
            raise ValueError(
                f"{type(self._model).__name__} cannot be split over ranks: its tp_plan has no "
                "rowwise linear layer in the blocks of a text decoder"
            )
        self._plan_vocabulary()
        check_can_split(plan.heads | plan.linears | experts, self._settings)
        return plan

    def _style(self, path: str) -> str:
        return style_of(self._model, path)

    def _linear_shape(self, path: str, module: nn.Linear) -> Shape | None:
        """Return the shape of a linear layer in a block, or None if it stays whole."""
        if self._is_known_family:
            shape = find_shape(self._shapes, path, "gemm")
        else:
            shape = self._shape_from_style(path, module)
        if shape is None or shape.shard is None:
            return None
        if (shape.fields["n"], shape.fields["k"]) != (module.out_features, module.in_features):
            self._plan.whole[path] = "it is not of the size that the config gives"
            return None
        if not self._is_only_called(path):
            return None
        return as_dense(shape) if self._stays_dense(path, shape) else shape

    def _shape_from_style(self, path: str, module: nn.Linear) -> Shape | None:
        shard = shard_of(self._style(path))
        if shard is None:
            return None
        fields: dict[str, Any] = {"n": module.out_features, "k": module.in_features}
        (scheme,) = self._quantization.schemes([path])
        if get_format(scheme.format).quantized:
            fields |= {"format": scheme.format, **scheme.group_fields}
        return Shape(path.rpartition(".")[2], "gemm", fields, shard=shard)

    def _is_only_called(self, path: str) -> bool:
        """Code that reads a module's weight would take one rank's share for all of it."""
        reader = find_weight_reader(self._model, path)
        if reader is not None:
            self._plan.whole[path] = f"{type(reader).__name__} reads its weight directly"
        return reader is None

    def _stays_dense(self, path: str, shape: Shape) -> bool:
        """Whether a module stays transformers' own on any number of ranks."""
        if first_match(path, self._settings.ignore) is not None:
            return True
        return why_not_split(shape, replace(self._settings, tp=1)) is not None

    def _plan_module(self, path: str, layers: dict[str, Shape]) -> None:
        """Plan a module whose children `layers`, given by name, are split."""
        module = self._model.get_submodule(path)
        is_sliced = self._may_run_on_slice(path, module, layers)
        if is_sliced and structure.is_attention(module):
            heads = self._find_heads(path, module, layers)
            is_sliced = heads is not None
            if heads is not None:
                self._plan.heads[path] = heads
                for name in layers.keys() & {"k_proj", "v_proj"}:
                    layers[name] = replace(layers[name], kv_heads=heads.num_kv_heads)
        elif is_sliced:
            is_sliced = _is_plain_mlp(module, layers)

        for name, shape in layers.items():
            self._plan.linears[f"{path}.{name}"] = shape
            if not is_sliced:
                self._plan.gathering.add(f"{path}.{name}")

    def _may_run_on_slice(self, path: str, module: nn.Module, layers: Mapping[str, Shape]) -> bool:
        """Whether some layers that are split by outputs feed one that is split by inputs."""
        shards = [shape.shard for shape in layers.values()]
        if shards.count("k") != 1 or "n" not in shards:
            return False
        if any(f"{path}.{name}" in self._plan.whole for name, _ in module.named_children()):
            return False
        return self._is_known_family or all(
            self._style(f"{path}.{name}") in _SLICED_STYLES for name in layers
        )

    def _find_heads(self, path: str, module: Any, layers: Mapping[str, Shape]) -> Heads | None:
        """Return an attention module's heads, or None if it is not known to keep them apart."""
        if "o_proj" not in layers:
            return None
        if not self._is_known_family:
            return heads_of_plain_attention(module, layers)
        shape = find_shape(self._shapes, path, "attention")
        if shape is not None:
            return Heads(shape.fields["num_heads"], shape.fields["num_kv_heads"])
        num_heads = module.config.num_attention_heads
        # Latent attention has keys and values for each head.
        if "kv_b_proj" in layers:
            return Heads(num_heads, num_heads)
        return Heads(num_heads, module.config.num_key_value_heads or num_heads)

    def _plan_vocabulary(self) -> None:
        """Split the head and the embedding. If they share a weight, it is both or neither."""
        model, plan = self._model, self._plan
        paths = {module: path for path, module in model.named_modules()}
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        split = []
        for module, is_known_kind in (
            (head, type(head) is nn.Linear),
            (embedding, _is_plain_embedding(embedding)),
        ):
            if module not in paths:
                continue
            if not is_known_kind:
                plan.whole[paths[module]] = f"{type(module).__name__} is no layer that can be split"
            elif self._is_only_called(paths[module]):
                split.append(module)

        for module in split:
            path = paths[module]
            holders = [each for each in paths if each._parameters.get("weight") is module.weight]
            other = next((each for each in holders if each not in split), None)
            if other is not None:
                plan.whole[path] = f"it shares its weight with {paths[other]}, which is whole"
            elif module is embedding:
                plan.embedding = path
            elif (shape := self._head_shape(path, head)).shard is None:
                plan.whole[path] = "the config ties it to the embedding, which is whole"
            else:
                plan.linears[path] = shape
                plan.gathering.add(path)

    def _head_shape(self, path: str, head: nn.Linear) -> Shape:
        sizes = {"n": head.out_features, "k": head.in_features}
        shape = find_shape(self._shapes, path, "gemm") or Shape(HEAD, "gemm", {}, "n", keep=True)
        shape = replace(shape, fields=shape.fields | sizes)
        return as_dense(shape) if self._stays_dense(path, shape) else shape


def _is_plain_embedding(module: nn.Module | None) -> bool:
    """Whether a module looks up rows, and at most multiplies them by a number, as Gemma's does."""
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return False
    return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")


def _is_plain_mlp(module: nn.Module, layers: Mapping[str, Shape]) -> bool:
    """Whether the module has only `layers`, and treats each value of its width on its own."""
    widths = set()
    for shape in layers.values():
        widths |= {part.n for part in shape.parts} or {shape.fields[str(shape.shard)]}
    # Gemma 3n keeps only the largest values of the whole width.
    is_sparse = bool(getattr(module, "activation_sparsity", 0))
    return len(widths) == 1 and not other_tensors(module, layers) and not is_sparse
