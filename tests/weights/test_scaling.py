"""Reading a checkpoint takes work in proportion to its tensors, and memory for about one layer.

`scripts/read_time.py` measures the time. These tests count, so a busy machine cannot fail them.
"""

import ctypes
import gc
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.checkpoints import safetensors_file
from glowplug.weights import threads
from scripts import read_time
from tests.checkpoints.exports import named, write_folder

PACKAGE = os.path.dirname(gp.__file__)
CASES = {
    "experts": read_time.Case("experts", layers=1, experts=4),
    # With a file for every few tensors, and a pattern in the config for every layer.
    "layers": read_time.Case("layers", layers=2, experts=2, tensors_per_file=8, has_patterns=True),
}


def count_lines(function, *arguments):
    """Return how many lines each of Glowplug's functions runs, those of comprehensions included."""
    counts = Counter()

    def on_line(frame, event, argument):
        counts[frame.f_code] += 1
        return on_line

    def on_call(frame, event, argument):
        code = frame.f_code
        # This function's work depends on what other threads, such as pytest-xdist's, are doing.
        if code is threads._running_modules.__code__:
            return None
        return on_line if code.co_filename.startswith(PACKAGE) else None

    earlier = sys.gettrace()
    # A collection would add the lines of old generators that it closes.
    with garbage_collection_paused():
        sys.settrace(on_call)
        try:
            function(*arguments)
        finally:
            sys.settrace(earlier)
    return counts


def load_with_manager(folder, model):
    gp.WeightManager(model).load(folder, "cpu")


def load_with_hf_load(folder, _):
    gp.hf.load(folder, device="cpu")


def load_with_from_pretrained(folder, _):
    from transformers import AutoModelForCausalLM

    config = gp.hf.GlowplugConfig()
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "load",
    [
        load_with_manager,
        pytest.param(load_with_hf_load, marks=pytest.mark.full),
        pytest.param(load_with_from_pretrained, marks=pytest.mark.full),
    ],
)
def test_no_function_does_more_than_linear_work(name, load, tmp_path):
    if load is not load_with_manager:
        pytest.importorskip("transformers")
    counts = []
    # The first load fills the caches of the process.
    for factor in (1, 1, 2, 4):
        case, folder = CASES[name].grown(factor), tmp_path / str(len(counts))
        folder.mkdir()
        read_time.write_checkpoint(folder, case)
        counts.append(count_lines(load, folder, read_time.empty_model(case)))

    _, small, medium, large = counts
    assert sum(large.values()) > 1.5 * sum(small.values())
    # The second step adds twice what the first does if work is linear, and four times if quadratic.
    too_fast = {
        f"{code.co_filename}: {code.co_qualname}": (small[code], medium[code], count)
        for code, count in large.items()
        if count - medium[code] > 2.3 * max(medium[code] - small[code], 0) + 30
    }
    assert not too_fast


@pytest.mark.parametrize("tensors_per_file", [None, 8])
def test_each_header_is_parsed_once_and_quantized_values_are_read_once(
    tensors_per_file, tmp_path, monkeypatch
):
    case = replace(CASES["layers"], tensors_per_file=tensors_per_file)
    read_time.write_checkpoint(tmp_path, case)
    parsed, reads = [], Counter()
    parse, read = safetensors_file.parse_header, safetensors_file.SafetensorsFile.read
    monkeypatch.setattr(
        safetensors_file, "parse_header", lambda *given: parsed.append(given) or parse(*given)
    )
    monkeypatch.setattr(
        safetensors_file.SafetensorsFile,
        "read",
        lambda file, names: reads.update(names) or read(file, names),
    )
    load_with_manager(tmp_path, read_time.empty_model(case))
    assert len(parsed) == len(list(tmp_path.glob("*.safetensors")))
    assert {count for name, count in reads.items() if name.endswith("_proj.weight")} == {1}
    assert max(reads.values()) == 2


def test_full_collections_wait_for_the_end_of_a_reload_even_one_that_fails(tmp_path):
    before, during = gc.get_threshold(), []
    manager = gp.WeightManager(nn.Linear(2, 2), rename=lambda _: during.append(gc.get_threshold()))
    write_folder(tmp_path, {"weight": torch.ones(2, 2)}, None)
    with pytest.raises(ValueError, match="lacks"):
        manager.reload(tmp_path)
    assert during == [(*before[:2], 2**31 - 1)]
    assert gc.get_threshold() == before


def resident_bytes(field):
    """`VmRSS` is the present size and `VmHWM` the peak. Both count the pages of mapped files."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@pytest.mark.full
def test_peak_memory_is_near_one_layer(tmp_path):
    # Above 32 MiB the C library gives freed memory back to the system at once.
    values = torch.zeros(4096, 10240, dtype=torch.float8_e4m3fn)
    tensors = {}
    for index in range(8):
        tensors |= named(str(index), {"weight": values, "weight_scale": torch.ones(4096)})
    write_folder(tmp_path, tensors, None)
    model = nn.ModuleList(
        gp.Linear(gp.QuantizedWeight("fp8_channel", values.clone(), global_scale=torch.ones(4096)))
        for _ in range(8)
    )
    # Memory that earlier tests have freed could hold the layer, and the process would not grow.
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("the peak of resident memory cannot be reset here")
    before = resident_bytes("VmRSS")
    gp.WeightManager(model).reload(tmp_path)
    assert 0.5 < (resident_bytes("VmHWM") - before) / values.nbytes < 1.5
