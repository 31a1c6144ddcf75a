"""What the tuner tries for each op: which variants, on which cases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch

from glowplug._util.integers import next_power_of_two
from glowplug.backends import triton
from glowplug.backends.triton.base import TritonPlan
from glowplug.backends.triton.neighbours import height_suits, neighbours
from glowplug.backends.triton.tables import Section, Table, Variant
from glowplug.bench.cases import Case
from glowplug.formats.int4 import GROUP_SIZES
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec
from glowplug.ops.spec import WeightedSpec

S = TypeVar("S", bound=Spec)

# The sizes to time, in the units of a table's `up_to`: tokens, routes per expert, head size.
_SIZES = {
    "gemm": (1, 16, 32, 64, 128, 256, 1024, 4096),
    "moe": (1, 4, 12, 24, 48, 96, 256),
    "attention": (64, 128, 256),
}
# Sequences, new tokens and context.
_ATTENTION_BATCHES = {
    "decode": ((1, 1, 32768), (8, 1, 1024), (32, 1, 4096)),
    "prefill": ((1, 512, 512), (1, 4096, 4096)),
}
# Query heads per KV head, and tokens per page: two extremes that a winner must also fit.
_ATTENTION_EXTREMES = ((32, 16), (4, 256))
_MAX_ATTENTION_LAYERS = 3
_DTYPES = (torch.bfloat16, torch.float16)
# An inner dimension that is no multiple of any tile's, so that loads need a mask.
_RAGGED_K = 2912


def section_name(spec: Spec) -> str:
    """Return the section of a variant table that holds this layer's variants."""
    return f"{spec.op}.{spec.format}" if isinstance(spec, WeightedSpec) else spec.op


@dataclass(frozen=True)
class Space(ABC, Generic[S]):
    """The search space for one list of a table, such as `a16` of `gemm.nvfp4`.

    kind: the list's name within its section.
    specs: the layers to choose cases from.
    """

    op: ClassVar[str]

    section: str
    kind: str
    specs: tuple[S, ...]

    def __str__(self) -> str:
        return f"{self.section}.{self.kind}"

    @abstractmethod
    def cases(self) -> Iterator[tuple[int, Case]]:
        """Yield the cases to time, a layer at a time, each after its size in the table's units."""

    @abstractmethod
    def related_specs(self, spec: S) -> Iterator[S]:
        """Yield layers for which the same variant becomes other binaries, which must fit too."""

    def plan(self, spec: Spec, variant: Variant, table: Table, runtime: Runtime) -> TritonPlan:
        """Return a plan that runs `variant` at every size."""
        lists = {**table.sections[self.section].lists, self.kind: (variant,)}
        plan = triton.plan(spec, runtime, table.with_section(self.section, Section(lists)))
        assert isinstance(plan, TritonPlan)
        return plan

    def suits(self, variant: Variant, size: int) -> bool:
        """Whether `variant` is worth timing at `size`."""
        return height_suits(variant, size)

    def neighbours(self, variant: Variant) -> list[Variant]:
        """Return the variants that differ from this one by one step of one key."""
        return neighbours(self.op, self.kind, variant)


class GemmSpace(Space[GemmSpec]):
    op = "gemm"

    def cases(self) -> Iterator[tuple[int, Case]]:
        specs = [replace(spec, activations=self.kind) for spec in self.specs]
        for spec in _small_middle_and_large(specs, lambda spec: spec.n * spec.k):
            for tokens in _SIZES[self.op]:
                yield tokens, Case(spec, tokens)

    def related_specs(self, spec: GemmSpec) -> Iterator[GemmSpec]:
        for dtype in _DTYPES:
            yield replace(spec, dtype=dtype)
            yield replace(spec, dtype=dtype, k=_RAGGED_K, **_largest_tiles(spec))


class MoeSpace(Space[MoeSpec]):
    op = "moe"

    def cases(self) -> Iterator[tuple[int, Case]]:
        def weights_per_matrix(spec: MoeSpec) -> int:
            return spec.hidden_size * spec.intermediate_size

        specs = [replace(spec, activations=self.kind) for spec in self.specs]
        for spec in _small_middle_and_large(specs, weights_per_matrix):
            # One token gives less than a route per expert, and counts as the smallest size.
            yield 1, Case(spec, 1)
            for routes_per_expert in _SIZES[self.op]:
                tokens = max(1, routes_per_expert * spec.num_experts // spec.top_k)
                yield routes_per_expert, Case(spec, tokens)

    def related_specs(self, spec: MoeSpec) -> Iterator[MoeSpec]:
        for dtype in _DTYPES:
            yield replace(spec, dtype=dtype)
            yield replace(spec, dtype=dtype, hidden_size=_RAGGED_K, **_largest_tiles(spec))


class AttentionSpace(Space[AttentionSpec]):
    op = "attention"

    def cases(self) -> Iterator[tuple[int, Case]]:
        for head_size in _SIZES[self.op]:
            specs = [spec for spec in self.specs if head_size // 2 < spec.head_dim <= head_size]
            if not specs:
                # The table must serve every head size, so a missing one borrows a layer.
                specs = [replace(self.specs[0], head_dim=head_size)]
            for spec in specs[:_MAX_ATTENTION_LAYERS]:
                for seqs, tokens, context in _ATTENTION_BATCHES[self.kind]:
                    yield head_size, Case(spec, tokens=tokens, seqs=seqs, context=context)

    def related_specs(self, spec: AttentionSpec) -> Iterator[AttentionSpec]:
        # The largest head that shares this one's variant.
        head_dim = max(64, next_power_of_two(spec.head_dim))
        for dtype in _DTYPES:
            for num_heads, page_size in _ATTENTION_EXTREMES:
                yield AttentionSpec(
                    num_heads, num_kv_heads=1, head_dim=head_dim, page_size=page_size, dtype=dtype
                )

    def suits(self, variant: Variant, size: int) -> bool:
        # A head size says nothing about the tile's height.
        return True


# By op. The tuner skips an op that is not here, and says so.
SPACES: dict[str, type[Space[Any]]] = {
    space.op: space for space in (GemmSpace, MoeSpace, AttentionSpace)
}


def _small_middle_and_large(specs: Iterable[S], size_of: Callable[[S], int]) -> Sequence[S]:
    ordered = sorted(dict.fromkeys(specs), key=size_of)
    middle = (len(ordered) - 1) // 2
    return list(dict.fromkeys([ordered[0], ordered[middle], ordered[-1]]))


def _largest_tiles(spec: WeightedSpec) -> dict[str, Any]:
    """Return the fields with which a layer of this format loads the most in each step."""
    if spec.group_size is not None:
        return {"group_size": min(GROUP_SIZES), "zero_points": True, "act_order": True}
    rows_per_scale = spec.codec.block[0]
    return {"row_scales": rows_per_scale > 1}
