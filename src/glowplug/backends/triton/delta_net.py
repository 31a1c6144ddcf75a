"""Gated DeltaNet: one kernel for decode, and four more for the sequences of a prefill."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug.backends.base import Refusal, Route
from glowplug.backends.triton.base import HOPPER, VECTOR, TritonPlan, aligned
from glowplug.backends.triton.kernels.delta_chunks import (
    DELTA_CONVOLVE,
    DELTA_NORM,
    DELTA_PREPARE,
    DELTA_SCAN,
)
from glowplug.backends.triton.kernels.delta_step import DELTA_STEP
from glowplug.backends.triton.tables import Table
from glowplug.jit.binary import Binary, Kernel
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.delta_net import DeltaNetCall, DeltaNetPlan, DeltaNetSpec
from glowplug.ops.limits import Limits

# A larger state does not fit in the registers of one program.
_MAX_HEAD_DIM = 128
_MAX_CONV_SIZE = 8
# The least size of a product's operand.
_MIN_BLOCK = 16
_CHUNK = 64
# Sequences of up to this many tokens, as in speculative decoding, are run a token at a time.
_MAX_STEPS = 8


class Tiles(NamedTuple):
    """How the kernels divide their work. `scan_values` is the scan's share of a value head."""

    step_warps: int = 4
    convolve_tokens: int = 64
    # With no more threads than channels, Triton moves the inputs to the layout of the weights.
    convolve_warps: int = 8
    prepare_warps: int = 4
    scan_values: int = 32
    scan_warps: int = 8
    scan_stages: int = 2
    norm_warps: int = 4


# The tiles of the step, the scan and the norm are measured on an H100, with 16 key heads and 32
# value heads of 128. Other GPUs get the same, unmeasured, with one stage less to fit their shared
# memory. Those of the other two kernels are chosen from their machine code, and are not timed.
_HOPPER_TILES = Tiles(scan_stages=3)


