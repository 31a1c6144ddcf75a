"""One launch for one, two or three Triton layers. The parts of split-K are left unsummed."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug._util.launch_mode import launch_mode
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import HOPPER, aligned
from glowplug.backends.triton.block.base import LateNorm
from glowplug.backends.triton.block.norms import branch_arguments, norm_arguments
from glowplug.backends.triton.block.product import Product
from glowplug.backends.triton.candidates import as_measured
from glowplug.backends.triton.gemm import GemmConfig, TritonGemm
from glowplug.backends.triton.kernels.joined import JOINED_GEMM
from glowplug.backends.triton.tables import load_table
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Grid, Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.block import Norm, Residual
from glowplug.ops.limits import Limits

MAX_LAYERS = 3
# An unmeasured default. The kernel that reads the parts may have one program for a token, which
# then waits for memory once for every few parts.
MAX_PARTS = 8
# The parameters of `gemm` that `joined_gemm` has once more for each further layer.
_POINTERS_OF_A_LAYER = (
    "x_ptr",
    "x_scale_ptr",
    "row_scale_ptr",
    "w_ptr",
    "scale_ptr",
    "global_ptr",
    "bias_ptr",
)
# Both are unmeasured. To start a norm, a program waits for memory once for each token. And all
# programs together may read what L2 gives in the time of a launch: 32 GB/s for each SM, for 2 us.
MAX_TOKENS_WITH_NORM = 2
_NORM_BYTES_PER_SM = 64_000
# Hopper's L2 gives each SM twice as much.
_HOPPER_NORM_BYTES_PER_SM = 128_000
# The columns that a program prepares at a time. With twice as many, a program of 8 warps would take
# too many registers to share its SM with another.
_NORM_BLOCK = 1024
# The arguments of `joined_gemm` from `starts_norm` on, for a variant that cannot start a norm.
_CANNOT_START_NORM = 0, None, 0, None, None, None, 0, 0, 0, 0, 1.0, None, 0.0, None


class _TritonProduct(Product):
    """Takes its variants from `plan`, whose layer is as wide as all of `plans` together."""

    def __init__(self, plans: Sequence[TritonGemm], plan: TritonGemm, runtime: Runtime) -> None:
        super().__init__(plans, runtime)
        self._plan = plan
        self._width = plan.spec.n
        self._k = plan.spec.k
        self._dtype = plan.spec.dtype
        self._last_tokens = plan.last_tokens
        self._permuter = plan.permuter
        self._configs = [self._adapt(config) for config in plan.configs]

    def _adapt(self, config: GemmConfig) -> GemmConfig:
        return replace(
            config,
            activations=self._shared(config.activations),
            max_splits=min(config.max_splits, MAX_PARTS),
        )

    def _configs_within(self, limits: Limits) -> list[GemmConfig]:
        # This goes by the table's ranges, which do not depend on the SM count.
        return [config for config in self._configs if config.span.first <= limits.tokens]

    def activations_at(self, tokens: int) -> Activations:
        return self._configs[bisect_left(self._last_tokens, tokens)].activations

    def activations_within(self, limits: Limits) -> list[Activations]:
        return list(dict.fromkeys(config.activations for config in self._configs_within(limits)))

    def scratch_bytes(self, limits: Limits) -> int:
        most = 0
        for config, last in zip(self._configs_within(limits), self._last_tokens, strict=False):
            tokens = min(last, limits.tokens)
            outputs = tokens * self._width
            part_bytes = outputs * self._dtype.itemsize
            if config.max_splits > 1:
                part_bytes = max(part_bytes, config.part_bytes(tokens, self._width))
            input_bytes = self._operand_bytes(config.activations, tokens)
            if self._permuter is not None:
                input_bytes *= 1 + self._num_layers
            most = max(most, input_bytes + part_bytes)
        return most

    @abstractmethod
    def run(
        self, buffers: Sequence[Buffers], operands: Sequence[Operand], into: Tensor | None = None
    ) -> list[Tensor]:
        """A result that is only one part is written to `into`, if that is given."""

    def run_summed(
        self, buffers: Sequence[Buffers], operands: Sequence[Operand], out: Tensor | None = None
    ) -> Tensor:
        first_layer = self.run(buffers, operands, out)[0]
        count, tokens, _ = first_layer.shape
        width = self._width
        # The parts of the other layers lie beside those of the first.
        parts = first_layer.as_strided((count, tokens, width), (tokens * width, width, 1))
        if count == 1:
            return parts[0]
        if out is None:
            out = parts.new_empty((tokens, width), dtype=self._dtype)
        self._plan.sum_splits(parts, out)
        return out

    def summing_binaries(self, limits: Limits) -> list[Binary]:
        may_split = any(config.max_splits > 1 for config in self._configs_within(limits))
        return [self._plan.sum_binary] if may_split else []

    def _allocate(
        self, config: GemmConfig, like: Tensor, splits: int, tokens: int, into: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the parts, and the kernel's `out` and `partial`. It writes only one of those."""
        if splits > 1:
            parts = like.new_empty((splits, tokens, self._width), dtype=torch.float32)
            return parts, parts.view(self._dtype), parts
        if into is None:
            parts = like.new_empty((1, tokens, self._width), dtype=self._dtype)
        else:
            parts = into[None]
        return parts, parts, parts.view(torch.float32) if config.variant.split_k else None


