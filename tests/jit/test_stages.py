"""Running Triton's stages ourselves gives what `triton.compile` gives."""

import pytest
import triton
from triton import knobs

import glowplug as gp
from glowplug.jit import compiler, stages
from glowplug.ops.limits import Limits
from tests.support import TARGETS, pairwise, triton_compiles

pytestmark = pytest.mark.triton_version

# The hash is each cache's own key, and the other is the option that `run_stages` sets.
DIFFERENT = {"hash": None, "sanitize_overflow": None}


def gemm_binaries(target):
    spec = gp.GemmSpec(4096, 4096, format="fp8_block")
    return gp.select(spec, target, "triton").plan.binaries(Limits())


def compiled(binary, target):
    target = gp.Target.parse(target)
    return compiler._compile(compiler.recipe_for(binary, target), target)


def smallest_binary():
    return next(each for each in gemm_binaries("sm120") if each.kernel.name == "sum_splits")


@pytest.mark.parametrize(
    ("target", "kernel"),
    pairwise(TARGETS, ("gemm", "sum_splits"), quick=lambda *case: case == ("sm120", "gemm")),
)
def test_both_ways_give_the_same_binary(target, kernel):
    binary = next(each for each in gemm_binaries(target) if each.kernel.name == kernel)
    ours = compiled(binary, target)
    with triton_compiles() as events:
        theirs = compiled(binary, target)
    assert events == [(kernel, False)]
    assert ours.cubin == theirs.cubin
    assert ours.files.keys() == theirs.files.keys()
    assert (
        ours.kernel.metadata._asdict() | DIFFERENT == theirs.kernel.metadata._asdict() | DIFFERENT
    )


def test_triton_compile_serves_only_a_release_that_is_not_known(monkeypatch):
    monkeypatch.setattr(triton, "compile", lambda *_: 1 / 0)
    monkeypatch.setattr(stages, "triton_version", lambda: (3, 8))
    assert compiled(smallest_binary(), "sm120").cubin.startswith(b"\x7fELF")
    monkeypatch.setattr(stages, "triton_version", lambda: (3, 9))
    with pytest.raises(ZeroDivisionError):
        compiled(smallest_binary(), "sm120")


def test_triton_still_dumps_the_stages_when_asked(tmp_path):
    with knobs.compilation.scope(), knobs.cache.scope():
        knobs.compilation.dump_ir, knobs.cache.dump_dir = True, str(tmp_path)
        compiled(smallest_binary(), "sm120")
    assert {".ttir", ".ttgir", ".ptx"} <= {file.suffix for file in tmp_path.glob("*/*")}
