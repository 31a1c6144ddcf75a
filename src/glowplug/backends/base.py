"""The contract of a back end: for a spec, it gives a plan or the reason that there is none."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from glowplug.backends.block import BlockPlan, LayerPlans
from glowplug.backends.choices import Choice, Contest
from glowplug.backends.layout import Layout
from glowplug.backends.quantizing import WeightQuantizer
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.cache.base import Store
from glowplug.jit.binary import Binary
from glowplug.jit.hooks import CompileHook
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.base import Buffers
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits
from glowplug.target import Target


class Refusal(Exception):
    """A back end cannot run a spec. The message names what it needs and what it was given."""


@dataclass(frozen=True)
class Route:
    """What a plan does for a range of token counts.

    Attributes:
        min_tokens: the start of the range.
        max_tokens: its end, or None if it has none.
        activations: "a16" if they stay in 16 bits, or "quantized".
        method: a few words on the kernel, for `glowplug explain`.
        product: the format that the matrix product takes its operands in.
    """

    min_tokens: int
    max_tokens: int | None
    activations: str
    method: str
    product: str = "bf16"

    def __str__(self) -> str:
        end = "+" if self.max_tokens is None else f"-{self.max_tokens}"
        return f"{self.min_tokens}{end}: {self.activations}, {self.method}"


class Plan(ABC):
    """One spec, made ready to run on one device. It holds no tensors, so equal layers share it.

    A subclass defines `run(buffers, *inputs)`. `buffers` has the layer's tensors by name, and the
    inputs are those of the layer, checked and with at least one token:

        gemm       run(buffers, x) -> [tokens, n], for x: [tokens, k]
        moe        run(buffers, x, topk_ids, topk_weights) -> [tokens, hidden]
        attention  run(buffers, q, k_cache, v_cache, page_table, seq_lens, cu_seqlens_q,
                       max_query_len) -> [tokens, heads, head_dim]
                   write(buffers, k, v, k_cache, v_cache, slots)

    `run` must not read a device value on the host, or CUDA graphs cannot capture it. A plan that
    launches Triton kernels also lists them in `binaries`.

    Attributes:
        layout: how the layer packs its weights for this plan.
        weight_quantizer: what quantizes the dense weights of a reload. By default, plain torch.
        routes: what runs at which token counts, in rising order from 1. A plan that lists none is
            taken to quantize activations only if the spec demands it.
        notes: why a faster path of this back end is not taken.
        tolerance: a row's allowed relative error from the reference, if not the usual one.
        is_fallback: it is plain PyTorch, which runs anywhere but is slow on a GPU.
        takes_quantized_input: its GEMM `run` also accepts activations that `Fusion` has prepared.
        may_overwrite_first_input: its `run_into` has read all of that input before it writes.
        batch_invariant: a token's result has the same bits in any batch. A spec that asks for that
            takes no other plan.
    """

    layout: Layout = Layout()
    weight_quantizer: WeightQuantizer = WeightQuantizer()
    routes: tuple[Route, ...] = ()
    notes: tuple[str, ...] = ()
    tolerance: float | None = None
    is_fallback: bool = False
    takes_quantized_input: bool = False
    may_overwrite_first_input: bool = False
    batch_invariant: bool = False
    run: Any

    def __init__(self, spec: Any, runtime: Any) -> None:
        self.spec = spec
        self.runtime = runtime

    def binaries(self, limits: Limits) -> Sequence[Binary]:
        """Return every Triton binary that a call within `limits` may launch."""
        return ()

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        """Write the result of `run` to `out`. Override this to spare the copy.

        `out` has the result's shape and dtype. It is contiguous, starts on a 16-byte boundary and
        shares no memory with an input, except as `may_overwrite_first_input` allows.
        """
        out.copy_(self.run(buffers, *inputs))

    def pin(self) -> "Plan":
        """Return this plan in a form that hands no call to another back end."""
        return self

    def contests(self, limits: Limits) -> Sequence[Contest]:
        """Return the ranges of calls within `limits` for which tuning may pick another kernel.

        A range's ends must not depend on `limits`, since its winner is kept for later warmups.
        """
        return ()

    def challengers(self, choice: Choice) -> Sequence[Choice]:
        """Return what to time against `choice`, for the same calls, the most promising first."""
        return ()

    def with_choices(self, choices: Sequence[Choice]) -> "Plan":
        """Return a plan with the same layout that follows `choices`, and compile nothing yet.

        Raises:
            Refusal: if it cannot follow one of them.
        """
        raise Refusal(f"{type(self).__name__} has nothing to choose")

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        """Return the unit after which no call within `limits`, and no reload, compiles anything.

        By default it loads `binaries` and those of `weight_quantizer`. An override may run the plan
        on a layer's `buffers`, if they are given, instead of allocating weights of its own.
        """
        binaries = tuple(dict.fromkeys((*self.binaries(limits), *self.weight_quantizer.binaries)))
        name = f"{type(self).__name__} {self.spec}"
        key = type(self), self.spec, self.runtime, binaries
        return WarmupUnit(name, key, LoadBinaries(self.runtime, binaries))


class Backend(ABC):
    """A source of kernels. Only `plan` must be defined; `glowplug.register_backend` adds one.

    Attributes:
        before: the back end that this one is preferred to, if its registration names none.
        store_type: the store of its compiled files, if it has a compiler other than Triton.
    """

    before: str | None = "torch"
    store_type: type[Store] | None = None

    @abstractmethod
    def plan(self, spec: Spec, runtime: Runtime | None) -> Plan:
        """Return a plan for `spec`, and compile nothing yet.

        Args:
            spec: the layer's description. It may be of an op that the back end has never heard of.
            runtime: has the `target` and the `device`. It is None where no Triton kernel can be
                launched, as on a CPU.

        Raises:
            Refusal: if the back end's library, the device or the spec does not suit.
        """

    def plan_block(self, spec: BlockSpec, plans: LayerPlans, runtime: Runtime | None) -> BlockPlan:
        """Return the fused kernels for a decoder block whose attention this back end runs.

        Raises:
            Refusal: if it has none. The block then calls its layers one by one.
        """
        raise Refusal("this back end has no kernels for a fused block")

    def planning_key(self) -> Hashable:
        """Return what its plans depend on besides the spec and the runtime, or None if nothing.

        Equal layers share a plan only while this stays the same. An example is the name of a file
        of settings, taken from the environment. Keep it quick: under `torch.compile`, every call of
        a layer asks for it.
        """
        return None

    def why_not_by_default(self, spec: Spec, runtime: Runtime | None) -> str | None:
        """Return why `backend="auto"` should pass over this back end, although it may be named."""
        return None

    def is_slow_for(self, spec: Spec) -> bool:
        """Whether falling back to this back end on a GPU deserves a `FallbackWarning`."""
        return False

    def depends_on_sm_count(self, target: Target) -> bool:
        """Whether what it builds for `target` suits no card with another number of SMs."""
        return False

    def compile_hooks(self) -> Iterable[CompileHook]:
        """Return the hooks by which `freeze` sees its compiler. Triton's needs none."""
        return ()

    def cross_compile_notes(self, unit_names: Sequence[str], target: Target) -> Iterable[str]:
        """Return what `glowplug warmup` should say after building these units without the GPU."""
        return ()
