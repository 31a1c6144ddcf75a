"""The format codec contract, for every format in the registry."""

import subprocess
import sys

import pytest
import torch

import glowplug as gp
from glowplug.checkpoints.producers import read_quantization
from glowplug.formats import FORMATS, Format, get_format
from glowplug.formats.fp8 import Fp8Block


@pytest.mark.parametrize("codec", FORMATS.values(), ids=FORMATS)
def test_a_codec_describes_the_tensors_that_it_makes(codec):
    shape = (2, 136, 160)
    weight = gp.quantize(torch.randn(shape), codec.name)
    assert codec.tile_loader in FORMATS
    assert weight.values.shape == codec.values_shape(shape)
    assert codec.weight_shape(weight.values.shape) == shape
    assert weight.values.dtype in codec.checkpoint_value_dtypes
    assert (weight.global_scale is not None) == codec.has_global_scale
    if codec.scale_dtype is None:
        assert weight.scales is None
    else:
        assert weight.scales.shape == codec.scales_shape(shape)
        assert weight.scales.dtype in codec.checkpoint_scale_dtypes


def test_only_fp8_channel_holds_another_format():
    codecs = FORMATS.values()
    pairs = {(a.name, b.name) for a in codecs for b in codecs if a.can_hold(b)}
    assert pairs == {(name, name) for name in FORMATS} | {("fp8_channel", "fp8_tensor")}


def test_an_unknown_format_raises():
    with pytest.raises(ValueError, match="unknown format 'int3'"):
        get_format("int3")


def test_a_codec_does_not_inherit_another_formats_arithmetic():
    class Unfinished(Format):
        name = "unfinished"

    with pytest.raises(TypeError, match=r"decode.*encode"):
        Unfinished()


def test_a_registered_format_is_read_from_checkpoints(monkeypatch):
    class Toy(Fp8Block):
        name = "toy"
        modelopt_algorithm = "TOY"

        def matches_config(self, declared):
            return declared.type == "toy"

    monkeypatch.setitem(FORMATS, "toy", Toy())
    stored = gp.quantize(torch.randn(256, 256), "toy")
    tensors = {"w.weight": stored.values, "w.weight_scale": stored.scales}
    group = {"targets": ["Linear"], "weights": {"type": "toy"}}
    for config in {"quant_algo": "TOY"}, {"config_groups": {"g": group}}, None:
        weight = gp.QuantizedWeight.from_checkpoint(tensors, "w", config)
        assert weight.format == "toy"
        assert torch.equal(weight.dequantize(), stored.dequantize())


def test_read_quantization_stays_where_it_was_released():
    from glowplug.formats.producers import read_quantization as released

    assert released is read_quantization
    program = (
        "import sys, glowplug\n"
        "assert not glowplug.formats.producers.read_quantization(None).used()\n"
        "assert not {'msgspec', 'regex', 'tomlkit'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
