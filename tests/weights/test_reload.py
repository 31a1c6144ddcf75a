"""Reloading on the torch back end. Other back ends run `check_reload_rows` in their own tests."""

import copy
import random
from collections.abc import Mapping

import pytest
import torch
from torch import nn

import glowplug as gp
from tests.support import ALL_FORMATS, BF16, uneven, weight
from tests.weights.support import (
    Checkpoint,
    Model,
    addresses,
    check_reload_rows,
    contents,
    differing,
    export,
    inputs,
)

formats = pytest.mark.parametrize("form", ALL_FORMATS)


@formats
def test_the_rows_of_the_list_of_faults(form):
    model, fresh = check_reload_rows(Model, form)
    arguments = inputs()
    assert torch.equal(model(*arguments), fresh(*arguments))


@pytest.mark.parametrize(
    "name",
    [
        "attn.k_proj.weight_scale_2",
        "attn.q_proj.input_scale",
        "attn.v_proj.v_scale",
        "experts.1.down_proj.input_scale",
    ],
)
def test_the_output_follows_a_single_scale(name):
    a, arguments = Checkpoint("nvfp4"), inputs()
    model = Model(a, activations="quantized")
    before = model(*arguments)
    gp.WeightManager(model).reload({name: a.tensors()[name] * 1.3}, partial=True)
    other = Model(a, activations="quantized")
    gp.WeightManager(other).reload(a.tensors() | {name: a.tensors()[name] * 1.3})
    assert not torch.equal(model(*arguments), before)
    assert torch.equal(model(*arguments), other(*arguments))


@formats
@pytest.mark.parametrize("joined", [True, False])
def test_dense_keys_change_only_their_rows(form, joined):
    parts = [uneven(rows, 64) for rows in (256, 128, 128)]
    made = (
        gp.QuantizedWeight.cat(gp.quantize(parts, form))
        if joined
        else gp.quantize(torch.cat(parts), form)
    )
    model, keys = (
        nn.ModuleDict({"qkv_proj": gp.Linear(made, dtype=torch.float32)}),
        9 * uneven(128, 64),
    )
    if not joined:
        with pytest.raises(ValueError, match="cannot tell which"):
            gp.WeightManager(model).reload({"k_proj.weight": keys}, partial=True)
        gp.WeightManager(model).reload(
            {f"{n}_proj.weight": w for n, w in zip("qkv", parts, strict=True)}
        )
    gp.WeightManager(model).reload({"k_proj.weight": keys}, partial=True)
    expected = made.dequantize()
    expected[256:384] = gp.quantize(keys, form).dequantize()
    assert torch.equal(model.qkv_proj.unpack()["weight"].dequantize(), expected)


@pytest.mark.parametrize("joined", [True, False])
def test_parts_that_end_within_a_block_are_quantized_as_the_layers_were(joined):
    def make(parts):
        made = (
            gp.QuantizedWeight.cat(gp.quantize(parts, "fp8_block"))
            if joined
            else gp.quantize(torch.cat(parts), "fp8_block")
        )
        return nn.ModuleDict({"w13": gp.Linear(made)})

    old, new = ([uneven(72, 160) for _ in "ab"] for _ in "ab")
    model = make(old)
    manager = gp.WeightManager(model, fused={"w13": ["w1", "w3"]})
    manager.reload({"w3.weight": new[1], "w1.weight": new[0]})
    assert not differing(model, make(new))
    if not joined:
        with pytest.raises(ValueError, match="w3 ends within a block"):
            manager.reload({"w3.weight": old[1]}, partial=True)


@formats
def test_random_subsets_add_up_to_a_full_reload(form):
    a, b, generator = Checkpoint(form), Checkpoint(form), random.Random(form)
    # Fused parts keep the largest input scale, so B's must not be the smaller.
    for name in "attn.q_proj", "attn.k_proj", "attn.v_proj":
        if a.weights[name].input_scale is not None:
            b.weights[name].input_scale.copy_(a.weights[name].input_scale * 2)
    model, batches = Model(a), [{} for _ in range(4)]
    owners = {name.rpartition(".")[0]: generator.choice(batches) for name in b.tensors()}
    for name, tensor in b.tensors().items():
        owners[name.rpartition(".")[0]][name] = tensor
    for batch in batches:
        gp.WeightManager(model).reload(batch, partial=True)
    assert not differing(model, Model(b))
    assert gp.WeightManager(model).version == 4


