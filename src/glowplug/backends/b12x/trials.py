"""Run each bucket of a plan on random stand-ins, and compare the result with the reference.

The layer's own weights are not used: they may not be loaded yet, and zeros would pass any check.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from glowplug.backends.b12x.base import Bucket
from glowplug.errors import TrialError
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import FP8, ceil_div
from glowplug.ops import attention, gemm, moe

# Calls repeat this many distinct tokens, so that one small reference serves all buckets.
_DISTINCT_TOKENS = 8
_COMPARED_ROWS = 64
# The reference expands a weight to float32, so it is given this many rows at a time.
_REFERENCE_ROWS = 1024


class Trial(ABC):
    """Without `checks`, large tensors are left unwritten, and calls only make b12x compile."""

    def __init__(self, plan: Any, checks: bool) -> None:
        self.plan, self.spec, self.checks = plan, plan.spec, checks
        self.device = plan.runtime.device
        # On the host, so that a trial is the same on every machine.
        self._generator = torch.Generator().manual_seed(0)

    @abstractmethod
    def run(self, bucket: Bucket) -> None:
        """Raise `TrialError` if the result is wrong."""

    def _normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        return values.to(self.device, self.spec.dtype)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        values = torch.randint(low, high, shape, generator=self._generator, device="cpu")
        return values.to(self.device)

    def _compare(self, bucket: Bucket, out: Tensor, expected: Tensor) -> None:
        tolerance = self.plan.tolerance
        out, expected = out.float().flatten(1), expected.flatten(1)
        error = ((out - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-6)).max().item()
        if not error <= tolerance:
            raise TrialError(
                f"for {bucket} it is off by {error:.2g} from the reference, where {tolerance} "
                "is allowed"
            )


class _WeightedTrial(Trial):
    def _bytes(self, low: int, high: int, *shape: int) -> Tensor:
        """Random bytes, of which the host draws only a little: a stretch of prime length."""
        if not self.checks:
            return torch.empty(shape, dtype=torch.uint8, device="meta")
        size = torch.Size(shape).numel()
        stretch = self._integers(low, high, min(size, 1_000_003)).to(torch.uint8)
        return stretch.repeat(ceil_div(size, len(stretch)))[:size].view(shape)

    def _weight(self, *shape: int, largest_input: float) -> QuantizedWeight:
        """Its scales differ by block and by expert, and its products are of the order of 1."""
        form, (*lead, n, k) = get_format(self.spec.format), shape
        grid = *lead, ceil_div(n, form.block[0]), ceil_div(k, form.block[1])
        values = self._bytes(0, 256, *lead, n, k // form.weights_per_value)
        if form.name == "fp8_block":
            # Without this bit, no E4M3 value is NaN or reaches 2.
            values = values.bitwise_and_(0xBF).view(FP8)
            return QuantizedWeight(form.name, values, self._bytes(32, 128, *grid) * k**-0.5 / 48)
        # E4M3 scales of 64 to 448.
        scales = self._bytes(0x68, 0x7F, *grid).view(FP8)
        global_scale = self._bytes(64, 128, *lead) * k**-0.5 / 65536
        input_scale = None
        if self.spec.calibrated:
            input_scale = self._bytes(64, 128, *lead) * (largest_input / 64 / 2688)
        return QuantizedWeight(form.name, values, scales, global_scale, input_scale)

    def _pack(self, **weights: QuantizedWeight) -> dict[str, Tensor]:
        packed = self.plan.layout.pack_layer(weights)
        if self.checks:
            return packed
        return {name: torch.empty_like(t, device=self.device) for name, t in packed.items()}

    def _quantizes(self, tokens: int) -> bool:
        route = next(r for r in reversed(self.plan.routes) if r.min_tokens <= tokens)
        return route.activations == "quantized"

    def _repeat(self, distinct: Tensor, picks: Tensor) -> Tensor:
        return distinct[picks] if self.checks else distinct.new_empty(len(picks), distinct.shape[1])

    def _compare_picks(self, bucket: Bucket, out: Tensor, expected: Tensor, picks: Tensor) -> None:
        rows = torch.linspace(0, len(out) - 1, _COMPARED_ROWS, device=self.device).round().long()
        self._compare(bucket, out[rows], expected[picks[rows]])


class GemmTrial(_WeightedTrial):
    def __init__(self, plan: Any, checks: bool) -> None:
        super().__init__(plan, checks)
        weight = self._weight(self.spec.n, self.spec.k, largest_input=5)
        self._x, bias = self._normal(_DISTINCT_TOKENS, self.spec.k), self._normal(self.spec.n) / 8
        self._buffers = {**self._pack(weight=weight), "bias": bias}
        starts = range(0, self.spec.n, _REFERENCE_ROWS)
        self._expected = {}
        for quantized in {route.activations == "quantized" for route in plan.routes if checks}:
            parts = (_some_rows(weight, start) for start in starts)
            outputs = [gemm.reference(self._x, part, quantized=quantized) for part in parts]
            self._expected[quantized] = torch.cat(outputs, 1) + bias

    def run(self, bucket: Bucket) -> None:
        # The fewest tokens of the bucket, which leaves its last tile ragged.
        picks = self._integers(0, _DISTINCT_TOKENS, bucket.tokens // 2 + 1)
        out = self.plan.run(self._buffers, self._repeat(self._x, picks))
        if self.checks:
            expected = self._expected[self._quantizes(len(picks))]
            self._compare_picks(bucket, out, expected, picks)


def _some_rows(weight: QuantizedWeight, start: int) -> QuantizedWeight:
    height, end = get_format(weight.format).block[0], start + _REFERENCE_ROWS
    assert weight.scales is not None
    return replace(
        weight,
        values=weight.values[start:end],
        scales=weight.scales[start // height : end // height],
        global_scale=None if weight.global_scale is None else weight.global_scale[start:end],
    )


class MoeTrial(_WeightedTrial):
    def __init__(self, plan: Any, checks: bool) -> None:
        super().__init__(plan, checks)
        spec = self.spec
        count, hidden, width = spec.num_experts, spec.hidden_size, spec.intermediate_size
        gate, up = (self._weight(count, width, hidden, largest_input=5) for _ in range(2))
        up = replace(up, global_scale=gate.global_scale)
        down = self._weight(count, hidden, width, largest_input=16)
        self._buffers = self._pack(gate=gate, up=up, down=down)
        self._x = self._normal(_DISTINCT_TOKENS, hidden)
        self._ids = self._integers(0, count, _DISTINCT_TOKENS, spec.top_k)
        self._scores = self._integers(32, 128, *self._ids.shape).float() / 128
        # A repeated expert, a route to none, and a token with no routes at all.
        self._ids[1, -1], self._ids[2, 1:], self._ids[3] = self._ids[1, 0], -1, -1
        if checks:
            self._expected = moe.reference(
                self._x, gate, up, down, self._ids, self._scores, quantized=self._quantizes(1)
            )

    def run(self, bucket: Bucket) -> None:
        tokens = bucket.tokens - (bucket.tokens > _DISTINCT_TOKENS)
        picks = torch.arange(tokens, device=self.device) % _DISTINCT_TOKENS
        x = self._repeat(self._x, picks)
        out = self.plan.run(self._buffers, x, self._ids[picks], self._scores[picks])
        if self.checks:
            self._compare_picks(bucket, out, self._expected, picks)


class AttentionTrial(Trial):
    """Three real sequences, spread over the bucket, in a cache whose unused slots hold NaN."""

    _LENGTHS = (1100, 67, 1)

    def run(self, bucket: Bucket) -> None:
        spec, decode = self.spec, bucket.tokens == bucket.seqs
        lengths, queries = [0] * bucket.seqs, [0] * bucket.seqs
        for seq, length in zip((0, bucket.seqs // 2, -1), self._LENGTHS[::-1], strict=True):
            lengths[seq] = min(length, bucket.pages * spec.page_size)
            queries[seq] = min(lengths[seq], 1 if decode else 40)
        needs = [ceil_div(length, spec.page_size) for length in lengths]
        shape = sum(needs), spec.page_size, spec.num_kv_heads, spec.head_dim
        k_cache, v_cache = self._normal(*shape), self._normal(*shape)
        order = list(range(sum(needs)))
        table = [[order.pop() if i < need else -1 for i in range(max(needs))] for need in needs]
        for row, need, length in zip(table, needs, lengths, strict=True):
            for cache in (k_cache, v_cache) if need else ():
                cache[row[need - 1], length - (need - 1) * spec.page_size :] = torch.nan
        starts = [sum(queries[:seq]) for seq in range(bucket.seqs + 1)]
        metadata = [
            torch.tensor(values, dtype=torch.int32, device=self.device)
            for values in (table, lengths, starts)
        ]
        inputs: Any = (
            self._normal(starts[-1], spec.num_heads, spec.head_dim),
            k_cache,
            v_cache,
            *metadata,
        )
        out = self.plan.run_in(bucket, 1, *inputs)
        if self.checks:
            self._compare(bucket, out, attention.reference(*inputs))