class TritonDeltaNet(TritonPlan[DeltaNetSpec], DeltaNetPlan):
    """A batch-invariant layer runs every sequence a token at a time, as a decode step does."""

    def __init__(
        self, spec: DeltaNetSpec, runtime: Runtime, table: Table, tiles: Tiles | None = None
    ) -> None:
        super().__init__(spec, runtime, table)
        _check_sizes(spec)
        if tiles is None:
            tiles = _HOPPER_TILES if runtime.target.arch == HOPPER else Tiles()
        self.batch_invariant = spec.batch_invariant
        method = "a token at a time"
        if not spec.batch_invariant:
            method += f", or in chunks of {_CHUNK} for a sequence of over {_MAX_STEPS}"
        self.routes = (Route(1, None, activations="a16", method=method),)

        block_v = max(_MIN_BLOCK, next_power_of_two(spec.value_dim))
        self._scan_values = min(tiles.scan_values, block_v)
        self._constants = {
            "GROUP": spec.group_size,
            "KEY_DIM": spec.key_dim,
            "VALUE_DIM": spec.value_dim,
            "CONV_SIZE": spec.conv_size,
            "BLOCK_K": max(_MIN_BLOCK, next_power_of_two(spec.key_dim)),
            "BLOCK_V": block_v,
            "BLOCK_TAPS": next_power_of_two(spec.conv_size),
            "CHUNK": _CHUNK,
            "PDL": has_dependent_launch(runtime),
        }
        self._step = self._binary(DELTA_STEP, warps=tiles.step_warps)
        self._convolve = self._binary(
            DELTA_CONVOLVE, CHUNK=tiles.convolve_tokens, warps=tiles.convolve_warps
        )
        self._prepare = self._binary(DELTA_PREPARE, warps=tiles.prepare_warps)
        self._scan = self._binary(
            DELTA_SCAN, BLOCK_V=self._scan_values, warps=tiles.scan_warps, stages=tiles.scan_stages
        )
        self._norm = self._binary(DELTA_NORM, warps=tiles.norm_warps)

    def _binary(self, kernel: Kernel, **options: Any) -> Binary:
        """Give the kernel those of the layer's dtypes and constants that it takes."""
        pointers = dict.fromkeys(("slots_ptr", "new_slots_ptr", "starts_ptr"), torch.int32)
        pointers |= dict.fromkeys(("state_ptr", "g_ptr"), torch.float32)
        arguments: dict[str, Any] = {}
        for name in kernel.parameters:
            if name.endswith("_ptr"):
                arguments[name] = pointers.get(name, self.spec.dtype)
            elif name in self._constants:
                arguments[name] = self._constants[name]
        return kernel.binary(**arguments | options)

    def binaries(self, limits: Limits) -> list[Binary]:
        if not self._takes_chunks(limits.tokens):
            return [self._step]
        return [self._step, self._convolve, self._prepare, self._scan, self._norm]

    def scratch_bytes(self, limits: Limits) -> int:
        if not self._takes_chunks(limits.tokens):
            return 0
        return sum(prod(shape) * dtype.itemsize for shape, dtype in self._scratch(limits.tokens))

    def _takes_chunks(self, max_query_len: int) -> bool:
        return max_query_len > _MAX_STEPS and not self.batch_invariant

    def _scratch(self, num_tokens: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Return the shapes and dtypes of Q, K, V, T, P and `g`, as `delta_chunks.py` has them."""
        spec = self.spec
        keys = spec.num_key_heads, num_tokens, spec.key_dim
        rows = spec.num_value_heads, num_tokens
        shapes = keys, keys, (*rows, spec.value_dim), (*rows, _CHUNK), (*rows, _CHUNK)
        return [*((shape, spec.dtype) for shape in shapes), (rows, torch.float32)]

    def run(self, buffers: Buffers, *inputs: Any) -> Tensor:
        given = DeltaNetCall(*inputs)
        call = _fit_to_launch(given)
        spec = self.spec
        num_tokens, num_seqs, num_heads = len(call.q), len(call.slots), spec.num_value_heads
        out = call.q.new_empty(num_tokens, num_heads, spec.value_dim)
        takes_chunks = self._takes_chunks(min(call.max_query_len, num_tokens))
        max_steps = _MAX_STEPS if takes_chunks else MAX_COUNT
        sizes = num_tokens, num_seqs, len(call.state), num_heads, max_steps
        if takes_chunks:
            self._run_chunks(call, out, sizes)
        # This comes last, since it overwrites the history that the chunks start from.
        self.runtime.launch(
            self._step,
            (num_seqs + 1, num_heads, 1),
            *call.inputs,
            *call.weights,
            call.history,
            call.state,
            out,
            call.slots,
            call.new_slots,
            call.cu_seqlens_q,
            *sizes,
            *_strides(*call.inputs),
            spec.eps,
        )
        for original, used in ((given.history, call.history), (given.state, call.state)):
            if used is not original:
                original.copy_(used)
        return out

    def _run_chunks(self, call: DeltaNetCall, out: Tensor, sizes: tuple[int, ...]) -> None:
        num_tokens, num_seqs, num_slots, num_heads, max_steps = sizes
        scratch = [out.new_empty(shape, dtype=dtype) for shape, dtype in self._scratch(num_tokens)]
        unit_q, unit_k, mixed_v, t, p, g = scratch
        metadata = call.slots, call.cu_seqlens_q, *sizes
        convolved_chunks = num_tokens // self._convolve.constants["CHUNK"] + num_seqs
        self.runtime.launch(
            self._convolve,
            (convolved_chunks, 2 * self.spec.num_key_heads + num_heads, 1),
            *(call.q, call.k, call.v, call.conv, call.history),
            *(unit_q, unit_k, mixed_v),
            *metadata,
            *_strides(call.q, call.k, call.v),
        )
        by_chunk = num_tokens // _CHUNK + num_seqs, num_heads, 1
        self.runtime.launch(
            self._prepare,
            by_chunk,
            *(call.b, call.a, call.a_log, call.dt_bias),
            *(unit_q, unit_k, t, p, g),
            *metadata,
            *_strides(call.b, call.a),
        )
        self.runtime.launch(
            self._scan,
            (num_seqs, num_heads, ceil_div(self.spec.value_dim, self._scan_values)),
            *scratch,
            call.state,
            out,
            call.slots,
            call.new_slots,
            call.cu_seqlens_q,
            num_tokens,
            num_slots,
            num_heads,
            max_steps,
        )
        self.runtime.launch(
            self._norm,
            by_chunk,
            out,
            call.z,
            call.norm,
            *metadata,
            *_strides(call.z),
            self.spec.eps,
        )


def _check_sizes(spec: DeltaNetSpec) -> None:
    for name, size in (("key_dim", spec.key_dim), ("value_dim", spec.value_dim)):
        if size % VECTOR or size > _MAX_HEAD_DIM:
            raise Refusal(
                f"Triton needs a {name} of at most {_MAX_HEAD_DIM} that {VECTOR} divides; "
                f"it is {size}"
            )
    if spec.conv_size > _MAX_CONV_SIZE:
        raise Refusal(
            f"Triton needs a conv_size of at most {_MAX_CONV_SIZE}; it is {spec.conv_size}"
        )


def _fit_to_launch(call: DeltaNetCall) -> DeltaNetCall:
    """Replace each tensor that breaks a promise of the kernels by a copy."""
    q, k, v, z = (aligned(each) for each in (call.q, call.k, call.v, call.z))
    b, a = (each if each.stride(2) == 1 else each.contiguous() for each in (call.b, call.a))
    return DeltaNetCall(
        *(q, k, v, z, b, a),
        conv=aligned(call.conv.contiguous().view(-1)),
        a_log=call.a_log.contiguous(),
        dt_bias=call.dt_bias.contiguous(),
        norm=aligned(call.norm),
        history=aligned(call.history),
        state=aligned(call.state),
        slots=call.slots.contiguous(),
        cu_seqlens_q=call.cu_seqlens_q.contiguous(),
        max_query_len=call.max_query_len,
        new_slots=call.new_slots.contiguous(),
    )


def _strides(*inputs: Tensor) -> list[int]:
    """Return the strides between tokens and between key heads, for each input in turn."""
    return [stride for each in inputs for stride in each.stride()[:2]]
