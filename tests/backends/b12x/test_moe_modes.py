"""Our packing and our choice of MoE kernels, held against b12x's own host code."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import glowplug as gp
from glowplug.backends.b12x.moe_details import layouts
from glowplug.backends.swizzle import swizzle
from glowplug.formats import QuantizedWeight
from glowplug.ops.limits import Limits
from tests.backends.b12x import layers, moe_references
from tests.support import experts, routing
from tests.weights.support import export

pytestmark = [pytest.mark.dry_run_compiles, pytest.mark.usefixtures("record")]


def random_experts(form, hidden, width):
    gate, up, down = experts(form, 3, hidden, width)
    return {"gate": gate, "up": replace(up, global_scale=gate.global_scale), "down": down}


def b12x_packed_for_a16(weights):
    """Return what b12x's `prepare_weights` makes of copies of the weights."""
    from b12x.moe import fused_moe

    is_nvfp4 = weights["up"].format == "nvfp4"
    num_experts, width, hidden = weights["up"].shape
    plan = fused_moe.plan_weights(
        quant_modes="w4a16",
        source_format="modelopt_nvfp4" if is_nvfp4 else "fp4_e8m0_k32",
        activation="silu",
        params_dtype=torch.bfloat16,
        num_experts=num_experts,
        hidden_size=hidden,
        intermediate_size=width,
        w13_layout="up_gate",
    )
    tensors, ones = {}, torch.ones(num_experts)
    first = QuantizedWeight.cat([weights["up"], weights["gate"]])
    for number, w in (1, first), (2, weights["down"]):
        tensors[f"w{number}_fp4"] = w.values.clone()
        tensors[f"w{number}_blockscale"] = swizzle(w.scales) if is_nvfp4 else w.scales.clone()
        tensors[f"w{number}_global_scale"] = w.global_scale[:, 0] if is_nvfp4 else ones
        tensors[f"a{number}_gscale"] = ones
    prepared = fused_moe.prepare_weights(plan=plan, params_dtype=torch.bfloat16, **tensors)
    return prepared.representation.value


@pytest.mark.parametrize(
    ("form", "layout", "hidden", "width"),
    [
        ("nvfp4", layouts.Nvfp4A16Layout(), 128, 64),
        ("nvfp4", layouts.Nvfp4A16Layout(), 384, 192),
        ("mxfp4", layouts.Mxfp4A16Layout(), 384, 256),
    ],
)
def test_packing_for_16_bit_activations_gives_b12xs_bytes(form, layout, hidden, width):
    weights = random_experts(form, hidden, width)
    ours, theirs = layout.pack_layer(weights), b12x_packed_for_a16(weights)
    for role, name in ("first", "w13"), ("down", "w2"):
        assert torch.equal(ours[f"{role}_values"], getattr(theirs, name))
        scales = getattr(theirs, f"{name}_scale")
        assert torch.equal(ours[f"{role}_scales"], scales.view(torch.uint8))
        if form == "nvfp4":
            assert torch.equal(ours[f"{role}_alpha"], getattr(theirs, f"{name}_global_scale"))


@pytest.mark.parametrize("largest_code", [3, 40, 100, 126])
def test_the_kernels_read_small_nvfp4_scales_as_they_would_from_b12xs_packing(largest_code):
    weights = random_experts("nvfp4", 128, 64)
    codes = torch.randint(largest_code + 1, weights["down"].scales.shape, dtype=torch.uint8)
    codes[:, 0, 0] = largest_code
    weights["down"] = replace(weights["down"], scales=codes.view(torch.float8_e4m3fn))
    ours, theirs = layouts.Nvfp4A16Layout().pack_layer(weights), b12x_packed_for_a16(weights)
    assert torch.equal(ours["down_alpha"], theirs.w2_global_scale)
    # The subnormal scales that we keep for `unpack` vanish in the product with a tiny FP4 value.
    largest_value = 6 * 2.0**-126
    read = moe_references.decode_a16_scales(ours["down_scales"]) * largest_value
    assert torch.equal(read, moe_references.decode_a16_scales(theirs.w2_scale) * largest_value)


