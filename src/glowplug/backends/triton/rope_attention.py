"""The launcher of decode attention with the q/k norm, RoPE and the cache write inside it."""

import torch
from torch import Tensor

from glowplug._util.integers import next_power_of_two
from glowplug.backends.base import Refusal
from glowplug.backends.triton.attention import TritonAttention, cache_strides
from glowplug.backends.triton.base import index_words
from glowplug.backends.triton.block.base import LateNorm
from glowplug.backends.triton.kernels.rope_attention import ROPE_ATTENTION
from glowplug.backends.triton.rope import HeadRecipe
from glowplug.backends.triton.splits import Splits
from glowplug.backends.triton.widest_heads import LARGEST_TABLE_HEAD
from glowplug.ops.base import Buffers
from glowplug.ops.block import Batch, Norm, Rotation


class RopeAttention:
    """Does in one launch what `NormRope` and `plan.run_unmerged` do in two, for decode batches.

    No sequence may read a slot that another token of the same batch fills.

    Attributes:
        binary: What `run` launches. It has the tile of the plan's own decode binary.

    Raises:
        Refusal: The query heads of one KV head do not fit in that tile, or are too wide.
    """

    def __init__(self, plan: TritonAttention, recipe: HeadRecipe) -> None:
        spec = plan.spec
        decode = plan.decode_binary
        most_heads = decode.constants["BLOCK_M"]
        if spec.group_size > most_heads:
            raise Refusal(
                f"decode attention holds up to {most_heads} query heads for each KV head; "
                f"there are {spec.group_size}"
            )
        if spec.head_dim > LARGEST_TABLE_HEAD:
            # Queries that the kernel has computed stay in registers, and these would spill.
            raise Refusal(
                f"decode attention rotates heads of up to {LARGEST_TABLE_HEAD} values; "
                f"these have {spec.head_dim}"
            )
        self.runtime = plan.runtime
        self._plan = plan
        self._recipe = recipe
        cache_dtype = decode.pointers["k_ptr"]
        assert cache_dtype is not None
        # The recipe replaces the pointers to q, k and v.
        variant = {**decode.pointers, **decode.constants, **recipe.variant()}
        # A fused block has no use for the log-sum-exp, and decode has none for a lookahead.
        del variant["out_lse_ptr"], variant["lookahead_ptr"]
        self.binary = ROPE_ATTENTION[cache_dtype.itemsize].binary(
            **variant,
            squares_ptr=torch.float32,
            k_cache_ptr=cache_dtype,
            v_cache_ptr=cache_dtype,
            slots_ptr=torch.int32,
            BLOCK_HEADS=next_power_of_two(spec.group_size),
            warps=decode.warps,
            stages=decode.stages,
        )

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
        late_norm: LateNorm | None = None,
    ) -> tuple[Tensor, Splits | None]:
        """Return `[tokens, num_heads * head_dim]`, and what is still to be merged into it."""
        plan = self._plan
        spec = plan.spec
        slots, page_table, seq_lens, starts, _ = batch
        stride_page, stride_slot, stride_head = cache_strides(k_cache, v_cache)
        slot_words, stride_slots = index_words(slots)
        if page_table.stride(1) != 1:
            page_table = page_table.contiguous()
        seq_lens = seq_lens.contiguous()
        starts = starts.contiguous()
        _, tokens, width = q_parts.shape
        kv_heads = spec.num_kv_heads
        num_seqs, pages_per_seq = page_table.shape
        max_keys, window = plan.key_limits(pages_per_seq)
        pending = plan.splitter.allocate(seq_lens, starts, spec.group_size, window)
        out = q_parts.new_empty((tokens, width), dtype=spec.dtype)
        if late_norm is None:
            # No squares are read, but their pointer still needs a tensor of its dtype.
            squares, num_squares, hidden_size, hidden_eps = pending.partial, 0, 1, 1.0
        else:
            squares, hidden_size, hidden_eps = late_norm
            num_squares = squares.shape[1]
        self.runtime.launch(
            self.binary,
            # The extra item takes care of padding tokens.
            ((num_seqs + 1) * kv_heads, pending.splits, 1),
            *self._recipe.arguments(q_parts, k_parts, v_parts, q_norm, k_norm, rotation),
            squares,
            num_squares,
            hidden_size,
            hidden_eps,
            k_cache,
            v_cache,
            out,
            pending.partial,
            pending.lse,
            slot_words,
            page_table,
            seq_lens,
            starts,
            buffers.get("k_scale"),
            buffers.get("v_scale"),
            buffers.get("sinks"),
            tokens,
            num_seqs,
            kv_heads,
            k_cache.shape[0],  # num_pages
            max_keys,
            window,
            pending.short_splits,
            plan.score_scale,
            plan.softcap,
            stride_slots,
            stride_page,
            stride_slot,
            stride_head,
            page_table.stride(0),
        )
        return out, pending if pending.splits > 1 else None
