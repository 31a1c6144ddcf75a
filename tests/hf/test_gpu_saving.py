"""Saving undoes the back ends' layouts on a GPU, and leaves captured graphs valid."""

import pytest
import torch

import glowplug as gp
from glowplug import cli
from tests.hf.support import tiny
from tests.hf.test_saving import QUANTIZED, bits, stored

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@pytest.mark.parametrize(
    ("family", "format"), [*(("llama", format) for format in QUANTIZED), ("mixtral", "nvfp4")]
)
def test_a_model_on_the_gpu_is_saved_and_loaded_as_it_is(family, format, tmp_path):
    tiny(family, **SIZES).save_pretrained(tmp_path / "dense")
    model = gp.hf.load(tmp_path / "dense", quantize=format, device="cuda")
    ids = torch.arange(2, 10, device="cuda")[None]
    expected = model.generate(ids, max_new_tokens=6, do_sample=False)
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    model.save_pretrained(tmp_path / "saved")

    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    assert torch.equal(model.generate(ids, max_new_tokens=6, do_sample=False), expected)
    loaded = gp.hf.load(tmp_path / "saved", device="cuda")
    state = loaded.state_dict()
    for name, tensor in model.state_dict().items():
        assert torch.equal(bits(state[name]), bits(tensor)), name
    assert torch.equal(loaded.generate(ids, max_new_tokens=6, do_sample=False), expected)


def test_the_command_writes_the_same_tensors_on_the_gpu(tmp_path):
    tiny("mixtral", **SIZES).save_pretrained(tmp_path / "dense")
    for device in ("cpu", "cuda"):
        folders = [str(tmp_path / "dense"), str(tmp_path / device)]
        assert cli.run(["quantize", *folders, "--quantize", "mxfp4", "--device", device]) == 0
    on_cpu, on_gpu = stored(tmp_path / "cpu"), stored(tmp_path / "cuda")
    assert on_cpu.keys() == on_gpu.keys()
    for name, tensor in on_cpu.items():
        assert torch.equal(bits(on_gpu[name]), bits(tensor)), name
