"""Map a checkpoint onto a `Linear`, which may be several of its modules fused along N."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, cycle
from typing import TYPE_CHECKING

from glowplug.checkpoints.suffixes import QSCALES
from glowplug.layers.staging.reading import ModuleWeights, read_module
from glowplug.layers.staging.shares import take_rows, take_shard
from glowplug.layers.staging.slicer import Modules, WeightSlicer
from glowplug.layers.staging.slices import SliceSet, WeightSlice
from glowplug.layers.staging.spellings import split_scales_of_parts, without_unset_input_scale
from glowplug.layers.storage import (
    WHOLE_LAYER,
    CheckpointModule,
    Part,
    StorageDescription,
    join_names,
    leaf_of,
    parent_of,
)
from glowplug.parallel.shards import RowRange, RowSplit, Shard, row_split_of

if TYPE_CHECKING:
    from glowplug.layers.linear import Linear


class LinearSlicer(WeightSlicer):
    """Takes the layer's own name. A fused layer also takes the names of its parts."""

    layer: "Linear"

    @property
    def _part_names(self) -> Sequence[str]:
        """For `qkv_proj` these are `q_proj`, `k_proj` and `v_proj`. An unfused layer has none."""
        return self.fused.get(leaf_of(self.path), ())

    def describe(self) -> StorageDescription:
        parent = parent_of(self.path)
        modules = {join_names(parent, name): Part(name) for name in self._part_names}
        modules[self.path] = WHOLE_LAYER
        return StorageDescription(
            modules=modules, state_dicts=list(modules), make_checklist=self.make_checklist
        )

    def pieces(self) -> Iterable[Part]:
        return [Part(name) for name in self._part_names] or [WHOLE_LAYER]

    def pieces_in(self, part: Part) -> Iterable[Part]:
        return self.pieces() if part == WHOLE_LAYER else [part]

    def has_bias(self, part: Part) -> bool:
        return "bias" in self.layer.extra_names

    def slice_modules(self, modules: Modules, shard: Shard) -> Iterator[WeightSlice]:
        layer = self.layer
        n, k = layer.out_features, layer.in_features
        rows_of_part = self._rows_of_parts(modules, shard)
        for part, module in modules.items():
            name = module.prefix or "weight"
            if part == WHOLE_LAYER:
                rows = slice(0, n)
            elif rows_of_part:
                rows = rows_of_part[part.name]
            else:
                raise ValueError(
                    f"{name}: cannot tell which of the fused layer's {n} rows it holds; give all "
                    "parts once, in shapes that fit, or make the layer with QuantizedWeight.cat"
                )
            shape = rows.stop - rows.start, k
            num_parts = len(self._part_names) if part == WHOLE_LAYER else 1
            # One reading of the module, or one for each part if they have their own scales.
            readings = [
                without_unset_input_scale(name, read_module(each, layer.spec.format, shape))
                for each in split_scales_of_parts(module, num_parts)
            ]
            num_rows = _count_rows(module) if part == WHOLE_LAYER else None
            if num_rows and (ranges := self._locate_rows(name, num_rows, rows_of_part, shard)):
                yield from self._slice_ranges(name, readings, ranges)
                continue

            readings = [
                take_shard(data, shape, shard, name=name, layer_has_bias=self.has_bias(part))
                for data in readings
            ]
            if len(readings) == 1:
                yield WeightSlice(name, "weight", rows, readings[0])
            elif rows_of_part:
                for part_rows, data in zip(rows_of_part.values(), readings, strict=True):
                    yield WeightSlice(name, "weight", part_rows, data.rows(part_rows))
            else:
                raise ValueError(
                    f"{name} has a scale for each of its {num_parts} parts, and the layer cannot "
                    "tell their sizes; give the parts apart, or make it with QuantizedWeight.cat"
                )

    def slice_weight(
        self, name: str, role: str, data: ModuleWeights, shard: Shard
    ) -> Iterator[WeightSlice]:
        rows_of_part = self._rows_of_parts({}, shard)
        if ranges := self._locate_rows(name, data.output_shape[0], rows_of_part, shard):
            return self._slice_ranges(name, [data], ranges)
        return super().slice_weight(name, role, data, shard)

    def check_source_is_whole(self, modules: Modules, slices: SliceSet) -> None:
        super().check_source_is_whole(modules, slices)
        split, module = row_split_of(self.layer), modules.get(WHOLE_LAYER)
        if split is None or module is None:
            return
        num_rows, whole_rows = _count_rows(module), sum(split.whole_parts)
        if num_rows not in (None, whole_rows):
            name = module.prefix or "weight"
            raise ValueError(f"{name} must have {whole_rows} rows, got {num_rows}")

    def _slice_ranges(
        self, name: str, readings: Sequence[ModuleWeights], ranges: Sequence[RowRange]
    ) -> Iterator[WeightSlice]:
        """`readings` has one reading of the whole matrix, or one for each range."""
        for (whole_rows, own_rows), data in zip(ranges, cycle(readings)):
            shape = own_rows.stop - own_rows.start, self.layer.in_features
            yield WeightSlice(
                name, "weight", own_rows, take_rows(data, whole_rows, shape, name=name)
            )

    def _locate_rows(
        self, name: str, num_rows: int, rows_of_part: Mapping[str, slice], shard: Shard
    ) -> list[RowRange] | None:
        """Return the rank's ranges of a matrix that is joined or padded, and None for any other."""
        split = row_split_of(self.layer)
        if split is None:
            n = self.layer.out_features
            if not self._part_names or shard.count == 1 or num_rows == n:
                return None
            if not rows_of_part or num_rows != n * shard.count:
                parts = ", ".join(self._part_names)
                raise ValueError(f"{name}: give {parts} apart, so that each can be sharded")
            own_parts = tuple(rows.stop - rows.start for rows in rows_of_part.values())
            whole_parts = tuple(size * shard.count for size in own_parts)
            split = RowSplit(whole_parts, own_parts, (shard.count,) * len(own_parts))
        return shard.locate_rows(name, num_rows, split)

    def _rows_of_parts(self, modules: Modules, shard: Shard) -> dict[str, slice]:
        """Return the layer's rows for each part. It is empty if they cannot be told."""
        sizes = self._sizes_of_parts(modules, shard) if self._part_names else None
        if sizes is None:
            return {}
        rows, start = {}, 0
        for name, size in zip(self._part_names, sizes, strict=True):
            rows[name] = slice(start, start + size)
            start += size
        return rows

    def _sizes_of_parts(self, modules: Modules, shard: Shard) -> Sequence[int] | None:
        """Return each part's number of rows: as the layer knows it, or as the source tells."""
        n = self.layer.out_features
        num_parts = len(self._part_names)
        if len(self.layer.parts) == num_parts:
            return self.layer.parts
        split = row_split_of(self.layer)
        if split is not None and len(split.own_parts) == num_parts:
            return split.own_parts

        given_sizes = []
        for name in self._part_names:
            module = modules.get(Part(name))
            if module is not None and (size := _count_rows(module)):
                given_sizes.append(size)
        all_given = len(given_sizes) == num_parts
        if all_given and sum(given_sizes) == n:
            return given_sizes
        if num_parts == 2 and n % 2 == 0:
            # Gate and up are the same size.
            return n // 2, n // 2
        if all_given and num_parts == 3:
            # Queries are split evenly among ranks. Keys and values may be replicated instead, but
            # they are the same size.
            query_rows = given_sizes[0] // shard.count
            key_rows, leftover = divmod(n - query_rows, 2)
            if query_rows > 0 and key_rows > 0 and leftover == 0:
                return query_rows, key_rows, key_rows
        return None

    def name_module(self, modules: Modules, role: str, expert: int, row: int) -> str:
        names = self._part_names
        if not names or WHOLE_LAYER in modules:
            return self.path
        if len(self.layer.parts) == len(names):
            ends = accumulate(self.layer.parts)
            name = next(name for name, end in zip(names, ends, strict=True) if row < end)
        else:
            absent = [name for name in names if Part(name) not in modules]
            name = absent[0] if absent else names[0]
        return join_names(parent_of(self.path), name)

    def before_commit(self, slices: SliceSet) -> None:
        """Remember the sizes of the parts, so that a later reload can give just one of them."""
        parts = slices.having("values")
        if slices.covers_layer and len(parts) > 1:
            bounds = sorted((part.rows.start, part.rows.stop) for part in parts)
            self.layer.parts = tuple(stop - start for start, stop in bounds)


def _count_rows(module: CheckpointModule) -> int | None:
    """Return the number of a module's outputs, if its tensors tell. Scales alone do not."""
    # AWQ's and GPTQ's tensors are transposed, and their codes may be packed along N.
    scales = module.tensors.get(QSCALES)
    if scales is not None and scales.ndim > 0:
        return scales.shape[-1]
    for suffix in (".weight", ".weight_packed", ".bias"):
        tensor = module.tensors.get(suffix)
        if tensor is not None and tensor.ndim > 0:
            return len(tensor)
    return None
