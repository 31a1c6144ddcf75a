"""A scale that is stored as a float32 divisor comes back with its own bits."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug.checkpoints.divisors import METADATA_KEY
from glowplug.checkpoints.exporting import ExportScheme, module_tensors
from glowplug.checkpoints.shard_writer import ShardWriter, WeightFiles
from glowplug.checkpoints.sources import FileSource

DIVISOR = "0.weight_global_scale"


def write(folder, scales):
    base = gp.quantize(torch.ones(1, 16), "nvfp4")
    writer = ShardWriter(folder, 2**20, WeightFiles())
    for index, scale in enumerate(scales):
        weight = gp.QuantizedWeight("nvfp4", base.values, base.scales, scale, input_scale=scale)
        tensors = module_tensors(weight, ExportScheme("nvfp4", "nvfp4", True, "max"))
        writer.add({f"{index}{suffix}": tensor for suffix, tensor in tensors.items()})
    writer.finish()
    return folder / "model.safetensors"


def read_scales(tensors, count):
    weights = [gp.QuantizedWeight.from_checkpoint(tensors, str(index)) for index in range(count)]
    assert all(weight.input_scale == weight.global_scale for weight in weights)
    return torch.cat([weight.global_scale for weight in weights])


def read_by_glowplug(path, count):
    source = FileSource(path)
    return read_scales(source.read(source.names), count)


def test_glowplug_reads_the_same_bits_and_others_the_nearest_possible(tmp_path):
    generator = torch.Generator().manual_seed(0)
    scales = torch.exp2(torch.rand(300, generator=generator) * 60 - 40)
    # The scale of a matrix of zeros.
    scales[0] = torch.finfo(torch.float32).tiny
    path = write(tmp_path, scales)
    assert torch.equal(read_by_glowplug(path, len(scales)), scales)

    plain = load_file(path)
    assert plain[DIVISOR].dtype == torch.float32
    steps = read_scales(plain, len(scales)).view(torch.int32) - scales.view(torch.int32)
    assert steps.abs().max() == 1
    for index in steps.nonzero().flatten().tolist():
        # No float32 nearby has that scale as its reciprocal either.
        divisor = plain[f"{index}.weight_global_scale"].numpy().view(np.int32)
        nearby = (divisor + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
        assert scales[index].item() not in (np.float32(1) / nearby).tolist()


def test_a_divisor_that_was_changed_overrules_the_metadata(tmp_path):
    # The float32 below 2 is no reciprocal.
    path = write(tmp_path, [torch.tensor(2 - 2**-23)])
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert DIVISOR in json.loads(metadata[METADATA_KEY])
    changed = dict.fromkeys([DIVISOR, "0.input_global_scale"], 4.0)
    tensors = load_file(path) | {name: torch.tensor([value]) for name, value in changed.items()}
    save_file(tensors, tmp_path / "changed.safetensors", metadata)
    assert read_by_glowplug(tmp_path / "changed.safetensors", 1).item() == 0.25


@pytest.mark.parametrize("text", ["{", "[]", '{"a": "1"}', "[" * 100_000], ids=range(4))
def test_damaged_metadata_is_refused(text, tmp_path):
    save_file({DIVISOR: torch.ones(1)}, tmp_path / "model.safetensors", {METADATA_KEY: text})
    with pytest.raises(ValueError, match=r"model\.safetensors: glowplug_divisors_v1 in its"):
        FileSource(tmp_path)


def test_equal_tensors_give_equal_files(tmp_path):
    contents = set()
    for attempt in range(12):
        (tmp_path / str(attempt)).mkdir()
        contents.add(write(tmp_path / str(attempt), [torch.tensor(0.3)]).read_bytes())
    assert len(contents) == 1
