"""Residency: how many programs of one binary an SM holds at once. Needs no GPU and no tool."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from glowplug._util.integers import round_up
from glowplug.jit.instructions import WARP_SIZE
from glowplug.target import Target


class _SmLimits(NamedTuple):
    warps: int
    programs: int


# From NVIDIA's compute capability tables.
_SM_LIMITS = {
    80: _SmLimits(warps=64, programs=32),
    86: _SmLimits(warps=48, programs=16),
    87: _SmLimits(warps=48, programs=16),
    89: _SmLimits(warps=48, programs=24),
    90: _SmLimits(warps=64, programs=32),
    100: _SmLimits(warps=64, programs=32),
    103: _SmLimits(warps=64, programs=32),
    110: _SmLimits(warps=48, programs=24),
    120: _SmLimits(warps=48, programs=24),
    121: _SmLimits(warps=48, programs=24),
}
# An SM has four partitions. A warp takes all of its registers from one of them, in whole units.
_PARTITIONS = 4
_PARTITION_REGISTERS = 16384
_REGISTER_UNIT = 256
# The driver adds this to each program's shared memory. An SM has that much beyond the most that
# one program may ask for.
RESERVED_SHARED_BYTES = 1024
_SHARED_UNIT = 128

# A cubin is a 64-bit ELF file. These pick the fields that we need from its header (where the
# section headers start, their size and their count) and from a section's (type, start, size).
_ELF_HEADER = struct.Struct("<40xQ10xHH")
_SECTION_HEADER = struct.Struct("<4xI16xQQ")
# The type of the `.nv.info` sections. They are lists of attributes, each with a format, a kind
# and 16 bits. In one format, those bits are the size of a payload that follows.
_INFO_SECTION = 0x70000000
_ATTRIBUTE_HEADER = struct.Struct("<BBH")
_FORMAT_WITH_PAYLOAD = 4
# EIATTR_REGCOUNT, whose payload is a function's symbol and its registers.
_REGISTER_COUNT_KIND = 0x2F
_REGISTER_COUNT = struct.Struct("<4xI")


def resident_programs(target: Target, *, registers: int, shared_bytes: int, warps: int) -> int:
    """Return how many programs fit on one SM. `registers` are those of one thread."""
    limits = _SM_LIMITS[target.arch]
    warp_registers = round_up(registers * WARP_SIZE, _REGISTER_UNIT)
    by_registers = _PARTITION_REGISTERS // warp_registers * _PARTITIONS // warps
    program_bytes = round_up(shared_bytes + RESERVED_SHARED_BYTES, _SHARED_UNIT)
    by_shared_memory = (target.shared_bytes + RESERVED_SHARED_BYTES) // program_bytes
    return min(by_registers, by_shared_memory, limits.warps // warps, limits.programs)


def register_count(cubin: bytes) -> int:
    """Return the registers that each thread of a cubin's kernel takes."""
    counts = [
        _REGISTER_COUNT.unpack(payload)[0]
        for section in _info_sections(cubin)
        for kind, payload in _attributes(section)
        if kind == _REGISTER_COUNT_KIND
    ]
    if not counts:
        raise RuntimeError("the cubin does not say how many registers its kernel takes")
    # A kernel's count covers those of the functions that it calls.
    return max(counts)


def _info_sections(cubin: bytes) -> Iterator[bytes]:
    first_header, header_size, num_sections = _ELF_HEADER.unpack_from(cubin)
    for index in range(num_sections):
        kind, start, size = _SECTION_HEADER.unpack_from(cubin, first_header + index * header_size)
        if kind == _INFO_SECTION:
            yield cubin[start : start + size]


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and the payload of each attribute that has one."""
    position = 0
    while position < len(section):
        format, kind, size = _ATTRIBUTE_HEADER.unpack_from(section, position)
        position += _ATTRIBUTE_HEADER.size
        if format == _FORMAT_WITH_PAYLOAD:
            yield kind, section[position : position + size]
            position += size
