"""The custom op that replaces the q/k norms, RoPE and `PagedAttention.write`."""

import json
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.decoder.unfused import rms_norm
from glowplug.layers.calls import write_cache
from glowplug.layers.custom_ops import resolve_key
from glowplug.ops.block import Norm, Rotation

if TYPE_CHECKING:
    from glowplug.backends.triton.rope import NormRope

# The kind and the epsilon of a norm, or None.
NormOptions = tuple[str, float] | None


def writes_with_triton(plan: Plan) -> bool:
    """Whether the fused kernel may fill the cache of an attention plan."""
    return getattr(plan, "uses_triton_write", False)


@cache
def rope_launcher(plan: Plan, rotary_dim: int) -> "NormRope":
    """Return the kernel's launcher. Warmup asks here too, so it builds what calls launch.

    Raises:
        Refusal: The kernel cannot take the layer's heads or its cache.
    """
    from glowplug.backends.triton.rope import NormRope

    return NormRope(plan.spec, plan.runtime, "half", rotary_dim)


def rope_options(rotary_dim: int, q_norm: NormOptions, k_norm: NormOptions) -> str:
    """Return the op's `options`, since a custom op takes only tensors and plain values."""
    return json.dumps([rotary_dim, q_norm, k_norm])


_parse_options = cache(json.loads)


@torch.library.custom_op("glowplug::norm_rope", mutates_args=("k_cache", "v_cache"))
def norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    options: str,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    buffers: list[Tensor],
    key: str,
) -> Tensor:
    """Normalize and rotate q and k, write k and v to the cache, and return q.

    q, k: `[tokens, heads, head_dim]`.
    cos, sin: `[tokens, rotary_dim / 2]`, or `[tokens, rotary_dim]` with an angle for each value.
    The arguments from `v` on are those of `glowplug::write_kv`.
    """
    if len(q) == 0:
        return q.new_empty(q.shape)
    rotary_dim, q_options, k_options = _parse_options(options)
    q_norm = None if q_weight is None else Norm(q_weight, *q_options)
    k_norm = None if k_weight is None else Norm(k_weight, *k_options)
    rotation = Rotation(cos, sin)
    plan, named_buffers = resolve_key(key, q.device, buffers)
    has_pages = len(k_cache) > 0

    if writes_with_triton(plan):
        from glowplug.backends.triton.rope import CacheWrite

        write = CacheWrite(named_buffers, k_cache, v_cache, slots) if has_pages else None
        return rope_launcher(plan, rotary_dim).run(q, k, v, q_norm, k_norm, rotation, write)[0]

    q = _rotate(rms_norm(q, q_norm), rotation, rotary_dim).contiguous()
    if has_pages:
        k = _rotate(rms_norm(k, k_norm), rotation, rotary_dim)
        write_cache(plan, named_buffers, k, v, k_cache, v_cache, slots)
    return q


def _rotate(heads: Tensor, rotation: Rotation, rotary_dim: int) -> Tensor:
    pairs = rotary_dim // 2
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    first, second, rest = heads.tensor_split((pairs, rotary_dim), -1)
    # A table of pairs is both its own first and its own last `pairs` angles.
    new_first = first * cos[..., :pairs] - second * sin[..., :pairs]
    new_second = second * cos[..., -pairs:] + first * sin[..., -pairs:]
    return torch.cat([new_first, new_second, rest], -1)


norm_rope.register_fake(lambda q, *others: q.new_empty(q.shape))
