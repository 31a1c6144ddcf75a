"""A format that the kernels do not know is refused, and never runs as another one."""

import pytest

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import quantizer
from glowplug.backends.triton.formats import TILE_LOADERS, kernel_format
from glowplug.backends.triton.fused import SiluMulQuantizer
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.triton.moe import TritonMoe
from glowplug.backends.triton.tables import built_in_table
from glowplug.formats import FORMATS
from glowplug.jit import compiler
from glowplug.jit.runtime import offline_runtime
from glowplug.ops.limits import Limits

TARGET = gp.Target.parse("sm120")
GEMM = gp.GemmSpec(256, 256, format="mxfp8")
MOE = gp.MoeSpec(4, 256, 256, 2, format="mxfp8")


def plan_for(spec):
    """A new plan, since selection remembers its own."""
    kind = {"gemm": TritonGemm, "moe": TritonMoe}[spec.op]
    return kind(spec, offline_runtime(TARGET), built_in_table(TARGET.arch))


def compile_errors(binary):
    """Return the messages of the error that compiling raises, and of its causes."""
    from triton.compiler.errors import CompilationError

    with pytest.raises(CompilationError) as caught:
        compiler.build(binary, TARGET)
    messages = []
    error = caught.value
    while error is not None:
        messages.append(getattr(error, "error_message", None))
        error = error.__cause__
    return messages


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_a_loader_and_if_quantized_a_quantizer(name):
    row = kernel_format(name)
    spec = gp.GemmSpec(256, 256, format=name, activations="quantized")
    plan = plan_for(spec)
    products = [binary for binary in plan.binaries(Limits()) if binary.name.startswith("gemm[")]
    assert {binary.constants["FORMAT"] for binary in products} == {row.tile_loader}
    assert plan.activations_at(1).quantizer == row.quantizer
    assert (row.quantizer is not None) == spec.always_quantizes


@pytest.mark.parametrize("spec", [GEMM, MOE], ids=["gemm", "moe"])
def test_a_format_without_a_row_is_refused(monkeypatch, spec):
    monkeypatch.delitem(TILE_LOADERS, "mxfp8")
    with pytest.raises(Refusal, match="no tile loader for mxfp8"):
        plan_for(spec)


@pytest.mark.parametrize("name", [None, "int3"])
def test_a_format_without_a_quantizer_is_refused(monkeypatch, name):
    monkeypatch.setitem(TILE_LOADERS, "mxfp8", name)
    with pytest.raises(Refusal, match="no activation quantizer for mxfp8"):
        quantizer(GEMM, offline_runtime(TARGET))


@pytest.mark.triton_version
def test_an_unknown_tile_loader_does_not_compile(monkeypatch):
    monkeypatch.setattr(type(FORMATS["bf16"]), "tile_loader", "int3")
    monkeypatch.setitem(TILE_LOADERS, "int3", None)
    binary = plan_for(gp.GemmSpec(256, 256)).binaries(Limits(1))[0]
    assert "FORMAT names no tile loader" in compile_errors(binary)


@pytest.mark.triton_version
def test_an_unknown_fused_quantizer_does_not_compile():
    activations = quantizer(GEMM, offline_runtime(TARGET))
    activations.quantizer = "int3"
    binary = SiluMulQuantizer(GEMM, activations).binary
    assert "FORMAT names no fused quantizer" in compile_errors(binary)