class SingleProduct(_TritonProduct):
    """One layer, on the `gemm` binaries of its own plan."""

    def __init__(self, plan: TritonGemm, runtime: Runtime) -> None:
        super().__init__([plan], plan, runtime)

    def binaries(self, limits: Limits) -> list[Binary]:
        return []

    @cached_property
    def without_split_k(self) -> "SingleProduct":
        product = SingleProduct(self._plan, self.runtime)
        product._configs = [replace(config, max_splits=1) for config in self._configs]
        return product

    def run(
        self, buffers: Sequence[Buffers], operands: Sequence[Operand], into: Tensor | None = None
    ) -> list[Tensor]:
        layer = buffers[0]
        x, x_scales, row_scales = operands[0]
        if self._permuter is not None:
            (x,) = self._permuter.run(x, buffers)
        tokens = x.shape[0]
        config = self._configs[bisect_left(self._last_tokens, tokens)]
        grid = config.grid(tokens)
        parts, out, partial = self._allocate(config, x, grid[1], tokens, into)
        bias = layer.get("bias")
        self.runtime.launch(
            config.binary,
            grid,
            x,
            x_scales,
            row_scales,
            layer["weight_values"],
            layer.get("weight_scales"),
            layer.get("weight_global_scale"),
            # A bias of size 0 is not read, so any tensor of the right dtype will do.
            out if bias is None else bias,
            out,
            partial,
            tokens,
            self._width,
            self._k,
            x.stride(0),
            0 if bias is None else self._width,
            launch_mode.dependent,
        )
        return [parts]


