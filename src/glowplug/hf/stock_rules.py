"""Apply what a transformers model declares about its weights: dtypes, ties and optional tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.integers import ceil_div
from glowplug.checkpoints.sources import SOURCE_FLOATS, Source
from glowplug.layers import Linear
from glowplug.layers.base import Layer
from glowplug.parallel.shards import Shard

# A bias that only chooses among experts. Its entries differ by less than bfloat16 can tell, and
# not every model lists it among the tensors to keep in float32.
_ROUTING_BIAS = r"\.(e_score_correction|expert)_bias$"
# A multiple of every format's block of rows.
_ROWS_COMPARED = 1024
# Relative to the values. FP4 errs by about 0.1, and unrelated tables differ by more than 1.
_MAX_QUANTIZATION_ERROR = 0.25


def keep_in_float32(model: Any, dtype: torch.dtype, *, fuses_norms: bool) -> set[str]:
    """Widen the meta tensors that must not be rounded to `dtype`. Return their modules' paths.

    With `fuses_norms`, norms are left out. Fused kernels compute them in float32 anyway, and take
    their weights only in `dtype`.
    """
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    is_kept = re.compile("|".join([*patterns, _ROUTING_BIAS])).search
    paths = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if fuses_norms and name.endswith("norm.weight"):
            continue
        if is_kept(name) and tensor.dtype in SOURCE_FLOATS and dtype != torch.float32:
            tensor.data = tensor.data.float()
            paths.add(name.rpartition(".")[0])
    return paths


def find_broken_ties(
    model: Any,
    source: Source | None,
    stored_names: Mapping[str, str],
    present: set[str],
    shard: Shard,
) -> list[str]:
    """Return the tensors that the model declares tied, and that the checkpoint has differ.

    Args:
        model: The model, without weights.
        source: The checkpoint, if there is one.
        stored_names: For each of the model's dense tensors that `source` has, its name there.
        present: The model's names for all that `source` has, dense or quantized.
        shard: Which share of the values to compare. Other ranks compare the others.
    """
    broken = []
    for name, origin in model.all_tied_weights_keys.items():
        if source is not None and name in stored_names and origin in stored_names:
            first, second = source.read([stored_names[name], stored_names[origin]]).values()
            if not _have_equal_share(first, second, shard):
                broken.append(name)
        elif name in present and origin in present:
            # One of them is quantized, and so has values of its own.
            broken.append(name)
    return broken


def _have_equal_share(first: Tensor, second: Tensor, shard: Shard) -> bool:
    if first.shape != second.shape:
        return False
    size = ceil_div(first.numel(), shard.count)
    own = slice(shard.index * size, (shard.index + 1) * size)
    return torch.equal(first.flatten()[own], second.flatten()[own].to(first.dtype))


def tie_weights(model: Any, broken_ties: Iterable[str]) -> None:
    """Tie the meta tensors that the model declares tied, other than `broken_ties`."""
    for name in broken_ties:
        model.all_tied_weights_keys.pop(name, None)
    model.tie_weights(recompute_mapping=False)


def tie_quantized_layers(model: Any, declared_ties: Mapping[str, str]) -> None:
    """Have a head that was stored quantized follow its embedding, if a reload has no head.

    The tie is one-way, since a trainer that has loaded the same checkpoint keeps the two apart.
    A config may declare a tie that the checkpoint does not have, so the values must agree too.

    Args:
        model: The model, with its weights.
        declared_ties: For each name of a tied weight, the name of its origin.
    """
    ties = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, origin in declared_ties.items():
        path = name.removesuffix(".weight")
        layer, table = modules.get(path), parameters.get(origin)
        if not isinstance(layer, Linear) or table is None:
            continue
        if path not in vars(model).get("glowplug_ties", {}) and _is_quantized_from(layer, table):
            ties[path] = origin
    if ties:
        model.glowplug_one_way_ties = ties


def _is_quantized_from(layer: Linear, table: Tensor) -> bool:
    """Compare the first rows. A table that the layer was not made from is far from them."""
    if table.is_meta or layer.weight_shapes["weight"] != table.shape:
        return False
    rows = slice(0, min(len(table), _ROWS_COMPARED))
    expected = table.detach()[rows].float()
    found = layer.unpack()["weight"].rows(rows).dequantize().float()
    return bool((found - expected).norm() <= _MAX_QUANTIZATION_ERROR * expected.norm())


def compute_optional_tensors(model: Any, present: set[str], device: torch.device) -> None:
    """Have the model compute the absent tensors that it says a checkpoint need not have.

    Each becomes a buffer that no state dict holds. One that the model would fill with random
    values stays on the meta device, so that loading reports it as missing.
    """
    patterns = model._keys_to_ignore_on_load_missing or ()
    names_by_id = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names_by_id[id(tensor)].append(name)
    for names in names_by_id.values():
        is_optional = all(any(re.search(pattern, name) for pattern in patterns) for name in names)
        if not is_optional or not present.isdisjoint(names):
            continue
        values = _initial_values(model, names[0])
        if values is None:
            continue
        for name in names:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            delattr(module, leaf)
            module.register_buffer(leaf, values.to(device), persistent=False)


@contextmanager
def making_new_heads(model: Any, present: set[str], device: torch.device) -> Iterator[list[str]]:
    """Hide the task heads that the checkpoint cannot have during the block, then initialize them.

    Yields the names of their tensors.
    """
    heads = _find_new_heads(model, present)
    model._modules.update(dict.fromkeys(heads))
    try:
        yield [name for path, head in heads.items() for name in head.state_dict(prefix=f"{path}.")]
    finally:
        model._modules.update(heads)
    for head in heads.values():
        head._apply(
            lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor
        )
        for module in head.modules():
            model._init_weights(module)


def _find_new_heads(model: Any, present: set[str]) -> dict[str, nn.Module]:
    """Return what a class such as a classifier adds to the checkpoint of another class.

    Any other weight that is missing means a damaged checkpoint, and is an error.
    """
    is_saved_class = type(model).__name__ in (model.config.architectures or ())
    predicts_tokens = model.can_generate() or model.get_output_embeddings() is not None
    if is_saved_class or predicts_tokens or model.base_model is model:
        return {}
    heads = {}
    for path, child in model.named_children():
        names = child.state_dict(prefix=f"{path}.")
        has_layers = any(isinstance(module, Layer) for module in child.modules())
        if names and present.isdisjoint(names) and not has_layers and child is not model.base_model:
            heads[path] = child
    return heads


def _initial_values(model: Any, name: str) -> Tensor | None:
    """Return what the model initializes one of its meta tensors to, unless that is random."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    original = getattr(module, leaf)
    blank = torch.zeros_like(original, device="cpu")
    is_parameter = isinstance(original, nn.Parameter)
    setattr(module, leaf, nn.Parameter(blank, requires_grad=False) if is_parameter else blank)
    # A tensor may be initialized by its own module, or by one around it.
    parts = path.split(".") if path else []
    for depth in range(len(parts) + 1):
        model.get_submodule(".".join(parts[:depth]))._is_hf_initialized = False
    for tensor in chain(model.parameters(), model.buffers()):
        if not tensor.is_meta and tensor is not getattr(module, leaf):
            tensor._is_hf_initialized = True

    with torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        model.initialize_weights()
        is_random = not torch.equal(state, torch.get_rng_state())
    values: Tensor = getattr(module, leaf).detach()
    setattr(module, leaf, original)
    return None if is_random else values
