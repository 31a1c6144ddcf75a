"""The promise: after warmup nothing compiles. Real compiles, and no launches."""

import json
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.jit import compiler
from glowplug.models import read_model
from tests.samples import block_inputs
from tests.support import FORMATS, SHARED, needs_shared, pairwise, python, triton_compiles
from tests.warmup.sweep import decoder_layer, empty, step

CAPTURE_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]


def sweep(*arguments):
    return json.loads(python("-m", "tests.warmup.sweep", *arguments).stdout)


@pytest.mark.parametrize(
    ("target", "form"),
    pairwise(("sm90", "sm120"), FORMATS[1:], quick=lambda target, form: form == "fp8_block"),
)
@pytest.mark.triton_version
def test_no_token_count_compiles_after_warmup(target, form):
    result = sweep(target, form, 8192)
    assert result["late"] == 0
    assert 0 < result["warmed"] <= 40


@pytest.mark.triton_version
def test_without_warmup_the_same_hook_sees_compiles():
    assert sweep("sm120", "fp8_block", 20, "cold")["late"] >= 10


@pytest.mark.full
def test_small_limits_build_less_and_still_suffice():
    result = sweep("sm120", "nvfp4", 17)
    assert result["late"] == 0
    assert result["warmed"] < gp.warm_up(decoder_layer("nvfp4"), target="sm120").binaries


@pytest.mark.triton_version
def test_equal_layers_and_capture_sizes_add_no_binaries():
    one = gp.warm_up(decoder_layer("fp8_block"), target="sm120")
    layers = torch.nn.ModuleList(decoder_layer("fp8_block") for _ in range(48))
    with triton_compiles() as events:
        many = gp.warm_up(layers, target="rtx5080", cudagraph_capture_sizes=CAPTURE_SIZES)
    assert len(CAPTURE_SIZES) == 51
    assert events == []
    assert (many.binaries, many.cached, many.compiled) == (one.binaries, one.binaries, 0)
    assert [unit.count for unit in many.units] == [48] * 5
    assert many.scratch_bytes <= one.scratch_bytes
    assert not many.on_gpu


@pytest.mark.triton_version
@pytest.mark.full
def test_specs_of_a_model_warm_its_layers(monkeypatch):
    monkeypatch.setattr(compiler, "_builds", {})
    target = gp.Target("unused", 120, 99, 101376)
    gp.warm_up("qwen3-30b-a3b-fp8", target="sm120")
    with gp.offline("dgx-spark"), gp.offline(target), gp.freeze() as frozen:
        layer = decoder_layer("fp8_block")
        for tokens in (1, 17, 200, 3000, 50_000):
            step(layer, tokens)
    assert frozen.misses == []


@pytest.mark.triton_version
def test_each_binary_compiles_once_and_in_parallel(tmp_path, monkeypatch):
    real, barrier, names = compiler._compile, threading.Barrier(2, timeout=120), []

    def meet(recipe, target):
        names.append(recipe.key)
        # The third binary has none to meet.
        if len(names) <= 2:
            barrier.wait()
        return real(recipe, target)

    monkeypatch.setattr(compiler, "_builds", {})

    monkeypatch.setattr(compiler, "_compile", meet)
    specs = [gp.GemmSpec(n, 1024, format="fp8_block") for n in (256, 512, 1024)]
    report = gp.warm_up(specs, target="sm89", max_tokens=8, jobs=2, cache_dir=tmp_path)
    assert len(names) == len(set(names)) == report.compiled == 3
    assert [len(unit.binaries) for unit in report.units] == [3, 3, 3]


@pytest.mark.triton_version
def test_a_binary_that_does_not_fit_fails_its_unit_alone():
    small = gp.Target("small", 120, 170, shared_bytes=40_000)
    fits, too_big = gp.GemmSpec(64, 64, format="fp8_block"), gp.GemmSpec(64, 80)
    with pytest.raises(gp.WarmupError, match=r"gemm 64x80 bf16.*small has 40000") as caught:
        gp.warm_up([too_big, fits], target=small, backend="triton", max_tokens=1)
    assert [unit.error is None for unit in caught.value.report.units] == [False, True]


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors from `new_empty` and `scaled_mm` hold at once."""

    live = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten.new_empty.default, torch.ops.aten._scaled_mm_v2.default):
            self.change(result.nbytes)
            weakref.finalize(result, self.change, -result.nbytes)
        return result

    def change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 16, 100, 4000])
def test_scratch_is_known_beforehand_and_freed_after_each_call(form, tokens):
    with gp.offline("sm120"):
        *linears, attention, moe = decoder_layer(form)
        routing = empty(tokens, 8, dtype=torch.int32), empty(tokens, 8, dtype=torch.float32)
        metadata = block_inputs([(1, 9000)] * min(tokens, 16), "meta")[3:6]
        cache = empty(9, 64, 4, 128)
        calls = [(layer, (empty(tokens, layer.in_features),)) for layer in linears]
        calls += [(attention, (empty(tokens, 32, 128), cache, cache, *metadata))]
        for layer, inputs in [*calls, (moe, (empty(tokens, 2048), *routing))]:
            promised = gp.warm_up(layer, max_tokens=tokens).scratch_bytes
            with PeakMemory() as memory:
                output_bytes = max(layer(*inputs).nbytes for _ in range(8))
            assert output_bytes <= memory.peak <= output_bytes + promised + 16
            assert memory.live == 0


@needs_shared
@pytest.mark.parametrize(
    "folder", sorted(SHARED.glob("configs/*/config.json")), ids=lambda p: p.parent.name
)
@pytest.mark.triton_version
@pytest.mark.filterwarnings("ignore::glowplug.errors.FallbackWarning")
def test_no_published_model_needs_more_than_64_binaries(folder):
    model = read_model(folder)
    specs = [group.spec for group in (*model.layers, *model.blocks)]
    report = gp.warm_up(specs, target="sm120", backend=["triton", "torch"], dry_run=True)
    assert 0 < report.binaries <= 64
