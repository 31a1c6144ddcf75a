"""A plain parameter takes a weight that the source stores quantized."""

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.weights import dequantizing
from tests.support import ALL_FORMATS, uneven
from tests.weights.support import export

QUANTIZED = [form for form in ALL_FORMATS if form != "bf16"]
ROWS, COLUMNS = 300, 128


def table_model(device="cpu", rows=ROWS):
    return nn.ModuleDict({"embed": nn.Embedding(rows, COLUMNS, device=device)})


@pytest.mark.parametrize("form", QUANTIZED)
def test_a_table_loads_and_reloads_in_place(form, monkeypatch):
    monkeypatch.setattr(dequantizing, "_CHUNK_ROWS", 128)
    first, second = (gp.quantize(uneven(ROWS, COLUMNS), form) for _ in range(2))
    model = table_model("meta")
    gp.WeightManager(model).load(export("embed", first), "cpu")
    assert torch.equal(model.embed.weight, first.dequantize())

    address = model.embed.weight.data_ptr()
    assert gp.WeightManager(model).reload(export("embed", second)).graphs_valid
    assert torch.equal(model.embed.weight, second.dequantize())
    assert model.embed.weight.data_ptr() == address


@pytest.mark.parametrize(
    ("values", "scales"), [("", ".weight_scale"), (".weight", ".weight_scale"), ("", "_scale_inv")]
)
def test_a_stack_of_experts_loads_under_each_spelling(values, scales):
    stack = gp.quantize(uneven(3, 16, COLUMNS), "fp8_channel")
    model = nn.ParameterDict({"down_proj": torch.zeros(3, 16, COLUMNS)})
    source = {
        f"down_proj{values}": stack.values,
        f"down_proj{scales}": stack.global_scale[..., None],
    }
    gp.WeightManager(model).reload(source)
    assert torch.equal(model.down_proj, stack.dequantize())


def test_a_rank_takes_its_rows():
    table = gp.quantize(uneven(ROWS, COLUMNS), "nvfp4")
    model = table_model(rows=ROWS // 2)
    gp.WeightManager(model, shard=(1, 2)).reload(export("embed", table))
    assert torch.equal(model.embed.weight, table.dequantize()[ROWS // 2 :])


def test_a_tied_head_is_quantized_to_its_own_format():
    model = table_model()
    model["head"] = gp.Linear(gp.quantize(uneven(ROWS, COLUMNS), "fp8_channel"))
    model.glowplug_ties = {"head": "embed.weight"}
    table = gp.quantize(uneven(ROWS, COLUMNS), "nvfp4")
    assert gp.WeightManager(model).reload(export("embed", table)).graphs_valid
    expected = gp.quantize(table.dequantize(), "fp8_channel").dequantize()
    assert torch.equal(model.head.unpack()["weight"].dequantize(), expected)
    assert torch.equal(model.embed.weight, table.dequantize())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed.weight": None}, "scales must come with its values"),
        ({"embed.weight_scale": None}, "embed.weight"),
        ({"embed.weight_scale": torch.full((ROWS,), torch.nan)}, "embed.weight_scale"),
        ({"embed.weight_scale": torch.ones(ROWS + 1)}, "embed.weight_scale"),
        (
            {
                "embed.weight": torch.ones(ROWS, COLUMNS),
                "embed.weight_scale": None,
                "embed.scale": torch.ones(()),
            },
            "embed.scale",
        ),
    ],
)
def test_a_bad_table_is_refused_and_changes_nothing(changes, message):
    tensors = export("embed", gp.quantize(uneven(ROWS, COLUMNS), "fp8_channel")) | changes
    model = table_model()
    before = model.embed.weight.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        gp.WeightManager(model).reload({k: v for k, v in tensors.items() if v is not None})
    assert torch.equal(model.embed.weight, before)
