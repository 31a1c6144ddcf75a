"""Random operands for a case, the right answer, and the least work that it takes."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from glowplug.bench.cases import Case
from glowplug.formats import QuantizedWeight, get_format, quantize
from glowplug.formats.base import ceil_div
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.layers.base import Layer
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec, attention, gemm, moe
from glowplug.ops.spec import WeightedSpec

S = TypeVar("S", bound=Spec)

# Rows are independent, so the float32 reference, which is slow and large, is run on a sample.
_SAMPLED_ROWS = 64
TOLERANCE = 1e-2


class Operands:
    """Draws seeded random tensors, and keeps the last layer's weights for its next case."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        self._held: dict[Spec, list[QuantizedWeight]] = {}

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def weights(self, spec: GemmSpec | MoeSpec) -> list[QuantizedWeight]:
        """Return a GEMM's weight, or gate, up and down."""
        if spec not in self._held:
            self._held.clear()
            if isinstance(spec, GemmSpec):
                self._held[spec] = self._quantized(spec, 1, (spec.n, spec.k), largest_input=6)
            else:
                count, hidden, width = spec.num_experts, spec.hidden_size, spec.intermediate_size
                self._held[spec] = [
                    *self._quantized(spec, 2, (count, width, hidden), largest_input=6),
                    *self._quantized(spec, 1, (count, hidden, width), largest_input=24),
                ]
        return self._held[spec]

    def _quantized(
        self, spec: WeightedSpec, parts: int, shape: tuple[int, ...], largest_input: float
    ) -> list[QuantizedWeight]:
        dense = [
            self.normal(*shape, dtype=spec.dtype).mul_(shape[-1] ** -0.5) for _ in range(parts)
        ]
        scale = None
        if spec.calibrated:
            scale = get_format(spec.format).global_scale(torch.tensor(largest_input))
            scale = None if scale is None else scale.to(self.device)
        made = quantize(dense, spec.format, input_scale=scale, weight_only=spec.weight_only)
        if spec.mixed_scales and made[0].global_scale is not None:
            made[0].global_scale[..., ::2] *= 0.5
        return [weight.with_row_scales() if spec.row_scales else weight for weight in made]


class Problem(ABC, Generic[S]):
    """`inputs` are a layer's arguments. `bytes` reads each input and writes each output once."""

    inputs: tuple[Any, ...]
    bytes: int
    flops: int

    def __init__(self, case: Case, spec: S, operands: Operands) -> None:
        self.case = case
        self.spec = spec
        self.device = operands.device
        self._expected: dict[bool, Tensor] = {}

    @abstractmethod
    def layer(self, backend: str) -> Layer: ...

    @abstractmethod
    def _reference(self, rows: Tensor, quantized: bool) -> Tensor: ...

    @cached_property
    def _rows(self) -> Tensor:
        """Evenly spread, and with both ends."""
        count = self.case.tokens * self.case.seqs
        spread = torch.linspace(0, count - 1, min(count, _SAMPLED_ROWS), dtype=torch.float64)
        return spread.round().long().to(self.device)

    def tolerance(self, quantized: bool) -> float:
        return TOLERANCE

    def extra_features(self) -> str:
        """Name what the spec asks for beyond the plain op, which is all that peers are given."""
        return ", ".join(name for name, on in self._features().items() if on)

    def _features(self) -> dict[str, object]:
        return {}

    def error(self, output: Tensor, quantized: bool) -> float:
        """Return the relative error of the worst sampled row. Any NaN makes it infinite."""
        if quantized not in self._expected:
            self._expected[quantized] = self._reference(self._rows, quantized)
        expected = self._expected[quantized]
        shape = self.case.tokens * self.case.seqs, *expected.shape[1:]
        if output.shape != shape or not output.isfinite().all():
            return torch.inf
        difference = (output[self._rows].float() - expected).flatten(1).norm(dim=1)
        return (difference / expected.flatten(1).norm(dim=1)).max().item()


def _stored_bytes(weight: QuantizedWeight) -> int:
    return weight.values.nbytes + (0 if weight.scales is None else weight.scales.nbytes)


class GemmProblem(Problem[GemmSpec]):
    def __init__(self, case: Case, spec: GemmSpec, operands: Operands) -> None:
        super().__init__(case, spec, operands)
        (self.weight,) = operands.weights(spec)
        self.x = operands.normal(case.tokens, spec.k, dtype=spec.dtype)
        self.inputs = (self.x,)
        self.flops = 2 * case.tokens * spec.n * spec.k
        self.bytes = _stored_bytes(self.weight) + self.x.nbytes * (spec.n + spec.k) // spec.k

    def layer(self, backend: str) -> Layer:
        spec = self.spec
        return Linear(self.weight, dtype=spec.dtype, backend=backend, activations=spec.activations)

    def _reference(self, rows: Tensor, quantized: bool) -> Tensor:
        return gemm.reference(self.x[rows], self.weight, quantized=quantized)


