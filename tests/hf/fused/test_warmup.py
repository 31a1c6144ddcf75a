"""Warmup finds the fused kernels of a transformers model, and nothing else runs in a block."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.jit.runtime import Runtime
from glowplug.ops.block import BlockSpec
from tests.hf.fused.support import BLOCKS, stock_model

filling = pytest.importorskip("glowplug.hf.filling", exc_type=ImportError)


def meta_model(case, fuse=True, **changes):
    stock = stock_model(case, **changes).bfloat16().to("meta")
    return gp.hf.convert(stock, quantize="fp8_channel", fuse=fuse, cache_tokens=1024)


def fused_units(model, **options):
    report = gp.warm_up(model, target="sm90", dry_run=True, **options)
    return {unit.name: unit.binaries for unit in report.units if unit.name.startswith("fused")}


@pytest.mark.parametrize("case", ["qwen3_moe", "gemma3", "phi3", "smollm3"])
def test_a_model_has_the_units_that_its_config_gives(case, tmp_path):
    stock_model(case).bfloat16().save_pretrained(tmp_path)
    expected = fused_units(tmp_path, quantize="fp8_channel")
    assert expected
    assert fused_units(gp.hf.load(tmp_path, quantize="fp8_channel", device="meta")) == expected
    assert fused_units(meta_model(case)) == expected
    assert fused_units(meta_model(case, fuse=False)) == {}


def test_a_hooked_block_is_warmed_for_when_the_hook_is_gone():
    model = meta_model("llama", num_hidden_layers=1)
    expected = fused_units(model)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *arguments: None)
    assert fused_units(model) == expected != {}


@pytest.mark.parametrize("fuse", [True, False])
def test_loading_starts_to_build_the_blocks_too(fuse, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(filling, "start_building", lambda specs, *_: started.extend(specs))
    stock_model("qwen3_moe").save_pretrained(tmp_path)
    gp.hf.load(tmp_path, device="cpu", fuse=fuse)
    assert sum(isinstance(spec, BlockSpec) for spec in started) == (2 if fuse else 0)


def test_the_report_follows_the_back_end():
    model = meta_model("llama")
    with gp.offline("sm90"):
        assert model.glowplug_report.fused == BLOCKS
    assert list(model.to_empty(device="cpu").glowplug_report.unfused) == BLOCKS


class TorchKernels(TorchDispatchMode):
    """Counts the torch operations that are neither views nor allocations."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", ["granite", "gpt_oss"])
def test_a_block_adds_no_torch_kernel_to_a_step(case, monkeypatch):
    monkeypatch.setattr(Runtime, "launch", lambda *arguments: None)
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    counts = []
    for num_blocks in 2, 4:
        with gp.offline("sm90"):
            model, cache = meta_model(case, num_hidden_layers=num_blocks), gp.hf.PagedCache()
            ids = torch.empty(2, 4, dtype=torch.long, device="meta")
            # The first call makes the pages.
            model(ids, mask)
            model(ids[:, :2], mask[:, :2], None, cache)
            with TorchKernels() as kernels:
                model(ids[:, 2:3], mask[:, :3], None, cache)
                model(ids, mask)
        counts.append(kernels.count)
    assert counts[0] == counts[1] > 0
