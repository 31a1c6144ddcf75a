"""The memory that one rank of a model needs, and the bytes that its decode step reads.

All is worked out from specs. Weights count as checkpoints hold them, with their scales. A back
end's padding is left out, and so are the biases of linear layers, which no spec shows.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.units import LoadBinaries
from glowplug.decoder.planning import select_block
from glowplug.errors import NoBackendError
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.quantizer import empty_weight
from glowplug.jit.runtime import Runtime
from glowplug.models.roles import HEAD
from glowplug.models.specs import ModelSpecs
from glowplug.ops import OPS, AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.ops.limits import Limits
from glowplug.ops.spec import WeightedSpec
from glowplug.selection import BackendChoice, select_on

# The shape and the dtype of a tensor.
TensorType = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class StepBytes:
    """What one decode step of one sequence has to read. Activations are left out.

    Attributes:
        weights: The norms, and all layers but the head. Of experts, only a token's `top_k` count,
            or with expert parallelism this rank's average share of those.
        kv_cache: The keys and values of the context, or of a layer's window if that is shorter.
    """

    weights: int
    head: int
    kv_cache: int

    @property
    def total(self) -> int:
        return self.weights + self.head + self.kv_cache


@dataclass(frozen=True)
class Memory:
    """What one rank has to hold, in bytes.

    Attributes:
        weights: The norms, and all layers but the head.
        embedding: It has the head's shape. 0 if the head, counted there, shares its weight.
        scratch: A bound on the temporary memory of one call within the limits.
        kv_per_token: The keys and values of one token, in all blocks.
        kv_per_sequence: The pages of one sequence of `max_seq_len` tokens.
        kv_at_limits: The pages of `max_seqs` such sequences.
    """

    weights: int
    head: int
    embedding: int
    scratch: int
    kv_per_token: int
    kv_per_sequence: int
    kv_at_limits: int

    @property
    def without_kv(self) -> int:
        return self.weights + self.head + self.embedding + self.scratch


def step_bytes(model: ModelSpecs, context: int) -> StepBytes:
    """Count the bytes of a step whose sequence has `context` tokens, the new one included."""
    weights, head, kv_cache = model.norm_bytes, 0, 0
    for spec, count, is_head in _layers(model):
        size = count * _weight_bytes(spec)
        if is_head:
            head += size
        elif isinstance(spec, MoeSpec):
            weights += min(size, size * spec.top_k // (spec.global_experts or spec.num_experts))
        else:
            weights += size
        if isinstance(spec, AttentionSpec):
            kv_cache += count * _kv_bytes(spec) * min(context, spec.window or context)
    return StepBytes(weights, head, kv_cache)


def memory_needed(
    model: ModelSpecs, limits: Limits, runtime: Runtime, backend: BackendChoice
) -> Memory:
    """Count the memory for calls within `limits`. Only the scratch depends on the back ends."""
    weights, head, embedding = model.norm_bytes, 0, 0
    kv_per_token, kv_per_sequence = 0, 0
    for spec, count, is_head in _layers(model):
        if is_head and isinstance(spec, GemmSpec):
            head += count * _weight_bytes(spec)
            # A head that is quantized has a weight of its own, even if the checkpoint ties it.
            if not model.tied_head or get_format(spec.format).quantized:
                embedding += spec.n * spec.k * spec.dtype.itemsize
        else:
            weights += count * _weight_bytes(spec)
        if isinstance(spec, AttentionSpec):
            per_token = count * _kv_bytes(spec)
            kv_per_token += per_token
            kv_per_sequence += per_token * round_up(limits.max_seq_len, spec.page_size)
    return Memory(
        weights=weights,
        head=head,
        embedding=embedding,
        scratch=_scratch_bytes(model, limits, runtime, backend),
        kv_per_token=kv_per_token,
        kv_per_sequence=kv_per_sequence,
        kv_at_limits=limits.max_seqs * kv_per_sequence,
    )


def is_paged(spec: Spec) -> bool:
    """Whether a layer keeps something of each token, in pages."""
    return isinstance(spec, AttentionSpec) or hasattr(spec, "cache_shapes")


def is_recurrent(spec: Spec) -> bool:
    """Whether a layer keeps a state of a fixed size for each sequence."""
    return hasattr(spec, "state_tensors")


def cache_tensors(spec: Any, count: int) -> list[TensorType]:
    """Return the tensors that hold `count` pages of a paged layer, or states of a recurrent one."""
    if is_recurrent(spec):
        return list(spec.state_tensors(count))
    if not hasattr(spec, "cache_shapes"):
        return 2 * [((count, spec.page_size, spec.num_kv_heads, spec.head_dim), spec.kv_dtype)]
    return [(shape, spec.kv_dtype) for shape in spec.cache_shapes(count)]


def tensor_bytes(tensors: Iterable[TensorType]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)


def pages_in_window(window: int, page_size: int) -> int:
    """Return the most pages that a windowed layer holds for a sequence while it decodes."""
    # A token that starts a page sees `window - 1` keys in the pages before it.
    return ceil_div(window - 1, page_size) + 1


def meta_weights(spec: WeightedSpec) -> dict[str, QuantizedWeight]:
    """Return a layer's weights by role, on the meta device and without input scales."""
    meta = torch.device("meta")
    return {
        role: empty_weight(spec.format, group.shape, spec.dtype, meta, spec.row_scales)
        for group in OPS[spec.op].weight_groups(spec)
        for role in group.roles
    }


def _layers(model: ModelSpecs) -> Iterator[tuple[Spec, int, bool]]:
    """Yield each spec, its count, and whether it is the head's. Other layers may share that."""
    for group in (*model.layers, *model.ignored):
        heads = int(HEAD in group.names)
        if heads:
            yield group.spec, heads, True
        yield group.spec, group.count - heads, False


def _weight_bytes(spec: Spec) -> int:
    if not isinstance(spec, WeightedSpec):
        return 0
    total = 0
    for weight in meta_weights(spec).values():
        total += sum(tensor.nbytes for tensor in weight.tensors().values())
        if isinstance(spec, MoeSpec) and spec.bias:
            total += weight.shape[:-1].numel() * spec.dtype.itemsize
    return total


def _kv_bytes(spec: AttentionSpec) -> int:
    """Return the size of one token's key and value in one layer."""
    return 2 * spec.num_kv_heads * spec.head_dim * (spec.kv_dtype or spec.dtype).itemsize


def _scratch_bytes(
    model: ModelSpecs, limits: Limits, runtime: Runtime, backend: BackendChoice
) -> int:
    """Return what a dry run of warmup reports. A layer that no back end takes adds nothing."""
    units = []
    for layers in model.layers:
        with suppress(NoBackendError):
            units.append(select_on(layers.spec, runtime, backend).warmup_unit(limits))
    for blocks in model.blocks:
        with suppress(NoBackendError):
            if unit := select_block(blocks.spec, runtime, backend).warmup_unit(limits):
                units.append(unit)
    loads = [unit.compile for unit in units if isinstance(unit.compile, LoadBinaries)]
    return max((load.scratch_bytes for load in loads), default=0)
