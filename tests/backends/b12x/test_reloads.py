"""A reload reaches every tensor that b12x was given, and b12x keeps none of a deleted layer's."""

import copy
import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

import glowplug as gp
from glowplug.backends.b12x.template import make_template
from tests.backends.b12x import layers, moe_references
from tests.backends.b12x.checks import (
    QUANTIZED_MOE_TOLERANCE,
    as_bytes,
    check_linear,
    check_linear_against_its_own_weight,
    check_moe,
    expected_moe,
)
from tests.support import FORMATS, assert_rows_close
from tests.weights.support import Checkpoint, Model, addresses, check_reload_rows, export

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]


@pytest.mark.parametrize("name", layers.LINEARS)
def test_reloading_a_linear_moves_no_address(name):
    layer, old_weight, old_bias = layers.linear(name)
    source, new_weight, new_bias = layers.linear(name, "triton")
    old_state = copy.deepcopy(layer.state_dict())
    old_addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    reloads = [(source.state_dict(), new_weight, new_bias), (old_state, old_weight, old_bias)]
    for state, w, bias in reloads:
        check_linear_against_its_own_weight(layer, tokens=9)
        layer.load_state_dict(state)
        check_linear(layer, w, bias, tokens=1)
        check_linear(layer, w, bias, tokens=9)
    assert [buffer.data_ptr() for buffer in layer.buffers()] == old_addresses


@pytest.mark.parametrize("name", layers.MOE_PARAMS)
def test_reloading_experts_reaches_all_that_b12x_was_given(name, monkeypatch):
    from b12x.moe import fused_moe

    bindings = []
    real_run = fused_moe.run

    def run_and_keep(binding):
        bindings.append(binding)
        return real_run(binding=binding)

    monkeypatch.setattr(fused_moe, "run", run_and_keep)
    layer, old_weights = layers.moe(name)
    source, new_weights = layers.moe(name, "triton")
    inputs = check_moe(layer, old_weights, tokens=5)
    layer.load_state_dict(source.state_dict())

    # Repeat the old call with its old addresses, as a CUDA graph would.
    old_binding = bindings[0]
    real_run(binding=old_binding)
    expected = expected_moe(layer, new_weights, *inputs)
    assert_rows_close(old_binding.output, expected, QUANTIZED_MOE_TOLERANCE)
    for key, tensor in source.state_dict().items():
        assert torch.equal(as_bytes(layer.state_dict()[key]), as_bytes(tensor))


def test_unequal_global_scales_are_never_loaded_into_b12x():
    layer, w, bias = layers.linear("nvfp4", "auto")
    row_factors = torch.tensor([1, 2]).repeat_interleave(w.shape[0] // 2)
    mixed = replace(w, global_scale=w.global_scale * row_factors)
    source = gp.Linear(mixed, bias)
    assert (layer.backend, source.backend) == ("b12x", "triton")

    with pytest.raises(RuntimeError, match=r"left unchanged.*global scales differ.*assign=True"):
        layer.load_state_dict(source.state_dict())
    check_linear(layer, w, bias, tokens=9)

    layer.load_state_dict(source.state_dict(), assign=True)
    assert layer.backend == "triton"
    check_linear(layer, mixed, bias, tokens=9)


def test_a_deleted_layer_and_the_weights_of_its_trial_are_freed():
    moe_references.moe_weights.clear()
    layer, weights = layers.moe("nvfp4")
    gp.warm_up(layer, max_tokens=1)
    check_moe(layer, weights, tokens=1)
    weak_references = [*moe_references.moe_weights, weakref.ref(layer.first_values)]
    del layer
    gc.collect()
    # The trial, its replay, our own call and the buffer itself.
    assert [reference() for reference in weak_references] == [None] * 4


def test_a_field_that_could_hold_stale_weights_is_refused():
    from b12x.gemm import blockscaled

    packed = blockscaled.pack_weight(torch.zeros(8, 128).to(torch.float8_e4m3fn), torch.ones(1))
    with pytest.raises(TypeError, match="unknown here: output_scale"):
        make_template(packed, per_layer=["values"], shared=["scale_mma", "block_scale"])


@pytest.mark.parametrize("form", FORMATS)
def test_a_manager_reloads_a_model_in_every_format(form):
    activations = "quantized" if form == "mxfp4" else "auto"
    model, _ = check_reload_rows(partial(Model, activations=activations), form)
    linear = model.attn.qkv_proj
    assert (linear.backend == "b12x") == (form not in ("bf16", "fp8_channel"))
    assert (model.experts.backend == "b12x") == (form == "nvfp4")
    check_linear_against_its_own_weight(linear, tokens=9)


@pytest.mark.parametrize(
    "name", ["nvfp4", "mxfp4", pytest.param("mxfp4-a8", marks=pytest.mark.full)]
)
def test_a_manager_reloads_experts_with_no_compile(name):
    layer, _ = layers.moe(name)
    _, new_weights = layers.moe(name)
    gate, up, down = new_weights
    checkpoint = {**export("w1", gate), **export("w3", up), **export("w2", down)}
    gp.warm_up(layer, max_tokens=1)
    with gp.freeze():
        gp.WeightManager(layer).reload(checkpoint)
        check_moe(layer, new_weights, tokens=1)


def test_parts_must_keep_one_global_scale():
    checkpoint = Checkpoint("nvfp4")
    model = Model(checkpoint)
    manager = gp.WeightManager(model)
    layer = model.attn.qkv_proj
    old_addresses = addresses(model)
    name = "attn.k_proj.weight"
    k_weight, k_rows = checkpoint.dense[name], slice(256, 384)

    # Smaller values fit the global scale that K shares with Q and V.
    manager.reload({name: k_weight / 4}, partial=True)
    assert_rows_close(layer.unpack()["weight"].dequantize()[k_rows], k_weight.float() / 4, 0.15)

    # Larger ones need a global scale of their own, which b12x cannot take.
    with pytest.raises(ValueError, match=r"in place: .*global scale"):
        manager.reload({name: k_weight * 4}, partial=True)
    assert (layer.backend, addresses(model)) == ("b12x", old_addresses)

    assert manager.reload({name: k_weight * 4}, partial=True, replace=True).replaced
    assert layer.backend == "triton"
    check_linear_against_its_own_weight(layer, tokens=1)