class JoinedProduct(_TritonProduct):
    """Two or three layers, on `joined_gemm`. Their parts are views of one tensor."""

    def __init__(self, plans: Sequence[TritonGemm], runtime: Runtime) -> None:
        self._widths = [plan.spec.n for plan in plans]
        # The kernel always takes three layers. One that is missing has no columns.
        self._three_widths = [*self._widths, 0][:MAX_LAYERS]
        first = plans[0]
        wide = TritonGemm(replace(first.spec, n=sum(self._widths)), runtime, first.table)
        # Tuning times the wide layer under the table in force. Beside b12x, a plan may quantize at
        # other token counts, and a tile that suits one form of input may not build for the other.
        if wide.spans == TritonGemm(wide.spec, runtime, load_table(runtime.target.arch)).spans:
            self.joined_specs = (wide.spec,)
            wide = as_measured(wide)
        super().__init__(plans, wide, runtime)

    def _adapt(self, config: GemmConfig) -> GemmConfig:
        gemm = config.binary
        pointers = dict(gemm.pointers)
        for name in _POINTERS_OF_A_LAYER:
            pointers[f"second_{name}"] = pointers[f"third_{name}"] = pointers[name]
        has_norm = self._has_norm(config)
        narrow, wide = (self._dtype, torch.float32) if has_norm else (None, None)
        binary = JOINED_GEMM.binary(
            **pointers,
            hidden_ptr=narrow,
            sum_ptr=narrow,
            narrow_parts_ptr=narrow,
            wide_parts_ptr=wide,
            norm_weight_ptr=narrow,
            squares_ptr=wide,
            NORM_BLOCK=_NORM_BLOCK,
            **gemm.constants,
            warps=gemm.warps,
            stages=gemm.stages,
            # Or the assembler saves registers by waiting for each part before the next.
            all_registers=gemm.all_registers or has_norm,
        )
        column_tiles = sum(ceil_div(width, config.variant.block_n) for width in self._widths)
        return replace(super()._adapt(config), binary=binary, column_tiles=column_tiles)

    def binaries(self, limits: Limits) -> list[Binary]:
        return [config.binary for config in self._configs_within(limits)]

    def scratch_bytes(self, limits: Limits) -> int:
        size = super().scratch_bytes(limits)
        config = self._configs[0]
        if self._has_norm(config):
            rows = config.column_tiles * self._k * self._dtype.itemsize
            squares = MAX_PARTS * torch.float32.itemsize
            size += min(limits.tokens, MAX_TOKENS_WITH_NORM) * (rows + squares)
        return size

    def _has_norm(self, config: GemmConfig) -> bool:
        """Whether a variant is built with the first half of a norm."""
        if self.input_spec.batch_invariant:
            # A norm in two halves rounds in other places than the one that long batches take.
            return False
        if self._permuter is not None:
            # A program prepares a range of columns, and act-order needs the whole row.
            return False
        # In float16, a row that is not yet normalized could overflow, or lose its small values.
        has_range = self._dtype == torch.bfloat16
        return has_range and config.span.first == 1 and config.activations.quantizer is None

    def takes_norm(self, buffers: Sequence[Buffers], residual: Residual) -> bool:
        """Whether `run_with_norm` is possible for these inputs, and worth it."""
        hidden, pending = residual
        tokens = hidden.shape[0]
        config = self._configs[0]
        if tokens > min(MAX_TOKENS_WITH_NORM, config.span.last) or not self._has_norm(config):
            return False
        # The norm's factor would scale a bias too.
        if any(layer.get("bias") is not None for layer in buffers):
            return False
        # Each column tile reads the stream, the norm's weight and the parts.
        bytes_per_tile = 2 * hidden.nbytes
        if pending is not None:
            # The branch's own norm needs whole rows before anything is added.
            if pending.norm is not None:
                return False
            bytes_per_tile += pending.parts.nbytes
        target = self.runtime.target
        per_sm = _HOPPER_NORM_BYTES_PER_SM if target.arch == HOPPER else _NORM_BYTES_PER_SM
        return config.column_tiles * bytes_per_tile <= per_sm * target.sm_count

    def run_with_norm(
        self, buffers: Sequence[Buffers], residual: Residual, norm: Norm
    ) -> tuple[Tensor, list[Tensor], LateNorm]:
        """Return the new stream, the parts of its norm's product, and what those still lack."""
        hidden, pending = aligned(residual.hidden), residual.pending
        tokens = hidden.shape[0]
        config = self._configs[0]
        grid = config.grid(tokens)
        stream = hidden.new_empty((tokens, self._k))
        rows = hidden.new_empty((config.column_tiles * tokens, self._k))
        squares = hidden.new_empty((tokens, grid[1]), dtype=torch.float32)
        weight, weight_offset, eps, _ = norm_arguments(norm, hidden)
        norm_inputs = (
            1,
            hidden,
            hidden.stride(0),
            stream,
            *branch_arguments(pending, hidden),
            1.0 if pending is None else pending.scale,
            weight,
            weight_offset,
            squares,
        )
        parts = self._launch(config, grid, tokens, buffers, [(rows, None, None)], norm_inputs)
        return stream, parts, LateNorm(squares, self._k, eps)

    def run(
        self, buffers: Sequence[Buffers], operands: Sequence[Operand], into: Tensor | None = None
    ) -> list[Tensor]:
        x, _, _ = operands[0]
        tokens = x.shape[0]
        config = self._configs[bisect_left(self._last_tokens, tokens)]
        norm_inputs: tuple[object, ...] = _CANNOT_START_NORM
        if self._has_norm(config):
            # None of these is read, but each pointer needs a tensor of its dtype.
            wide = x.view(torch.float32)
            norm_inputs = 0, x, 0, x, x, wide, 0, 0, 0, 0, 1.0, x, 0.0, wide
        if self._permuter is not None:
            operands = [(rows, None, None) for rows in self._permuter.run(x, buffers)]
        grid = config.grid(tokens)
        return self._launch(config, grid, tokens, buffers, operands, norm_inputs, into)

    def _launch(
        self,
        config: GemmConfig,
        grid: Grid,
        tokens: int,
        buffers: Sequence[Buffers],
        operands: Sequence[Operand],
        norm_inputs: tuple[object, ...],
        into: Tensor | None = None,
    ) -> list[Tensor]:
        # Of two layers, the second also stands in for the third.
        first, second, third = buffers[0], buffers[1], buffers[-1]
        first_n, second_n, third_n = self._three_widths
        first_x, first_x_scales, first_row_scales = operands[0]
        second_x, second_x_scales, second_row_scales = operands[1 if len(operands) > 1 else 0]
        third_x, third_x_scales, third_row_scales = operands[-1]
        first_bias = first.get("bias")
        second_bias = second.get("bias")
        third_bias = third.get("bias")

        parts, out, partial = self._allocate(config, first_x, grid[1], tokens, into)
        # Spelled out, since building groups of arguments would add to the host time of every call.
        # A bias of size 0 is not read, so any tensor of the right dtype will do.
        self.runtime.launch(
            config.binary,
            grid,
            first_x,
            first_x_scales,
            first_row_scales,
            first["weight_values"],
            first.get("weight_scales"),
            first.get("weight_global_scale"),
            out if first_bias is None else first_bias,
            0 if first_bias is None else first_n,
            first_n,
            second_x,
            second_x_scales,
            second_row_scales,
            second["weight_values"],
            second.get("weight_scales"),
            second.get("weight_global_scale"),
            out if second_bias is None else second_bias,
            0 if second_bias is None else second_n,
            second_n,
            third_x,
            third_x_scales,
            third_row_scales,
            third["weight_values"],
            third.get("weight_scales"),
            third.get("weight_global_scale"),
            out if third_bias is None else third_bias,
            0 if third_bias is None else third_n,
            third_n,
            out,
            partial,
            tokens,
            self._k,
            first_x.stride(0),
            launch_mode.dependent,
            *norm_inputs,
        )
        return list(parts.split_with_sizes(self._widths, 2))
