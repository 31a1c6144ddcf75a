"""Ampere, SM103 and SM110: what selection gives to Triton there does compile."""

import pytest

import glowplug as gp
from glowplug.jit import toolchain
from tests.support import pairwise

SPECS = {
    "gemm": gp.GemmSpec(256, 256, format="mxfp4"),
    "attention": gp.AttentionSpec(4, 2, 64),
    "moe": gp.MoeSpec(4, 256, 128, 2, format="mxfp4"),
}


@pytest.mark.parametrize(
    ("target", "op"),
    pairwise(
        ("sm80", "sm86", "sm87", "sm103", "sm110"),
        SPECS,
        quick=lambda *case: case in (("sm86", "gemm"), ("sm103", "gemm")),
    ),
)
def test_decode_compiles(target, op):
    if target == "sm110" and toolchain.ptxas_release(110) < (13, 0):
        pytest.skip("this Triton's assembler does not know SM110")
    assert gp.select(SPECS[op], target).backend == "triton"
    assert gp.warm_up(SPECS[op], target=target, max_tokens=1).binaries > 0


def test_an_assembler_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(toolchain, "_assembler", lambda arch: "release 12.9, V12.9.86")
    # Selection remembers its choices, so no other test may use this spec.
    selection = gp.select(gp.GemmSpec(48, 96, format="mxfp4"), "sm110")
    assert selection.backend == "torch"
    assert "SM110 needs ptxas 13.0 or newer" in selection.rejected["triton"]
    assert "uses ptxas 12.9" in selection.rejected["triton"]
