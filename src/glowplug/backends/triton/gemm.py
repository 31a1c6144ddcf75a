"""The GEMM plan and launcher."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug._util.environment import is_switched_off
from glowplug._util.integers import ceil_div, round_up
from glowplug._util.launch_mode import launch_mode
from glowplug.backends.base import Route
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR, aligned, without_padding
from glowplug.backends.triton.invariant.variants import (
    check_tuned_variants,
    fixed_splits,
    invariant_table,
)
from glowplug.backends.triton.kernels.gemm import GEMM, SUM_SPLITS
from glowplug.backends.triton.permuting import InputPermuter
from glowplug.backends.triton.split_k import MAX_SPLITS, Tiling, most_splits
from glowplug.backends.triton.tables import Table, is_measured_by_user
from glowplug.backends.triton.weighted import TokenRange, WeightedPlan, weight_bytes
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

_SUM_BLOCK = 512
# A split-K binary needs a tensor for its partial sums even in a launch that writes none.
_UNUSED_PARTIAL_SIZE = 4


@dataclass(frozen=True)
class GemmConfig(Tiling):
    """What is launched for one range of token counts."""

    span: TokenRange
    activations: Activations


class TritonGemm(WeightedPlan[GemmSpec]):
    """Launches the activation quantizer if there is one, `gemm`, and `sum_splits` after split-K.

    With act-order, `permute_columns` comes first.

    Attributes:
        configs: What is launched for each range of token counts, in rising order.
        last_tokens: The largest token count of each config.
        sum_binary: What `sum_splits` launches.
        permuter: What reorders the input, with act-order.
    """

    takes_quantized_input = True

    def __init__(self, spec: GemmSpec, runtime: Runtime, table: Table) -> None:
        if spec.batch_invariant:
            table = invariant_table(table, spec)
        super().__init__(spec, runtime, table, tokens_for=lambda size: size)
        self.batch_invariant = spec.batch_invariant
        if spec.batch_invariant:
            check_tuned_variants(self)
        # The kernel's sizes, which are padded to whole 16-byte loads.
        self._n = round_up(spec.n, VECTOR)
        self._k = round_up(spec.k, VECTOR)
        self.configs = [self._config(span) for span in self.spans]
        self.last_tokens = self._last_token_counts()
        self.sum_binary = SUM_SPLITS.binary(
            partial_ptr=torch.float32,
            out_ptr=spec.dtype,
            MAX_SPLITS=MAX_SPLITS,
            BLOCK=_SUM_BLOCK,
            PDL=has_dependent_launch(runtime),
            warps=4,
        )
        self._sums_early = has_dependent_launch(runtime) and not is_switched_off("GLOWPLUG_PDL")
        self.permuter = InputPermuter(spec.dtype, runtime) if spec.act_order else None
        self.routes = self._routes()

    def _config(self, span: TokenRange) -> GemmConfig:
        variant = span.variant
        activations = self.activations(span)
        is_fixed = self.batch_invariant
        binary = GEMM.binary(
            **self.main_loop_arguments(variant, activations, self._k),
            bias_ptr=self.spec.dtype,
            out_ptr=self.spec.dtype,
            partial_ptr=torch.float32 if variant.split_k else None,
            PDL=has_dependent_launch(self.runtime),
        )
        return GemmConfig(
            runtime=self.runtime,
            span=span,
            variant=variant,
            activations=activations,
            binary=binary,
            column_tiles=ceil_div(self._n, variant.block_n),
            max_splits=fixed_splits(self.spec) if is_fixed else most_splits(variant, self._k),
            is_fixed=is_fixed,
            weight_row_bytes=self._k * weight_bytes(self.spec),
        )

    def _last_token_counts(self) -> list[int]:
        """Return the largest token count of each config.

        A narrow layer has too few of the last config's large tiles to occupy the GPU. So the config
        before it stays in use until those tiles would fill half of the SMs.
        """
        counts = [span.last for span in self.spans]
        last = self.configs[-1]
        # Keep ranges that were measured on the user's layers, or if split-K already fills the GPU.
        is_tuned = is_measured_by_user(self.table, f"gemm.{self.spec.format}")
        if is_tuned or self.table.by_tokens or last.variant.split_k:
            return counts
        # Moving a boundary must not change whether activations are quantized.
        if len(counts) > 1 and self.spans[-2].quantized == self.spans[-1].quantized:
            row_tiles = self.runtime.target.sm_count // 2 // last.column_tiles
            counts[-2] = max(counts[-2], row_tiles * last.variant.block_m)
        return counts

    def _routes(self) -> tuple[Route, ...]:
        routes = []
        first = 1
        for config, last in zip(self.configs, self.last_tokens, strict=True):
            detail = None
            if config.may_split(first):
                detail = f"K in {config.max_splits} fixed splits" if config.is_fixed else "split-K"
            routes.append(self.route(config.span, first, last, detail))
            first = last + 1
        return tuple(routes)

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [] if self.permuter is None else [self.permuter.binary]
        for config in self.configs:
            # This goes by the table's range, which does not depend on the SM count.
            if config.span.first <= limits.tokens:
                binaries += [*config.activations.binaries, config.binary]
                if config.max_splits > 1:
                    binaries.append(self.sum_binary)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        most = 0
        for config, route in zip(self.configs, self.routes, strict=True):
            if route.min_tokens > limits.tokens:
                break
            tokens = limits.tokens
            if route.max_tokens is not None:
                tokens = min(tokens, route.max_tokens)
            size = config.activations.scratch_bytes(tokens, self._k) + self._copy_bytes(tokens)
            if config.may_split(route.min_tokens):
                size += config.part_bytes(tokens, self._n)
            most = max(most, size)
        return most

    def _copy_bytes(self, tokens: int) -> int:
        """Return the size of the copies of the output and the input, padded or reordered."""
        columns = 0
        if self._n != self.spec.n:
            columns += self._n
        if self._k != self.spec.k or self.spec.act_order:
            columns += self._k
        return tokens * columns * self.spec.dtype.itemsize

    def activations_at(self, tokens: int) -> Activations:
        """Return what prepares the input of a call with this many tokens."""
        return self.configs[bisect_left(self.last_tokens, tokens)].activations

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        (x,) = inputs
        if self._n == self.spec.n:
            self.run(buffers, x, None, out)
        else:
            super().run_into(out, buffers, x)

    def run(
        self, buffers: Buffers, x: Tensor, operand: Operand | None = None, out: Tensor | None = None
    ) -> Tensor:
        """x: [tokens, k] -> [tokens, n].

        Given an `operand` in the form of `activations_at`, `x` gives only the token count.
        """
        tokens = x.shape[0]
        n = self._n
        config = self.configs[bisect_left(self.last_tokens, tokens)]
        grid = config.grid(tokens)
        _, splits, _ = grid

        if out is None:
            out = x.new_empty((tokens, n))
        partial = None
        if config.variant.split_k:
            partial_size = splits * tokens * n if splits > 1 else _UNUSED_PARTIAL_SIZE
            if partial_size > MAX_COUNT:
                raise self._too_many_tokens(tokens, splits)
            partial = x.new_empty((partial_size,), dtype=torch.float32)
        if operand is None:
            operand = config.activations.prepare(aligned(x), buffers.get("weight_input_scale"))
        x_values, x_scales, x_row_scales = operand
        if self.permuter is not None:
            (x_values,) = self.permuter.run(x_values, [buffers])
        bias = buffers.get("bias")
        bias_size = self.spec.n
        if bias is None:
            # The same binary then reads nothing, so any tensor of the right dtype will do.
            bias = out
            bias_size = 0

        # Spelled out, since building groups of arguments would add to the host time of every call.
        self.runtime.launch(
            config.binary,
            grid,
            x_values,
            x_scales,
            x_row_scales,
            buffers["weight_values"],
            buffers.get("weight_scales"),
            buffers.get("weight_global_scale"),
            bias,
            out,
            partial,
            tokens,
            n,
            self._k,
            x_values.stride(0),
            bias_size,
            launch_mode.dependent,
        )
        if splits > 1:
            self._launch_sum(partial, out, tokens * n, splits)
        if n != self.spec.n:
            return without_padding(out, self.spec.n)
        return out

    def sum_splits(self, parts: Tensor, out: Tensor) -> None:
        """Add up float32 `parts: [splits, tokens, n]` into `out`. Both are contiguous."""
        splits, tokens, _ = parts.shape
        if parts.numel() > MAX_COUNT:
            raise self._too_many_tokens(tokens, splits)
        self._launch_sum(parts, out, out.numel(), splits)

    def _launch_sum(self, parts: Tensor | None, out: Tensor, size: int, splits: int) -> None:
        """Launch `sum_splits` as a dependent of the product, unless the caller has chosen how.

        That hides most of its launch. It reads nothing until the product has ended.
        """
        was_dependent = launch_mode.dependent
        # `dependent_launches` would do the same, but add to the host time of every call.
        if self._sums_early and not launch_mode.is_chosen:
            launch_mode.dependent = True
        try:
            grid = ceil_div(size, _SUM_BLOCK), 1, 1
            self.runtime.launch(self.sum_binary, grid, parts, out, size, splits)
        finally:
            launch_mode.dependent = was_dependent

    def _too_many_tokens(self, tokens: int, splits: int) -> ValueError:
        """`sum_splits` has 32-bit offsets. Only fixed splits reach such token counts."""
        most = MAX_COUNT // (splits * self._n)
        return ValueError(f"{self.spec} takes up to {most} tokens in a call, got {tokens}")
