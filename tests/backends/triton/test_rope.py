"""`NormRope` on its own. `test_block_attention.py` has it within a block."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.triton.rope import CacheWrite, NormRope
from glowplug.decoder import unfused
from glowplug.jit.runtime import offline_runtime, runtime_for
from glowplug.ops.block import NORMS, Rotation
from tests.backends.triton.cases import VALUE_TARGETS, marked, on_default_target
from tests.backends.triton.heads import (
    expected_heads,
    moved,
    random_norm,
    random_parts,
    random_rotation,
    same_bits,
)
from tests.support import BF16, FP8, FP16, assert_rows_close, pairwise

# The head size, the kind of RoPE and how many values it rotates.
SHAPES = (
    (128, "half", 128),
    (64, "interleaved", 64),
    (96, "half", 96),
    (80, "half", 32),
    (128, "half", 20),
    (256, "half", 256),
    (128, "interleaved", 42),
    (24, "none", 0),
)


def quick(target, shape, dtype):
    return on_default_target(target) and (dtype == BF16) == (shape in SHAPES[::2])


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "shape", "dtype"),
    marked(
        pairwise(VALUE_TARGETS, SHAPES, (BF16, FP16), quick=quick),
    ),
)
def test_parts_are_summed_normalized_and_rotated(device, shape, dtype):
    head_dim, rope, rotary_dim = shape
    spec = gp.AttentionSpec(9, 3, head_dim, dtype=dtype)
    kernel = NormRope(spec, runtime_for(device), rope, rotary_dim)
    rotation = random_rotation(2, rotary_dim, dtype)
    q_parts = random_parts(5, 2, 9 * head_dim, torch.float32)
    k_parts = random_parts(2, 2, 3 * head_dim, dtype)
    v_parts = random_parts(1, 2, 3 * head_dim, torch.float32)
    for kinds in ("rms", "rms_plus_one"), (None, "rms_float32"):
        q_norm, k_norm = (random_norm(kind, head_dim, dtype) for kind in kinds)
        inputs = q_parts, k_parts, v_parts, q_norm, k_norm, rotation
        q, k, v = kernel.run_on_parts(*(moved(each, device) for each in inputs))
        assert_rows_close(q, expected_heads(q_parts, head_dim, q_norm, rotation, rope))
        assert_rows_close(k, expected_heads(k_parts, head_dim, k_norm, rotation, rope))
        assert same_bits(v.cpu(), expected_heads(v_parts, head_dim).to(dtype))


@pytest.mark.kernel
@pytest.mark.parametrize("kind", [None, *NORMS])
def test_it_rounds_where_eager_pytorch_does(device, kind):
    kernel = NormRope(gp.AttentionSpec(4, 4, 128), runtime_for(device), "half")
    q, k = torch.randn(2, 3, 4, 128, dtype=BF16)
    norm, rotation = random_norm(kind, 128, BF16), random_rotation(3, 128, BF16)
    inputs = q, k, None, norm, norm, rotation
    results = kernel.run(*(moved(each, device) for each in inputs))
    for result, heads in zip(results, (q, k), strict=True):
        eager = unfused.rotate(unfused.rms_norm(heads, norm), rotation, "half")
        # Only a norm's sum and root may differ in their last bit.
        assert (result.cpu() != eager).float().mean() <= (0 if kind is None else 0.005)


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.parametrize("rotary_dim", [128, 24])
def test_each_value_may_have_an_angle_of_its_own(device, rotary_dim):
    kernel = NormRope(gp.AttentionSpec(4, 4, 128), runtime_for(device), "half", rotary_dim)
    q, k = torch.randn(2, 3, 4, 128, dtype=BF16)
    cos, sin = torch.randn(2, 3, rotary_dim, dtype=BF16)
    rotation = Rotation(cos.T.contiguous().T, sin)
    results = kernel.run(*(moved(each, device) for each in (q, k, None, None, None, rotation)))
    for result, heads in zip(results, (q, k), strict=True):
        rotated, rest = heads.tensor_split([rotary_dim], -1)
        first, second = rotated.chunk(2, -1)
        rotated = rotated * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        assert torch.equal(result.cpu(), torch.cat([rotated, rest], -1))


@pytest.mark.kernel
def test_plain_heads_may_have_any_strides(device):
    kernel = NormRope(gp.AttentionSpec(4, 4, 128), runtime_for(device), "half")
    q, k = torch.randn(2, 3, 4, 128, dtype=BF16, device=device)
    cos, sin = rotation = moved(random_rotation(3, 128, BF16), device)
    expected = kernel.run(q, k, None, None, None, rotation)
    head_major = q.transpose(0, 1).contiguous().transpose(0, 1)
    spread = torch.cat([k, k], -1)[..., 128:]
    unaligned = torch.cat([q[..., :1], q], -1)[..., 1:]
    transposed = Rotation(cos.T.contiguous().T, sin)
    for heads, angles in ((head_major, spread), rotation), ((unaligned, k), transposed):
        results = kernel.run(*heads, None, None, None, angles)
        assert all(map(same_bits, results, expected))


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.variants
@pytest.mark.parametrize(
    ("kv_dtype", "index_dtype"), [(BF16, torch.int32), (FP8, torch.int64)], ids=str
)
def test_the_cache_gets_what_the_layer_would_write(device, kv_dtype, index_dtype):
    scales = {"k_scale": 0.6, "v_scale": 0.004} if kv_dtype == FP8 else {}
    layer = gp.PagedAttention(
        2, 2, 96, page_size=16, kv_dtype=kv_dtype, device=device, backend="torch", **scales
    )
    kernel = NormRope(layer.spec, runtime_for(device), "half")
    too_large = 2**32 + 3 if index_dtype == torch.int64 else 2**31 - 1
    slots = torch.tensor([0, -1, 19, 47, 48, too_large], dtype=index_dtype, device=device)
    q, k, v = torch.randn(6, 6, 96, dtype=BF16, device=device).chunk(3, 1)
    norm = moved(random_norm("rms", 96, BF16), device)
    rotation = moved(random_rotation(6, 96, BF16), device)
    # The caches are the middle three pages.
    memory = torch.randn(5, 2, 16, 2, 96, device=device).to(kv_dtype)
    expected = memory.clone()

    expected_q, rotated_k = kernel.run(q, k, None, norm, norm, rotation)
    layer.write(rotated_k, v, *expected[1:4].unbind(1), slots)
    write = CacheWrite(dict(layer.named_buffers()), *memory[1:4].unbind(1), slots)
    new_q, no_k = kernel.run(q, k, v, norm, norm, rotation, write)
    assert no_k is None
    assert same_bits(new_q, expected_q)
    assert torch.equal(memory.float(), expected.float())


def test_what_it_cannot_do_is_refused():
    runtime = offline_runtime(gp.Target.parse("sm120"))
    with pytest.raises(Refusal, match="multiple of 8 and at most 512; it is 36"):
        NormRope(gp.AttentionSpec(2, 2, 36), runtime, "half")
    with pytest.raises(ValueError, match="cannot rotate 66 values of a head of 64"):
        NormRope(gp.AttentionSpec(2, 2, 64), runtime, "half", 66)
    with pytest.raises(ValueError, match="rope must be one of"):
        NormRope(gp.AttentionSpec(2, 2, 64), runtime, "neox")

    other_cache = gp.AttentionSpec(2, 2, 64, kv_dtype=FP16)
    with pytest.raises(Refusal, match="needs a cache in FP8 or the queries' bfloat16"):
        NormRope(other_cache, runtime, "half")
    kernel = NormRope(other_cache, runtime, "half", can_write=False)
    q = torch.empty(1, 2, 64, dtype=BF16, device="meta")
    with pytest.raises(ValueError, match="cos and sin must be given"):
        kernel.run(q, q, None, None, None, None)
    write, rotation = CacheWrite({}, q, q, q), random_rotation(1, 64, BF16)
    with pytest.raises(ValueError, match="needs v"):
        kernel.run(q, q, None, None, None, rotation, write)
    with pytest.raises(ValueError, match="can_write=False"):
        kernel.run(q, q, q, None, None, rotation, write)
