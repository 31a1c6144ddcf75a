"""Our units in vLLM's collector, and vLLM's units in our scheduler."""

import sys
from types import SimpleNamespace

import pytest
import torch

import glowplug as gp
from glowplug.blocks import regionally_compile
from glowplug.jit import compiler
from glowplug.jit.runtime import Runtime, standing_in
from tests.decoder.support import DESIGNS, make_block
from tests.samples import Block
from tests.support import weight
from tests.warmup.real_vllm import PROVIDERS, import_vllm


@pytest.fixture
def vllm(monkeypatch):
    return import_vllm(monkeypatch)


class ListingRuntime(Runtime):
    """Notes what is loaded, and compiles nothing."""

    compiles = False

    def __init__(self):
        super().__init__(gp.Target.parse("sm120"), torch.device("meta"))
        self.loaded = []

    def load(self, binary):
        self.loaded.append(binary)
        return super().load(binary)


@pytest.fixture
def runtime():
    with standing_in(runtime := ListingRuntime(), "meta"):
        yield runtime


def layers_and_blocks():
    blocks = [make_block(DESIGNS[name], "triton", "meta") for name in ("llama", "qwen3-moe")]
    return torch.nn.ModuleList([*blocks, Block(device="meta", backend="triton")])


def binaries_of(report):
    return {name for unit in report.units for name in unit.binaries}


def test_vllms_collector_loads_all_that_our_own_warmup_does(vllm, runtime):
    model = layers_and_blocks()
    vllm.warm_up(model, max_tokens=300, capture_sizes=[1, 2, 8])
    by_vllm, runtime.loaded = set(runtime.loaded), []
    report = gp.warm_up(model, max_tokens=300, cudagraph_capture_sizes=[1, 2, 8])
    assert sum(unit.name.startswith("fused") for unit in report.units) == 2
    assert by_vllm == set(runtime.loaded)


def test_nothing_compiles_after_vllms_warmup(vllm, monkeypatch):
    monkeypatch.setattr(compiler, "_builds", {})
    with standing_in(Runtime(gp.Target.parse("sm120"), torch.device("meta")), "meta"):
        layer = gp.Linear(weight("fp8_block", 512, 512).to("meta"), backend="triton")
        x = torch.empty(8, 512, dtype=layer.dtype, device="meta")
        with gp.freeze(), pytest.raises(gp.LateCompileError):
            layer(x)
        vllm.warm_up(layer, max_tokens=8)
        with gp.freeze():
            for tokens in range(1, 9):
                layer(x[:tokens])


def test_equal_modules_give_vllm_one_unit(vllm, runtime):
    once = vllm.collect(layers_and_blocks(), (1, 64))
    twice = vllm.collect(torch.nn.ModuleList([layers_and_blocks(), layers_and_blocks()]), (1, 64))
    assert [unit.key for unit in twice] == [unit.key for unit in once]


def test_a_block_without_fused_kernels_gives_vllm_a_unit_that_does_nothing(vllm, monkeypatch):
    block = make_block(DESIGNS["llama"], "torch")
    vllm.warm_up(block, max_tokens=4)
    assert vllm.collect(block, (1,))[0].name == "empty"
    monkeypatch.delitem(sys.modules, "vllm.utils.b12x")
    assert block.b12x_warmup_provider.get_b12x_warmup_unit(block, (1,), None) is None


def test_vllm_runs_example_inputs_after_the_kernels_that_they_launch(vllm, runtime):
    seen = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(Block(device="meta") for _ in range(2))

        def forward(self, x):
            seen.append((len(x), set(runtime.loaded)))

    model = regionally_compile(
        Model(), block_attrs=["blocks"], backend="eager", example_inputs=torch.ones
    )
    vllm.warm_up(model, max_tokens=32, capture_sizes=[4])
    assert runtime.loaded
    assert seen == [(tokens, set(runtime.loaded)) for tokens in (1, 4, 32)]


def test_vllm_takes_the_units_of_a_transformers_model(vllm, runtime):
    from tests.hf.support import tiny

    model = gp.hf.convert(tiny("llama").bfloat16(), quantize="fp8_block").to("meta")
    vllm.warm_up(model, max_tokens=16)
    by_vllm, runtime.loaded = set(runtime.loaded), []
    report = gp.warm_up(model, max_tokens=16)
    assert any(unit.name.startswith("fused") for unit in report.units)
    assert by_vllm == set(runtime.loaded)


def test_our_registry_builds_ahead_for_our_units_in_vllms_class(vllm):
    with gp.offline("sm120"):
        block = make_block(DESIGNS["llama"], "triton", "meta")
        units = vllm.collect(block, (1, 64))
        direct = gp.warm_up(block, max_tokens=64, dry_run=True)
        # A block's unit brings those of its layers with it.
        for given in units, units[:1]:
            listed = gp.warm_up(given, dry_run=True)
            assert listed.binaries == direct.binaries > 0
            assert binaries_of(listed) == binaries_of(direct)


@pytest.fixture
def vllm_layer(vllm):
    """A layer with vLLM's provider for block FP8. `calls` has what it would hand to b12x."""
    layer = torch.nn.Module()
    layer.weight = torch.empty(128, 128, dtype=torch.float8_e4m3fn)
    layer.weight_scale = torch.ones(1, 1)
    layer.calls = []

    def multiply(a, *others):
        layer.calls.append((len(a), torch.is_inference_mode_enabled(), torch.is_grad_enabled()))

    module = vllm.module(PROVIDERS)
    module._run_b12x_fp8_block_scaled_mm = multiply
    layer.b12x_warmup_provider = module.B12xFp8BlockScaledMMKernel()
    return layer


@pytest.mark.parametrize(
    ("options", "capture_sizes"),
    [
        ({"max_tokens": 2048, "cudagraph_capture_sizes": [3, 48]}, [3, 48]),
        # Without capture sizes, those that vLLM would choose.
        ({"max_tokens": 2048}, [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]),
        ({"max_tokens": 2048, "max_seqs": 13}, [1, 2, 4, 8, 13, 16, 24]),
        ({"max_tokens": 20}, [1, 2, 4, 8, 16, 20]),
    ],
)
def test_our_scheduler_runs_vllms_unit_as_vllm_does(vllm, vllm_layer, options, capture_sizes):
    vllm.warm_up(vllm_layer, options["max_tokens"], capture_sizes)
    by_vllm, vllm_layer.calls = vllm_layer.calls, []
    with torch.enable_grad():
        report = gp.warm_up(vllm_layer, **options)
    assert [unit.name for unit in report.units] == ["block-FP8"]
    assert len(by_vllm) > 2
    assert vllm_layer.calls == by_vllm


def test_other_foreign_units_run_without_gradients_and_ours_as_their_caller_does():
    modes = {}

    def noting(name):
        return lambda: modes.update({name: (torch.is_grad_enabled(), torch.ones(1).is_inference())})

    module = torch.nn.Module()
    offered = gp.WarmupUnit("offered", 1, noting("offered"))
    module.b12x_warmup_provider = SimpleNamespace(get_b12x_warmup_unit=lambda *_: offered)
    foreign = SimpleNamespace(name="foreign", key=2, compile=noting("foreign"))
    with torch.enable_grad():
        gp.warm_up([module, foreign, gp.WarmupUnit("ours", 3, noting("ours"))])
    assert modes == {"offered": (False, False), "foreign": (False, False), "ours": (True, False)}
    assert "vllm" not in sys.modules
