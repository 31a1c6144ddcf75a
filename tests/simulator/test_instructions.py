"""Single instructions, against torch's conversions and Python's arithmetic."""

import math
import random

import pytest
import torch

from tests.simulator.execution import Kernel
from tests.simulator.global_memory import GlobalMemory
from tests.support import BF16, FP8, FP16

pytestmark = [pytest.mark.simulator, pytest.mark.simulated]

THREADS = 256
# Each thread loads the words %a and %b, runs the body, and stores the word %d.
_KERNEL = """
.entry example(.param .u64 a_ptr, .param .u64 b_ptr, .param .u64 d_ptr)
.reqntid THREADS
{
    .reg .b32 %a, %b, %d;
    .reg .b64 %offset, %address;
    .reg .b16 %half;
    .reg .b8 %byte;
    .reg .pred %p, %q;
    mul.wide.u32 %offset, %tid.x, 4;
    ld.param.u64 %address, [a_ptr];
    add.s64 %address, %address, %offset;
    ld.global.b32 %a, [%address];
    ld.param.u64 %address, [b_ptr];
    add.s64 %address, %address, %offset;
    ld.global.b32 %b, [%address];
    BODY
    ld.param.u64 %address, [d_ptr];
    add.s64 %address, %address, %offset;
    st.global.b32 [%address], %d;
    ret;
}
"""


def run(body, a, b):
    """`a` and `b` have four bytes for each thread. Return each thread's %d, as int32."""
    memory, d = GlobalMemory(), torch.zeros(THREADS, dtype=torch.int32)
    addresses = [memory.add(name, tensor) for name, tensor in {"a": a, "b": b, "d": d}.items()]
    ptx = _KERNEL.replace("THREADS", str(THREADS)).replace("BODY", body)
    Kernel(ptx, shared_bytes=0).launch((1, 1, 1), addresses, memory)
    return d


def words():
    """Return int32 values of every size, and never zero."""
    generator = random.Random(torch.randint(2**30, ()).item())
    sizes = [generator.randint(1, 2 ** generator.randint(1, 31) - 1) for _ in range(THREADS)]
    return torch.tensor([size * generator.choice((-1, 1)) for size in sizes], dtype=torch.int32)


def unsigned(value):
    return value % 2**32


@pytest.mark.parametrize(
    ("body", "oracle"),
    [
        ("mul.lo.s32 %d, %a, %b;", lambda a, b: a * b),
        ("mul.hi.s32 %d, %a, %b;", lambda a, b: a * b >> 32),
        ("mul.hi.u32 %d, %a, %b;", lambda a, b: unsigned(a) * unsigned(b) >> 32),
        ("div.s32 %d, %a, %b;", lambda a, b: math.trunc(a / b)),
        ("rem.s32 %d, %a, %b;", lambda a, b: a - b * math.trunc(a / b)),
        ("min.u32 %d, %a, %b;", lambda a, b: min(unsigned(a), unsigned(b))),
        ("min.relu.s32 %d, %a, %b;", lambda a, b: max(min(a, b), 0)),
        ("max.relu.s32 %d, %a, %b;", lambda a, b: max(a, b, 0)),
        ("shr.s32 %d, %a, %b;", lambda a, b: a >> min(unsigned(b), 32)),
        ("shl.b32 %d, %a, %b;", lambda a, b: a << min(unsigned(b), 32)),
        ("bfe.s32 %d, %a, 4, 8;", lambda a, b: (a >> 4 & 127) - (a >> 4 & 128)),
        ("popc.b32 %d, %a;", lambda a, b: unsigned(a).bit_count()),
        ("prmt.b32 %d, %a, %b, 0x5432;", lambda a, b: unsigned(a) >> 16 | b << 16),
        ("lop3.b32 %d, %a, %b, 255, 0xEA;", lambda a, b: a & b | 255),
    ],
)
def test_integers(body, oracle):
    a, b = words(), words()
    expected = [unsigned(oracle(*pair)) for pair in zip(a.tolist(), b.tolist(), strict=True)]
    assert [unsigned(value) for value in run(body, a, b).tolist()] == expected


