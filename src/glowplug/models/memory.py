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

from glowplug._util.integers import ceil_div
from glowplug.backends.units import LoadBinaries
from glowplug.decoder.planning import select_block
from glowplug.errors import NoBackendError
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.quantizer import empty_weight
from glowplug.jit.runtime import Runtime
from glowplug.models.roles import HEAD
from glowplug.models.specs import ModelSpecs
from glowplug.ops import OPS, GemmSpec, MoeSpec, Spec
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
        kv_cache: The cached tokens of the context, or of a layer's window if that is shorter, and
            the states of recurrent layers. Blocks that share a cache each read it.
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
        kv_per_token: The keys and values of one token, or its latents, in all blocks.
        state_per_sequence: The states of recurrent layers, which do not grow with a sequence.
        kv_per_sequence: The pages and states of one sequence of `max_seq_len` tokens.
        kv_at_limits: Those of `max_seqs` such sequences.
        kv_per_sequence_sliding: `kv_per_sequence`, if the pages behind sliding windows are freed.
        kv_at_limits_sliding: `kv_at_limits` likewise, with the pages that windowed layers need
            for a prefill of `max_tokens`.
    """

    weights: int
    head: int
    embedding: int
    scratch: int
    kv_per_token: int
    state_per_sequence: int
    kv_per_sequence: int
    kv_at_limits: int
    kv_per_sequence_sliding: int
    kv_at_limits_sliding: int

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
        kv_cache += count * _cache_bytes_read(spec, context)
    kv_cache += sum(_cache_bytes_read(spec, context) for spec in model.shared_attention)
    return StepBytes(weights, head, kv_cache)


def memory_needed(
    model: ModelSpecs, limits: Limits, runtime: Runtime, backend: BackendChoice
) -> Memory:
    """Count the memory for calls within `limits`. Only the scratch depends on the back ends."""
    weights, head, embedding = model.norm_bytes, 0, 0
    for spec, count, is_head in _layers(model):
        if is_head and isinstance(spec, GemmSpec):
            head += count * _weight_bytes(spec)
            # A head that is quantized has a weight of its own, even if the checkpoint ties it.
            if not model.tied_head or get_format(spec.format).quantized:
                embedding += spec.n * spec.k * spec.dtype.itemsize
        else:
            weights += count * _weight_bytes(spec)
    return Memory(
        weights=weights,
        head=head,
        embedding=embedding,
        scratch=_scratch_bytes(model, limits, runtime, backend),
        **_cache_memory(model, limits),
    )


def _cache_memory(model: ModelSpecs, limits: Limits) -> dict[str, int]:
    """Return the fields of `Memory` that describe the cache."""
    per_token, states, pages, sliding_pages, sliding_at_limits = 0, 0, 0, 0, 0
    for group in (*model.layers, *model.ignored):
        spec: Any = group.spec
        if is_recurrent(spec):
            states += group.count * tensor_bytes(cache_tensors(spec, 1))
        elif is_paged(spec):
            page_bytes = group.count * tensor_bytes(cache_tensors(spec, 1))
            num_pages = num_held = ceil_div(limits.max_seq_len, spec.page_size)
            if spec.window is not None:
                num_held = min(num_pages, pages_in_window(spec.window, spec.page_size))
            with_prefill = limits.max_seqs * num_held + ceil_div(limits.tokens, spec.page_size)
            per_token += page_bytes // spec.page_size
            pages += page_bytes * num_pages
            sliding_pages += page_bytes * num_held
            sliding_at_limits += page_bytes * min(limits.max_seqs * num_pages, with_prefill)
    return {
        "kv_per_token": per_token,
        "state_per_sequence": states,
        "kv_per_sequence": pages + states,
        "kv_at_limits": limits.max_seqs * (pages + states),
        "kv_per_sequence_sliding": sliding_pages + states,
        "kv_at_limits_sliding": sliding_at_limits + limits.max_seqs * states,
    }


def is_paged(spec: Spec) -> bool:
    """Whether a layer keeps something of each token, in pages."""
    return hasattr(spec, "cache_shapes")


def is_recurrent(spec: Spec) -> bool:
    """Whether a layer keeps a state of a fixed size for each sequence."""
    return hasattr(spec, "state_tensors")


def cache_tensors(spec: Any, count: int) -> list[TensorType]:
    """Return the tensors that hold `count` pages of a paged layer, or states of a recurrent one."""
    if is_recurrent(spec):
        return list(spec.state_tensors(count))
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
        role: empty_weight(
            spec.format, group.shape, spec.dtype, meta, spec.row_scales, **spec.group_fields
        )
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


def _cache_bytes_read(spec: Any, context: int) -> int:
    """Return what one layer reads of a sequence's cache in a decode step."""
    if is_recurrent(spec):
        return tensor_bytes(cache_tensors(spec, 1))
    if not is_paged(spec):
        return 0
    token_bytes: int = tensor_bytes(cache_tensors(spec, 1)) // spec.page_size
    return token_bytes * min(context, spec.window or context)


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
