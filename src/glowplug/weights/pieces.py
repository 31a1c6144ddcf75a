"""Cut a checkpoint's modules into the pieces that one rank's `Linear` or `MoE` holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from glowplug.backends.base import Layout
from glowplug.layers import Linear, MoE
from glowplug.layers.weighted import WeightedLayer
from glowplug.weights.names import STATE, Slot
from glowplug.weights.shards import Shard
from glowplug.weights.stored import Content, Stored, read_experts

_ALL = slice(None)


@dataclass(frozen=True)
class Piece:
    """What the module `name` gives for some `rows` of the weight `role`, and some `experts`."""

    name: str
    role: str
    rows: slice
    experts: int | slice | None
    content: Content

    @property
    def at(self) -> tuple[int | slice, ...]:
        return () if self.experts is None else (self.experts,)


def _fit(
    name: str, content: Content, shape: Sequence[int], shard: Shard, biased: bool = True
) -> Content:
    """Take this rank's shard, which has `shape`."""
    weight, bias, splits_inputs = content.weight, content.bias, False
    if weight is not None and (cut := shard.cut(name, weight.shape, shape)):
        splits_inputs = cut[0] == -1
        if cut[0] == -3:
            raise ValueError(f"{name} has {weight.shape[0]} experts, and the layer {shape[0]}")
        try:
            weight = weight.columns(cut[1]) if splits_inputs else weight.rows(cut[1])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    if bias is not None:
        if shard.count > 1 and "values" not in content.fields and bias.shape[-1:] == shape[-2:-1]:
            raise ValueError(f"{name}: across ranks, a bias must come with its weight")
        bias = shard.take(f"the bias of {name}", bias, shape[:-1])
        # The ranks' outputs are summed, so only the first may add the bias.
        if splits_inputs and shard.index:
            bias = torch.zeros_like(bias) if biased else None
    return Content(weight, content.fields, bias)


def state_pieces(layer: WeightedLayer, stored: Stored) -> Iterator[Piece]:
    try:
        expected = layer._expected_state()
        if odd := sorted(stored.tensors.keys() ^ {*expected, "glowplug_version"}):
            raise ValueError(f"{odd[0]} is in only one of the state dict and the layer")
        layer._check_state(stored.tensors, expected, assign=True)
        weights = layer._unpack(Layout(), stored.tensors)
        for weight in weights.values():
            weight.check_scales()
        given = stored.tensors.get("expert_map")
        if isinstance(layer, MoE) and given is not None and given.tolist() != expert_ids(layer):
            raise ValueError("its expert_map is not the layer's")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{stored.prefix or 'the ' + STATE}: {error}") from error
    for role, weight in weights.items():
        bias = stored.tensors.get(layer._bias_name(role))
        experts = _ALL if len(weight.shape) == 3 else None
        content = Content(weight, frozenset(weight.tensors()), bias)
        yield Piece(stored.prefix, role, slice(0, weight.shape[-2]), experts, content)


def _part_sizes(
    layer: Linear, parts: Sequence[str], given: Mapping[Slot, Stored], shard: Shard
) -> Sequence[int] | None:
    """Return the rows of each part: as `cat` joined them, or as far as the source tells."""
    n = layer.out_features
    if len(layer.parts) == len(parts):
        return layer.parts
    rows = [given[Slot(part)].rows if Slot(part) in given else None for part in parts]
    known = [size for size in rows if size]
    if len(known) == len(parts) and sum(known) == n:
        return known
    if len(parts) == 2 and n % 2 == 0:
        return n // 2, n // 2
    if not len(parts) == len(known) == 3:
        return None
    # Keys and values are alike.
    queries = known[0] // shard.count
    keys = (n - queries) // 2
    return (queries, keys, keys) if min(queries, keys) > 0 and queries + 2 * keys == n else None


