"""What the tuner tries: which variants, on which cases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from glowplug.backends import triton
from glowplug.backends.triton.base import TritonPlan
from glowplug.backends.triton.tables import CHOICES, Section, Table, Variant
from glowplug.bench.cases import Case
from glowplug.formats import get_format
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec, MoeSpec, Spec
from glowplug.ops.spec import WeightedSpec

# In the table's own units: tokens, routes per expert, head size.
_SIZES = {
    "gemm": (1, 16, 32, 64, 128, 256, 1024, 4096),
    "moe": (1, 4, 12, 24, 48, 96, 256),
    "attention": (64, 128, 256),
}
# Sequences, new tokens and context.
_BATCHES = {
    "decode": ((1, 1, 32768), (8, 1, 1024), (32, 1, 4096)),
    "prefill": ((1, 512, 512), (1, 4096, 4096)),
}
_MAX_SHAPES = 3
# A larger accumulator is sure to spill, and slow to compile.
_MAX_SUMS_PER_THREAD = 128


def section_name(spec: Spec) -> str:
    return f"{spec.op}.{spec.format}" if isinstance(spec, WeightedSpec) else spec.op


def _spread(specs: Iterable[Spec]) -> list[Spec]:
    """Keep a small, a middling and a large layer."""

    def weights(spec: Any) -> int:
        return spec.n * spec.k if spec.op == "gemm" else spec.hidden_size * spec.intermediate_size

    ordered = sorted(dict.fromkeys(specs), key=weights)
    places = (i * (len(ordered) - 1) // (_MAX_SHAPES - 1) for i in range(_MAX_SHAPES))
    return [ordered[place] for place in dict.fromkeys(places)]


@dataclass(frozen=True)
class Space:
    """One list of a table, such as `a16` of `gemm.nvfp4`, and the layers that stand for it."""

    section: str
    kind: str
    specs: tuple[Spec, ...]

    @property
    def op(self) -> str:
        return self.section.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.section}.{self.kind}"

    def cases(self) -> list[tuple[int, Case]]:
        """Return each case with its size, a layer at a time."""
        if self.op == "attention":
            return list(self._attention_cases())
        found, weighted = [], (spec for spec in self.specs if isinstance(spec, WeightedSpec))
        for spec in _spread(replace(spec, activations=self.kind) for spec in weighted):
            if isinstance(spec, MoeSpec):
                found.append((1, Case(spec, 1)))
            for size in _SIZES[self.op]:
                tokens = (
                    size * spec.num_experts // spec.top_k if isinstance(spec, MoeSpec) else size
                )
                found.append((size, Case(spec, max(tokens, 1))))
        return found

    def _attention_cases(self) -> Iterator[tuple[int, Case]]:
        given = [spec for spec in self.specs if isinstance(spec, AttentionSpec)]
        for size in _SIZES["attention"]:
            # The table must serve every head size, so the missing ones borrow a layer.
            fitting = [spec for spec in given if size // 2 < spec.head_dim <= size]
            for spec in fitting[:_MAX_SHAPES] or [replace(given[0], head_dim=size)]:
                for seqs, tokens, context in _BATCHES[self.kind]:
                    yield size, Case(spec, tokens, seqs, context)

    def other_forms(self, case: Case) -> Iterator[Spec]:
        """Yield layers for which a variant of `case` becomes other binaries, which must fit too."""
        spec: Any = case.spec
        for dtype in (torch.bfloat16, torch.float16):
            if self.op == "attention":
                dim = max(64, 1 << (spec.head_dim - 1).bit_length())
                for group, page_size in (32, 16), (4, 256):
                    yield AttentionSpec(group, 1, dim, page_size=page_size, dtype=dtype)
                continue
            yield replace(spec, dtype=dtype)
            form, k = get_format(spec.format), "k" if self.op == "gemm" else "hidden_size"
            yield replace(spec, dtype=dtype, row_scales=form.block[0] > 1, **{k: 2912})

    def plan(self, spec: Spec, variant: Variant, table: Table, runtime: Runtime) -> TritonPlan:
        """Return a plan that runs `variant` at every size."""
        lists = {**table.sections[self.section].lists, self.kind: (variant,)}
        plan = triton.plan(spec, runtime, table.with_section(self.section, Section(lists)))
        assert isinstance(plan, TritonPlan)
        return plan

    def suits(self, variant: Variant, size: int) -> bool:
        """Whether the tile's height is near enough to `size` to be worth timing there."""
        if self.op == "attention":
            return True
        return min(size // 4, 64) <= variant.block_m <= max(16, 4 * size)

    def neighbours(self, variant: Variant) -> list[Variant]:
        """Return the variants that differ from this one by one step of one key."""
        keys = dict(CHOICES[self.op])
        if self.kind == "decode":
            del keys["block_m"]  # The number of heads decides it.
        elif not variant.split_k:
            keys.pop("programs_per_sm", None)
        found = []
        for near in _steps(variant, keys):
            down = variant.down and replace(variant.down, block_m=near.block_m)
            found.append(replace(near, down=down))
        if self.op == "moe":
            del keys["block_m"]
            found += [replace(variant, down=d) for d in _steps(variant.down or variant, keys)]
        found = [replace(v, down=None) if v.down == replace(v, down=None) else v for v in found]
        return [near for near in dict.fromkeys(found) if self._holds_its_sums(near)]

    def _holds_its_sums(self, variant: Variant) -> bool:
        tiles = [(variant, 2 if self.op == "moe" else 1), (variant.down or variant, 1)]
        return all(
            matrices * tile.block_m * tile.block_n <= _MAX_SUMS_PER_THREAD * 32 * tile.warps
            for tile, matrices in tiles
        )


def _steps(variant: Variant, keys: dict[str, tuple[int, ...]]) -> Iterator[Variant]:
    for key, choices in keys.items():
        at = choices.index(getattr(variant, key))
        for value in (*choices[max(at - 1, 0) : at], *choices[at + 1 : at + 2]):
            change: dict[str, Any] = {key: value}
            yield replace(variant, **change)
