"""`reuse_packed_weight_storage` on every kind of packed weight that b12x itself makes."""

import dataclasses
from functools import partial

import pytest
import torch

from glowplug.weights.storage import reuse_packed_weight_storage

pytestmark = pytest.mark.dry_run_compiles

# For each GGUF format: the weights in a block, and the block's bytes.
GGUF_BLOCKS = {"iq2_xs": (256, 74), "iq2_xxs": (256, 66), "q8_0": (32, 34)}
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def random_e4m3(*shape):
    return random_bytes(*shape, low=32, high=64).view(torch.float8_e4m3fn)


def random_exponents(*shape):
    return random_bytes(*shape, low=120, high=130)


def pack_linear(kind, n=200, k=256):
    from b12x.gemm import block_fp8_linear
    from b12x.gemm.blockscaled import pack_weight

    if kind == "tensor_fp8":
        return pack_weight(random_e4m3(n, k), torch.rand(1))
    if kind == "mxfp8":
        return pack_weight(random_e4m3(n, k), random_exponents(n, k // 32))
    if kind == "block_fp8":
        values = random_e4m3(256, k)
        return block_fp8_linear.pack_weight(values, 2.0 ** torch.randint(-4, 4, (2, 2)))
    if kind == "nvfp4":
        values, padded_scales = random_bytes(n, k // 2), random_e4m3(256, k // 16)
        return pack_weight(values, padded_scales, recipe=kind, global_scale=torch.rand(1))
    block_weights, block_bytes = GGUF_BLOCKS[kind]
    return pack_weight(random_bytes(n, k // block_weights, block_bytes, high=64), recipe=kind)


def pack_experts(modes, source, layout=None):
    from b12x.moe import fused_moe

    experts, hidden, width = 2, 256, 128
    plan = fused_moe.plan_weights(
        quant_modes=modes,
        source_format=source,
        w4a16_layout=layout,
        activation="silu",
        params_dtype=torch.bfloat16,
        num_experts=experts,
        hidden_size=hidden,
        intermediate_size=width,
    )
    bits = 6 if source == "mxfp6_e2m3" else 4
    tensors = {}
    for number, (n, k) in {1: (2 * width, hidden), 2: (hidden, width)}.items():
        if source == "modelopt_nvfp4":
            scales, global_scale = random_e4m3(experts, n, k // 16), torch.rand(experts)
        else:
            scales, global_scale = random_exponents(experts, n, k // 32), torch.ones(experts)
        tensors[f"w{number}_fp4"] = random_bytes(experts, n, k * bits // 8)
        tensors[f"w{number}_blockscale"] = scales
        tensors[f"w{number}_global_scale"] = global_scale
        tensors[f"a{number}_gscale"] = torch.rand(experts)
    return fused_moe.prepare_weights(plan=plan, params_dtype=torch.bfloat16, **tensors)


PACKERS = {
    "tensor_fp8": partial(pack_linear, "tensor_fp8"),
    "mxfp8": partial(pack_linear, "mxfp8"),
    "block_fp8": partial(pack_linear, "block_fp8"),
    "nvfp4": partial(pack_linear, "nvfp4"),
    "iq2_xs": partial(pack_linear, "iq2_xs"),
    "iq2_xxs": partial(pack_linear, "iq2_xxs"),
    "q8_0": partial(pack_linear, "q8_0"),
    "tensor_fp8-padded": partial(pack_linear, "tensor_fp8", k=160),
    "mxfp8-padded": partial(pack_linear, "mxfp8", k=160),
    "moe-nvfp4": partial(pack_experts, "nvfp4", "modelopt_nvfp4"),
    "moe-nvfp4-a8": partial(pack_experts, "w4a8_nvfp4", "modelopt_nvfp4"),
    "moe-nvfp4-a16": partial(pack_experts, "w4a16", "modelopt_nvfp4"),
    "moe-nvfp4-a16-native": partial(
        pack_experts, ("nvfp4", "w4a16"), "modelopt_nvfp4", "source_native"
    ),
    "moe-mxfp4-a16": partial(pack_experts, "w4a16", "fp4_e8m0_k32"),
    "moe-mxfp4-a16-native": partial(pack_experts, "w4a16", "fp4_e8m0_k32", "source_native"),
    "moe-mxfp4-a8": partial(pack_experts, "w4a8_mx", "fp4_e8m0_k32"),
    "moe-mxfp6-a8": partial(pack_experts, "w6a8_mx", "mxfp6_e2m3"),
}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name))


def addresses_in(packed):
    return [tensor.data_ptr() for tensor in tensors_in(packed)]


def bytes_in(packed):
    # NumPy has no 8-bit floats, so every tensor is read as integers.
    integers = [tensor.view(INTEGER_OF_SIZE[tensor.itemsize]) for tensor in tensors_in(packed)]
    return [tensor.numpy().tobytes() for tensor in integers]


@pytest.mark.parametrize("name", PACKERS)
def test_packed_objects_are_reused(record, name):
    old, new = PACKERS[name](), PACKERS[name]()
    old_addresses, new_bytes = addresses_in(old), bytes_in(new)
    # Constant fields, and those that a kernel would have filled, must differ too.
    for tensor in tensors_in(old):
        tensor.untyped_storage().fill_(0x55)
    assert bytes_in(old) != new_bytes

    assert reuse_packed_weight_storage(old, new) is old
    assert addresses_in(old) == old_addresses
    assert bytes_in(old) == bytes_in(new) == new_bytes