@formats
def test_a_state_dict_is_a_source_and_the_callers_tensors_are_left_alone(form):
    a, b = Checkpoint(form), Checkpoint(form)
    model, tensors = Model(a), b.tensors()
    kept = copy.deepcopy(tensors)
    report = gp.WeightManager(model).reload(tensors)
    assert (report.reused, report.replaced, report.version) == (4, 0, 1)
    assert report.bytes == sum(t.nbytes for t in tensors.values())
    assert report.seconds > 0
    gp.WeightManager(model).reload(Model(a).state_dict())
    assert not differing(model, Model(a))
    torch.testing.assert_close(tensors, kept, rtol=0, atol=0)


def test_a_source_may_be_the_models_own_tensors_swapped():
    model = nn.ModuleList([gp.Linear(uneven(8, 8)), gp.Linear(uneven(8, 8)), nn.Linear(2, 2)])
    first, second = (layer.weight_values for layer in model[:2])
    expected = [second.clone(), first.clone(), model[2].weight.T.clone()]
    source = {
        "0.weight": second,
        "1.weight": first,
        "2.weight": model[2].weight.T,
        "2.bias": model[2].bias,
    }
    gp.WeightManager(model).reload(source)
    torch.testing.assert_close([first, second, model[2].weight], expected, rtol=0, atol=0)


def test_tied_weights_wrappers_and_names_that_are_not_needed():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 2), "head": nn.Linear(2, 4, bias=False)})
    model.head.weight = model.embed.weight
    with torch.inference_mode():
        model.norm = nn.BatchNorm1d(2, affine=False)
    table, state = torch.randn(4, 2, requires_grad=True), model.norm.state_dict(prefix="norm.")
    manager = gp.WeightManager(torch.compile(model), ignore="mtp.*")
    spare = {"mtp.0.weight": table, "attn.rotary_emb.inv_freq": table, "attn.k_scale": table}
    report = manager.reload(iter({"head.weight": table, **state, **spare}.items()))
    assert torch.equal(model.embed.weight, table)
    assert model.embed.weight.grad_fn is None
    assert report.ignored == tuple(spare)
    with pytest.raises(ValueError, match=r"head\.weight and embed\.weight differ"):
        manager.reload({"head.weight": table, "embed.weight": table + 1, **state})


