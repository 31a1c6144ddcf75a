"""Every kernel of a fused decode step waits for its inputs, in the machine code that a GPU runs."""

import pytest

import glowplug as gp
from glowplug.jit import compiler
from glowplug.jit.dependent import waits_for_inputs
from glowplug.jit.sass import disassemble
from glowplug.ops.limits import Limits
from tests.decoder.support import DESIGNS, make_block, quantized

pytestmark = pytest.mark.triton_version

BLOCKS = DESIGNS | {
    f"quantized {name}": quantized(DESIGNS[name]) for name in ("llama", "qwen3-moe")
}
QUICK = {("llama", "sm120")}


def binaries_of(design, target, limits):
    """Return those of the block's plan and of its layers' plans, some of which it launches too."""
    with gp.offline(target):
        block = make_block(design, "triton").to("meta")
        plans = [block.selection.plan, *(layer.get_plan() for layer in block.layers())]
        return dict.fromkeys(binary for plan in plans for binary in plan.binaries(limits))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[] if (name, target) in QUICK else [pytest.mark.full])
        for name in BLOCKS
        for target in ("sm90", "sm120")
    ],
)
def test_a_binary_whose_pdl_is_true_waits_before_it_does_anything_else(name, target):
    limits = Limits(max_tokens=1 if (name, target) in QUICK else 512)
    dependent = [
        each for each in binaries_of(BLOCKS[name], target, limits) if waits_for_inputs(each)
    ]
    assert len({binary.kernel for binary in dependent}) >= 4
    for binary in dependent:
        code = disassemble(compiler.build(binary, gp.Target.parse(target)).cubin)
        assert code.has_grid_wait, binary
        assert not code.before_grid_wait, binary


@pytest.mark.parametrize("name", BLOCKS)
def test_no_binary_has_a_true_pdl_before_sm90(name):
    binaries = binaries_of(BLOCKS[name], "sm89", Limits(max_tokens=512))
    assert binaries
    assert not any(map(waits_for_inputs, binaries))
