"""Parse and check the header of a safetensors file.

The safetensors library would do this, but only on a file that it maps into memory. If a trainer
truncated the file at that moment, the process would end with SIGBUS.
"""

import math
from typing import Annotated, NamedTuple

import msgspec
import torch

# A file starts with the length of its header.
LENGTH_BYTES = 8
# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_BITS_OF_DTYPE = {name: 8 * dtype.itemsize for name, dtype in DTYPES.items()}
_BITS_OF_DTYPE |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_METADATA_KEY = "__metadata__"
# torch's limit. It also keeps the product of a shape quick to compute.
_MAX_DIMENSIONS = 64

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class DamagedHeaderError(ValueError):
    """A header breaks the format, or does not fit its file."""


class Entry(msgspec.Struct, gc=False):
    """One tensor. Its offsets count from the end of the header."""

    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=_MAX_DIMENSIONS)]
    data_offsets: tuple[_Size, _Size]


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str] | None


_fields_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_entry_decoder = msgspec.json.Decoder(Entry)
_metadata_decoder = msgspec.json.Decoder(dict[str, str] | None)


def parse_header(text: bytes, data_bytes: int) -> Header:
    """Parse the JSON of a header, whose tensors must fill the `data_bytes` that follow it."""
    try:
        fields = _fields_decoder.decode(text)
        metadata = _metadata_decoder.decode(fields.pop(_METADATA_KEY, b"null"))
        entries = {name: _entry_decoder.decode(field) for name, field in fields.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedHeaderError(f"invalid header: {error}") from error

    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = entry.data_offsets
        if entry.dtype not in _BITS_OF_DTYPE:
            raise DamagedHeaderError(f"{name:.200} has the unknown dtype {entry.dtype:.40}")
        bits = math.prod(entry.shape) * _BITS_OF_DTYPE[entry.dtype]
        if start != position or 8 * (end - start) != bits:
            raise DamagedHeaderError(f"the offsets of {name:.200} do not fit")
        position = end
    if position != data_bytes:
        raise DamagedHeaderError(f"its tensors take {position} bytes, and it has {data_bytes}")
    return Header(entries, metadata)
