"""One reload: match the names, validate every layer, and only then write each in turn."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate

import torch
from torch import Tensor

from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.sources import Source
from glowplug.errors import UnknownNamesError
from glowplug.formats import get_format
from glowplug.jit.runtime import runtime_for
from glowplug.layers import Linear, MoE, PagedAttention
from glowplug.layers.weighted import WeightedLayer
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.assembly import WeightedUpdate
from glowplug.weights.names import STATE, Directory, Route, Slot, join
from glowplug.weights.pieces import Piece, expert_ids, linear_pieces, moe_pieces, state_pieces
from glowplug.weights.report import ReloadReport
from glowplug.weights.stored import Stored
from glowplug.weights.updates import AttentionUpdate, TensorUpdate, Terms, Update, back_up

_SHOWN = 5


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
    return ", ".join(f"{name!r:.200}" for name in names[:_SHOWN]) + more


class Job:
    """started: a write may have happened, on this rank or another."""

    def __init__(
        self, directory: Directory, source: Source, team: RankGroup, terms: Terms, replace: bool
    ) -> None:
        self._directory, self._source, self._team = directory, source, team
        self._terms, self._replace = terms, replace
        self.report = ReloadReport()
        self.started = False
        self._routes: dict[str, Route] = {}
        # By target, in an order that all ranks share: the names that any of them takes.
        self._schedule: dict[str, list[str]] = {}
        # Targets that several names give, and plain linear modules whose inputs are sharded.
        self._tied: set[str] = set()
        self._split_inputs: set[str] = set()
        self._unclaimed: list[str] = []
        self._kept: dict[str, Update] = {}
        self._restores: list[Callable[[], None]] = []

    def match(self, rename: Callable[[str], str | None], ignore: Sequence[str]) -> None:
        directory, names = self._directory, self._source.names
        own: dict[str, list[str]] = {path: [] for path in directory.targets}
        with self._team.together():
            config = self._source.config
            self._config = None if config is None else read_quantization(config)
            skipped = {name for pattern in ignore for name in names if fnmatchcase(name, pattern)}
            wanted = (name for name in names if name not in skipped)
            renamed = {name: new for name in wanted if (new := rename(name)) is not None}
            self._routes = directory.routes(renamed)
            for name, route in self._routes.items():
                own[route.path].append(name)
        for claims in self._team.gather(own):
            for path, claimed in claims.items():
                self._schedule[path] = list(dict.fromkeys(self._schedule.get(path, []) + claimed))
        repeated = Counter(self._routes.values()) if self._team.size > 1 else {}
        tied = self._team.gather([route.path for route, count in repeated.items() if count > 1])
        self._tied = {path for paths in tied for path in paths}
        taken = {name for claimed in self._schedule.values() for name in claimed}
        self.report.ignored = tuple(name for name in names if name not in taken)
        with self._team.together():
            self._unclaimed = [name for name in renamed if name not in taken]
            unknown = [name for name in self._unclaimed if not directory.is_unused(renamed[name])]
            if unknown:
                near = get_close_matches(renamed[unknown[0]][:200], list(directory.targets), 1)
                hint = f"; it has {near[0]!r}" if near else ""
                raise UnknownNamesError(f"the model has no place for {_some(unknown)}{hint}")

    def validate(self) -> None:
        missing: list[str] = []
        for path, names in self._schedule.items():
            tensors = self._source.read(names, outline=path not in self._tied) if names else {}
            with self._team.together():
                if path in self._directory.targets:
                    update = self._update(path, tensors)
                    missing += update.missing
                    if isinstance(update, AttentionUpdate) and update.keeps_scales:
                        self._check_no_stray_scales(path)
                    self.report.ignored += tuple(update.unused)
                    self.report.bytes += sum(t.nbytes for t in tensors.values())
                    if self._source.in_memory:
                        self._kept[path] = update
        with self._team.together():
            if missing and not self._terms.partial:
                hint = "" if self._terms.device else "; partial=True allows a subset"
                raise ValueError(f"the source lacks {_some(missing)}{hint}")

    def _check_no_stray_scales(self, path: str) -> None:
        stray = [name for name in self._unclaimed if name.endswith(("k_scale", "v_scale"))]
        if stray:
            raise ValueError(
                f"the model has no place for {_some(stray)}, and {path} gets no scales"
            )

    def write(self, backup: bool) -> None:
        for path, names in self._schedule.items():
            update = self._kept.pop(path, None)
            tensors = self._source.read(names) if names and update is None else {}
            given = any(name in self._routes for name in names)
            with self._team.together():
                # Ranks leave this block together, so one that fails counts the others' writes.
                self.started |= self._team.size > 1
                if path in self._directory.targets and (given or self._terms.device):
                    update = update or self._update(path, tensors)
                    if update.missing and not self._terms.partial:
                        raise ValueError(f"the source no longer has {_some(update.missing)}")
                    if backup:
                        self._restores.append(back_up(self._directory.targets[path]))
                    self.started = True
                    update.write()
                    self._count(path, update)
            del update, tensors
        self.report.graphs_valid = not any(self._team.gather(self.report.replaced))

    def _count(self, path: str, update: Update) -> None:
        if update.creates or update.mismatch:
            self.report.replaced += 1
            self.report.reasons[path] = (
                "it had no storage" if update.creates else str(update.mismatch)
            )
        else:
            self.report.reused += 1

    def restore(self) -> None:
        while self._restores:
            self._restores.pop()()

    def _update(self, path: str, tensors: Mapping[str, Tensor]) -> Update:
        target, terms, given = (
            self._directory.targets[path],
            self._terms,
            self._group(path, tensors),
        )
        update: Update
        if isinstance(target, Tensor):
            owner, _, leaf = path.rpartition(".")
            zero = leaf == "bias" and owner in self._split_inputs and terms.shard.index > 0
            update = TensorUpdate(path, target, given.get(Slot()), terms, zero)
            if update.split == -2 and owner.rpartition(".")[2] in self._directory.fused:
                raise ValueError(
                    f"{path} is fused, and only a glowplug Linear can be split by parts"
                )
            if update.split == -1 and leaf == "weight" and target.ndim == 2:
                self._split_inputs.add(owner)
        elif isinstance(target, PagedAttention):
            update = AttentionUpdate(path, target, given, terms)
        else:
            assert isinstance(target, WeightedLayer)
            pieces = self._pieces(path, target, given)
            update = WeightedUpdate(
                target, pieces, lambda *at: self._describe(path, given, *at), terms
            )
        if update.mismatch and not (self._replace or update.creates):
            raise ValueError(
                f"{path or 'the layer'} cannot be reloaded in place: {update.mismatch}. With "
                "replace=True it gets new storage, and graphs must be captured again"
            )
        for name, tensor in tensors.items():
            if tensor.is_meta and update.device.type != "meta":
                raise ValueError(f"{name} is on the meta device, so it has no values")
            if (
                update.device.type == "meta"
                and not tensor.is_meta
                and not runtime_for(update.device)
            ):
                raise ValueError(f"{path or 'the layer'} is on the meta device; use load()")
        return update

    def _group(self, path: str, tensors: Mapping[str, Tensor]) -> dict[Slot, Stored]:
        modules: dict[Slot, Stored] = {}
        for name, tensor in tensors.items():
            if (route := self._routes.get(name)) is None or route.path != path:
                continue
            if route.slot not in modules:
                prefix = f".{name}".removesuffix(route.suffix)[1:].removesuffix(".")
                modules[route.slot] = Stored(prefix, {}, self._config)
            stored = modules[route.slot]
            if not _equal(stored.tensors.setdefault(route.suffix, tensor), tensor):
                first = stored.name(route.suffix)
                raise ValueError(f"{first} and {name} differ, but are one tensor in the model")
        return modules

    def _pieces(
        self, path: str, layer: WeightedLayer, given: dict[Slot, Stored]
    ) -> Iterator[Piece]:
        modules = {slot: stored for slot, stored in given.items() if slot.part != STATE}
        if len(modules) < len(given):
            yield from state_pieces(layer, given[Slot(STATE)])
        split = {slot: stored.apart() for slot, stored in modules.items()}
        scales = {slot: scale for slot, (_, scale) in split.items() if scale is not None}
        takes_scales = scales and get_format(layer.spec.format).has_global_scale
        shard = self._terms.shard
        for some in [
            {slot: pair[0] for slot, pair in split.items()},
            *[scales] * bool(takes_scales),
        ]:
            if isinstance(layer, MoE):
                yield from moe_pieces(layer, some, shard)
            elif isinstance(layer, Linear):
                yield from linear_pieces(layer, self._directory.parts[path], some, shard)

    def _describe(
        self, path: str, given: dict[Slot, Stored], role: str, expert: int, row: int
    ) -> str:
        """Name the module that holds a row, in the manner of those that were given."""
        layer = self._directory.targets[path]
        if isinstance(layer, MoE):
            ids = list(expert_ids(layer))
            stacked = any(slot.expert is None for slot in given) or expert not in ids
            owner = path.removesuffix(".moe") if path.endswith(".experts.moe") else path
            return join(owner, None if stacked else ids.index(expert), f"{role}_proj")
        assert isinstance(layer, Linear)
        parts = self._directory.parts[path]
        if len(layer.parts) == len(parts) and Slot() not in given:
            ends = accumulate(layer.parts)
            parts = [part for part, end in zip(parts, ends, strict=True) if row < end]
        elif Slot() not in given:
            parts = [part for part in parts if Slot(part) not in given] or parts
        return join(path.rpartition(".")[0], parts[0]) if parts and Slot() not in given else path


def _equal(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.is_meta or b.is_meta or (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()):
        return True
    return torch.equal(a, b.to(a.device))
