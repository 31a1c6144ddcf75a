"""Loading and reloading int4 layers: fused, as experts, streamed and in shards."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import glowplug as gp
from tests.checkpoints.int4_exports import EXPORTS, Export

K, WIDTH, EXPERTS = 256, 256, 2
QKV = {"q_proj": 32, "k_proj": 16, "v_proj": 16}
ROLES = ("gate", "up", "down")
SYMMETRIC = Export("ct", symmetric=True)
ACT_ORDER = Export("ct", 64, act_order=True)


def skeleton(ranks=1, backend="auto"):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    up, down = empty(EXPERTS, WIDTH // ranks, K), empty(EXPERTS, K, WIDTH // ranks)
    qkv = gp.Linear(empty(64 // ranks, K), backend=backend)
    return nn.ModuleDict(
        {"qkv_proj": qkv, "experts": gp.MoE(up, up, down, top_k=1, backend=backend)}
    )


def checkpoint(export):
    """Return its tensors, and those of the dense checkpoint that it stands for."""
    order = torch.randperm(K)
    modules = {name: export.module(name, n, K, order) for name, n in QKV.items()}
    for name in (f"experts.{e}.{role}_proj" for e in range(EXPERTS) for role in ROLES):
        modules[name] = export.module(name, WIDTH, K)
    tensors = {name: t for stored, _ in modules.values() for name, t in stored.items()}
    return tensors, {f"{name}.weight": dense for name, (_, dense) in modules.items()}


def written(folder, export):
    tensors, dense = checkpoint(export)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": export.config}))
    return dense


def loaded(folder, export):
    dense, model = written(folder, export), skeleton()
    gp.WeightManager(model).load(folder, "cpu")
    return model, dense


def assert_holds(model, dense, rank=0, ranks=1):
    def share(name):
        return dense[f"{name}.weight"].chunk(ranks, int("down" in name))[rank]

    qkv = model.qkv_proj.unpack()["weight"].dequantize().cpu()
    assert torch.equal(qkv, torch.cat([share(name) for name in QKV]))
    for role, weight in model.experts.unpack().items():
        expected = [share(f"experts.{expert}.{role}_proj") for expert in range(EXPERTS)]
        assert torch.equal(weight.dequantize().cpu(), torch.stack(expected))


def rounded(dense, spec):
    options = {"group_size": spec.group_size, "zero_points": spec.zero_points}
    return {name: gp.quantize(w, "int4", **options).dequantize() for name, w in dense.items()}


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_reloads_are_in_place(export, tmp_path):
    check_reloads(skeleton(), export, tmp_path, "cpu")


@pytest.mark.kernel
@pytest.mark.parametrize("export", [EXPORTS[0], ACT_ORDER], ids=str)
def test_reloads_are_in_place_in_the_kernels_layout(device, export, tmp_path):
    check_reloads(skeleton(backend="triton"), export, tmp_path, device)


def check_reloads(model, export, tmp_path, device):
    first = written(tmp_path, export)
    gp.WeightManager(model).load(tmp_path, device)
    assert_holds(model, first)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    manager = gp.WeightManager(model)

    second = written(tmp_path, export)
    manager.reload(tmp_path)
    assert_holds(model, second)
    model.load_state_dict(state)
    assert_holds(model, first)
    manager.reload(second)
    assert_holds(model, rounded(second, model.experts.spec))
    manager.reload(state)
    assert_holds(model, first)
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses


@pytest.mark.parametrize("export", [*EXPORTS, Export("gptq", symmetric=True)], ids=str)
def test_a_stream_in_any_order(export, tmp_path):
    model, _ = loaded(tmp_path, export)
    for backwards in False, True:
        tensors, dense = checkpoint(export)
        with gp.WeightManager(model).updating() as update:
            for name in sorted(tensors, reverse=backwards):
                update.add([(name, tensors[name])])
        assert_holds(model, dense)


def test_a_stream_that_ends_with_a_tensor_that_the_layer_does_not_need(tmp_path):
    model, _ = loaded(tmp_path, SYMMETRIC)
    tensors, dense = checkpoint(SYMMETRIC)
    with gp.WeightManager(model).updating() as update:
        for name in sorted(tensors, reverse=True):
            update.add([(name, tensors[name])])
        update.add([("q_proj.weight_g_idx", torch.full((K,), -1))])
    assert_holds(model, dense)


@pytest.mark.parametrize("k", [192, 768])
def test_a_dict_has_the_groups_of_the_last_checkpoint(k, tmp_path):
    """Two groups in 192 columns might also be one of 128 and a short one."""
    export = Export("awq", 96)
    save_file(export.module("proj", 8, k)[0], tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": export.config}))
    model = nn.ModuleDict({"proj": gp.Linear(torch.empty(8, k, device="meta"))})
    gp.WeightManager(model).load(tmp_path, "cpu")
    tensors, dense = export.module("proj", 8, k)
    gp.WeightManager(model).reload(tensors)
    assert torch.equal(model.proj.unpack()["weight"].dequantize(), dense)


def test_a_dict_is_of_the_version_of_the_last_gptq_checkpoint(tmp_path):
    model, _ = loaded(tmp_path, Export("awq"))
    manager = gp.WeightManager(model)
    with pytest.raises(ValueError, match="version 1 or 2"):
        manager.reload(checkpoint(Export("gptq"))[0])
    for version, other in ("gptq", "gptq_v2"), ("gptq_v2", "gptq"):
        written(tmp_path, Export(version))
        manager.reload(tmp_path)
        # The tensors of the last two tell what they are.
        for export in Export(version), Export(other, symmetric=True), Export("awq"):
            tensors, dense = checkpoint(export)
            manager.reload(tensors)
            assert_holds(model, dense)


@pytest.mark.parametrize("export", [each for each in EXPORTS if not each.act_order], ids=str)
def test_each_rank_holds_its_share(export, tmp_path):
    dense = written(tmp_path, export)
    for rank in range(2):
        model = skeleton(ranks=2)
        manager = gp.WeightManager(model, shard=(rank, 2))
        manager.load(tmp_path, "cpu")
        assert_holds(model, dense, rank, 2)
        # A share of a row is quantized with the scale of the whole row.
        manager.reload(dense)
        assert_holds(model, rounded(dense, model.experts.spec), rank, 2)


def test_act_order_cannot_be_split_along_k(tmp_path):
    written(tmp_path, ACT_ORDER)
    with pytest.raises(ValueError, match=r"down_proj: .*act-order"):
        gp.WeightManager(skeleton(ranks=2), shard=(0, 2)).load(tmp_path, "cpu")


def test_a_layer_holds_simpler_weights_and_needs_new_storage_for_richer_ones(tmp_path):
    model, _ = loaded(tmp_path, ACT_ORDER)
    dense = written(tmp_path, SYMMETRIC)
    assert gp.WeightManager(model).reload(tmp_path).graphs_valid
    assert_holds(model, dense)

    for export, reason in (
        (Export("awq"), "has zero points"),
        (Export("ct", 32, symmetric=True), "has groups of 32"),
        (Export("gptq", symmetric=True, act_order=True), "has act-order"),
    ):
        model, old = loaded(tmp_path, SYMMETRIC)
        new = written(tmp_path, export)
        with pytest.raises(ValueError, match=f"cannot be reloaded in place: .*{reason}"):
            gp.WeightManager(model).reload(tmp_path)
        assert_holds(model, old)
        assert not gp.WeightManager(model).reload(tmp_path, replace=True).graphs_valid
        assert_holds(model, new)


def test_the_parts_of_a_fused_layer_share_their_act_order(tmp_path):
    model, dense = loaded(tmp_path, ACT_ORDER)
    manager = gp.WeightManager(model)
    other, _ = ACT_ORDER.module("k_proj", 16, K)
    with pytest.raises(ValueError, match="different act-orders"):
        manager.reload(other, partial=True)
    with pytest.raises(ValueError, match="different act-orders"):
        manager.reload(checkpoint(ACT_ORDER)[0] | other)
    assert_holds(model, dense)

    new = torch.randn(16, K)
    manager.reload({"k_proj.weight": new}, partial=True)
    rows = model.qkv_proj.unpack()["weight"].rows(slice(32, 48)).dequantize()
    assert (rows - new).norm() < 0.12 * new.norm()
    assert_holds(model, dense | {"k_proj.weight": rows})


@pytest.mark.parametrize("name", ["v_proj.weight_zero_point", "experts.1.up_proj.weight_g_idx"])
def test_a_forgotten_tensor_is_noticed_without_a_config(name, tmp_path):
    model, dense = loaded(tmp_path, ACT_ORDER)
    tensors, _ = checkpoint(ACT_ORDER)
    del tensors[name]
    with pytest.raises(ValueError, match=f"lacks {name}"):
        gp.WeightManager(model).reload(tensors)
    assert_holds(model, dense)


def test_scales_alone(tmp_path):
    model, dense = loaded(tmp_path, ACT_ORDER)
    scales = model.qkv_proj.unpack()["weight"].scales[32:48]
    gp.WeightManager(model).reload({"k_proj.weight_scale": 2 * scales}, partial=True)
    assert_holds(model, dense | {"k_proj.weight": 2 * dense["k_proj.weight"]})


def test_autogptqs_biases_of_zero(tmp_path):
    export = Export("gptq", symmetric=True)
    model, _ = loaded(tmp_path, export)
    tensors, dense = checkpoint(export)
    gp.WeightManager(model).reload(tensors | {"experts.0.up_proj.bias": torch.zeros(WIDTH)})
    assert_holds(model, dense)
    with pytest.raises(ValueError, match="has a bias"):
        gp.WeightManager(model).reload(tensors | {"experts.0.up_proj.bias": torch.ones(WIDTH)})
