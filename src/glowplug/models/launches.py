"""Count the launches of a decode step at batch 1, by running its blocks on the meta device.

Glowplug's launches are counted at a runtime that compiles nothing, and torch's as the operators
that write memory. Such an operator takes at least one kernel.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glowplug.backends import get_backend
from glowplug.backends.choices import ChoicesBySubject, choices_in_force
from glowplug.backends.compiled import CompiledBackend
from glowplug.decoder import Residual
from glowplug.decoder.planning import select_block
from glowplug.errors import FallbackWarning, NoBackendError
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Runtime, standing_in
from glowplug.models import meta_modules
from glowplug.models.roles import ROUTER
from glowplug.models.specs import BlockGroup, ModelSpecs
from glowplug.ops import AttentionSpec, DeltaNetSpec, GemmSpec, LatentAttentionSpec, MoeSpec, Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.torch_ops import TorchOpsSpec
from glowplug.parallel.exchange import exchange_of
from glowplug.selection import BackendChoice, select_on, use_choices
from glowplug.target import Target

# How the names begin of the operators that return a tensor and write nothing, views aside.
_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach")
_OUTSIDE_BLOCKS = "the embedding, RoPE's angles and the choice of a token"
_BETWEEN_LAYERS = "all that an unfused block does between its layers"


@dataclass(frozen=True)
class BlockLaunches:
    """A group of equal blocks: whether they are fused, and what one of them launches.

    Attributes:
        refusal: Why the back ends do not fuse them, or None if they do.
        notes: Why some part takes more launches than it could.
        kernels: The names of one block's launches, in order. None if they were not counted.
        not_counted: What is missing from `kernels`, which is otherwise complete.
        collectives: How many one block makes, if it is split over ranks. They are not in `kernels`.
    """

    group: BlockGroup
    refusal: str | None = None
    notes: tuple[str, ...] = ()
    kernels: tuple[str, ...] | None = None
    not_counted: tuple[str, ...] = ()
    collectives: int = 0


@dataclass(frozen=True)
class StepLaunches:
    """The launches of one decode step.

    Attributes:
        at_least: Those of the fused blocks, of the final norm after them, and of all other layers.
        not_counted: What `at_least` leaves out.
    """

    blocks: tuple[BlockLaunches, ...]
    at_least: int
    not_counted: tuple[str, ...]


def count_launches(
    model: ModelSpecs,
    target: Target,
    backend: BackendChoice,
    context: int,
    choices: ChoicesBySubject | None = None,
) -> StepLaunches:
    """Count for one sequence of `context` tokens. Meanwhile the meta device stands for `target`.

    `choices` are those that tuning has measured. One that splits K may add a launch.
    """
    runtime = _counting_runtime(target)
    # The runtime is kept, so it may still have the choices of an earlier count.
    withdrawn: ChoicesBySubject = dict.fromkeys(choices_in_force(runtime), ())
    use_choices(runtime, {**withdrawn, **(choices or {})})
    with standing_in(runtime, "meta"), torch.no_grad(), warnings.catch_warnings():
        # No layer runs slowly here. `explain` shows each one's back end.
        warnings.simplefilter("ignore", FallbackWarning)
        return _StepCounter(runtime, backend, context).count(model)


@dataclass(frozen=True)
class _Ends:
    """The launches that differ if a block is the model's first, or its last."""

    saved_if_first: int = 0
    final_norm: int = 0


