"""Gate, up and the activation of a dense MLP in one launch, for a few tokens in 16 bits."""

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug._util.launch_mode import launch_mode
from glowplug.backends.triton.activations import Activations
from glowplug.backends.triton.base import HOPPER, TCGEN05_ARCHS
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.triton.kernels.joined import GATED_GEMM
from glowplug.backends.triton.tables import Variant
from glowplug.backends.triton.weighted import weight_bytes
from glowplug.formats import get_format
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.residency import RESERVED_SHARED_BYTES
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

# Only the tiles for Hopper have been timed. The other numbers here are unmeasured defaults.

# The activation needs whole sums, so K cannot be split, and only narrow tiles make many programs.
# This is the fewest rows that `wgmma` takes, and that leave each thread a word of block scales.
BLOCK_N = 64
_WARPS = 4
# Where the table's own tile is too narrow for `wgmma`, `mma.sync` is the faster one here too.
_NARROW_BLOCK_N, _NARROW_WARPS, _NARROW_STAGES = 32, 2, 4
_MAX_BLOCK_M = 32
_MIN_STAGES, _MAX_STAGES = 3, 5
# A wide layer has more tiles than the GPU has SMs. Two on an SM spare it a second wave.
_PROGRAMS_PER_SM = 2
# Half of a GPU's SMs are taken to keep its memory busy, and this many to do so on any GPU.
_MOST_PROGRAMS_NEEDED = 96
# What one SM reads in the time that a launch costs: 32 GB/s for 3 us.
_BYTES_PER_LAUNCH = 96_000


def decode_ranges(plan: TritonGemm) -> list[tuple[int, Variant]]:
    """Return the last token count and the table's tile of each range that a gated product takes."""
    ranges = []
    for span in plan.spans:
        block_m = span.variant.block_m
        # The kernel has one tile of rows. Taller tiles would leave too little shared memory.
        if span.quantized or not span.first <= block_m <= _MAX_BLOCK_M:
            break
        ranges.append((min(span.last, block_m), span.variant))
        if span.last > block_m:
            break
    return ranges


