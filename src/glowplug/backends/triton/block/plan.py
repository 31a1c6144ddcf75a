"""The plan of a fused decoder block: its launches, in order.

A kernel that leaves its result in parts is followed by one that adds them up as it reads them. So
the block's last product is added to the residual stream only by the next block's first kernel.

For a few tokens, a norm may have no launch of its own: the qkv product or the router does its work.
"""

from collections.abc import Sequence

from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.base import Refusal
from glowplug.backends.block import BlockPlan, LayerPlans
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.base import VECTOR
from glowplug.backends.triton.block.attention import BlockAttention
from glowplug.backends.triton.block.base import LateNorm, Reader
from glowplug.backends.triton.block.experts import BlockExperts
from glowplug.backends.triton.block.joined import JoinedProduct
from glowplug.backends.triton.block.mlp import DenseMlp
from glowplug.backends.triton.block.norms import AddNorm
from glowplug.backends.triton.block.products import product_for
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import GemmSpec
from glowplug.ops.base import Buffers
from glowplug.ops.block import Batch, BlockSpec, BlockTensors, Branch, Norm, Residual, Rotation
from glowplug.ops.limits import Limits


class NormBefore:
    """Adds to the residual stream, and normalizes it into the operands of one reader."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        every_form = reader.activations_within(Limits(max_tokens=MAX_COUNT))
        self._launchers = {form: AddNorm(reader.input_spec, form) for form in every_form}

    def within(self, limits: Limits) -> list[AddNorm]:
        return [self._launchers[form] for form in self.reader.activations_within(limits)]

    def run(
        self,
        residual: Residual,
        norm: Norm,
        buffers: Sequence[Buffers],
        keep_rows: bool = False,
        tokens: int | None = None,
    ) -> tuple[Tensor, list[Operand], Tensor | None]:
        """`buffers` are the reader's. See `AddNorm.run`.

        tokens: How many the reader will get, if the stream holds only some of them.
        """
        reader = self.reader
        if tokens is None:
            tokens = residual.hidden.shape[0]
        launcher = self._launchers[reader.activations_at(tokens)]
        return launcher.run(residual, norm, reader.input_scales(buffers, tokens), keep_rows)


class TritonBlock(BlockPlan):
    """Launches norm, qkv, attention, output, norm, and then a dense MLP or the experts."""

    def __init__(self, spec: BlockSpec, plans: LayerPlans, runtime: Runtime) -> None:
        super().__init__(spec)
        _refuse_ragged_widths(spec)
        features = spec.features
        self._qkv = product_for(plans.qkv, runtime)
        self._output = product_for([plans.output], runtime)
        self._attention = BlockAttention(plans.attention, features, self._output, runtime)
        self._feed_forward: DenseMlp | BlockExperts
        if plans.moe is None:
            assert plans.down is not None
            self._feed_forward = DenseMlp(
                plans.gate_up, plans.down, features.act_fn, runtime, spec.mlp_ranks
            )
        else:
            self._feed_forward = BlockExperts(plans.moe, features, runtime)

        self._attention_norm = NormBefore(self._qkv)
        self._mlp_norm = NormBefore(self._feed_forward)
        plain_rows = GemmSpec(n=1, k=spec.hidden_size, dtype=spec.dtype)
        self._final_norm = AddNorm(plain_rows, Activations(plain_rows, runtime))

        self._qkv_sizes = spec.qkv_sizes
        self._stages = self._qkv, self._attention, self._output, self._feed_forward
        self.joined_specs = self._qkv.joined_specs + self._feed_forward.joined_specs
        self.notes = tuple(dict.fromkeys(note for stage in self._stages for note in stage.notes))

    def _norms_within(self, limits: Limits) -> list[AddNorm]:
        before_products = self._attention_norm.within(limits) + self._mlp_norm.within(limits)
        return [*before_products, self._final_norm]

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = [norm.binary for norm in self._norms_within(limits)]
        for stage in self._stages:
            binaries += stage.binaries(limits)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        # The stream before and after each half, and the rows that a router reads.
        rows = 4 * limits.tokens * self.spec.hidden_size * self.spec.dtype.itemsize
        return rows + sum(stage.scratch_bytes(limits) for stage in self._stages)

    def run(
        self,
        tensors: BlockTensors,
        residual: Residual,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
    ) -> Residual:
        hidden, projected, late_norm = self._project(tensors, residual, batch)
        attended = self._attend(tensors, projected, k_cache, v_cache, batch, rotation, late_norm)
        (parts,) = self._output.run([tensors.output], [attended])
        scale = self.spec.features.residual_scale
        residual = Residual(hidden, Branch(parts, tensors.attention_post_norm, scale))
        hidden, parts = self._run_mlp(tensors, residual)
        return Residual(hidden, Branch(parts, tensors.mlp_post_norm, scale))

    def _run_mlp(
        self, tensors: BlockTensors, residual: Residual, summed: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the stream before the MLP, and its parts. With `summed`, those are only one."""
        mlp = self._feed_forward
        if not isinstance(mlp, DenseMlp):
            return self._run_experts(mlp, tensors, residual, summed)
        assert tensors.down is not None
        hidden, operands, _ = self._mlp_norm.run(residual, tensors.mlp_norm, tensors.gate_up)
        activated = mlp.activate(tensors.gate_up, tensors.down, operands)
        if summed:
            return hidden, mlp.down.run_summed([tensors.down], [activated])[None]
        (parts,) = mlp.down.run([tensors.down], [activated])
        return hidden, parts

    def _run_experts(
        self, experts: BlockExperts, tensors: BlockTensors, residual: Residual, summed: bool
    ) -> tuple[Tensor, Tensor]:
        buffers, router, norm = tensors.moe, tensors.router, tensors.mlp_norm
        assert buffers is not None
        assert router is not None
        if experts.takes_norm(residual.hidden.shape[0]):
            return experts.run_with_norm(buffers, router, residual, norm, summed)
        hidden, operands, rows = self._mlp_norm.run(residual, norm, [buffers], keep_rows=True)
        assert rows is not None
        return hidden, experts.run(buffers, router, rows, operands, summed)

    def _attend(
        self,
        tensors: BlockTensors,
        projected: list[Tensor],
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
        late_norm: LateNorm | None = None,
        quantizes: bool = True,
    ) -> Operand:
        """Take the parts of q, k and v, and return the operand of `output`."""
        # One layer may hold all three.
        parts = projected if len(projected) > 1 else projected[0].split(self._qkv_sizes, 2)
        # With `k_is_v`, there are only two.
        q, k, v = parts[0], parts[1], parts[-1]
        return self._attention.run(
            tensors.attention,
            q,
            k,
            v,
            tensors.q_norm,
            tensors.k_norm,
            k_cache,
            v_cache,
            batch,
            rotation,
            self._output.input_scales([tensors.output], q.shape[1]),
            late_norm,
            quantizes,
        )

    def _project(
        self, tensors: BlockTensors, residual: Residual, batch: Batch
    ) -> tuple[Tensor, list[Tensor], LateNorm | None]:
        """Return the stream, the parts of q, k and v, and what those still lack of the norm."""
        tokens = residual.hidden.shape[0]
        qkv, buffers, norm = self._qkv.at(tokens), tensors.qkv, tensors.attention_norm
        if (
            isinstance(qkv, JoinedProduct)
            and self._attention.uses_rope_attention(batch, tokens)
            and (residual.pending is None or residual.pending.stream_scale is None)
            and qkv.takes_norm(buffers, residual)
        ):
            return qkv.run_with_norm(buffers, residual, norm)
        hidden, operands, _ = self._attention_norm.run(residual, norm, buffers)
        return hidden, qkv.run(buffers, operands), None

    def finish(self, residual: Residual, norm: Norm | None) -> Tensor:
        hidden, operands, _ = self._final_norm.run(residual, norm, input_scales=())
        if norm is None:
            return hidden
        ((rows, _, _),) = operands
        return rows


def _refuse_ragged_widths(spec: BlockSpec) -> None:
    widths = {"hidden size": spec.hidden_size, "head size": spec.attention.head_dim}
    if spec.down is not None:
        widths["intermediate size"] = spec.down.k
    for name, width in widths.items():
        if width % VECTOR:
            raise Refusal(f"a fused block's {name} must be a multiple of {VECTOR}; it is {width}")
