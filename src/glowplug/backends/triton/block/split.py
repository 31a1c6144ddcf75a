"""The plan of a fused block that is split over ranks.

Each rank's `output` and MLP give one term of a sum. A term's parts are added up before it travels,
by the kernel that the layer would use on its own. The sum over ranks is then a pending branch like
any other, so post-norms and the residual scale apply to it, and not to a term.

Under sequence parallelism, each half of the block is:

    add, norm and quantize own tokens | all-gather | the products | reduce-scatter
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug._util.integers import round_up
from glowplug._util.launch_mode import end_chain_at_collective
from glowplug.backends.block import LayerPlans, SplitBlockPlan
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.block.base import Reader
from glowplug.backends.triton.block.experts import BlockExperts
from glowplug.backends.triton.block.mlp import DenseMlp
from glowplug.backends.triton.block.plan import NormBefore, TritonBlock
from glowplug.backends.triton.block.product import Product
from glowplug.backends.triton.gathering import (
    are_larger_than_rows,
    gather_operands,
    gather_operands_and_consume,
    gathering_bytes,
)
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import dependent_launches
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.block import (
    Batch,
    BlockSpec,
    BlockTensors,
    Branch,
    Norm,
    Residual,
    Rotation,
    SplitBranch,
)
from glowplug.ops.limits import Limits
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.overlap import produce_and_reduce_scatter
from glowplug.parallel.tokens import TokenSplit


class _OwnInput(NamedTuple):
    """This rank's chunk of the input of a product.

    Attributes:
        form: What the product takes.
        operands: What travels. They are in that form, unless there are `late_scales`.
        late_scales: The stored input scales, if 16-bit rows travel and are quantized afterwards.
    """

    split: TokenSplit
    form: Activations
    operands: Sequence[Operand]
    late_scales: Sequence[Tensor] = ()

    def gather(self, extras: Sequence[Tensor] = ()) -> tuple[list[Operand], list[Tensor]]:
        """See `gather_operands`."""
        if not self.late_scales:
            return gather_operands(self.split, self.form, self.operands, extras)
        ((own_rows, _, _),) = self.operands
        gathered = self.split.all_gather_together([own_rows, *extras])
        rows, *all_extras = map(self.split.join, gathered)
        return self._quantize(rows), all_extras

    def gather_and_consume(self, consume: Callable[[int, list[Operand]], None]) -> None:
        def consume_chunk(rank: int, operands: list[Operand]) -> None:
            consume(rank, self._quantize(operands[0][0]) if self.late_scales else operands)

        gather_operands_and_consume(self.split, self.operands, consume_chunk)

    def _quantize(self, rows: Tensor) -> list[Operand]:
        return [self.form.prepare(rows, scale) for scale in self.late_scales]


class SplitTritonBlock(TritonBlock, SplitBlockPlan):
    """`TritonBlock`'s launches, with the collectives between them."""

    def __init__(self, spec: BlockSpec, plans: LayerPlans, runtime: Runtime) -> None:
        super().__init__(spec, plans, runtime)
        mlp = self._feed_forward
        if spec.batch_invariant and spec.attention_ranks > 1:
            # See `_output_after_attention`. For equal bits, K must be whole in all batches or none.
            self._output = self._output.without_split_k
        # Experts take all tokens at once: in chunks, each would read their weights again.
        self._chunked: list[Reader] = [self._qkv, self._output]
        self._summed: list[Product] = [self._qkv, self._output]
        if isinstance(mlp, DenseMlp):
            self._chunked += [mlp, mlp.down]
            self._summed.append(mlp.down)
        self._can_split_tokens = spec.attention_ranks == spec.mlp_ranks
        self.operand_layouts = _describe_layouts([*self._chunked, mlp], plans)
        kinds = "all_reduce_norm"
        if self._can_split_tokens:
            kinds += ", and for many tokens sequence_parallel and async_tp"
        self.notes += (
            f"split over {spec.ranks} ranks ({kinds}): a result in several parts takes a launch "
            "that adds them up before they travel",
        )

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = super().binaries(limits)
        for product in self._summed:
            binaries += product.summing_binaries(limits)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        """The thresholds may change after warmup, so this holds for every way to communicate."""
        spec, ranks = self.spec, self.spec.ranks
        padded = replace(limits, max_tokens=min(round_up(limits.tokens, ranks), MAX_COUNT))
        row_bytes = padded.tokens * spec.hidden_size * spec.dtype.itemsize
        # A term, and the sum of the half before it. In rank order, that sum is every rank's term.
        sums = (2 * ranks + 1 if spec.batch_invariant else 3) * row_bytes
        gathering = 0
        if self._can_split_tokens:
            for reader, copies in (self._qkv, len(spec.qkv)), (self._feed_forward, 2):
                for form in reader.activations_within(limits):
                    size = gathering_bytes(form, limits.tokens, ranks, spec.hidden_size)
                    is_copied = reader.input_spec.calibrated and form.quantizer is not None
                    gathering = max(gathering, copies * size if is_copied else size)
        return super().scratch_bytes(padded) + sums + gathering

    def can_overlap(self, split: TokenSplit) -> bool:
        return all(
            reader.activations_at(split.chunk) is reader.activations_at(split.tokens)
            for reader in self._chunked
        )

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
        spec = self.spec
        scale = spec.features.residual_scale
        hidden, projected, late_norm = self._project(tensors, residual, batch)
        attended = self._attend(tensors, projected, k_cache, v_cache, batch, rotation, late_norm)
        if spec.attention_ranks > 1:
            output = self._output_after_attention(batch, hidden.shape[0])
            parts = _all_reduce(exchange, output.run_summed([tensors.output], [attended]))
        else:
            (parts,) = self._output.run([tensors.output], [attended])
        residual = Residual(hidden, Branch(parts, tensors.attention_post_norm, scale))
        hidden, parts = self._run_mlp(tensors, residual, summed=spec.mlp_ranks > 1)
        if spec.mlp_ranks > 1:
            parts = _all_reduce(exchange, parts[0])
        return Residual(hidden, Branch(parts, tensors.mlp_post_norm, scale))

    def _output_after_attention(self, batch: Batch, tokens: int) -> Product:
        """Return the output product, with K whole if that keeps a split to two extra launches.

        Summing the parts of `output` and of the MLP takes those two. But with only a rank's heads,
        attention may split its keys to fill the GPU, and then needs one to merge them.
        """
        output = self._output.at(tokens)
        if self._attention.may_add_merge(batch, tokens, self.spec.attention_ranks):
            return output.without_split_k
        return output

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
        scale = self.spec.features.residual_scale
        mlp = self._feed_forward
        # Most kernels here follow a collective, and all are too long to gain from an early start.
        with dependent_launches(False):
            hidden, own = _own_input(
                split, self._attention_norm, residual, tensors.attention_norm, tensors.qkv
            )
            attend = self._attend_in_chunks if overlaps else self._attend_gathered
            parts = attend(own, tensors, k_cache, v_cache, batch, rotation)
            residual = Residual(hidden, Branch(parts, tensors.attention_post_norm, scale))
            if isinstance(mlp, BlockExperts):
                hidden, parts = self._experts_gathered(split, mlp, tensors, residual)
            else:
                hidden, own = _own_input(
                    split, self._mlp_norm, residual, tensors.mlp_norm, tensors.gate_up
                )
                run_mlp = self._mlp_in_chunks if overlaps else self._mlp_gathered
                parts = run_mlp(own, mlp, tensors)
        end_chain_at_collective()
        return Residual(hidden, SplitBranch(parts, tensors.mlp_post_norm, scale, split))

    def _attend_gathered(
        self,
        own: _OwnInput,
        tensors: BlockTensors,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
    ) -> Tensor:
        """Return the parts of this rank's chunk of attention's output."""
        operands, _ = own.gather()
        projected = self._qkv.run(tensors.qkv, operands)
        attended = self._attend(tensors, projected, k_cache, v_cache, batch, rotation)
        return self._reduce_scatter(
            own.split,
            attended[0],
            lambda out: self._output.run_summed([tensors.output], [attended], out),
        )

    def _attend_in_chunks(
        self,
        own: _OwnInput,
        tensors: BlockTensors,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
    ) -> Tensor:
        split, like = own.split, own.operands[0][0]
        qkv = like.new_empty((split.padded, sum(self._qkv_sizes)), dtype=self.spec.dtype)

        def project(rank: int, operands: list[Operand]) -> None:
            self._qkv.run_summed(tensors.qkv, operands, qkv[split.rows_of(rank)])

        own.gather_and_consume(project)
        projected = [qkv[None, : split.tokens]]
        # Block scales cannot be sliced by rows, so each chunk is quantized on its own.
        attended, _, _ = self._attend(
            tensors, projected, k_cache, v_cache, batch, rotation, quantizes=False
        )
        form = self._output.activations_at(split.tokens)
        input_scales = self._output.input_scales([tensors.output], split.tokens)

        def produce(rank: int, out: Tensor) -> None:
            rows = split.chunk_of(attended, rank)
            operand = form.prepare(rows, input_scales[0] if input_scales else None)
            self._output.run_summed([tensors.output], [operand], out)

        return self._produce_in_chunks(split, like, produce)

    def _mlp_gathered(self, own: _OwnInput, mlp: DenseMlp, tensors: BlockTensors) -> Tensor:
        down = tensors.down
        assert down is not None
        operands, _ = own.gather()
        activated = mlp.activate(tensors.gate_up, down, operands)
        return self._reduce_scatter(
            own.split, activated[0], lambda out: mlp.down.run_summed([down], [activated], out)
        )

    def _mlp_in_chunks(self, own: _OwnInput, mlp: DenseMlp, tensors: BlockTensors) -> Tensor:
        down = tensors.down
        assert down is not None
        # One stream may read what another has allocated, so all are kept until the end.
        activated: dict[int, Operand] = {}

        def activate(rank: int, operands: list[Operand]) -> None:
            activated[rank] = mlp.activate(tensors.gate_up, down, operands)

        def produce(rank: int, out: Tensor) -> None:
            mlp.down.run_summed([down], [activated[rank]], out)

        own.gather_and_consume(activate)
        return self._produce_in_chunks(own.split, own.operands[0][0], produce)

    def _experts_gathered(
        self, split: TokenSplit, experts: BlockExperts, tensors: BlockTensors, residual: Residual
    ) -> tuple[Tensor, Tensor]:
        """Return the stream and the parts. Each rank routes its own tokens."""
        buffers, router = tensors.moe, tensors.router
        assert buffers is not None
        assert router is not None
        hidden, operands, rows = self._mlp_norm.run(
            residual, tensors.mlp_norm, [buffers], keep_rows=True, tokens=split.tokens
        )
        assert rows is not None
        form = experts.activations_at(split.tokens)
        input_scales = experts.input_scales([buffers], split.tokens)
        own = _OwnInput(split, form, operands)
        if input_scales and experts.are_split_by_expert:
            # The stored scale suits only this rank's experts, and may clip the inputs of others.
            own = _OwnInput(split, form, [(rows, None, None)], late_scales=input_scales)
        (operand,), routes = own.gather(extras=experts.route(router, rows))
        ids, route_weights = (each.contiguous() for each in routes)
        return hidden, self._reduce_scatter(
            split, rows, lambda out: experts.run_summed(buffers, operand, ids, route_weights, out)
        )

    def _reduce_scatter(
        self, split: TokenSplit, like: Tensor, compute: Callable[[Tensor | None], Tensor]
    ) -> Tensor:
        """`compute(out)` returns this rank's term. It is given an `out` if that needs padding."""
        if split.padded == split.tokens:
            return split.reduce_scatter(compute(None))
        term = split.new_padded(like, self.spec.hidden_size, self.spec.dtype)
        compute(term[: split.tokens])
        return split.reduce_scatter(term)

    def _produce_in_chunks(
        self, split: TokenSplit, like: Tensor, produce: Callable[[int, Tensor], None]
    ) -> Tensor:
        spec = self.spec
        return produce_and_reduce_scatter(split, produce, spec.hidden_size, spec.dtype, like.device)


