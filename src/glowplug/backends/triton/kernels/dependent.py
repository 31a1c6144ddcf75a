"""The kernel's side of programmatic dependent launch. `jit/dependent.py` has the host's.

A kernel whose constexpr `PDL` is true may start while the kernel before it is still running. So
each of its programs calls `wait_for_inputs` before any load, store or return. Until then it may
only compute addresses and prefetch into L2. The interpreter and the simulator check this.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Wait until the kernel before this one has ended, and then let the next one start.

    In an ordinary launch the earlier kernel has ended already. Call this outside any loop or
    branch: a kernel that ended without waiting would let the next one overtake the earlier one.
    """
    if PDL:
        # In this order, two kernels at most share the GPU. In the other, a whole chain could start
        # at once, fill the SMs with waiting programs, and evict its own prefetches from L2.
        # The side effect and the memory clobber keep the compilers from moving accesses across.
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;",
            "=r,~{memory}",
            [],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_to_l2(
    ptr: tl.tensor,
    first_byte: tl.tensor,
    num_bytes: tl.tensor,
    tensor_bytes: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Start to fetch `num_bytes` from `first_byte` of a tensor into L2, and do not wait for them.

    All arguments are scalars. `ptr` is the start of a contiguous tensor of `tensor_bytes` bytes.
    Any range is safe: it is cut to the tensor, to whole 16-byte units, and to 256 KiB. L2 is
    coherent, so a prefetch never makes a later load stale. Without `PDL` this does nothing.
    """
    if PDL:
        UNIT: tl.constexpr = 16
        # The instruction's length field ends at 1 MiB. This lower limit spares L2, and is untimed.
        MAX_BYTES: tl.constexpr = 256 * 1024
        base = ptr.to(tl.int64)
        size = tl.cast(tensor_bytes, tl.int64)
        first = tl.cast(first_byte, tl.int64)
        start = (base + tl.minimum(tl.maximum(first, 0), size) + (UNIT - 1)) & -UNIT
        end = (base + tl.minimum(tl.maximum(first + num_bytes, 0), size)) & -UNIT
        length = tl.minimum(tl.maximum(end - start, 0), MAX_BYTES).to(tl.int32)
        # Every thread runs scalar assembly, and one request is enough for the whole range.
        tl.inline_asm_elementwise(
            """{
            .reg .pred is_first, asks;
            mov.u32 $0, %tid.x;
            setp.eq.u32 is_first, $0, 0;
            setp.ne.u32 asks, $2, 0;
            and.pred asks, asks, is_first;
            @asks cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [start, length],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_lines_to_l2(ptrs: tl.tensor) -> None:
    """Start to fetch into L2 the cache line of each pointer, which must lie within a tensor.

    This suits many short ranges: a warp asks for 32 lines in one instruction.
    """
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [ptrs.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