class _CountingRuntime(Runtime):
    compiles = False

    def __init__(self, target: Target) -> None:
        super().__init__(target, torch.device("meta"))
        self.names: list[str] = []

    def launch(self, binary: Binary, grid: Grid, *arguments: Any) -> None:
        # A name reads `kernel[details]`.
        self.names.append(binary.name.partition("[")[0])

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Yield a list that gets the name of each launch, Glowplug's and torch's."""
        self.names = []
        with _TorchOperators(self.names):
            yield self.names


@cache
def _counting_runtime(target: Target) -> _CountingRuntime:
    """Selection keeps the plans of each runtime for good, so a target gets only one."""
    return _CountingRuntime(target)


class _TorchOperators(TorchDispatchMode):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports Dynamo at the first operator, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        outputs = result if isinstance(result, tuple | list) else [result]
        on_device = any(isinstance(each, torch.Tensor) and each.is_meta for each in outputs)
        if on_device and not op.is_view and not name.startswith(_ALLOCATIONS):
            self._names.append(f"torch {name}")
        return result


@dataclass(frozen=True)
class _StepCounter:
    runtime: _CountingRuntime
    backend: BackendChoice
    context: int

    def count(self, model: ModelSpecs) -> StepLaunches:
        total = 0
        ends = []
        not_counted = [_OUTSIDE_BLOCKS]
        other_layers = Counter({group.spec: group.count for group in model.layers})
        blocks = []
        for group in model.blocks:
            block, block_ends = self._count_block(group)
            blocks.append(block)
            not_counted += block.not_counted
            if block.refusal is None:
                for layer in (*group.spec.layers, *_routers_of(group.spec, model)):
                    other_layers[layer] -= group.count
                total += group.count * len(block.kernels or ())
                ends.append(block_ends)
        if ends:
            total += ends[-1].final_norm - ends[0].saved_if_first
        if model.unfused or any(block.refusal for block in blocks):
            not_counted.append(_BETWEEN_LAYERS)
        if any(group.spec.ranks > 1 for group in model.blocks):
            not_counted.append("the collectives")
        if model.ignored:
            not_counted.append("the ignored layers")
        if model.unsupported:
            not_counted.append("the unsupported parts")

        for spec, count in other_layers.items():
            if count > 0:
                launches, missing = self._count_layer(spec)
                total += count * launches
                not_counted += missing
        return StepLaunches(tuple(blocks), total, tuple(dict.fromkeys(not_counted)))

    def _count_block(self, group: BlockGroup) -> tuple[BlockLaunches, _Ends]:
        spec = group.spec
        try:
            selection = select_block(spec, self.runtime, self.backend)
        except NoBackendError as error:
            return BlockLaunches(group, refusal=str(error)), _Ends()
        if selection.plan is None:
            return BlockLaunches(group, refusal=selection.refusal), _Ends()
        notes = selection.plan.notes
        can_run, missing = self._check_backends(spec.layers)
        if not can_run:
            return BlockLaunches(group, notes=notes, not_counted=missing), _Ends()

        block = meta_modules.make_block(spec, self.backend)
        inputs = meta_modules.decode_batch(spec.attention, self.context)
        rotation = meta_modules.decode_rotation(spec)
        embeddings = meta_modules.empty(1, spec.hidden_size, dtype=spec.dtype)
        with self.runtime.recording() as kernels_if_first:
            residual = block(Residual(embeddings), *inputs, rotation)
        exchange = exchange_of(block)
        collectives = 0
        if isinstance(exchange, meta_modules.MetaExchange):
            collectives = exchange.collectives
        # Every other block also adds what the one before it has left pending.
        with self.runtime.recording() as kernels:
            residual = block(residual, *inputs, rotation)
        with self.runtime.recording() as finish:
            block.finish(residual, block.attention_norm)
        ends = _Ends(saved_if_first=len(kernels) - len(kernels_if_first), final_norm=len(finish))
        return BlockLaunches(group, None, notes, tuple(kernels), missing, collectives), ends

    def _count_layer(self, spec: Spec) -> tuple[int, tuple[str, ...]]:
        """Return the launches of a layer that is called on its own, and what they leave out."""
        if isinstance(spec, TorchOpsSpec):
            # Its products are counted with the layers that they serve.
            return 0, ()
        mixers = AttentionSpec | LatentAttentionSpec | DeltaNetSpec
        if not isinstance(spec, GemmSpec | MoeSpec | mixers):
            return 0, (f"the layers of the op {spec.op}",)
        try:
            can_run, missing = self._check_backends([spec])
        except NoBackendError:
            return 0, ("the layers that no back end takes",)
        if not can_run:
            return 0, missing
        layer = meta_modules.make_layer(spec, self.backend)
        with self.runtime.recording() as kernels:
            meta_modules.decode_with(layer, self.context)
        return len(kernels), missing

    def _check_backends(self, layers: Iterable[Spec]) -> tuple[bool, tuple[str, ...]]:
        """Return whether these layers can all run here, and which launches would go unseen."""
        can_run, missing = True, []
        for spec in layers:
            selection = select_on(spec, self.runtime, self.backend)
            name = selection.backend
            backend = get_backend(name)
            if isinstance(backend, CompiledBackend):
                has_own_compiler = backend.store_type is not None
                if has_own_compiler:
                    missing.append(f"{name}'s own kernels")
            elif not (selection.plan.is_fallback and isinstance(spec, GemmSpec)):
                # The torch back end's other ops read values, and a plugin might compile.
                can_run = False
                missing.append(f"whatever needs {spec.op} on the {name} back end")
        return can_run, tuple(dict.fromkeys(missing))


def _routers_of(block: BlockSpec, model: ModelSpecs) -> list[Spec]:
    """Return the layer whose product the block's router kernel takes over, if there is one."""
    if block.moe is None:
        return []
    shape = block.num_routed_experts, block.hidden_size
    for group in model.layers:
        spec = group.spec
        if ROUTER in group.names and isinstance(spec, GemmSpec) and (spec.n, spec.k) == shape:
            return [spec]
    return []
