"""Split-KV on the host: how many splits decode attention gets, and the launches that merge them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.kernels.splits import MERGE_QUANTIZE, MERGE_SPLITS
from glowplug.backends.triton.operands import OperandWriter
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec, GemmSpec

MAX_SPLITS = 64
# The least keys in a split; both are unmeasured. A short split is about one tile, and is made only
# while it gets an SM that would be idle. Where programs compete, a split of fewer keys than a long
# one would spend its time filling the pipeline.
SHORT_KEYS = 64
LONG_KEYS = 256
# The float32 columns that a warp merges, with one 16-byte load for each thread and split.
_WARP_COLUMNS = 32 * 4
# Chosen from the machine code, not timed. With more warps, a thread has too few registers.
_PART_WARPS = 2
_ROW_WARPS = 16


class Splits(NamedTuple):
    """What decode attention leaves to be merged. `kernels/splits.py` explains the fields."""

    partial: Tensor
    lse: Tensor
    seq_lens: Tensor
    starts: Tensor
    decode_rows: int
    window: int
    splits: int
    short_splits: int


# Every layer of a step asks the same.
@lru_cache(maxsize=256)
def _choose_splits(programs: int, window: int, sm_count: int, wanted: int) -> tuple[int, int]:
    """Return the grid's splits, and how many may be short. Each split takes `programs`."""
    short_splits = sm_count // programs
    if window < 2 * LONG_KEYS:
        # Launching the merge would cost more than the splits save.
        return 1, short_splits
    warranted = max(min(ceil_div(window, SHORT_KEYS), short_splits), window // LONG_KEYS)
    return max(1, min(warranted, wanted // programs, MAX_SPLITS)), short_splits


class KeySplitter:
    """Chooses the splits of one attention layer, and merges them.

    Attributes:
        binary: What `merge` launches.
    """

    def __init__(self, spec: AttentionSpec, runtime: Runtime, programs_per_sm: int) -> None:
        self._spec = spec
        self._runtime = runtime
        self._sm_count = runtime.target.sm_count
        # How many programs fill the GPU.
        self._wanted_programs = programs_per_sm * self._sm_count
        block_d = next_power_of_two(spec.head_dim)
        self.binary = MERGE_SPLITS.binary(
            partial_ptr=torch.float32,
            lse_ptr=torch.float32,
            rows_ptr=spec.dtype,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            out_lse_ptr=torch.float32,
            GROUP=spec.group_size,
            HEAD_DIM=spec.head_dim,
            SHORT_KEYS=SHORT_KEYS,
            LONG_KEYS=LONG_KEYS,
            BLOCK_D=block_d,
            PDL=has_dependent_launch(runtime),
            warps=ceil_div(block_d, _WARP_COLUMNS),
            # Or the assembler saves registers by waiting for some splits before it loads others.
            all_registers=True,
        )

    def allocate(self, seq_lens: Tensor, starts: Tensor, decode_rows: int, window: int) -> Splits:
        """Return room for as many splits as a sequence of `window` keys would use."""
        programs = seq_lens.numel() * self._spec.num_kv_heads
        splits, short_splits = _choose_splits(
            programs, window, self._sm_count, self._wanted_programs
        )
        if splits == 1:
            # The kernel stores no partial result, but still needs the pointers.
            partial = lse = starts.new_empty((1,), dtype=torch.float32)
        else:
            rows = programs * decode_rows * splits
            partial = starts.new_empty((rows, self._spec.head_dim), dtype=torch.float32)
            lse = partial.new_empty((rows,))
        return Splits(partial, lse, seq_lens, starts, decode_rows, window, splits, short_splits)

    def splits_only_a_share(self, num_seqs: int, ranks: int) -> bool:
        """Whether this batch leaves room for splits only since other ranks have the other heads."""
        programs = num_seqs * self._spec.num_kv_heads
        return self._wanted_programs // (programs * ranks) < 2 <= self._wanted_programs // programs

    def scratch_bytes(self, decode_rows: int) -> int:
        # Splitting never makes more programs than are wanted, and each writes its rows once.
        rows = self._wanted_programs * decode_rows
        # A row is a partial result and its log-sum-exp.
        return rows * (self._spec.head_dim + 1) * torch.float32.itemsize

    def merge(self, out: Tensor, pending: Splits, out_lse: Tensor | None = None) -> None:
        """Complete `out: [tokens, ...]` in place, and likewise `out_lse: [tokens, heads]`."""
        partial, lse, seq_lens, starts, decode_rows, window, splits, short_splits = pending
        kv_heads = self._spec.num_kv_heads
        self._runtime.launch(
            self.binary,
            (seq_lens.numel() * kv_heads, decode_rows, 1),
            partial,
            lse,
            out,
            seq_lens,
            starts,
            # A pointer that is not written still needs a tensor of its dtype.
            lse if out_lse is None else out_lse,
            0 if out_lse is None else 1,  # store_lse
            out.shape[0],
            kv_heads,
            window,
            splits,
            short_splits,
        )


class MergeQuantize(OperandWriter):
    """Merges attention's splits and quantizes the result for the product `spec`, in one launch.

    It gives the codes that `KeySplitter.merge` and then `activations.prepare` would.

    Attributes:
        binary: What `run` launches.

    Raises:
        Refusal: The format needs a whole row in one program, and the rows are too wide for that.
    """

    widest = 16384
    # Unmeasured. A longer batch is mostly prefill, whose rows the ordinary quantizer reads faster,
    # and there one more launch hardly counts.
    most_tokens = 512

    def __init__(self, attention: AttentionSpec, spec: GemmSpec, activations: Activations) -> None:
        super().__init__(spec, activations)
        width = attention.num_heads * attention.head_dim
        if spec.k != width:
            raise ValueError(f"the product must take attention's {width} values; it takes {spec.k}")
        if self.needs_whole_rows and width > self.widest:
            raise Refusal(f"the merge holds rows of up to {self.widest} values; these have {width}")
        self._kv_heads = attention.num_kv_heads
        warps = _PART_WARPS
        chunks = 1
        if self.needs_whole_rows:
            warps = min(next_power_of_two(ceil_div(width, _WARP_COLUMNS)), _ROW_WARPS)
            chunks = ceil_div(width, warps * _WARP_COLUMNS)
        self._programs_per_row = ceil_div(width, chunks * warps * _WARP_COLUMNS)
        self.binary = MERGE_QUANTIZE.binary(
            partial_ptr=torch.float32,
            lse_ptr=torch.float32,
            rows_ptr=attention.dtype,
            lens_ptr=torch.int32,
            starts_ptr=torch.int32,
            **self.operand_variant(),
            GROUP=attention.group_size,
            HEAD_DIM=attention.head_dim,
            SHORT_KEYS=SHORT_KEYS,
            LONG_KEYS=LONG_KEYS,
            CHUNKS=chunks,
            BLOCK=warps * _WARP_COLUMNS,
            PDL=has_dependent_launch(self.runtime),
            warps=warps,
            all_registers=True,
        )

    def run(self, out: Tensor, pending: Splits, input_scales: Sequence[Tensor]) -> list[Operand]:
        """Take what `TritonAttention.run_unmerged` gave, and return an operand for each scale.

        `out` stays as it is, so it still lacks the rows that were split.
        """
        partial, lse, seq_lens, starts, decode_rows, window, splits, short_splits = pending
        tokens = out.shape[0]
        operands, operand_arguments = self.allocate(out, tokens, input_scales)
        self.runtime.launch(
            self.binary,
            (tokens, self._programs_per_row, 1),
            partial,
            lse,
            out,
            seq_lens,
            starts,
            seq_lens.numel(),
            self._kv_heads,
            decode_rows,
            window,
            splits,
            short_splits,
            *operand_arguments,
        )
        return operands
