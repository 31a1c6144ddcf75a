"""Read one module's 4-bit integer weight, as AWQ, GPTQ or compressed-tensors stores it.

For a weight `[N, K]` with G groups in a row, the tensors are:

- AWQ: `qweight [K, N / 8]`, `qzeros [G, N / 8]` and `scales [G, N]`.
- GPTQ: `qweight [K / 8, N]`, the same `qzeros` and `scales`, and each column's group `g_idx [K]`.
- compressed-tensors: `weight_packed [N, K / 8]` and `weight_scale [N, G]`, and optionally
  `weight_zero_point [N / 8, G]` and `weight_g_idx [K]`.

The names and shapes tell the exporter. Only the config tells GPTQ's two versions apart.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug._util.integers import ceil_div
from glowplug.checkpoints import suffixes
from glowplug.checkpoints.int4_packing import (
    CODES_PER_WORD,
    BlockReader,
    as_bytes,
    awq_reader,
    reorder_columns,
    repacked_values,
    rows_reader,
    unpack_words,
)
from glowplug.checkpoints.module_tensors import ModuleTensors
from glowplug.checkpoints.schemes import Packing, Scheme
from glowplug.checkpoints.unread import read_now
from glowplug.formats import get_format
from glowplug.formats.int4 import (
    MAX_CODE,
    SYMMETRIC_ZERO_POINT,
    WHOLE_ROWS,
    group_size_of,
)
from glowplug.formats.weight import describe_groups

_CODEC = get_format("int4")
_WORDS = (torch.int32,)
_INDEX_DTYPES = (torch.int32, torch.int64)
# GPTQ v1 stores each word of zero points minus this. A zero point of 0 borrows from the next.
_V1_OFFSET = 0x11111111
# The words of a symmetric weight's zero points, as int32.
_SYMMETRIC_WORD_V1 = 0x77777777
_SYMMETRIC_WORD_V2 = 0x88888888 - 2**32
_WORD_BITS = 32


@dataclass(frozen=True)
class _Stored:
    """A module's tensors, in the terms that all exporters share.

    Attributes:
        words: The packed codes, as they are stored.
        read: Converts a block of them. It is None if `words` are `values` as they stand.
        shape: That of the weight.
        scales: `[..., N, G]`.
        zero_points: uint8 `[..., N, G]`.
        scale_suffix: What the scales are stored under.
        group_suffix: What each column's group would be stored under.
    """

    words: Tensor
    read: BlockReader | None
    shape: tuple[int, ...]
    scales: Tensor
    zero_points: Tensor | None
    scale_suffix: str
    group_suffix: str


def has_packed_integers(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a module's tensors, given by suffix, have codes as int4's exporters store them."""
    return any(tensors[each].dtype in _WORDS for each in suffixes.VALUES if each in tensors)


