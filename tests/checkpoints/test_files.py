"""Reading safetensors files, against the safetensors library."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import glowplug as gp
from glowplug.checkpoints.sources import FileSource

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


def as_bytes(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()


def test_every_dtype_and_shape_reads_as_in_the_library(tmp_path):
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "é\n.weight": torch.ones(2)}
    for name in DTYPES.split():
        dtype = getattr(torch, name)
        data = torch.randint(2 if name == "bool" else 256, (3, 5 * dtype.itemsize))
        tensors[f"{name}.weight"] = data.to(torch.uint8).view(dtype)
    file = tmp_path / "model.safetensors"
    save_file(tensors, file, {"shape": "not a tensor's"})

    source, expected = FileSource(file), load_file(file)
    assert source.names == sorted(expected)
    stand_ins = source.read(source.names, for_validation=True)
    for name, tensor in source.read(source.names).items():
        assert as_bytes(tensor) == as_bytes(expected[name])
        assert source.describe(name) == (tensor.dtype, tensor.shape)
        assert (stand_ins[name].dtype, stand_ins[name].shape) == (tensor.dtype, tensor.shape)


def test_a_list_of_files_leaves_out_all_others_and_its_last_file_wins(tmp_path):
    model, new = nn.Linear(4, 4), nn.Linear(4, 4)
    save_file({"weight": torch.ones(4, 4), "bias": new.bias}, tmp_path / "b.safetensors")
    save_file({"weight": new.weight}, tmp_path / "a.safetensors")
    (tmp_path / "model.safetensors").write_bytes(b"left over")
    (tmp_path / "model.safetensors.index.json").write_bytes(b"left over")

    files = [tmp_path / "b.safetensors", str(tmp_path / "a.safetensors")]
    gp.WeightManager(model.to("meta")).load(files, "cpu")
    torch.testing.assert_close(model.state_dict(), new.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"c\.safetensors' is no file"):
        gp.WeightManager(model).reload([*files, tmp_path / "c.safetensors"])


def test_short_reads_are_continued(tmp_path, monkeypatch):
    weight, preadv = torch.randn(100), os.preadv
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    monkeypatch.setattr(os, "preadv", lambda fd, into, start: preadv(fd, [into[0][:7]], start))
    assert torch.equal(FileSource(tmp_path).read(["weight"])["weight"], weight)


def test_a_file_that_is_cut_during_a_read_is_an_error(tmp_path, monkeypatch):
    file, preadv = tmp_path / "model.safetensors", os.preadv
    save_file({"weight": torch.ones(4096)}, file)
    source = FileSource(file)

    def cut_and_read(*arguments):
        os.truncate(file, 1000)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", cut_and_read)
    with pytest.raises(ValueError, match="has changed while it was being read"):
        source.read(["weight"])


def test_quantized_values_under_two_names_of_one_layer_are_compared(tmp_path):
    layer = gp.Linear(gp.quantize(torch.randn(8, 32), "fp8_channel"))
    tensors = {f"{name}.weight": torch.randn(8, 32).to(torch.float8_e4m3fn) for name in "ab"}
    save_file(tensors | {"a.weight_scale": torch.ones(8)}, tmp_path / "model.safetensors")
    model = nn.ModuleDict({"norm": nn.LayerNorm(2), "a": layer, "b": layer})
    with pytest.raises(ValueError, match="differ, but are one tensor"):
        gp.WeightManager(model).reload(tmp_path, partial=True)
