"""The GEMM plan and launcher."""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug.backends.base import Buffers
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR, aligned
from glowplug.backends.triton.kernels.gemm import GEMM, SUM_SPLITS
from glowplug.backends.triton.tables import Table
from glowplug.backends.triton.weighted import Span, WeightedPlan
from glowplug.formats.base import ceil_div, round_up
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec
from glowplug.ops.limits import Limits

MAX_SPLITS = 16
# An unmeasured default: a split of fewer columns would spend its time filling the pipeline.
_MIN_SPLIT_K = 256
_SUM_BLOCK = 512


@dataclass(frozen=True)
class _Step:
    span: Span
    activations: Activations
    binary: Binary
    column_tiles: int
    max_splits: int
    # How many programs a split aims for.
    programs: int


class TritonGemm(WeightedPlan[GemmSpec]):
    def __init__(self, spec: GemmSpec, runtime: Runtime, table: Table) -> None:
        super().__init__(spec, runtime, table, tokens_for=lambda size: size)
        self._n, self._k = round_up(spec.n, VECTOR), round_up(spec.k, VECTOR)
        self._steps = [self._step(span) for span in self.spans]
        self._sum = SUM_SPLITS.binary(
            partial_ptr=torch.float32,
            out_ptr=spec.dtype,
            MAX_SPLITS=MAX_SPLITS,
            BLOCK=_SUM_BLOCK,
            warps=4,
        )
        self._ends = self._step_ends()
        firsts = [1, *(end + 1 for end in self._ends)]
        self.routes = tuple(
            self.route(step.span, first, end, *["split-K"] * (self._splits(step, first)[1] > 1))
            for step, first, end in zip(self._steps, firsts, self._ends, strict=False)
        )

    def _step(self, span: Span) -> _Step:
        variant, activations, dtype = span.variant, self.activations(span), self.spec.dtype
        binary = GEMM.binary(
            **self.product(variant, activations, self._k),
            bias_ptr=dtype,
            out_ptr=dtype,
            partial_ptr=torch.float32 if variant.split_k else None,
        )
        max_splits = min(MAX_SPLITS, max(1, self._k // _MIN_SPLIT_K)) if variant.split_k else 1
        column_tiles = ceil_div(self._n, variant.block_n)
        programs = variant.programs_per_sm * self.runtime.target.sm_count
        return _Step(span, activations, binary, column_tiles, max_splits, programs)

    def _step_ends(self) -> list[int]:
        """Return each step's last token count. The last step waits until it fills half the GPU."""
        ends = [span.last for span in self.spans]
        # A measured range stands as it was timed, and a split fills the GPU anyway.
        if self.section.measured_on or self.spans[-1].variant.split_k:
            return ends
        if len(ends) > 1 and self.spans[-2].quantized == self.spans[-1].quantized:
            row_tiles = self.runtime.target.sm_count // 2 // self._steps[-1].column_tiles
            ends[-2] = max(ends[-2], row_tiles * self.spans[-1].variant.block_m)
        return ends

    def _splits(self, step: _Step, tokens: int) -> tuple[int, int]:
        """Return the number of output tiles, and the ways to split K so that they fill the GPU."""
        tiles = -(-tokens // step.span.variant.block_m) * step.column_tiles
        return tiles, min(step.max_splits, step.programs // tiles) or 1

    def binaries(self, limits: Limits) -> list[Binary]:
        return [
            binary
            for step in self._steps
            if step.span.first <= limits.tokens
            for binary in (
                *step.activations.binaries,
                step.binary,
                *[self._sum] * (step.max_splits > 1),
            )
        ]

    def scratch_bytes(self, limits: Limits) -> int:
        most = 0
        for step, route in zip(self._steps, self.routes, strict=True):
            if route.min_tokens > limits.tokens:
                break
            tokens, variant = (
                min(limits.tokens, route.max_tokens or limits.tokens),
                step.span.variant,
            )
            size = step.activations.scratch_bytes(tokens, self._k)
            if self._splits(step, route.min_tokens)[1] > 1:
                tile = variant.block_m * variant.block_n
                size += 4 * min(step.programs * tile, step.max_splits * tokens * self._n)
            if self._n != self.spec.n:
                size += 2 * tokens * self._n
            if self._k != self.spec.k:
                size += 2 * tokens * self._k
            most = max(most, size)
        return most

    def activations_at(self, tokens: int) -> Activations:
        return self._steps[bisect_left(self._ends, tokens)].activations

    def run(self, buffers: Buffers, x: Tensor, operand: Operand | None = None) -> Tensor:
        """Given an `operand` in the form of `activations_at`, `x` gives only the token count."""
        tokens, n, get = x.shape[0], self._n, buffers.get
        step = self._steps[bisect_left(self._ends, tokens)]
        tiles, splits = self._splits(step, tokens)
        out = x.new_empty((tokens, n))
        partial = None
        if step.span.variant.split_k:
            partial = x.new_empty((splits * tokens * n if splits > 1 else 4,), dtype=torch.float32)
        operand = operand or step.activations.prepare(aligned(x), get("weight_input_scale"))
        x, x_scales, row_scales = operand
        bias = get("bias")
        self.runtime.launch(
            step.binary, (tiles, splits, 1), x, x_scales, row_scales,
            buffers["weight_values"], get("weight_scales"), get("weight_global_scale"),
            out if bias is None else bias, out, partial,
            tokens, n, self._k, x.stride(0), 0 if bias is None else self.spec.n,
        )  # fmt: skip
        if splits > 1:
            size = tokens * n
            self.runtime.launch(
                self._sum, (-(-size // _SUM_BLOCK), 1, 1), partial, out, size, splits
            )
        return (
            out
            if n == self.spec.n
            else out[:, : self.spec.n].clone(memory_format=torch.contiguous_format)
        )
