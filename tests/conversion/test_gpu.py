"""Conversion on a real GPU: values, memory, autocast and accelerate's offload."""

import copy

import pytest
import torch

import glowplug as gp
from tests.conversion.support import Model, decoded, formats_of, inputs
from tests.support import FORMATS, assert_rows_close

pytestmark = pytest.mark.gpu

TOLERANCE = 0.04


def check(model, dense, x):
    expected = decoded(dense, formats_of(model)).float()(x.float().cpu())
    gp.warm_up(model, max_tokens=16)
    with gp.freeze():
        assert_rows_close(model(x).cpu().flatten(0, 1), expected.flatten(0, 1), TOLERANCE)


@pytest.mark.parametrize("form", FORMATS)
@torch.no_grad()
def test_a_model_moves_to_the_gpu_as_it_is_converted(form):
    dense = Model().bfloat16()
    model = gp.convert(copy.deepcopy(dense), form, device="cuda", activations="a16", strict=True)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    check(model, dense, inputs().bfloat16().cuda())


@torch.no_grad()
def test_a_float32_model_under_autocast():
    dense = Model()
    options = {"dtype": "bf16", "device": "cuda", "activations": "a16", "strict": True}
    model = gp.convert(copy.deepcopy(dense), "fp8_channel", **options)
    model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    check(model, dense, inputs().cuda())


@torch.no_grad()
def test_offloaded_layers_keep_their_weights_on_the_host():
    accelerate = pytest.importorskip("accelerate")
    dense = Model().bfloat16()
    model = accelerate.cpu_offload(copy.deepcopy(dense), torch.device("cuda", 0))
    gp.convert(model, "nvfp4", activations="a16", strict=True)
    check(model, dense, inputs().bfloat16().cuda())
    assert model.head.device.type == "cuda"
    assert all(buffer.is_cpu for buffer in model.buffers())


def test_the_dense_model_need_not_fit():
    layers = (torch.nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(32))
    model = torch.nn.Sequential(*layers)
    dense_bytes = sum(parameter.nbytes for parameter in model.parameters())
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gp.convert(model, "nvfp4", device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 0.6 * dense_bytes
