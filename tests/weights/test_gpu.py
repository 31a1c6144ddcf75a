"""Reloads under captured graphs, on a real GPU."""

import pytest
import torch
from safetensors.torch import save_file

import glowplug as gp
from tests.support import FORMATS
from tests.warmup.test_gpu import capture
from tests.weights.support import PRODUCTS, Checkpoint, Model, addresses, inputs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_replays_reloaded_weights(form, tokens):
    a, b, arguments = Checkpoint(form), Checkpoint(form), inputs("cuda", tokens)
    model = Model(a, "cuda", "triton")
    gp.warm_up(model, max_tokens=tokens)
    first, places = model(*arguments), addresses(model)
    graph, output = capture(model, arguments)
    manager, held = gp.WeightManager(model), set()
    with gp.freeze():
        second = Model(b, "cuda", "triton")(*arguments)
        for checkpoint, expected in ((b, second), (a, first)) * 5:
            manager.reload(checkpoint.tensors())
            graph.replay()
            assert torch.equal(output, expected)
            held.add(torch.cuda.memory_allocated())
    assert len(held) == 1
    assert addresses(model) == places


@pytest.mark.parametrize("form", ["nvfp4", "fp8_tensor"])
def test_a_graph_replays_a_file_with_an_idle_expert_and_older_names(form, tmp_path):
    checkpoint, arguments = Checkpoint(form), inputs("cuda")
    tensors = {
        name.replace("input_scale", "act_scale").replace(".k_scale", ".output_scale"): tensor
        for name, tensor in checkpoint.tensors().items()
        if not (name.startswith("experts.1.") and name.endswith("input_scale"))
    }
    save_file(tensors, tmp_path / "model.safetensors")
    for name in PRODUCTS:
        reached, idle = (checkpoint.weights[f"experts.{e}.{name}"] for e in range(2))
        idle.input_scale.copy_(reached.input_scale)

    model = Model(Checkpoint(form), "cuda", "triton")
    gp.warm_up(model, max_tokens=3)
    graph, output = capture(model, arguments)
    assert gp.WeightManager(model).reload([tmp_path / "model.safetensors"]).graphs_valid
    graph.replay()
    assert torch.equal(output, Model(checkpoint, "cuda", "triton")(*arguments))


def test_writes_wait_for_work_that_is_queued_on_another_stream():
    model, arguments = Model(Checkpoint("fp8_block"), "cuda", "triton"), inputs("cuda")
    expected, source = model(*arguments), Checkpoint("fp8_block").tensors()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        output = model(*arguments)
    gp.WeightManager(model).reload(source)
    torch.cuda.synchronize()
    assert torch.equal(output, expected)
