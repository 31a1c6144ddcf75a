"""Reloads under captured graphs, on a real GPU."""

import pytest
import torch

import glowplug as gp
from tests.support import FORMATS
from tests.warmup.test_gpu import capture
from tests.weights.support import Checkpoint, Model, addresses, inputs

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
