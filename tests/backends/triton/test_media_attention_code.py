"""The machine code of attention with a lookahead, and with heads of 512."""

import pytest

import glowplug as gp
from glowplug.backends.triton.rope import NormRope
from tests.backends.triton.test_machine_code import binaries, faults, machine_code
from tests.support import FP16, TARGETS, pairwise

pytestmark = [pytest.mark.triton_version, pytest.mark.slow]

IMAGE_LAYERS = {
    "gemma3-local": gp.AttentionSpec(8, 4, 256, window=1024, bidirectional=True),
    "gemma3-global": gp.AttentionSpec(8, 4, 256, bidirectional=True),
    "gemma3-27b": gp.AttentionSpec(32, 16, 128, window=1024, bidirectional=True),
    "gemma4-fp8": gp.AttentionSpec(32, 16, 256, window=1024, kv_dtype="fp8", bidirectional=True),
}
WIDEST_LAYERS = {
    "bf16": gp.AttentionSpec(32, 4, 512),
    "fp8": gp.AttentionSpec(32, 4, 512, kv_dtype="fp8"),
    "small-pages": gp.AttentionSpec(8, 2, 512, page_size=16, dtype=FP16),
}


def all_faults(wanted, target):
    return [f"{binary}: {fault}" for binary in wanted for fault in faults(binary, target)]


@pytest.mark.parametrize(
    ("target", "name"),
    pairwise(TARGETS, IMAGE_LAYERS, quick=lambda *case: case == ("sm90", "gemma4-fp8")),
)
def test_prefill_with_a_lookahead(target, name):
    all_binaries = binaries(IMAGE_LAYERS[name], target)
    *_, causal, with_lookahead = all_binaries
    assert with_lookahead.pointers["lookahead_ptr"] is not None
    assert not all_faults([causal, with_lookahead], target)


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WIDEST_LAYERS)
def test_the_widest_heads(target, name):
    spec = WIDEST_LAYERS[name]
    plan = gp.select(spec, target, "triton").plan
    norm_rope = NormRope(spec, plan.runtime, "half", v_norm=True)
    assert not all_faults([*binaries(spec, target), norm_rope.binary], target)


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
def test_batch_invariant_attention(target):
    for spec in (
        gp.AttentionSpec(32, 4, 512, batch_invariant=True),
        gp.AttentionSpec(32, 16, 256, window=1024, bidirectional=True, batch_invariant=True),
    ):
        _, attention, _ = (machine_code(each, target)[1] for each in binaries(spec, target))
        # As for other layers, the second accumulator may wait in local memory.
        spills = [opcode for opcode in attention.steady_loop if opcode.startswith(("LDL", "STL"))]
        assert len(spills) <= 2, spec
        assert attention.hazards + attention.before_grid_wait == ()
