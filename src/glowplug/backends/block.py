"""The contract of a fused decoder block's plan. `Backend.plan_block` gives one."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from glowplug.jit.binary import Binary
from glowplug.ops import GemmSpec
from glowplug.ops.block import Batch, BlockSpec, BlockTensors, Norm, Residual, Rotation
from glowplug.ops.limits import Limits
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.tokens import TokenSplit

if TYPE_CHECKING:
    from glowplug.backends.base import Plan


class LayerPlans(NamedTuple):
    """The plan of each layer of a `BlockSpec`. They may be of different back ends."""

    qkv: "tuple[Plan, ...]"
    attention: "Plan"
    output: "Plan"
    gate_up: "tuple[Plan, ...]"
    down: "Plan | None"
    moe: "Plan | None"


class BlockPlan(ABC):
    """A block, made ready to run on one device. It holds no tensors, so equal blocks share it.

    Its inputs have been checked, and hold at least one token.

    Attributes:
        notes: Why some part of the block takes more launches than it could.
        joined_specs: For each product that joins several layers, one layer as wide as all of them.
            The product follows what tuning has chosen for such a layer, pinned to Triton.
    """

    notes: tuple[str, ...] = ()
    joined_specs: tuple[GemmSpec, ...] = ()

    def __init__(self, spec: BlockSpec) -> None:
        self.spec = spec

    @abstractmethod
    def run(
        self,
        tensors: BlockTensors,
        residual: Residual,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
    ) -> Residual:
        """Run the block, and write the new keys and values to the caches."""

    @abstractmethod
    def finish(self, residual: Residual, norm: Norm | None) -> Tensor:
        """Return the stream's value `[tokens, hidden_size]`, normalized if `norm` is given."""

    @abstractmethod
    def binaries(self, limits: Limits) -> list[Binary]:
        """Return all that a call within `limits` may launch beyond the binaries of its layers."""

    @abstractmethod
    def scratch_bytes(self, limits: Limits) -> int:
        """Return a bound on the temporary memory of one call within `limits`."""


class SplitBlockPlan(BlockPlan):
    """The plan of a block that is split over ranks. Its `run` would leave the sums over them out.

    A split block whose back end gives any other plan calls its layers one by one.

    Attributes:
        operand_layouts: Says in which form the products take their inputs, at each token count.
            Ranks can gather those inputs only if they all have the same text.
    """

    operand_layouts: str

    @abstractmethod
    def run_with_all_reduce(
        self,
        exchange: Exchange,
        tensors: BlockTensors,
        residual: Residual,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
    ) -> Residual:
        """Like `run`, with one collective for each half of the block that is split."""

    @abstractmethod
    def run_sequence_parallel(
        self,
        split: TokenSplit,
        overlaps: bool,
        tensors: BlockTensors,
        residual: Residual,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
    ) -> Residual:
        """Like `run`, for a stream of this rank's tokens only. Both halves must be split.

        With `overlaps`, products run in chunks while other chunks are on their way.
        """

    @abstractmethod
    def can_overlap(self, split: TokenSplit) -> bool:
        """Whether products in chunks would compute what they do for all tokens at once."""
