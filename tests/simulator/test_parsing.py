import pytest

from tests.simulator.errors import Unsupported
from tests.simulator.parsing import Address, parse

pytestmark = [pytest.mark.simulator, pytest.mark.simulated]

PTX = """
.version 8.7
.visible .entry example(
    .param .u64 .ptr .global .align 1 example_param_0,
    .param .f32 example_param_1
)
.reqntid 128
{
    .reg .pred %p<3>;
    .reg .b32 %r<9>;
    .reg .b64 %rd<2>;
    .loc 1 42 7  // a comment; with a semicolon
$L__BB0_1:
    @!%p1 ld.global.v2.b32 { %r1, %r2 }, [ %rd1 + -16 ];
    shfl.sync.bfly.b32 %r3|%p2, %r1, 1, 31, -1;
    { .reg .b16 half; mov.b32 {half, _}, %r3; }
    { .reg .b8 half; cvt.u8.u32 half, %r3; }
    @%p2 bra $L__BB0_1;
    ret;
}
.file 1 "kernels/example.py"
"""


def test_the_header_gives_the_threads_and_parameters():
    program = parse(PTX)
    assert (program.name, program.threads) == ("example", 128)
    assert program.parameters == {"example_param_0": "u64", "example_param_1": "f32"}
    widths = [program.register_bits(name) for name in ("%p2", "%r8", "%rd1", "%tid.x")]
    assert widths == [1, 32, 64, None]


def test_guards_vectors_pairs_addresses_and_labels():
    program = parse(PTX)
    load, shuffle, _, _, branch, _ = program.instructions
    assert (load.guard, load.opcode, load.source) == ("!%p1", "ld.global.v2.b32", "example.py:42")
    assert load.operands == [("%r1", "%r2"), Address("%rd1", -16)]
    assert shuffle.operands == [("%r3", "%p2"), "%r1", "1", "31", "-1"]
    assert program.labels[branch.operands[0]] == 0


def test_each_inner_scope_has_its_own_registers():
    program = parse(PTX)
    first, second = program.instructions[2].operands[0][0], program.instructions[3].operands[0]
    assert (program.register_bits(first), program.register_bits(second)) == (16, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".reqntid 128", ".reqntid 32, 4", "one-dimensional"),
        ("ret;", "$L__BB0_1: ret;", "occurs twice"),
        ("ret;\n}", "ret;", "does not end"),
    ],
)
def test_what_cannot_be_read_is_refused(old, new, message):
    with pytest.raises(Unsupported, match=message):
        parse(PTX.replace(old, new))