# The largest byte is minus zero.
ONE_NAN = torch.tensor([127, 128], dtype=torch.uint8).repeat(128, 8).view(torch.float8_e4m3fn)
BAD = [
    ({"norm.weight": torch.ones(128, dtype=torch.int32)}, "norm.weight must be of a float dtype"),
    ({"norm.weight": torch.ones(1)}, r"norm.weight must be \[256\], got \[1\]"),
    ({"norm.weight": [1.0]}, "norm.weight must be a tensor"),
    ({"norm.weight": torch.ones(256, device="meta")}, "has no values"),
    ({"attn.v_proj.bias": torch.ones(1)}, r"attn.v_proj.bias must be \[128\]"),
    ({"attn.v_proj.bias": None}, "lacks 'attn.v_proj.bias'"),
    ({"attn.sinks": None}, "lacks 'attn.sinks'"),
    ({"attn.k_proj.k_scale": torch.zeros(())}, "attn.k_proj.k_scale: k_scale must be positive"),
    ({"attn.qkv_proj.weight": torch.ones(512, 256)}, "given already"),
    ({"experts.1.up_proj.weight_scale": None}, "lacks experts.1.up_proj.weight_scale"),
    ({"experts.1.up_proj.weight_scale_2": torch.tensor(torch.nan)}, "scales must be finite"),
    ({"experts.1.up_proj.weight_scale": ONE_NAN}, "experts.1.up_proj.weight_scale: .*finite"),
    ({"experts.1.up_proj.input_scale": None}, "lacks the input scale of experts.1.up_proj"),
    ({"experts.1.up_proj.bias": torch.ones(128)}, "has a bias, and the layer has none"),
    ({"experts.1.up_proj.qweight": torch.ones(1)}, "gives the same weight"),
    ({"experts.1.up_proj.weight": None}, "lacks 'experts.1.up_proj.weight'"),
    ({"attn.q_proj.weight": torch.ones(256, 256)}, "q_proj.weight_scale_2 is of no use"),
    (
        {"attn.k_proj.k_scale": None, "attn.v_proj.v_scale": None, "atn.k_scale": torch.ones(())},
        "no place for 'atn.k_scale'",
    ),
    ({1: torch.ones(1)}, "names must be strings"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_a_bad_source_changes_nothing(change, message):
    model = Model(Checkpoint("nvfp4"))
    before, manager = contents(model), gp.WeightManager(model)
    tensors = {n: t for n, t in (Checkpoint("nvfp4").tensors() | change).items() if t is not None}
    with pytest.raises((TypeError, ValueError), match=message):
        manager.reload(tensors)
    assert not differing(model, before)
    assert manager.version == 0
    assert model(*inputs()).isfinite().all()


@pytest.mark.parametrize("form", ALL_FORMATS[1:])
def test_a_diverged_trainer_changes_nothing(form):
    model, dense = Model(Checkpoint(form)), Checkpoint(form).dense
    before = contents(model)
    dense["experts.1.down_proj.weight"][5, 5] = torch.nan
    with pytest.raises(ValueError, match=r"experts\.1\.down_proj holds NaN"):
        gp.WeightManager(model).reload(dense)
    assert not differing(model, before)


@pytest.mark.parametrize(
    ("old", "new"), [("bf16", "nvfp4"), ("nvfp4", "mxfp4"), ("fp8_block", "fp8_tensor")]
)
def test_another_format_is_refused_unless_it_may_replace(old, new):
    model, b = Model(Checkpoint(old)), Checkpoint(new)
    before, manager = contents(model), gp.WeightManager(model)
    with pytest.raises(ValueError, match=f"is {new}, and the layer is {old}.*replace=True"):
        manager.reload(b.tensors())
    with pytest.raises(ValueError, match="Only all of a layer"):
        manager.reload(export("attn.k_proj", b.weights["attn.k_proj"]), partial=True, replace=True)
    assert not differing(model, before)
    report = manager.reload(b.tensors(), replace=True)
    assert (report.reused, report.replaced, report.graphs_valid) == (2, 2, False)
    assert "capture CUDA graphs again" in str(report)
    assert not differing(model, Model(b))
    assert model.experts.spec == Model(b).experts.spec


def test_calibration_is_part_of_the_layout_unless_it_is_never_used():
    plain, calibrated = (weight("nvfp4", 8, 32, calibrated=c) for c in (False, True))
    for old, new in (plain, calibrated), (calibrated, plain):
        model = nn.ModuleDict({"w": gp.Linear(old)})
        with pytest.raises(ValueError, match="input scale"):
            gp.WeightManager(model).reload(export("w", new))
        assert gp.WeightManager(model).reload(export("w", new), replace=True).replaced
        assert not differing(model.w, gp.Linear(new))
        model = nn.ModuleDict({"w": gp.Linear(old, activations="a16")})
        assert gp.WeightManager(model).reload(export("w", new)).graphs_valid


class Failing(Mapping):
    """Gives `name` once, to validation, and then raises."""

    def __init__(self, tensors, name, error):
        self.tensors, self.name, self.error, self.reads = tensors, name, error, 0

    def __getitem__(self, name):
        self.reads += name == self.name
        if self.reads > 1:
            raise self.error
        return self.tensors[name]

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)


@pytest.mark.parametrize("error", [OSError("disk gone"), KeyboardInterrupt()])
def test_after_a_failure_midway_nothing_runs_until_a_full_reload(error):
    model, b, arguments = Model(Checkpoint("nvfp4")), Checkpoint("nvfp4"), inputs()
    torch.compiler.reset()
    compiled, x = torch.compile(model.attn.qkv_proj, backend="eager"), arguments[0]
    compiled(x)
    with pytest.raises(gp.ReloadError if isinstance(error, OSError) else KeyboardInterrupt):
        gp.WeightManager(model).reload(Failing(b.tensors(), "experts.1.up_proj.weight", error))
    for use in (
        lambda: model(*arguments),
        lambda: compiled(x),
        lambda: copy.deepcopy(model).experts.forward(x, *arguments[2:]),
        lambda: model.attn.paged(x, *arguments[1]),
        model.state_dict,
        lambda: gp.WeightManager(model).reload({}, partial=True),
    ):
        with pytest.raises(gp.ReloadError, match=r"until a full reload succeeds.*graphs.*replay"):
            use()
    assert gp.WeightManager(model).reload(b.tensors()).version == 1
    assert torch.equal(model(*arguments), Model(b)(*arguments))
    assert torch.equal(compiled(x), model.attn.qkv_proj(x))


@pytest.mark.parametrize("new", ["nvfp4", "mxfp8"])
def test_a_backup_undoes_a_failure(new):
    model, arguments = Model(Checkpoint("nvfp4")), inputs()
    expected, places = model(*arguments), addresses(model)
    source = Failing(Checkpoint(new).tensors(), "experts.1.up_proj.weight", OSError("disk gone"))
    with pytest.raises(gp.ReloadError, match=r"disk gone.*old weights were restored"):
        gp.WeightManager(model).reload(source, backup=True, replace=True)
    assert torch.equal(model(*arguments), expected)
    assert addresses(model) == places


def test_a_failure_before_the_first_write_harms_nothing():
    model = Model(Checkpoint("bf16"))
    with pytest.raises(OSError, match="gone"):
        gp.WeightManager(model).reload(
            Failing(Checkpoint("bf16").tensors(), "norm.weight", OSError("gone"))
        )
    assert model(*inputs()).isfinite().all()


@formats
def test_a_meta_model_is_loaded_in_the_format_of_the_source_or_its_own(form):
    b = Checkpoint(form)
    model = Model(Checkpoint("bf16"), "meta")
    with pytest.raises(ValueError, match=r"use load\(\)"):
        gp.WeightManager(model).reload(b.dense)
    gp.WeightManager(model).load(b.tensors(), "cpu")
    assert not differing(model, Model(b))
    dense = uneven(40, 64, dtype=BF16)
    layer = gp.Linear(gp.quantize(dense.to("meta"), form))
    gp.WeightManager(layer).load({"weight": dense}, "cpu")
    assert not differing(layer, gp.Linear(gp.quantize(dense, form)))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_source_may_give_every_tensor_in_one_buffer(lazy):
    b, buffer = Checkpoint("bf16"), torch.empty(2**16, dtype=BF16)

    class Bucketed(Failing):
        def __getitem__(self, name):
            tensor = self.tensors[name]
            return buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    model, source = Model(Checkpoint("bf16", scales_like=b)), Bucketed(b.dense, None, None)
    gp.WeightManager(model).reload(source if lazy else iter(source.items()))
    assert not differing(model, Model(b))


def test_dense_weights_may_bring_input_scales_and_leave_out_a_bias_of_zeros():
    a, b = Checkpoint("nvfp4"), Checkpoint("nvfp4")
    for checkpoint in a, b:
        checkpoint.dense["attn.k_proj.bias"].zero_()
    scales = {
        n: t for n, t in b.tensors().items() if n.endswith(("input_scale", "k_scale", "v_scale"))
    }
    model, dense = Model(a), {n: t for n, t in b.dense.items() if n != "attn.k_proj.bias"}
    gp.WeightManager(model).reload(dense | {"norm.weight": dense["norm.weight"].double()} | scales)
    assert not differing(model, Model(b))


def test_scales_that_a_trainer_lacks_do_not_stay_mixed_after_a_failure():
    a, b = Checkpoint("nvfp4"), Checkpoint("nvfp4")
    model = Model(a)
    whole, part = gp.WeightManager(model), gp.WeightManager(torch.compile(model.experts))
    with pytest.raises(gp.ReloadError):
        whole.reload(Failing(b.tensors(), "experts.1.up_proj.weight", OSError()))
    whole.reload(a.dense)
    assert not differing(model, Model(a))
    part.reload({}, partial=True)
    assert (whole.version, part.version) == (2, 2)


def test_load_leaves_nothing_on_the_meta_device_and_no_scale_unset(monkeypatch):
    def make(device, calibrated):
        up = gp.quantize(dense[2:].to(device), "nvfp4", input_scale=1.0 if calibrated else None)
        return gp.MoE(None, up, up, top_k=1, expert_map=[-1, -1, 0, 1])

    dense = uneven(4, 32, 32)
    source, model = {"up_proj": dense, "down_proj": dense}, make("meta", calibrated=True)
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="lacks 'table'"):
        gp.WeightManager(model).load(source, "cpu")
    gp.WeightManager(model).load(source | {"table": torch.ones(2)}, "cpu")
    assert differing(model, make("cpu", calibrated=False)) == ["table"]
    pinned = gp.Linear(dense[0].to("meta"), backend="triton", dtype=torch.float32)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="Triton needs"):
        gp.WeightManager(pinned).load({"weight": dense[0]}, "cpu")
