"""Run each bucket of a plan on random stand-ins, and compare the result with the reference.

The layer's own weights are not used: they may not be loaded yet, and zeros would pass any check.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import accumulate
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
# At each end of a result.
_COMPARED_ROWS = 16
# The reference expands a weight to float32, so it is given this many rows at a time.
_REFERENCE_ROWS = 1024
# Large tensors repeat this many random values. It is a prime, so no two rows are alike.
_STRETCH = 262_147


def _repeated(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return values.repeat(ceil_div(size, len(values)))[:size].view(shape)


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
        count = min(math.prod(shape), _STRETCH)
        values = torch.randn(count, generator=self._generator, device="cpu", dtype=torch.float32)
        return _repeated(values.to(self.device, self.spec.dtype), shape)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        values = torch.randint(low, high, shape, generator=self._generator, device="cpu")
        return values.to(self.device)

    def _both_ends(self, count: int) -> Tensor:
        rows = torch.arange(count, device=self.device)
        return torch.cat([rows[:_COMPARED_ROWS], rows[_COMPARED_ROWS:][-_COMPARED_ROWS:]])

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
        if not self.checks:
            return torch.empty(shape, dtype=torch.uint8, device="meta")
        count = min(math.prod(shape), _STRETCH)
        return _repeated(self._integers(low, high, count).to(torch.uint8), shape)

    def _weight(self, *shape: int, largest_input: float) -> QuantizedWeight:
        """Its scales differ by block and by expert, and its products are of the order of 1."""
        form, (*lead, n, k) = get_format(self.spec.format), shape
        grid = *lead, ceil_div(n, form.block[0]), ceil_div(k, form.block[1])
        values, scales = self._bytes(0, 256, *lead, n, k // form.weights_per_value), None
        # The typical magnitude of a value times its block scale.
        size = 3.0
        if form.weights_per_value == 1:
            # Without this bit, no E4M3 value is NaN or reaches 2.
            values, size = values.bitwise_and_(0xBF).view(FP8), 0.6
        if form.exponent_scales:
            middle = 127 - round(math.log2(size * k**0.5))
            scales = self._bytes(middle - 2, middle + 2, *grid)
        elif form.scale_dtype == FP8:
            scales, size = self._bytes(0x68, 0x7F, *grid).view(FP8), size * 230
        elif form.scale_dtype is not None:
            scales = self._bytes(64, 128, *grid) / (96 * size * k**0.5)
        global_scale = input_scale = None
        if form.has_global_scale:
            global_scale = self._bytes(64, 128, *lead) / (96 * size * k**0.5)
        if self.spec.calibrated:
            input_scale = self._bytes(64, 128, *lead) * (largest_input / 64 / form.largest)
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
        rows = self._both_ends(len(out))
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
            parts = (weight.rows(slice(start, start + _REFERENCE_ROWS)) for start in starts)
            outputs = [gemm.reference(self._x, part, quantized=quantized) for part in parts]
            self._expected[quantized] = torch.cat(outputs, 1) + bias

    def run(self, bucket: Bucket) -> None:
        # The fewest tokens of the bucket, which leaves its last tile ragged.
        picks = self._integers(0, _DISTINCT_TOKENS, bucket.tokens // 2 + 1)
        out = self.plan.run(self._buffers, self._repeat(self._x, picks))
        if self.checks:
            expected = self._expected[self._quantizes(len(picks))]
            self._compare_picks(bucket, out, expected, picks)


class MoeTrial(_WeightedTrial):
    def __init__(self, plan: Any, checks: bool) -> None:
        super().__init__(plan, checks)
        spec = self.spec
        count, hidden, width = spec.num_experts, spec.hidden_size, spec.intermediate_size
        weights = {"up": self._weight(count, width, hidden, largest_input=5)}
        if spec.gated:
            gate = self._weight(count, width, hidden, largest_input=5)
            weights["gate"] = replace(gate, global_scale=weights["up"].global_scale)
        weights["down"] = self._weight(count, hidden, width, largest_input=24)
        self._buffers = self._pack(**weights)
        if spec.global_experts:
            named = torch.arange(spec.global_experts, dtype=torch.int32, device=self.device)
            self._buffers["expert_map"], count = named % (count + 1) - 1, spec.global_experts
        self._x = self._normal(_DISTINCT_TOKENS, hidden)
        self._ids = self._integers(0, count, _DISTINCT_TOKENS, spec.top_k)
        self._scores = self._integers(32, 128, *self._ids.shape).float() / 128
        # A repeated expert, a route to none, and a token with no routes at all.
        self._ids[1, -1], self._ids[2, 1:], self._ids[3] = self._ids[1, 0], -1, -1
        if checks:
            self._expected = moe.reference(
                self._x,
                weights.get("gate"),
                weights["up"],
                weights["down"],
                self._ids,
                self._scores,
                quantized=self._quantizes(1),
                act_fn=spec.act_fn,
                swiglu_limit=spec.swiglu_limit,
                expert_map=self._buffers.get("expert_map"),
            )

    def run(self, bucket: Bucket) -> None:
        tokens = bucket.tokens - (bucket.tokens > _DISTINCT_TOKENS)
        picks = torch.arange(tokens, device=self.device) % _DISTINCT_TOKENS
        x = self._repeat(self._x, picks)
        out = self.plan.run(self._buffers, x, self._ids[picks], self._scores[picks])
        if self.checks:
            self._compare_picks(bucket, out, self._expected, picks)


class AttentionTrial(Trial):
    """Up to three sequences fill the bucket, in an interleaved cache with NaN in unused slots."""

    def __init__(self, plan: Any, checks: bool) -> None:
        super().__init__(plan, checks)
        self._buffers: dict[str, Any] = {}
        if self.spec.sinks:
            self._buffers["sinks"] = self._normal(self.spec.num_heads).float()
        for name, scale in ("k_scale", 0.7), ("v_scale", 1.6):
            if self.spec.fp8_cache:
                self._buffers[name] = torch.tensor(scale, dtype=torch.float32, device=self.device)

    def _sequences(self, bucket: Bucket) -> list[tuple[int, int]]:
        """Return each one's new tokens and length."""
        decode, most = bucket.tokens == bucket.seqs, bucket.pages * self.spec.page_size
        sequences = [(0, 0)] * bucket.seqs
        sequences[0], sequences[bucket.seqs // 2] = (1, 1), (1 if decode else 9, min(67, most))
        new = 1 if decode else min(bucket.tokens - 10 if self.checks else 2, most)
        sequences[-1] = new, min(new + 1100, most)
        return sequences

    def run(self, bucket: Bucket) -> None:
        spec, sequences = self.spec, self._sequences(bucket)
        needs = [ceil_div(length, spec.page_size) for _, length in sequences]
        both = self._normal(sum(needs), 2, spec.page_size, spec.num_kv_heads, spec.head_dim)
        free = list(range(sum(needs)))
        pages = [[free.pop() for _ in range(need)] for need in needs]
        for owned, (_, length) in zip(pages, sequences, strict=True):
            if owned:
                both[owned[-1], :, (length - 1) % spec.page_size + 1 :] = torch.nan
        queries, lengths = zip(*sequences, strict=True)
        table, lens, starts = (
            torch.tensor(values, dtype=torch.int32, device=self.device)
            for values in (
                [owned + [-1] * (max(needs) - len(owned)) for owned in pages],
                lengths,
                [0, *accumulate(queries)],
            )
        )
        q = self._normal(sum(queries), spec.num_heads, spec.head_dim)
        k_cache, v_cache = both.to(spec.kv_dtype).unbind(1)
        out = self.plan.run_in(bucket, 2, self._buffers, q, k_cache, v_cache, table, lens, starts)
        if self.checks:
            # Each compared query becomes a decode step of its own, on the keys that it may see.
            rows = self._both_ends(len(q))
            seqs = torch.searchsorted(starts, rows, right=True) - 1
            seen, steps = (
                lens[seqs] - starts[seqs + 1] + rows + 1,
                torch.arange(len(rows) + 1, device="cpu"),
            )
            expected = attention.reference(
                q[rows],
                k_cache,
                v_cache,
                table[seqs],
                seen,
                steps,
                window=spec.window,
                **self._buffers,
            )
            self._compare(bucket, out[rows], expected)