def read_int4(
    module: ModuleTensors, values_suffix: str, scheme: Scheme, used: Collection[Scheme]
) -> dict[str, Any]:
    """Return the fields of a `QuantizedWeight`.

    Args:
        module: The tensors.
        values_suffix: What the codes are stored under.
        scheme: What the config says of the module. If it says nothing, this has no `packing`.
        used: The config's schemes. It may list the module under a name that it no longer has. One
            that is `assumed` only settles what the tensors leave open.
    """
    schemes = [each for each in (scheme, *sorted(used, key=repr)) if each.packing is not None]
    declared = [each for each in schemes if not each.assumed]
    presumed = next((each for each in schemes if each.assumed), Scheme())
    packing = declared[0].packing if declared else None
    if values_suffix == suffixes.QWEIGHT:
        stored = _read_awq_or_gptq(module, packing, presumed=presumed.packing)
    elif packing is not None and module.get(values_suffix).dtype not in _WORDS:
        found = dtype_name(module.get(values_suffix).dtype)
        raise module.error(values_suffix, f"{packing} packs 4-bit weights in int32, got {found}")
    else:
        stored = _read_compressed_tensors(module, values_suffix)
    k = stored.shape[-1]
    if k % _CODEC.k_multiple:
        cause = f"int4 needs K to be a multiple of {_CODEC.k_multiple}: {k}"
        raise module.error(values_suffix, cause)
    if not stored.scales.is_meta and not stored.scales.isfinite().all():
        raise module.error(stored.scale_suffix, "scales must be finite")

    scheme = _scheme_of_groups(module, stored, declared, presumed.group_size)
    assert scheme.group_size is not None
    zero_points = _zero_points_to_keep(module, stored, scheme)
    order = _read_order(module, stored, scheme.group_size)
    values = _values(stored, order)
    if order is None and scheme.act_order:
        # The layer is to have the spec that warmup takes from the config.
        module.require(stored.group_suffix)
        order = torch.arange(k, device=values.device).repeat(*stored.shape[:-2], 1)

    group_size = scheme.group_fields["group_size"]
    # A group of 96 is held as three of 32.
    repeats = scheme.group_size // group_size
    num_groups = _num_groups(k, group_size)

    def by_group(tensor: Tensor) -> Tensor:
        tensor = tensor.to(values.device)
        return tensor if repeats == 1 else tensor.repeat_interleave(repeats, -1)[..., :num_groups]

    return {
        "format": _CODEC.name,
        "values": values,
        "scales": by_group(stored.scales),
        "zero_points": None if zero_points is None else by_group(zero_points),
        "input_order": None if order is None else order.int(),
        "group_size": group_size,
        "weight_only": True,
        "method": scheme.method,
    }


def _values(stored: _Stored, order: Tensor | None) -> Tensor:
    words = stored.words
    if words.dtype == torch.uint8:
        return words if order is None else reorder_columns(words, order)
    if stored.read is None and order is None and words.stride(-1) == 1:
        return as_bytes(words)
    return repacked_values(words, stored.read or rows_reader(words), stored.shape, order)


# compressed-tensors


def _read_compressed_tensors(module: ModuleTensors, values_suffix: str) -> _Stored:
    words = module.get_typed(values_suffix, _CODEC.checkpoint_value_dtypes, _CODEC)
    *rows, width = words.shape
    shape = (*rows, width * words.itemsize * _CODEC.weights_per_value)
    _check_declared_shape(module, words, shape)

    scale_suffix = module.require(suffixes.WEIGHT_SCALES[0])
    scales = read_now(module.get_typed(scale_suffix, _CODEC.checkpoint_scale_dtypes, _CODEC))
    if scales.shape[:-1] != shape[:-1]:
        cause = f"int4 needs a row of scales for each of {rows}, got {list(scales.shape)}"
        raise module.error(scale_suffix, cause)
    zero_points = None
    if module.find(suffixes.ZERO_POINT):
        zero_points = _read_row_zero_points(module, scales.shape)
    return _Stored(words, None, shape, scales, zero_points, scale_suffix, suffixes.WEIGHT_G_IDX)


def _check_declared_shape(module: ModuleTensors, words: Tensor, shape: tuple[int, ...]) -> None:
    """Only `weight_shape` shows how many bits a code has."""
    if not module.find(suffixes.WEIGHT_SHAPE):
        return
    declared = module.get(suffixes.WEIGHT_SHAPE)
    if declared.is_meta or declared.ndim != 1 or declared.tolist()[-2:] == list(shape[-2:]):
        return
    cause = f"it is {declared.tolist()!s:.60}, and the codes of 4 bits are for {list(shape)}"
    if len(declared) > 1 and declared[-2] == shape[-2] and declared[-1] > 0:
        bits = round(words.shape[-1] * words.itemsize * 8 / int(declared[-1]))
        if bits != 4:
            cause = f"{bits}-bit int weights are not supported"
    raise module.error(suffixes.WEIGHT_SHAPE, cause)