class MoeProblem(Problem[MoeSpec]):
    """Each token takes the top experts of random logits."""

    def __init__(self, case: Case, spec: MoeSpec, operands: Operands) -> None:
        super().__init__(case, spec, operands)
        if spec.top_k > spec.num_experts:
            raise ValueError(f"top_k={spec.top_k} is more than the {spec.num_experts} experts")
        self.gate, self.up, self.down = operands.weights(spec)
        self._roles = {"gate": self.gate} if spec.gated else {}
        self._roles |= {"up": self.up, "down": self.down}
        self._options: dict[str, Any] = {"act_fn": spec.act_fn, "swiglu_limit": spec.swiglu_limit}
        for role, weight in self._roles.items() if spec.bias else ():
            self._options[f"{role}_bias"] = operands.normal(*weight.shape[:2], dtype=spec.dtype) / 4
        if spec.global_experts:
            raise ValueError("an expert map cannot be timed: give the experts of one rank")
        self.x = operands.normal(case.tokens, spec.hidden_size, dtype=spec.dtype)
        logits, ids = operands.normal(case.tokens, spec.num_experts).topk(spec.top_k)
        self.ids, self.scores = ids.int(), logits.softmax(-1)
        self.inputs = self.x, self.ids, self.scores
        used = spec.num_experts if ids.is_meta else len(ids.unique())
        self.flops = 2 * len(self._roles) * ids.numel() * spec.hidden_size * spec.intermediate_size
        self.bytes = sum(map(_stored_bytes, self._roles.values())) * used // spec.num_experts
        self.bytes += 2 * self.x.nbytes

    def layer(self, backend: str) -> Layer:
        spec = self.spec
        return MoE(
            self._roles.get("gate"),
            self.up,
            self.down,
            top_k=spec.top_k,
            **self._options,
            dtype=spec.dtype,
            backend=backend,
            activations=spec.activations,
        )

    def tolerance(self, quantized: bool) -> float:
        # A hidden value that rounds the other way moves its row by a whole step of the format.
        return 5 * TOLERANCE if quantized else TOLERANCE

    def _reference(self, rows: Tensor, quantized: bool) -> Tensor:
        x, ids, scores = (tensor[rows] for tensor in self.inputs)
        weights = self._roles.get("gate"), self.up, self.down
        return moe.reference(x, *weights, ids, scores, quantized=quantized, **self._options)

    def _features(self) -> dict[str, object]:
        spec = self.spec
        return {spec.act_fn: spec.act_fn != "silu", "no gate": not spec.gated, "biases": spec.bias}


class AttentionProblem(Problem[AttentionSpec]):
    """Sequences of equal length, on pages in random order."""

    def __init__(self, case: Case, spec: AttentionSpec, operands: Operands) -> None:
        super().__init__(case, spec, operands)
        seqs, new, context = case.seqs, case.tokens, case.context
        pages = seqs * ceil_div(context, spec.page_size)
        shape = pages, spec.page_size, spec.num_kv_heads, spec.head_dim
        self.q = operands.normal(seqs * new, spec.num_heads, spec.head_dim, dtype=spec.dtype)
        self.k_cache, self.v_cache = (
            operands.normal(*shape, dtype=spec.dtype).to(spec.kv_dtype) for _ in "kv"
        )
        self.page_table = operands.normal(pages).argsort().int().view(seqs, -1)
        self.seq_lens = self.page_table.new_full((seqs,), context)
        self.cu_seqlens_q = torch.arange(seqs + 1, dtype=torch.int32, device=self.device) * new
        tables = self.page_table, self.seq_lens, self.cu_seqlens_q
        self.inputs = self.q, self.k_cache, self.v_cache, *tables, new
        self._state: dict[str, Any] = {
            "sinks": operands.normal(spec.num_heads) if spec.sinks else None
        }
        if spec.fp8_cache:
            self._state |= {"k_scale": 0.75, "v_scale": 1.5}
        window = spec.window or context
        visible = sum(min(window, context - age) for age in range(new))
        self.flops = 4 * seqs * visible * spec.num_heads * spec.head_dim
        read = seqs * min(context, window + new - 1) * self.k_cache[0, 0].nbytes
        self.bytes = 2 * (self.q.nbytes + read)

    def layer(self, backend: str) -> Layer:
        return PagedAttention(**vars(self.spec) | self._state, device=self.device, backend=backend)

    def _features(self) -> dict[str, object]:
        spec = self.spec
        masks = {"a window": spec.window, "soft-capping": spec.softcap, "sinks": spec.sinks}
        return {"an FP8 cache": spec.fp8_cache, **masks}

    def _reference(self, rows: Tensor, quantized: bool) -> Tensor:
        # Each sampled query becomes a decode step of its own, on the keys that it may see.
        new = self.case.tokens
        lengths = self.case.context - new + 1 + rows % new
        starts = torch.arange(len(rows) + 1)
        inputs = self.q[rows], self.k_cache, self.v_cache, self.page_table[rows // new]
        reference: Any = attention.reference
        options = {name: getattr(self.spec, name) for name in ("scale", "window", "softcap")}
        return reference(*inputs, lengths, starts, **options, **self._state)


def make_problem(case: Case, operands: Operands) -> Problem:
    kinds: dict[str, Any] = {"gemm": GemmProblem, "attention": AttentionProblem, "moe": MoeProblem}
    return kinds[case.spec.op](case, case.spec, operands)