class GatedProduct:
    """`act(x @ gate.T + bias) * (x @ up.T + bias)`. `products.gated_product_for` gives one.

    Attributes:
        width: The columns of the result.
        notes: Why it covers no token count on this GPU, if so.
    """

    notes: tuple[str, ...] = ()

    def __init__(
        self, plans: Sequence[TritonGemm], act_fn: str, runtime: Runtime, ranks: int = 1
    ) -> None:
        """`plans` are those of gate and up, or that of one layer which stores gate above up.

        A share of a layer that is split over `ranks` is covered wherever the whole layer would be.
        So splitting a block adds no launch here.
        """
        plan = plans[0]
        self.runtime = runtime
        self._spec = plan.spec
        self._permuter = plan.permuter
        is_stacked = len(plans) == 1
        self.width = plan.spec.n // 2 if is_stacked else plan.spec.n
        self._up_first_row = self.width if is_stacked else 0
        self._programs_of_all_ranks = ceil_div(ranks * self.width, BLOCK_N)
        ranges = decode_ranges(plan)
        self._last_tokens = [last for last, _ in ranges]
        variants = [self._variant(in_table) for _, in_table in ranges]
        self._binaries = [self._binary(plan, variant, act_fn) for variant in variants]
        self._grids = [(ceil_div(self.width, variant.block_n), 1, 1) for variant in variants]

        self._max_tokens = self._last_tokens[-1]
        sm_count = runtime.target.sm_count
        if not self._is_worth_it(min(ceil_div(sm_count, 2), _MOST_PROGRAMS_NEEDED)):
            self._max_tokens = 0
            self.notes = (
                f"the MLP's activation takes a launch of its own: without split-K, {self.width} "
                f"columns would occupy only {ceil_div(self.width, BLOCK_N)} of {sm_count} SMs",
            )

    def _binary(self, plan: TritonGemm, variant: Variant, act_fn: str) -> Binary:
        activations = Activations(plan.spec, self.runtime)
        arguments = plan.main_loop_arguments(variant, activations, plan.spec.k)
        del arguments["x_scale_ptr"], arguments["row_scale_ptr"]
        if variant.block_m == _MAX_BLOCK_M:
            # Or the assembler spills, to fit a third program that shared memory would keep out.
            arguments["all_registers"] = True
        return GATED_GEMM.binary(
            **arguments,
            bias_ptr=plan.spec.dtype,
            up_ptr=arguments["w_ptr"],
            up_scale_ptr=arguments["scale_ptr"],
            up_global_ptr=arguments["global_ptr"],
            up_bias_ptr=plan.spec.dtype,
            out_ptr=plan.spec.dtype,
            ACT_FN=act_fn,
            PDL=has_dependent_launch(self.runtime),
        )

    def _variant(self, in_table: Variant) -> Variant:
        """Return the tile, with as many stages as leave room for the SM's other program."""
        target = self.runtime.target
        block_m = in_table.block_m
        is_quantized = get_format(self._spec.format).quantized
        if target.arch == HOPPER and is_quantized and in_table.block_n < BLOCK_N:
            return Variant(block_m, _NARROW_BLOCK_N, _NARROW_WARPS, _NARROW_STAGES, swap=True)
        # 16-bit weights take half as many columns, so that no step reads over 128 bytes of a row.
        block_k = 128 if is_quantized else 64
        step_bytes = self._weight_bytes(block_k) + block_m * block_k * self._spec.dtype.itemsize
        # `shared_bytes` allows for what CUDA reserves for one program, but not for the other.
        room = target.shared_bytes - RESERVED_SHARED_BYTES
        stages = room // _PROGRAMS_PER_SM // step_bytes
        if target.arch != HOPPER and target.arch not in TCGEN05_ARCHS:
            # These tensor cores read registers, so one stage needs no shared memory.
            stages += 1
        stages = max(_MIN_STAGES, min(stages, _MAX_STAGES))
        return Variant(block_m, BLOCK_N, warps=_WARPS, stages=stages, block_k=block_k, swap=True)

    def _weight_bytes(self, columns: int) -> int:
        """Return the size of this many columns of one program's rows of gate and up."""
        return int(2 * BLOCK_N * columns * weight_bytes(self._spec))

    def _is_worth_it(self, programs_needed: int) -> bool:
        """Whether the time lost to idle SMs is less than that of the launch which is spared."""
        idle_share = 1 - self._programs_of_all_ranks / programs_needed
        return idle_share * self._weight_bytes(self._spec.k) <= _BYTES_PER_LAUNCH

    def covers(self, tokens: int) -> bool:
        """Whether `run` takes this token count."""
        return tokens <= self._max_tokens

    def always_covers(self, limits: Limits) -> bool:
        """Whether it covers every token count within `limits`, whatever the SM count."""
        return limits.tokens <= self._last_tokens[-1] and self._is_worth_it(_MOST_PROGRAMS_NEEDED)

    def binaries(self, limits: Limits) -> list[Binary]:
        """Return all that it may launch within `limits`, whatever the SM count."""
        return self._binaries[: bisect_left(self._last_tokens, limits.tokens) + 1]

    def run(self, buffers: Sequence[Buffers], x: Tensor) -> Tensor:
        """x: aligned [tokens, k] -> [tokens, width]. `buffers` has an entry for each layer."""
        tokens = x.shape[0]
        width = self.width
        gate, up = buffers[0], buffers[-1]
        if self._permuter is not None:
            # One layer stores both, so they have one order.
            (x,) = self._permuter.run(x, buffers)
        out = x.new_empty((tokens, width))
        bias, up_bias = gate.get("bias"), up.get("bias")
        index = bisect_left(self._last_tokens, tokens)
        self.runtime.launch(
            self._binaries[index],
            self._grids[index],
            x,
            gate["weight_values"],
            gate.get("weight_scales"),
            gate.get("weight_global_scale"),
            # A bias of size 0 is not read, so any tensor of the right dtype will do.
            out if bias is None else bias,
            0 if bias is None else width,
            up["weight_values"],
            up.get("weight_scales"),
            up.get("weight_global_scale"),
            out if up_bias is None else up_bias,
            0 if up_bias is None else width,
            self._up_first_row,
            out,
            tokens,
            width,
            self._spec.k,
            x.stride(0),
            launch_mode.dependent,
        )
        return out
