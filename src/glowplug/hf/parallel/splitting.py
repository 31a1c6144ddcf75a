"""Cut a transformers model on the meta device down to one rank's share."""

import copy
from typing import Any

from torch import Tensor, nn

from glowplug._util.integers import ceil_div
from glowplug._util.messages import give_warning
from glowplug.conversion.report import describe_by_reason, first_level_outside_libraries
from glowplug.errors import UnsupportedWarning
from glowplug.hf import structure
from glowplug.hf.parallel.modules import (
    GatherInput,
    GatherOutput,
    SliceInput,
    SliceOutput,
    SummedLinear,
    split_embedding_class,
)
from glowplug.hf.parallel.plan import SplitPlan
from glowplug.hf.parallel.refusals import forbid_resizing
from glowplug.hf.report import ConversionReport
from glowplug.layers import Linear
from glowplug.models.shapes import Shape
from glowplug.models.sharding import Heads, needs_whole_input, split_heads, split_rows
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.shards import RowSplit

_HEAD_COUNT_ATTRIBUTES = ("num_heads", "num_attention_heads")


def split_modules(model: nn.Module, plan: SplitPlan, exchange: Exchange) -> None:
    """Shrink transformers' modules. The layers that replace them take their sizes and hooks."""
    for path, shape in plan.linears.items():
        module: Any = model.get_submodule(path)
        is_gathering = path in plan.gathering
        if shape.shard == "n":
            _split_outputs(module, shape, exchange, is_gathering=is_gathering)
        elif needs_whole_input(shape):
            _split_outputs(module, shape, exchange, is_gathering=True)
            if not is_gathering:
                _gather_input(module, exchange)
            module.gather_over = exchange
        else:
            _split_inputs(module, exchange, is_gathering=is_gathering)
    for path, heads in plan.heads.items():
        _split_attention(model.get_submodule(path), heads, exchange)
    if plan.embedding is not None:
        _split_embedding(model.get_submodule(plan.embedding), exchange)
    # `generate` finds it here. `exchange_of` would search all modules of a model that is whole.
    vars(model)["glowplug_exchange"] = exchange


def finish_split(model: Any, plan: SplitPlan, report: ConversionReport) -> None:
    """Once layers are swapped, make those that stay dense add up, and report what stays whole."""
    for path in plan.linears:
        module = model.get_submodule(path)
        if "sum_over" in vars(module) and not isinstance(module, Linear):
            module.__class__ = SummedLinear

    forbid_resizing(model)

    in_decoder = set(structure.text_decoder(model).modules())
    whole_experts = {}
    for path, module in model.named_modules():
        is_planned = path in plan.linears or path == plan.embedding
        if structure.is_unconverted_experts(module):
            reason = report.kept.get(path, "they are outside the text decoder")
            whole_experts[path] = f"only experts on Glowplug are split: {reason}"
        elif isinstance(module, nn.Linear | nn.Embedding) and not is_planned:
            if path in plan.whole:
                report.whole[path] = plan.whole[path]
            elif module in in_decoder:
                report.whole[path] = "the model's tp_plan does not split it"
            else:
                report.whole[path] = "it is outside the text decoder"
    report.whole |= whole_experts
    level = first_level_outside_libraries()
    for line in describe_by_reason(whole_experts):
        give_warning(f"every rank holds all of {line}", UnsupportedWarning, stacklevel=level)


def _resize(parameter: Tensor, dim: int, size: int) -> None:
    """Keep the object, since it may be tied to another module."""
    shape = list(parameter.shape)
    shape[dim] = size
    parameter.data = parameter.new_empty(shape)


def _own_columns(width: int, pieces: int, exchange: Exchange) -> slice:
    own_width = width // pieces
    start = exchange.rank // (exchange.size // pieces) * own_width
    return slice(start, start + own_width)


def _split_outputs(module: Any, shape: Shape, exchange: Exchange, *, is_gathering: bool) -> None:
    split = module.glowplug_row_split = split_rows(shape, exchange.size)
    module.out_features = sum(split.own_parts)
    for parameter in module.parameters():
        _resize(parameter, 0, module.out_features)
    if is_gathering:
        module.register_forward_hook(GatherOutput(exchange, split))


def _gather_input(module: Any, exchange: Exchange) -> None:
    width, ranks = module.in_features, exchange.size
    split = RowSplit((width,), (width // ranks,), (ranks,))
    module.register_forward_pre_hook(GatherInput(exchange, split))


def _split_inputs(module: Any, exchange: Exchange, *, is_gathering: bool) -> None:
    if is_gathering:
        columns = _own_columns(module.in_features, exchange.size, exchange)
        module.register_forward_pre_hook(SliceInput(columns))
    module.in_features //= exchange.size
    _resize(module.weight, 1, module.in_features)
    module.sum_over = exchange


def _split_embedding(module: Any, exchange: Exchange) -> None:
    num_own = ceil_div(module.num_embeddings, exchange.size)
    module.glowplug_row_split = RowSplit((module.num_embeddings,), (num_own,), (exchange.size,))
    _resize(module.weight, 0, num_own)
    # It matters only for gradients and initial values, and would name a row of another rank.
    module.padding_idx = None
    module.sum_over = exchange
    module.__class__ = split_embedding_class(module.__class__)


def _split_attention(module: Any, heads: Heads, exchange: Exchange) -> None:
    own = module.glowplug_heads = split_heads(heads, exchange.size)
    counts = dict.fromkeys(_HEAD_COUNT_ATTRIBUTES, own.num_heads) | {
        "num_key_value_heads": own.num_kv_heads,
        "num_key_value_groups": own.num_heads // own.num_kv_heads,
    }
    for name in counts.keys() & vars(module).keys():
        setattr(module, name, counts[name])
    if hasattr(module, "qkv_proj"):
        # Phi-3 asks its config where the queries end. The model's config keeps the whole count.
        module.config = copy.copy(module.config)
        module.config.num_attention_heads = own.num_heads

    if module._parameters.get("sinks") is not None:
        _resize(module.sinks, 0, own.num_heads)
    for name, num_own in (("q", own.num_heads), ("k", own.num_kv_heads)):
        norm, projection = getattr(module, f"{name}_norm", None), f"{name}_proj"
        if getattr(norm, "weight", None) is not None and hasattr(module, projection):
            _split_norm(norm, getattr(module, projection).glowplug_row_split, num_own, exchange)


def _split_norm(norm: Any, split: RowSplit, num_own_heads: int, exchange: Exchange) -> None:
    """Fit the norm of the queries or keys to this rank's heads. Most are the same for any head."""
    (width,), (pieces,) = split.whole_parts, split.pieces
    if norm.weight.ndim == 2:
        # Cohere has a weight for each head.
        _resize(norm.weight, 0, num_own_heads)
    elif len(norm.weight) == width and pieces > 1:
        # OLMo normalizes all heads as one vector.
        norm.register_forward_pre_hook(GatherInput(exchange, split))
        norm.register_forward_hook(SliceOutput(_own_columns(width, pieces, exchange)))