def _read_row_zero_points(module: ModuleTensors, groups: torch.Size) -> Tensor:
    """They are packed along N. Early releases stored them as they are, from -8 to 7."""
    suffix = suffixes.ZERO_POINT
    stored = read_now(module.get_typed(suffix, (torch.int32, torch.int8), _CODEC))
    *experts, n, num_groups = groups
    if stored.dtype == torch.int8:
        _check_shape(module, suffix, tuple(groups))
        zero_points = (stored + SYMMETRIC_ZERO_POINT).view(torch.uint8)
        if not stored.is_meta and zero_points.amax() > MAX_CODE:
            raise module.error(suffix, "zero points of 4 bits must be -8 to 7")
        return zero_points
    _check_shape(module, suffix, (*experts, ceil_div(n, CODES_PER_WORD), num_groups))
    return unpack_words(stored.mT)[..., :n].mT


# AWQ and GPTQ


def _read_awq_or_gptq(
    module: ModuleTensors, packing: Packing | None, *, presumed: Packing | None
) -> _Stored:
    """`packing` is what a config declares. Without one, `presumed` tells GPTQ's version."""
    words = module.get_typed(suffixes.QWEIGHT, _WORDS, _CODEC)
    scale_suffix = suffixes.QSCALES
    for suffix in scale_suffix, suffixes.QZEROS:
        if not module.find(suffix):
            cause = f"AWQ and GPTQ weights need {module.name(suffix)}, which the checkpoint lacks"
            raise module.error(suffixes.QWEIGHT, cause)
    scales = read_now(module.get_typed(scale_suffix, _CODEC.checkpoint_scale_dtypes, _CODEC))
    if scales.ndim != words.ndim or scales.shape[:-2] != words.shape[:-2] or not scales.numel():
        raise module.error(scale_suffix, f"int4 needs [groups, N], got {list(scales.shape)}")
    *experts, num_groups, n = scales.shape

    height, width = words.shape[-2:]
    is_awq = width * CODES_PER_WORD == n
    if packing in (None, Packing.COMPRESSED_TENSORS):
        packing, fits = None, is_awq or width == n
    else:
        fits = is_awq if packing == Packing.AWQ else width == n
    if not fits:
        raise module.error(
            suffixes.QWEIGHT,
            f"4-bit weights are [K, N / 8] in AWQ's GEMM layout and [K / 8, N] in GPTQ's. This is "
            f"{list(words.shape)} with N = {n}" + (f", in {packing}" if packing else ""),
        )

    zero_words = _read_zero_words(module, (*experts, num_groups, n))
    if is_awq:
        read, k = awq_reader(words), height
    else:
        read, k = rows_reader(words.mT), height * CODES_PER_WORD
        if not zero_words.is_meta:
            version = packing or _undeclared_version(module, zero_words, presumed)
            zero_words = _without_v1_offset(module, zero_words, version)
    zero_points = unpack_words(zero_words, awq_order=is_awq)[..., :n].mT
    shape = (*experts, n, k)
    return _Stored(words, read, shape, scales.mT, zero_points, scale_suffix, suffixes.G_IDX)


def _read_zero_words(module: ModuleTensors, groups: tuple[int, ...]) -> Tensor:
    """Without a config, only their width shows how many bits a code has."""
    suffix = suffixes.QZEROS
    words = read_now(module.get_typed(suffix, _WORDS, _CODEC))
    *leading, n = groups
    if list(words.shape[:-1]) == leading and words.shape[-1] != ceil_div(n, CODES_PER_WORD):
        bits, leftover = divmod(words.shape[-1] * _WORD_BITS, n)
        if bits and not leftover:
            raise module.error(suffix, f"{bits}-bit int weights are not supported")
    _check_shape(module, suffix, (*leading, ceil_div(n, CODES_PER_WORD)))
    return words


def _undeclared_version(module: ModuleTensors, words: Tensor, presumed: Packing | None) -> Packing:
    """A symmetric weight's words of zero points show the version. Those of others do not."""
    if (words == _SYMMETRIC_WORD_V1).all():
        return Packing.GPTQ_V1
    if (words == _SYMMETRIC_WORD_V2).all():
        return Packing.GPTQ_V2
    if presumed is None or presumed in (Packing.AWQ, Packing.COMPRESSED_TENSORS):
        raise module.error(
            suffixes.QZEROS,
            "only the quantization config tells whether GPTQ's zero points are of version 1 or 2; "
            "give the folder that has it, or give it to from_checkpoint",
        )
    return presumed