def test_threads_leave_a_loop_at_different_times():
    body = """
        mov.b32 %d, 0;
    $loop:
        add.s32 %d, %d, %a;
        sub.s32 %a, %a, 1;
        setp.gt.s32 %p, %a, 0;
        @%p bra $loop;
    """
    counts = torch.randint(1, 20, (THREADS,), dtype=torch.int32)
    assert torch.equal(run(body, counts, counts), counts * (counts + 1) // 2)


def test_a_butterfly_shuffle_stays_within_its_warp():
    a = words()
    assert torch.equal(
        run("shfl.sync.bfly.b32 %d, %a, 17, 31, -1;", a, a), a[torch.arange(THREADS) ^ 17]
    )


def values_and_ties(dtype):
    """Return float32 numbers: some anywhere, and some halfway between two values of `dtype`."""
    anywhere = torch.randn(THREADS) * 2.0 ** torch.randint(-10, 7, (THREADS,))
    codes = anywhere.to(dtype).view(torch.uint8 if dtype == FP8 else torch.int16)
    ties = (codes.view(dtype).float() + (codes + 1).view(dtype).float()) / 2
    return anywhere, ties


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("cvt.rn.bf16x2.f32 %d, %a, %b;", BF16),
        ("cvt.rn.f16x2.f32 %d, %a, %b;", FP16),
        ("cvt.rn.satfinite.e4m3x2.f32 %half, %a, %b; cvt.u32.u16 %d, %half;", FP8),
    ],
)
def test_narrowing_rounds_as_torch_does(body, dtype):
    upper, lower = values_and_ties(dtype)
    found = run(body, upper, lower).view(dtype).view(THREADS, -1)[:, :2]
    assert torch.equal(found.float(), torch.stack([lower, upper], 1).to(dtype).float())


def test_every_fp8_code_widens_as_in_torch():
    codes = torch.arange(THREADS, dtype=torch.int32)
    found = run("cvt.u16.u32 %half, %a; cvt.rn.f16x2.e4m3x2 %d, %half;", codes, codes)
    expected = codes.to(torch.uint8).view(FP8).half()
    torch.testing.assert_close(found.view(FP16)[::2], expected, rtol=0, atol=0, equal_nan=True)


def test_fp4_takes_the_nearest_code_with_ties_to_even_and_saturates():
    magnitudes = 0, 0.5, 1, 1.5, 2, 3, 4, 6

    def code_of(value):
        nearest = min(range(8), key=lambda code: (abs(magnitudes[code] - abs(value)), code % 2))
        return nearest + 8 * (value < 0)

    upper, lower = torch.arange(-128, 128) / 16, 3 * torch.randn(THREADS)
    body = "cvt.rn.satfinite.e2m1x2.f32 %byte, %a, %b; cvt.u32.u8 %d, %byte;"
    pairs = zip(upper.tolist(), lower.tolist(), strict=True)
    assert run(body, upper, lower).tolist() == [16 * code_of(a) + code_of(b) for a, b in pairs]


def test_a_parameter_can_be_loaded_through_its_address():
    body = """
        setp.lt.s32 %p, %a, %b;
        selp.b64 %address, a_ptr, b_ptr, %p;
        ld.param.b64 %address, [%address];
        add.s64 %address, %address, %offset;
        ld.global.b32 %d, [%address];
    """
    a, b = words(), words()
    assert torch.equal(run(body, a, b), torch.minimum(a, b))


def test_min_with_xorsign_clamps_to_both_sides():
    x, limit = torch.randn(THREADS), torch.rand(THREADS)
    x[0] = torch.nan
    found = run("min.NaN.xorsign.abs.f32 %d, %a, %b;", x, limit).view(torch.float32)
    torch.testing.assert_close(found, x.clamp(-limit, limit), rtol=0, atol=0, equal_nan=True)


def test_comparing_pairs_sets_a_predicate_for_each_half():
    a, b = torch.randn(2, THREADS, 2).to(BF16)
    body = "setp.lt.bf16x2 %p|%q, %a, %b; selp.b32 %d, 1, 0, %p; @%q add.s32 %d, %d, 2;"
    is_less = (a < b).int()
    assert torch.equal(run(body, a, b), is_less[:, 0] + 2 * is_less[:, 1])