def test_packing_for_mxfp8_activations_gives_b12xs_bytes():
    weights = random_experts("mxfp4", 512, 384)
    ours = layouts.Mxfp4A8Layout().pack_layer(weights)
    first = QuantizedWeight.cat([weights["up"], weights["gate"]])
    for role, w in ("first", first), ("down", weights["down"]):
        values = torch.stack([moe_references.pack_a8_values(each) for each in w.values])
        scales = torch.stack([moe_references.pack_a8_scales(each) for each in w.scales])
        assert torch.equal(ours[f"{role}_values"], values)
        assert torch.equal(ours[f"{role}_scales"], scales)


def b12xs_own_choice(caps, tokens, monkeypatch):
    """Return b12x's config for exactly `tokens`, if told that experts share an input scale."""
    from b12x.moe.fused_moe import _compat, _tuning

    def query(**fields):
        return _tuning.MoeDecodeQuery(**fields, shared_input_scales=True)

    with monkeypatch.context() as patch:
        patch.setattr(_compat, "MoeDecodeQuery", query)
        return replace(caps, max_tokens=tokens, decode_config=None).decode_config


@pytest.mark.parametrize("sizes", [(128, 2048, 768, 8), (32, 1024, 192, 3)], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        {"format": "nvfp4", "calibrated": True},
        {"format": "nvfp4", "calibrated": True, "act_fn": "swigluoai"},
        {"format": "nvfp4", "calibrated": True, "act_fn": "relu2"},
        {"format": "nvfp4"},
        {"format": "mxfp4"},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_both_ends_of_a_bucket_get_the_kernel_that_b12x_would_pick(sizes, fields, monkeypatch):
    from b12x.moe._shared.kernels.w4a16.host import select_route_block_size_m

    spec = gp.MoeSpec(*sizes, **fields)
    plan = gp.select(spec, backend="b12x").plan
    first_tokens = 1
    for bucket in plan.buckets(Limits(max_tokens=4096)):
        caps = plan.prepared(bucket, bucket.tokens).plan.caps
        for tokens in first_tokens, bucket.tokens:
            assert caps.decode_config == b12xs_own_choice(caps, tokens, monkeypatch)
            if caps.quant_mode == "w4a16":
                block_rows = select_route_block_size_m(tokens, spec.top_k, spec.num_experts)
                assert caps.w4a16_block_size_m == block_rows
        first_tokens = bucket.tokens + 1
    materializes = spec.calibrated and spec.act_fn == "silu" and spec.intermediate_size == 768
    assert caps.decode_config.nvfp4_materialize_intermediate == materializes


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4-a16"])
def test_b12x_gets_the_callers_own_tensors(name, record, monkeypatch):
    from b12x.moe import fused_moe

    bindings = []
    real_run = fused_moe.run

    def run_and_keep(binding):
        bindings.append(binding)
        return real_run(binding=binding)

    monkeypatch.setattr(fused_moe, "run", run_and_keep)
    layer, _ = layers.moe(name)
    plan, buffers = layer.selection.plan, dict(layer.named_buffers())
    x = torch.zeros(33, layers.HIDDEN, dtype=layer.dtype)
    out = torch.empty_like(x)
    topk_ids, topk_weights = routing(len(x), layers.EXPERTS, layers.TOP_K)
    launches = {}
    for ids in topk_ids.long(), topk_ids:
        record.launches.clear()
        plan.run_into(out, buffers, x, ids, topk_weights)
        launches[ids.dtype] = [kernel for kernel, _ in record.launches]
    binding = bindings[-1]
    assert binding.a is x
    assert binding.topk_ids is topk_ids
    assert binding.topk_weights is topk_weights
    assert binding.output is out
    assert binding.experts.w2_fp4.data_ptr() == layer.down_values.data_ptr()
    assert launches[torch.int64] == ["map_routes", *launches[torch.int32]]


def test_weights_for_16_bit_activations_are_not_loaded_under_8_bit_ones(tmp_path):
    layer, _ = layers.moe("mxfp4-a8")
    _, new_weights = layers.moe("mxfp4-a8")
    gate, up, down = new_weights
    save_file(
        {**export("w1", gate), **export("w3", up), **export("w2", down)},
        tmp_path / "model.safetensors",
    )
    weights_only = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    quantization = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights_only}},
    }
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    manager = gp.WeightManager(layer)
    with pytest.raises(ValueError, match="for 16-bit activations only"):
        manager.reload(tmp_path)
    manager.reload(tmp_path, replace=True)
    assert [route.activations for route in layer.selection.routes] == ["a16"]
    assert torch.equal(layer.unpack()["down"].values, down.values)