def _without_v1_offset(module: ModuleTensors, words: Tensor, packing: Packing) -> Tensor:
    """Return GPTQ's words of zero points as version 2 has them."""
    if packing == Packing.GPTQ_V2:
        return words
    if packing == Packing.EARLY_GPTQ and _has_lost_zero_points(words):
        raise module.error(
            suffixes.QZEROS,
            "the exporter has overwritten some zero points, as AutoGPTQ does after one of 0; "
            "quantize the model again with GPTQModel",
        )
    # torch's int32 wraps around, as the exporter's did.
    return words + _V1_OFFSET


def _has_lost_zero_points(words: Tensor) -> bool:
    """AutoGPTQ writes a zero point of 0 as 15, and all that follow it in the word as 15 too."""
    is_15 = unpack_words(words).unflatten(-1, (-1, CODES_PER_WORD)) == MAX_CODE
    is_other_exporter = (is_15[..., :-1] & ~is_15[..., 1:]).any()
    return bool(is_15[..., :-1].any() and not is_other_exporter)


# Groups


def _num_groups(k: int, group_size: int | None) -> int:
    return 1 if group_size is None or group_size == WHOLE_ROWS else ceil_div(k, group_size)


def _scheme_of_groups(
    module: ModuleTensors, stored: _Stored, declared: list[Scheme], presumed_size: int | None
) -> Scheme:
    """Return the first declared scheme that has as many groups as the module, or infer one."""
    k, num_groups = stored.shape[-1], stored.scales.shape[-1]
    for scheme in declared:
        if _num_groups(k, scheme.group_size) == num_groups:
            return scheme
    if declared:
        size = declared[0].group_size
        cause = f"the config says {describe_groups(size)}, so K = {k} needs {_num_groups(k, size)}"
        raise module.error(stored.scale_suffix, f"{cause} in a row, got {num_groups}")
    fits_presumed = presumed_size is not None and _num_groups(k, presumed_size) == num_groups
    size = presumed_size if fits_presumed else group_size_of(k, num_groups)
    if size is None:
        cause = f"{num_groups} groups in {k} columns are not supported"
        raise module.error(stored.scale_suffix, f"{cause}; int4 has groups of 32 to 128, or one")
    return Scheme(_CODEC.name, group_size=size)


def _zero_points_to_keep(module: ModuleTensors, stored: _Stored, scheme: Scheme) -> Tensor | None:
    """Symmetric exports may store zero points too, which are then all 8."""
    zero_points = stored.zero_points
    if scheme.zero_points and zero_points is None:
        module.require(suffixes.ZERO_POINT)
    if zero_points is None or scheme.zero_points:
        return zero_points
    if zero_points.is_meta:
        return None if scheme.packing else zero_points
    return zero_points if (zero_points != SYMMETRIC_ZERO_POINT).any() else None


def _read_order(module: ModuleTensors, stored: _Stored, group_size: int) -> Tensor | None:
    """Return the order that sorts the columns by group, or None if they are sorted already."""
    suffix = stored.group_suffix
    if not module.find(suffix):
        return None
    *experts, _, k = stored.shape
    groups = read_now(module.get_typed(suffix, _INDEX_DTYPES, _CODEC))
    _check_shape(module, suffix, (*experts, k))
    # compressed-tensors fills it with -1 until calibration has chosen an order.
    if groups.is_meta or (groups == -1).all():
        return None
    columns = k if group_size == WHOLE_ROWS else group_size
    in_order = torch.arange(k, device=groups.device) // columns
    if (groups == in_order).all():
        return None
    sorted_groups, order = groups.sort(stable=True)
    if (sorted_groups != in_order).any():
        num_groups = stored.scales.shape[-1]
        raise module.error(suffix, f"must give each of {num_groups} groups {columns} columns")
    return order.to(stored.words.device)


def _check_shape(module: ModuleTensors, suffix: str, shape: tuple[int, ...]) -> None:
    found = module.get(suffix).shape
    if found != shape:
        raise module.error(suffix, f"int4 needs {list(shape)}, got {list(found)}")
