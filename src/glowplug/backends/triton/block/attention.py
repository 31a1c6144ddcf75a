"""Attention in a fused block: from the parts of q, k and v to the operand of the output product.

    a decode batch    rope_attention | merge, which also quantizes
    any other batch   norm_rope | attention | the same merge
    another back end  norm_rope | its own attention | the quantizer

Batch-invariant attention takes the last line too.

A plan of another back end may hand some calls to Triton. It then has a `triton_plan` and the method
`hands_to_triton(tokens, page_table, max_query_len)`, and those calls take the first two lines.

The merge is left out where no keys are split, and the quantizer where the operand has 16 bits.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from glowplug.backends.base import Plan, Refusal
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.attention import TritonAttention
from glowplug.backends.triton.base import aligned
from glowplug.backends.triton.block.base import LateNorm, Reader
from glowplug.backends.triton.rope import CacheWrite, NormRope
from glowplug.backends.triton.rope_attention import RopeAttention
from glowplug.backends.triton.splits import MergeQuantize, Splits
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.block import Batch, BlockFeatures, Norm, Rotation
from glowplug.ops.limits import Limits


class BlockAttention:
    """Runs a block's q/k norm, RoPE, cache write and attention, and quantizes for `reader`.

    Attributes:
        notes: Why it takes more launches than it could.

    Raises:
        Refusal: The RoPE kernel cannot take the layer's heads.
    """

    def __init__(
        self, plan: Plan, features: BlockFeatures, reader: Reader, runtime: Runtime
    ) -> None:
        self.runtime = runtime
        self._plan: Any = plan
        self._reader = reader
        self._triton: TritonAttention | None = getattr(plan, "triton_plan", None)
        # A subclass may run in another way.
        if type(plan) is TritonAttention:
            self._triton = plan
        self._always_triton = self._triton is plan
        self._writes_cache = getattr(plan, "uses_triton_write", False)
        self._norm_rope = NormRope(
            plan.spec,
            runtime,
            features.rope,
            features.rotary_dim,
            can_write=self._writes_cache,
            v_norm=features.v_norm,
        )
        self._rope_attention: RopeAttention | None = None
        self._merges: dict[Activations, MergeQuantize] = {}
        self.notes: tuple[str, ...] = ()
        if plan.batch_invariant:
            self.notes = ("attention is batch invariant, so RoPE takes a launch of its own",)
            return
        if self._triton is None:
            self.notes = ("attention is not Triton's, so RoPE takes a launch of its own",)
            return
        if not self._always_triton:
            self.notes = ("attention includes RoPE only in the calls that are handed to Triton",)
        try:
            self._rope_attention = RopeAttention(self._triton, self._norm_rope.recipe)
        except Refusal as refusal:
            self.notes += (f"RoPE takes a launch of its own: {refusal}",)
        for activations in self._quantized_forms(Limits(MergeQuantize.most_tokens)):
            try:
                self._merges[activations] = MergeQuantize(plan.spec, reader.input_spec, activations)
            except Refusal as refusal:
                self.notes += (f"attention's result is quantized after the merge: {refusal}",)

    def _quantized_forms(self, limits: Limits) -> list[Activations]:
        forms = dict.fromkeys(self._reader.activations_within(limits))
        return [form for form in forms if form.quantizer is not None]

    def binaries(self, limits: Limits) -> list[Binary]:
        """Return all that it may launch beyond the binaries of the attention plan."""
        binaries = []
        if self._rope_attention is not None:
            binaries.append(self._rope_attention.binary)
        if self._rope_attention is None or limits.tokens > 1 or not self._always_triton:
            binaries.append(self._norm_rope.binary)
        for activations in self._quantized_forms(limits):
            binaries += activations.binaries
            if activations in self._merges:
                binaries.append(self._merges[activations].binary)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        """Return a bound on the memory of q, k and v, the splits and the 16-bit result.

        The reader counts its operand, and a plan of another back end its own scratch.
        """
        spec = self._plan.spec
        result_bytes = limits.tokens * spec.num_heads * spec.head_dim * spec.dtype.itemsize
        split_bytes = 0 if self._triton is None else self._triton.scratch_bytes(limits)
        return self._norm_rope.scratch_bytes(limits.tokens) + split_bytes + result_bytes

    def uses_rope_attention(self, batch: Batch, tokens: int) -> bool:
        """Whether that kernel runs this batch. Only then does `run` take a `LateNorm`."""
        is_decode = batch.max_query_len == 1 or tokens == 1
        return is_decode and self._rope_attention is not None and self._is_tritons(batch, tokens)

    def may_add_merge(self, batch: Batch, tokens: int, ranks: int) -> bool:
        """Whether a rank's share of the heads may launch a merge that all heads would not."""
        if self._triton is None or self._plan.batch_invariant:
            return False
        # A merge that quantizes takes the place of the quantizer's launch.
        if self._reader.activations_at(tokens) in self._merges:
            return False
        return self._triton.splitter.splits_only_a_share(batch.seq_lens.shape[0], ranks)

    def _is_tritons(self, batch: Batch, tokens: int) -> bool:
        if self._always_triton or self._triton is None:
            return self._always_triton
        return self._plan.hands_to_triton(tokens, batch.page_table, batch.max_query_len)

    def run(
        self,
        buffers: Buffers,
        q_parts: Tensor,
        k_parts: Tensor,
        v_parts: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        rotation: Rotation | None,
        input_scales: Sequence[Tensor],
        late_norm: LateNorm | None = None,
        quantizes: bool = True,
    ) -> Operand:
        """Take parts `[count, tokens, heads * head_dim]`, and return the reader's operand.

        Without `quantizes`, the operand is the aligned 16-bit rows, whatever the reader takes.
        """
        tokens = q_parts.shape[1]
        # A warmup in the background may have changed the answer since the caller asked.
        if late_norm is not None or self.uses_rope_attention(batch, tokens):
            assert self._rope_attention is not None
            out, pending = self._rope_attention.run(
                buffers,
                q_parts,
                k_parts,
                v_parts,
                q_norm,
                k_norm,
                k_cache,
                v_cache,
                batch,
                rotation,
                late_norm,
            )
        else:
            write = None
            if self._writes_cache:
                write = CacheWrite(buffers, k_cache, v_cache, batch.slots)
            q, k, v = self._norm_rope.run_on_parts(
                q_parts, k_parts, v_parts, q_norm, k_norm, rotation, write
            )
            if write is None:
                self._plan.write(buffers, k, v, k_cache, v_cache, batch.slots)
            out, pending = self._attend(buffers, q, k_cache, v_cache, batch)

        activations = self._reader.activations_at(tokens)
        if pending is not None:
            merge = self._merges.get(activations) if quantizes else None
            if merge is not None and tokens <= merge.most_tokens:
                return merge.run(out, pending, input_scales)[0]
            assert self._triton is not None
            self._triton.splitter.merge(out, pending)
        if not quantizes:
            return out, None, None
        return activations.prepare(out, input_scales[0] if input_scales else None)

    def _attend(
        self, buffers: Buffers, q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Splits | None]:
        """Return aligned rows `[tokens, width]`, and what is still to be merged into them."""
        _, page_table, seq_lens, starts, longest = batch
        inputs: tuple[Any, ...] = q, k_cache, v_cache, page_table, seq_lens, starts, longest
        if batch.lookahead is not None:
            inputs = *inputs, batch.lookahead
        if self._triton is None or not self._is_tritons(batch, q.shape[0]):
            return aligned(self._plan.run(buffers, *inputs).flatten(1)), None
        out, pending = self._triton.run_unmerged(buffers, *inputs)
        return out.flatten(1), pending
