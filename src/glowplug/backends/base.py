"""What a back end provides: for a spec, a plan or the reason that there is none."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from glowplug.backends.units import WarmupUnit
from glowplug.formats import QuantizedWeight
from glowplug.formats.weight import TENSOR_FIELDS
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.limits import Limits

# A layer's buffers. A weight's are named `<role>_<field>`, such as `gate_values`.
Buffers = Mapping[str, Any]
# The tensor fields of a `QuantizedWeight`.
Fields = dict[str, Tensor]


class Refusal(Exception):
    """A back end cannot run a spec. The message names the fact and the need."""


@dataclass(frozen=True)
class Route:
    """What runs from `min_tokens` to `max_tokens`; None means no upper end.

    `product` is the format that the matrix product takes its operands in.
    """

    min_tokens: int
    max_tokens: int | None
    activations: str
    method: str
    product: str = "bf16"

    def __str__(self) -> str:
        span = f"{self.min_tokens}+"
        if self.max_tokens is not None:
            span = f"{self.min_tokens}-{self.max_tokens}"
        return f"{span}: {self.activations}, {self.method}"


@dataclass(frozen=True)
class Layout:
    """How a back end stores a weight. As it stands: the way checkpoints do.

    Layouts that compare equal are interchangeable, and `unpack` undoes `pack` exactly.
    """

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """Return contiguous tensors. Only the values may share storage with `weight`."""
        fields = weight.tensors().items()
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in fields}

    def unpack(self, packed: Mapping[str, Tensor], shape: torch.Size) -> Fields:
        return dict(packed)

    def pack_layer(self, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
        """Return the buffers for a layer's weights, which are given by role."""
        packed = {role: self.pack(weight) for role, weight in weights.items()}
        return {f"{role}_{name}": t for role, each in packed.items() for name, t in each.items()}

    def unpack_layer(
        self, buffers: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Fields]:
        return {
            role: self.unpack(
                {f: buffers[f"{role}_{f}"] for f in TENSOR_FIELDS if f"{role}_{f}" in buffers},
                shape,
            )
            for role, shape in shapes.items()
        }


class Plan(ABC):
    """One spec, made ready for one runtime. It holds no tensors, so equal layers share it.

    `run` takes inputs that the layer has checked and that hold at least one token:

    gemm       run(buffers, x: [tokens, k]) -> [tokens, n]
    moe        run(buffers, x: [tokens, hidden], topk_ids, topk_weights) -> [tokens, hidden]
    attention  run(buffers, q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q, max_query_len)
               and write(buffers, k, v, k_cache, v_cache, slots)
    """

    layout: Layout = Layout()
    routes: tuple[Route, ...] = ()
    notes: tuple[str, ...] = ()
    # A row's allowed relative error from the reference, if it is not the usual one.
    tolerance: float | None = None
    run: Any

    def pin(self) -> Self:
        """Return this plan in a form that hands no call to another back end."""
        return self

    @abstractmethod
    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        """Return the unit after which no call within `limits` compiles anything.

        It may read a layer's `buffers`, to spare itself the memory for stand-ins.
        """


class Backend(Protocol):
    def plan(self, spec: Spec, runtime: Runtime | None) -> Plan:
        """Return a plan or raise `Refusal`. `runtime` is None where no kernels can be launched."""
        ...