def linear_pieces(
    layer: Linear, parts: Sequence[str], given: Mapping[Slot, Stored], shard: Shard
) -> Iterator[Piece]:
    n, k = layer.out_features, layer.in_features
    sizes = _part_sizes(layer, parts, given, shard) if parts else None
    ends = list(accumulate(sizes or (), initial=0))
    ranges = dict(zip(parts, map(slice, ends, ends[1:]), strict=False))
    for slot, stored in given.items():
        name = stored.prefix or "weight"
        if slot.part and not sizes:
            raise ValueError(
                f"{name}: cannot tell which of the fused layer's {n} rows it holds; give all "
                "parts once, in shapes that fit, or make the layer with QuantizedWeight.cat"
            )
        rows = ranges[slot.part] if slot.part else slice(0, n)
        shape = rows.stop - rows.start, k
        content = stored.read(layer.spec, shape)
        if slot.part or not parts or shard.count == 1 or stored.rows in (n, None):
            yield Piece(
                name,
                "weight",
                rows,
                None,
                _fit(name, content, shape, shard, "bias" in layer._buffers),
            )
            continue
        # Each part of a fused matrix is sharded apart.
        if not sizes or stored.rows != n * shard.count:
            raise ValueError(f"{name}: give {', '.join(parts)} apart, so that each can be sharded")
        for rows in ranges.values():
            start = rows.start * shard.count + shard.index * (size := rows.stop - rows.start)
            part = content.rows(slice(start, start + size))
            yield Piece(name, "weight", rows, None, _fit(name, part, (size, k), shard))


def moe_pieces(layer: MoE, given: Mapping[Slot, Stored], shard: Shard) -> Iterator[Piece]:
    spec, local_ids = layer.spec, expert_ids(layer)
    given, own = (
        dict(given),
        sorted(range(len(local_ids)), key=local_ids.__getitem__)[-spec.num_experts :],
    )
    for role, shape in layer._shapes.items():
        slots = [Slot(role, expert) for expert in own]
        complete = [local_ids[e] for e in own] == list(range(shape[0])) and given.keys() >= set(
            slots
        )
        if complete and (content := read_experts([given[slot] for slot in slots], spec, shape)):
            yield Piece(given[slots[0]].prefix, role, slice(0, shape[1]), _ALL, content)
            for slot in slots:
                del given[slot]
    # gpt-oss keeps gate and up in alternate rows, and its unquantized matrices transposed.
    gpt_oss = spec.act_fn == "swigluoai"
    for slot, stored in given.items():
        name, roles = stored.prefix, slot.part.split("_")
        if roles[0] not in layer._shapes:
            raise ValueError(f"{name}: the layer has no gate")
        _, n, k = layer._shapes[roles[0]]
        lead = (len(local_ids),) if slot.expert is None else ()
        if slot.expert is not None and slot.expert >= len(local_ids):
            raise ValueError(f"{name}: the layer has only {len(local_ids)} experts")
        if slot.expert is not None and local_ids[slot.expert] < 0:
            continue
        content = stored.read(spec, (*lead, n * len(roles), k), transposed=gpt_oss)
        halves = [content]
        if len(roles) == 2:
            # Checked whole, so that an error gives the shape that the source should have.
            _fit(name, content, (*content.lead[: len(lead)], 2 * n, k), shard)
            middle = content.height // 2
            cuts = (
                (slice(0, None, 2), slice(1, None, 2))
                if gpt_oss
                else (slice(middle), slice(middle, None))
            )
            halves = [content.rows(cut) for cut in cuts]
        for role, half in zip(roles, halves, strict=True):
            piece = Piece(name, role, slice(0, n), None, half)
            if slot.expert is not None:
                fitted = _fit(name, half, (n, k), shard)
                yield replace(piece, experts=local_ids[slot.expert], content=fitted)
            elif spec.global_experts and half.lead == lead:
                for expert, local in enumerate(local_ids):
                    if local >= 0:
                        fitted = _fit(name, half.expert(expert), (n, k), shard)
                        yield replace(piece, experts=local, content=fitted)
            elif spec.global_experts and shard.count > 1:
                raise ValueError(f"{name} must hold all {len(local_ids)} experts")
            else:
                fitted = _fit(name, half, (spec.num_experts, n, k), shard)
                yield replace(piece, experts=_ALL, content=fitted)


def expert_ids(layer: MoE) -> Sequence[int]:
    """For each expert of a checkpoint, return the layer's that it is, or -1."""
    expert_map: Tensor | None = layer._buffers.get("expert_map")
    if expert_map is None:
        return range(layer.spec.num_experts)
    if (ids := layer._given_map if expert_map.is_meta else expert_map.tolist()) is None:
        raise ValueError("the layer's expert_map is on the meta device, so it has no values")
    return ids
