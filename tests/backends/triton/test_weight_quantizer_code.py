"""The weight quantizer's binaries: their machine code, and that warmup builds them."""

import re

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.weight_quantizer import MAX_SEARCHED_ROW
from glowplug.errors import LateCompileError
from glowplug.jit import compiler
from glowplug.jit.runtime import offline_runtime
from glowplug.ops.limits import Limits
from tests.backends.triton.test_machine_code import machine_code
from tests.backends.triton.test_weight_quantizer import DTYPES, METHODS, QUANTIZED
from tests.simulator.compiling import ptx_for
from tests.support import TARGETS, pairwise
from tests.warmup.sweep import empty

pytestmark = pytest.mark.triton_version

QUICK_BUILDS = {
    ("fp8_channel", "sm90"),
    ("mxfp4", "sm90"),
    ("fp8_block", "sm120"),
    ("nvfp4", "sm120"),
}


def quantizer_of(spec, target, backend="triton"):
    return gp.select(spec, target, backend).plan.weight_quantizer


def inexact_products_in_sums(ptx):
    """Return the products that the assembler may fuse with a sum. Powers of two are harmless.

    From SM100 on, most arithmetic is on pairs of floats, which `mov` packs and unpacks.
    """
    literals = re.findall(r"\b0f[0-9A-F]{8}\b", ptx)
    powers_of_two = {each for each in literals if int(each[2:], 16) % 2**23 == 0}
    products, found = set(), set()
    instruction = r"\b(mov\.b32|mov\.b64|(?:mul|add|sub)\.f32(?:x2)?)\s+(\{.*?\}|%\w+), (.*?);"
    for opcode, results, operands in re.findall(instruction, ptx):
        results, operands = (set(re.findall(r"%?\w+", each)) for each in (results, operands))
        if opcode.startswith("mov"):
            if operands <= powers_of_two:
                powers_of_two |= results
            if operands & products:
                products |= results
        elif opcode.startswith("mul"):
            if not operands & powers_of_two:
                products |= results
        else:
            found |= operands & products
    return found


@pytest.mark.parametrize(
    ("ptx", "expected"),
    [
        ("mul.f32 %r3, %r1, %r2; mul.f32 %r4, %r1, 0f4A800000; sub.f32 %r5, %r3, %r4;", {"%r3"}),
        ("mul.f32x2 %rd3, %rd1, %rd2; add.f32x2 %rd4, %rd3, %rd1;", {"%rd3"}),
        ("mul.f32x2 %rd3, %rd1, %rd2; mov.b64 {%r1, _}, %rd3; add.f32 %r3, %r1, %r2;", {"%r1"}),
        (
            "mov.b32 %r1, 0f4A800000; mov.b64 %rd2, {%r1, %r1}; "
            "mul.f32x2 %rd3, %rd1, %rd2; add.f32x2 %rd4, %rd3, %rd1;",
            set(),
        ),
    ],
    ids=["single", "pair", "unpacked", "power of two"],
)
def test_a_product_that_may_be_fused_is_found(ptx, expected):
    assert inexact_products_in_sums(ptx) == expected


@pytest.mark.parametrize(
    ("form", "target"),
    pairwise(QUANTIZED, TARGETS, quick=lambda *case: case in QUICK_BUILDS),
)
def test_machine_code(form, target):
    (binary,) = quantizer_of(gp.GemmSpec(256, 256, format=form), target).binaries
    _, code = machine_code(binary, target)
    assert code.spill_bytes == 0
    assert "STG.E.128" in code.opcodes
    # The only narrow load is that of a shared global scale.
    assert sum(count for width, count in code.load_bytes.items() if width < 8) <= 1
    # The simulator and the interpreter are too exact to show these.
    ptx = ptx_for(binary, gp.Target.parse(target)).text
    assert not re.findall(r"\S*(?:\.ftz|\.approx|div\.full)\S*", ptx)
    assert not inexact_products_in_sums(ptx)


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("form", QUANTIZED)
def test_all_layers_of_a_format_share_one_binary(form, target):
    specs = [
        gp.GemmSpec(4096, 14336, format=form),
        gp.GemmSpec(7, 96, format=form, dtype=torch.float16, activations="a16"),
        gp.MoeSpec(128, 2048, 768, 8, format=form),
    ]
    (binary,) = {binary for spec in specs for binary in quantizer_of(spec, target).binaries}
    for spec in specs:
        assert binary in gp.select(spec, target).warmup_unit(Limits(1)).compile.binaries


def test_torch_quantizes_what_the_kernel_cannot():
    longest = gp.GemmSpec(8, MAX_SEARCHED_ROW, format="fp8_channel")
    too_long = gp.GemmSpec(8, MAX_SEARCHED_ROW + 128, format="fp8_channel")
    assert quantizer_of(longest, "sm90").writes_in_place
    assert not quantizer_of(too_long, "sm90").binaries
    assert not quantizer_of(longest, "sm90", "torch").binaries


def test_a_dense_reload_compiles_only_without_warmup(monkeypatch, launched):
    def reload_in_every_way():
        for method in METHODS:
            weight = gp.quantize(empty(200, 1024), "nvfp4", method=method)
            manager = gp.WeightManager(gp.Linear(weight))
            for dtype in DTYPES:
                for source in (
                    empty(200, 1024, dtype=dtype),
                    empty(1024, 200, dtype=dtype).T,
                    torch.ones(200, 1024, dtype=dtype),
                ):
                    manager.reload({"weight": source})

    with gp.offline("sm120") as target:
        monkeypatch.setattr(compiler, "_builds", {})
        monkeypatch.setattr(offline_runtime(target), "_launchers", {})
        # A `ReloadError` would mean that it came after the first write.
        with gp.freeze(), pytest.raises(LateCompileError, match="quantize_weight"):
            reload_in_every_way()

        # A spec has neither weights nor a method.
        gp.warm_up(gp.GemmSpec(200, 1024, format="nvfp4"), max_tokens=1)
        launched.clear()
        with gp.freeze() as frozen:
            reload_in_every_way()
    assert (len(launched), frozen.misses) == (18, [])
