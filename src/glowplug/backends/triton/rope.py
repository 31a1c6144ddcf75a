"""The launcher of the q/k norm, RoPE and the write to the KV cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug.backends.base import Refusal
from glowplug.backends.triton.attention import MAX_HEAD_DIM, cache_strides, refuse_unsupported
from glowplug.backends.triton.base import VECTOR, aligned, index_words
from glowplug.backends.triton.block.base import parts_arguments
from glowplug.backends.triton.kernels.rope import NORM_ROPE
from glowplug.jit.dependent import has_dependent_launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import AttentionSpec
from glowplug.ops.base import Buffers
from glowplug.ops.block import ROPES, Norm, Rotation

# As `kernels/heads.py` knows them. 0 stands for no norm.
NORM_KINDS = {"rms": 1, "rms_float32": 2, "rms_plus_one": 3}
# The values of one program, which is one warp and so needs no barrier. Its heads share the work of
# loading angles and weights. Chosen from the machine code, not timed.
_BLOCK_VALUES = 1024


class CacheWrite(NamedTuple):
    """The arguments of an attention plan's `write`, without k and v."""

    buffers: Buffers
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor


class HeadRecipe:
    """How a layer's heads are rotated, and the arguments by which a kernel reads them.

    Args:
        rope: One of `ROPES`.
        rotary_dim: How many leading values of each head are rotated. None means all.
        v_norm: The heads of v are normalized, with no weight and the epsilon of k's norm.

    Raises:
        Refusal: The kernels cannot take such heads.
    """

    def __init__(
        self, spec: AttentionSpec, rope: str, rotary_dim: int | None = None, *, v_norm: bool = False
    ) -> None:
        if rope not in ROPES:
            raise ValueError(f"rope must be one of {', '.join(ROPES)}; got {rope!r}")
        if rope == "none":
            rotary_dim = 0
        elif rotary_dim is None:
            rotary_dim = spec.head_dim
        if not 0 <= rotary_dim <= spec.head_dim or rotary_dim % 2:
            raise ValueError(f"RoPE cannot rotate {rotary_dim} values of a head of {spec.head_dim}")
        if spec.head_dim % VECTOR or spec.head_dim > MAX_HEAD_DIM:
            raise Refusal(
                f"the RoPE kernel needs a head size that is a multiple of {VECTOR} and at most "
                f"{MAX_HEAD_DIM}; it is {spec.head_dim}"
            )
        self._dtype = spec.dtype
        self._rotary_dim = rotary_dim
        self._interleaved = rope == "interleaved"
        self._v_norm = v_norm

    def variant(self) -> dict[str, Any]:
        """Return the arguments of `Kernel.binary` that `norm_rope` and `rope_attention` share."""
        angle_dtype = self._dtype if self._rotary_dim > 0 else None
        narrow_pointers = "q_ptr", "k_ptr", "v_ptr", "q_weight_ptr", "k_weight_ptr"
        return {
            **dict.fromkeys(narrow_pointers, self._dtype),
            **dict.fromkeys(("q_wide_ptr", "k_wide_ptr", "v_wide_ptr"), torch.float32),
            "cos_ptr": angle_dtype,
            "sin_ptr": angle_dtype,
            "ROTARY_DIM": self._rotary_dim,
            "INTERLEAVED": self._interleaved,
            "V_NORM": self._v_norm,
        }

    def arguments(
        self,
        q_parts: Tensor,
        k_parts: Tensor,
        v_parts: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rotation: Rotation | None,
    ) -> tuple[object, ...]:
        """Return those kernels' arguments up to `stride_sin`."""
        dtype = self._dtype
        q_source = parts_arguments(q_parts, dtype)
        # The weight of an absent norm is not read, but still needs a tensor of its dtype.
        unread = q_source[0]
        return (
            q_source
            + parts_arguments(k_parts, dtype)
            + parts_arguments(v_parts, dtype)
            + _norm_arguments(q_norm, unread)
            + _norm_arguments(k_norm, unread)
            + self._angle_arguments(rotation)
        )

    def _angle_arguments(self, rotation: Rotation | None) -> tuple[object, ...]:
        if self._rotary_dim == 0:
            return None, None, 0, 0
        if rotation is None:
            raise ValueError("these heads are rotated, so cos and sin must be given")
        cos, sin = rotation
        stride_cos, cos_step = cos.stride()
        stride_sin, sin_step = sin.stride()
        if cos_step == 1 and sin_step == 1:
            return cos, sin, stride_cos, stride_sin
        width = cos.shape[1]
        return cos.contiguous(), sin.contiguous(), width, width

    def second_angle_offset(self, rotation: Rotation | None) -> int:
        """Return `Angles.second_offset`, which is 0 unless each value has an angle of its own."""
        if rotation is None or rotation.cos.shape[1] != self._rotary_dim:
            return 0
        return self._rotary_dim // 2


