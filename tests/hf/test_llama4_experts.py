"""Llama-4 holds its experts as `[E, K, N]`. They run on `MoE`, unless they are ignored."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug.formats import FORMATS
from tests.hf.support import tiny
from tests.weights.support import export

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning"),
]

QUANTIZED = [name for name, codec in FORMATS.items() if codec.quantized]
EXPERTS = "model.layers.0.feed_forward.experts"
# With these, a scale for each output has the same shape as one for each input.
SQUARE_GATE_UP, SQUARE_DOWN = 32, 64


def stacked(stack, dense, format):
    """As ModelOpt does, store the values and their scales in the parameter's own order."""
    weight, tensors = gp.quantize(dense, format), {}
    for name, tensor in export("", weight).items():
        ending = "" if name == ".weight" else name.replace(".", "_")
        tensors[f"{EXPERTS}.{stack}{ending}"] = tensor.mT if tensor.ndim == 3 else tensor
    return tensors, weight.dequantize()


def one_by_one(stack, dense, format):
    """As llm-compressor does, store a module for each expert and projection."""
    names = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    weights = [gp.quantize(part, format) for part in dense.chunk(len(names), dim=1)]
    tensors = {}
    for name, weight in zip(names, weights, strict=True):
        for expert in range(len(dense)):
            tensors |= export(f"{EXPERTS}.{expert}.{name}", weight[expert])
    return tensors, torch.cat([weight.dequantize() for weight in weights], dim=1)


def write(folder, store, format, size):
    """Return the checkpoint's tensors, and the values that its stacks stand for."""
    sizes = {"intermediate_size": size, "num_hidden_layers": 1, "head_dim": 16}
    model = tiny("llama4_text", num_local_experts=3, intermediate_size_mlp=96, **sizes)
    model.save_pretrained(folder)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for stack in ("gate_up_proj", "down_proj"):
        packed, decoded = store(stack, tensors.pop(f"{EXPERTS}.{stack}").mT, format)
        tensors |= packed
        expected[stack] = decoded.mT
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return tensors, expected


def assert_holds(model, expected):
    experts = model.get_submodule(EXPERTS)
    held = dict(experts.named_parameters())
    if hasattr(experts, "moe"):
        weights = {role: each.dequantize().mT for role, each in experts.moe.unpack().items()}
        held["gate_up_proj"] = torch.cat([weights["gate"], weights["up"]], dim=-1)
        held["down_proj"] = weights["down"]
    for stack, values in expected.items():
        assert torch.equal(held[stack], values), stack


@pytest.mark.parametrize("size", [SQUARE_GATE_UP, SQUARE_DOWN])
@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("store", [stacked, one_by_one])
@pytest.mark.parametrize("ignore", [None, "*.experts"])
def test_they_load_and_reload(ignore, store, format, size, tmp_path):
    _, expected = write(tmp_path / "old", store, format, size)
    model = gp.hf.load(tmp_path / "old", device="cpu", dtype=torch.float32, ignore=ignore)
    assert (EXPERTS in model.glowplug_report.converted) == (ignore is None)
    assert_holds(model, expected)

    tensors, expected = write(tmp_path / "new", store, format, size)
    assert gp.WeightManager(model).reload(tensors).graphs_valid
    assert_holds(model, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda n, t: {} if ".1.up_proj" in n else {n: t}, r"lacks .*experts\.1\.up_proj"),
        (lambda n, t: {n.replace("experts.2", "experts.3"): t}, "has only 3 experts"),
        (lambda n, t: {n: t[:16] if ".2.down_proj" in n else t}, r"must be \[64, 32\]"),
        (lambda n, t: {} if n.endswith("0.up_proj.weight_scale") else {n: t}, "float dtype"),
    ],
)
def test_faulty_experts_are_refused_and_change_nothing(change, message, tmp_path):
    _, expected = write(tmp_path / "old", one_by_one, "fp8_channel", SQUARE_GATE_UP)
    model = gp.hf.load(tmp_path / "old", device="cpu", dtype=torch.float32, ignore="*.experts")
    tensors, _ = write(tmp_path / "new", one_by_one, "fp8_channel", SQUARE_GATE_UP)
    source = {}
    for name, tensor in tensors.items():
        source |= change(name, tensor)
    with pytest.raises((ValueError, TypeError), match=message):
        gp.WeightManager(model).reload(source)
    assert_holds(model, expected)
