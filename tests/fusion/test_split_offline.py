"""Warmup builds all that the op of a split model launches, at any token count."""

from contextlib import nullcontext

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.fusion.attention_quant_op import run_attention_linear
from glowplug.fusion.norm_rope_op import norm_rope
from glowplug.fusion.op import run_fused_linear
from glowplug.fusion.split.op import run_all_reduce_norm
from glowplug.jit.runtime import Runtime
from glowplug.ops.limits import Limits
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import set_thresholds
from tests.fusion.split_engine import THRESHOLDS, Experts, Llama, Mlp, llama_inputs, split_counts
from tests.parallel.support import fake_group

ops = torch.ops.glowplug
# On meta tensors an op itself would only work out shapes.
FUNCTIONS = {
    ops.all_reduce_norm.default: run_all_reduce_norm,
    ops.fused_linear.default: run_fused_linear,
    ops.attention_linear.default: run_attention_linear,
    ops.norm_rope.default: norm_rope._init_fn,
}


class Launching(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        return FUNCTIONS.get(target, target)(*args, **kwargs)


def launching(module, _):
    return Launching(module).run


@pytest.fixture
def launched(monkeypatch):
    """The binaries launched so far. Their arguments are checked, and nothing is compiled."""
    binaries = set()

    def record(self, binary, grid, *arguments):
        binary.check_arguments(grid, arguments)
        binaries.add(binary)

    monkeypatch.setattr(Runtime, "compiles", False)
    monkeypatch.setattr(Runtime, "launch", record)
    return binaries


def warmed_binaries(model, max_tokens):
    limits = Limits(max_tokens=max_tokens)
    layers = [module for module in model.modules() if hasattr(module, "b12x_warmup_provider")]
    units = [layer.b12x_warmup_provider.get_unit_within(layer, limits) for layer in layers]
    return {binary for unit in units for binary in unit.compile.binaries}


def sweep(group, recipe, mlp, token_counts, before_calls):
    torch.compiler.reset()
    set_thresholds(group, THRESHOLDS)
    model = Llama(Exchange.of(group), 1, recipe, mlp).to("meta")
    fusion = Fusion(model, backend=launching)
    compiled = torch.compile(model, backend=fusion, fullgraph=True, dynamic=True)
    with before_calls(model):
        for tokens in token_counts:
            compiled(*llama_inputs(tokens, "meta"))
    assert split_counts(fusion.report.triton_counts)[:2] == (3, 3)
    return model


full = pytest.mark.full


@pytest.mark.parametrize(
    ("target", "ranks", "recipe", "mlp"),
    [
        pytest.param("sm120", 4, "fp8_block/auto", Mlp, marks=pytest.mark.slow),
        pytest.param("sm120", 3, "nvfp4/static", Experts, marks=full),
        pytest.param("sm90", 2, "fp8_channel/static", Mlp, marks=full),
        pytest.param("sm90", 4, "mxfp4/a16", Mlp, marks=full),
    ],
)
def test_warmup_lists_every_binary(launched, target, ranks, recipe, mlp):
    counts = [*range(1, 70), 127, 128, 129, 255, 257, 511, 513, 1025, 2047, 4099]
    with gp.offline(target), fake_group(ranks, rank=ranks - 1) as group:
        model = sweep(group, recipe, mlp, counts, nullcontext)
        assert "rms_norm_quantize" in {binary.kernel.name for binary in launched}
        assert launched <= warmed_binaries(model, max(counts))


@full
@pytest.mark.triton_version
def test_nothing_compiles_after_warm_up():
    def warm_and_freeze(model):
        gp.warm_up(model, max_tokens=300)
        return gp.freeze()

    with gp.offline("sm120"), fake_group(2) as group:
        sweep(group, "fp8_block/a16", Mlp, range(1, 301), warm_and_freeze)