def _all_reduce(exchange: Exchange, term: Tensor) -> Tensor:
    """Return the sum over ranks, as parts."""
    # The next kernel adds parts in order, which spares `all_reduce` its launches for that.
    return exchange.all_gather(term) if exchange.in_rank_order else exchange.all_reduce(term)[None]


def _own_input(
    split: TokenSplit,
    norm_before: NormBefore,
    residual: Residual,
    norm: Norm,
    buffers: Sequence[Buffers],
) -> tuple[Tensor, _OwnInput]:
    """Return this rank's rows of the stream, and of the input of the product after the norm."""
    reader = norm_before.reader
    form = reader.activations_at(split.tokens)
    input_scales = reader.input_scales(buffers, split.tokens)
    hidden, operands, rows = norm_before.run(
        residual, norm, buffers, keep_rows=len(input_scales) > 1, tokens=split.tokens
    )
    if rows is not None and are_larger_than_rows(operands, rows):
        return hidden, _OwnInput(split, form, [(rows, None, None)], late_scales=input_scales)
    return hidden, _OwnInput(split, form, operands)


def _describe_layouts(readers: Sequence[Reader], plans: LayerPlans) -> str:
    """Return, for each reader, the token counts at which its form changes and what it then is."""
    layers = [*plans.qkv, plans.output, *plans.gate_up, plans.down, plans.moe]
    routes = [route for plan in layers if plan is not None for route in plan.routes]
    # A form changes only where a route of some layer starts.
    starts = sorted({1, *(route.min_tokens for route in routes)})
    descriptions = []
    for reader in readers:
        layouts = [(tokens, reader.activations_at(tokens).layout) for tokens in starts]
        descriptions.append([next(run) for _, run in groupby(layouts, key=lambda each: each[1])])
    return str(descriptions)