def _norm_arguments(norm: Norm | None, unread: Tensor) -> tuple[Tensor, int, float]:
    if norm is None:
        return unread, 0, 0.0
    weight, kind, eps = norm
    return weight.contiguous(), NORM_KINDS[kind], eps


class NormRope:
    """Normalizes and rotates the heads of q and k, and may write k and v to the cache.

    Norm weights are `[head_dim]`, and cos and sin `[tokens, rotary_dim / 2]`, all in the spec's
    dtype. Callers check that. Which norms apply, and whether the cache is written, are decided at
    run time, so one binary serves all cases.

    Args:
        spec: The attention layer that the heads are for.
        rope, rotary_dim, v_norm: As for `HeadRecipe`.
        can_write: Calls may pass a `CacheWrite`. Without it, the kind of cache does not matter.

    Attributes:
        binary: What both methods launch.

    Raises:
        Refusal: The kernel cannot take such heads, or such a cache.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        runtime: Runtime,
        rope: str,
        rotary_dim: int | None = None,
        *,
        can_write: bool = True,
        v_norm: bool = False,
    ) -> None:
        self.spec = spec
        self.runtime = runtime
        self.recipe = HeadRecipe(spec, rope, rotary_dim, v_norm=v_norm)
        self._can_write = can_write
        self._cache_dtype = spec.dtype
        if can_write:
            refuse_unsupported(spec)
            assert spec.kv_dtype is not None
            self._cache_dtype = spec.kv_dtype
        self._has_scales = can_write and spec.fp8_cache
        scale_dtype = torch.float32 if self._has_scales else None
        block_d = next_power_of_two(spec.head_dim)
        block_heads = _BLOCK_VALUES // block_d
        self._q_blocks = ceil_div(spec.num_heads, block_heads)
        self._kv_blocks = ceil_div(spec.num_kv_heads, block_heads)
        self.binary = NORM_ROPE[self._cache_dtype.itemsize].binary(
            **self.recipe.variant(),
            q_out_ptr=spec.dtype,
            k_out_ptr=spec.dtype,
            v_out_ptr=spec.dtype,
            k_cache_ptr=self._cache_dtype,
            v_cache_ptr=self._cache_dtype,
            k_scale_ptr=scale_dtype,
            v_scale_ptr=scale_dtype,
            slots_ptr=torch.int32,
            HEAD_DIM=spec.head_dim,
            PAGE_SIZE=spec.page_size,
            BLOCK_HEADS=block_heads,
            BLOCK_D=block_d,
            PDL=has_dependent_launch(runtime),
            warps=1,
        )

    def scratch_bytes(self, tokens: int) -> int:
        """Return a bound on the memory of the results."""
        spec = self.spec
        heads = spec.num_heads + 2 * spec.num_kv_heads
        return tokens * heads * spec.head_dim * spec.dtype.itemsize

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rotation: Rotation | None,
        write: CacheWrite | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Take 16-bit `[tokens, heads, head_dim]` with any strides, and return q and k like that.

        With `write`, k and v go to the cache, and the k returned is None. Without, v is not read.
        For "half" RoPE, cos and sin may also be `[tokens, rotary_dim]`: an angle for each value.
        """
        q = aligned(q)
        k = aligned(k)
        if write is None:
            v = k
        elif v is None:
            raise ValueError("writing the cache needs v")
        else:
            v = aligned(v)
        heads = self.recipe.arguments(
            _as_one_part(q), _as_one_part(k), _as_one_part(v), q_norm, k_norm, rotation
        )
        angle_offset = self.recipe.second_angle_offset(rotation)
        sources = (*heads, angle_offset, q.stride(1), k.stride(1), v.stride(1))
        q_out, k_out, _ = self._launch(q, q.shape[0], sources, write, gives_v=False)
        return q_out, k_out

    def run_on_parts(
        self,
        q_parts: Tensor,
        k_parts: Tensor,
        v_parts: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rotation: Rotation | None,
        write: CacheWrite | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Take parts `[count, tokens, heads * head_dim]`, and return q, k and v as `run` does."""
        head_dim = self.spec.head_dim
        heads = self.recipe.arguments(q_parts, k_parts, v_parts, q_norm, k_norm, rotation)
        sources = (*heads, 0, head_dim, head_dim, head_dim)
        return self._launch(q_parts, q_parts.shape[1], sources, write, gives_v=True)

    def _launch(
        self,
        like: Tensor,
        tokens: int,
        sources: tuple[object, ...],
        write: CacheWrite | None,
        gives_v: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        spec = self.spec
        q = like.new_empty((tokens, spec.num_heads, spec.head_dim), dtype=spec.dtype)
        k = v = None
        if write is None:
            cache = self._unread_cache(q)
            k = q.new_empty((tokens, spec.num_kv_heads, spec.head_dim))
            if gives_v:
                v = q.new_empty(k.shape)
        else:
            cache = self._cache_arguments(write)
        blocks = self._q_blocks + self._kv_blocks
        if gives_v or write is not None:
            blocks += self._kv_blocks
        self.runtime.launch(
            self.binary,
            (tokens * blocks, 1, 1),
            *sources,
            q,
            # An output that is not written still needs a tensor.
            q if k is None else k,
            q if v is None else v,
            spec.num_heads,
            spec.num_kv_heads,
            blocks,
            *cache,
        )
        return q, k, v

    def _cache_arguments(self, write: CacheWrite) -> tuple[object, ...]:
        """Return the kernel's arguments from `writes_cache` on."""
        if not self._can_write:
            raise ValueError("this NormRope was made with can_write=False, but is given a cache")
        buffers, k_cache, v_cache, slots = write
        stride_page, stride_slot, stride_head = cache_strides(k_cache, v_cache)
        slot_words, stride_slots = index_words(slots)
        return (
            1,
            k_cache,
            v_cache,
            buffers.get("k_scale"),
            buffers.get("v_scale"),
            slot_words,
            stride_slots,
            k_cache.shape[0] * self.spec.page_size,
            stride_page,
            stride_slot,
            stride_head,
        )

    def _unread_cache(self, q: Tensor) -> tuple[object, ...]:
        """Return the same for a launch that writes no cache. Only the dtypes matter."""
        cache = q.view(self._cache_dtype)
        scale = q.view(torch.float32) if self._has_scales else None
        return 0, cache, cache, scale, scale, q.view(torch.int32), 1, 0, 0, 0, 0


def _as_one_part(heads: Tensor) -> Tensor:
    """View `[tokens, heads, head_dim]` as parts whose rows span a token's heads, gaps included."""
    tokens, num_heads, head_dim = heads.shape
    stride_token, stride_head, _ = heads.stride()
    span = (num_heads - 1) * stride_head + head_dim
    return heads.as_strided((1, tokens, span), (0, stride_token, 1))
