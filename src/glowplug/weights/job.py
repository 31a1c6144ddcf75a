"""One reload: match the names, validate every layer, and only then write each in turn."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches

import numpy as np
from torch import Tensor

from glowplug._util.modules import back_up_tensors
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import Quantization, Scheme
from glowplug.checkpoints.sources import Source
from glowplug.errors import UnknownNamesError
from glowplug.layers.storage import WHOLE_LAYER, StagedUpdate
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.names import Destination, NameIndex
from glowplug.weights.naming import Rename
from glowplug.weights.report import ReloadReport
from glowplug.weights.targets import TargetStager, add_to_report, prefix_of

# How much an error message shows of a list of names.
_MAX_NAMES_SHOWN = 5
_MAX_NAME_LENGTH = 200


class ReloadJob:
    """One reload. Every rank calls `match`, `validate` and `write`, in that order.

    Ranks may hold different layers. All of them still go through the targets of all ranks in one
    order, since reading the source and failing together are collective operations.

    Args:
        stager: Has the model's targets, and the options.
        source: The new weights.
        ranks: The ranks that reload together.
        written_paths: Targets that a stream has written already, and that the source may lack.

    Attributes:
        report: What has been done so far.
        has_written: A write may have happened, on this rank or another.
    """

    def __init__(
        self,
        *,
        stager: TargetStager,
        source: Source,
        ranks: RankGroup,
        written_paths: Collection[str] = (),
    ) -> None:
        self.report = ReloadReport()
        self.has_written = False
        self._stager = stager
        self._index = index = stager.index
        self._options = stager.options
        self._source = source
        self._ranks = ranks
        self._written_paths = written_paths

        # Set by `match`.
        self._quantization: Quantization | None = None
        # For each target of this rank: the source's names that it takes, and where each goes.
        self._destinations: dict[str, dict[str, Destination]] = {path: {} for path in index.targets}
        # For each target of any rank, in the order of the reload: the names that any rank takes.
        self._names_by_path: dict[str, list[str]] = {}
        # Targets for which the source has one tensor under several names, which must be equal.
        self._tied_paths: set[str] = set()
        # Names that no rank takes, other than those that the caller has asked to skip.
        self._unclaimed_names: list[str] = []
        # Those of them that end in a layer's `kept_scales`. Many layers ask for the same ones.
        self._stray_scales: dict[tuple[str, ...], list[str]] = {}

        # Set by `validate`, if the source is in memory. Otherwise `write` stages each target again.
        self._staged: dict[str, StagedUpdate] = {}
        # Set by `write`, if it is asked for a backup.
        self._restore_functions: list[Callable[[], None]] = []

    @property
    def presumed_int4(self) -> Scheme | None:
        """That of the source's config, which `match` reads."""
        return None if self._quantization is None else self._quantization.presumed_int4

    # Matching names

    def match(self, rename: Rename) -> None:
        """Find the target of each of the source's names. Refuse names that no rank knows."""
        with self._ranks.together():
            if self._source.config is not None:
                self._quantization = read_quantization(self._source.config)
            model_names = _rename_all(self._source.names, rename)
            for name, destination in self._index.find_destinations(model_names):
                self._destinations[destination.path][name] = destination
            self._match_config_patterns()
        for path in self._index.adapter_paths.union(self._written_paths):
            if not self._destinations[path]:
                del self._destinations[path]
        self._agree_on_names_by_path()
        self._agree_on_tied_paths()

        claimed = {name for names in self._names_by_path.values() for name in names}
        self.report.ignored = tuple(name for name in self._source.names if name not in claimed)
        self._unclaimed_names = [name for name in model_names if name not in claimed]
        with self._ranks.together():
            self._check_no_unknown_names(model_names)

    def _match_config_patterns(self) -> None:
        """Look up all modules' schemes in one pass. Staging then finds each of them remembered."""
        if self._quantization is None:
            return
        prefixes = {
            prefix_of(name, destination.suffix): None
            for destinations in self._destinations.values()
            for name, destination in destinations.items()
            if destination.suffix or destination.part != WHOLE_LAYER
        }
        self._quantization.schemes(list(prefixes))

    def _agree_on_names_by_path(self) -> None:
        own_names = {path: list(names) for path, names in self._destinations.items()}
        for names_of_rank in self._ranks.gather(own_names):
            for path, names in names_of_rank.items():
                earlier_names = self._names_by_path.get(path, [])
                self._names_by_path[path] = list(dict.fromkeys(earlier_names + names))

    def _agree_on_tied_paths(self) -> None:
        """Stand-ins for validation could not be compared, so these targets get none."""
        own_paths = [
            path
            for path, destinations in self._destinations.items()
            if len(set(destinations.values())) < len(destinations)
        ]
        for paths in self._ranks.gather(own_paths):
            self._tied_paths.update(paths)

    def _check_no_unknown_names(self, model_names: Mapping[str, str]) -> None:
        unknown = [
            name for name in self._unclaimed_names if not self._index.may_ignore(model_names[name])
        ]
        if unknown:
            raise unknown_names_error(self._index, unknown, model_names[unknown[0]])

    # Validating

    def validate(self) -> None:
        """Stage every target, which changes nothing. Raise on all ranks if any has an error."""
        missing: list[str] = []
        # By name, so that a tensor with two targets counts once.
        sizes: dict[str, int] = {}
        unused: list[str] = []
        for path, names in self._names_by_path.items():
            tensors = self._read(names, for_validation=path not in self._tied_paths)
            update = None
            with self._ranks.together():
                if path in self._destinations:
                    update = self._stage(path, tensors)
                    self._check_no_misnamed_scales(path, update)
            self._share_peaks(path, update)
            if update is not None:
                missing += update.missing
                unused += update.unused
                sizes |= {name: tensor.nbytes for name, tensor in tensors.items()}
                if self._source.in_memory:
                    self._staged[path] = update
            # Free this layer's tensors before the next one's are read.
            del tensors, update
        self.report.ignored += tuple(unused)
        self.report.bytes = sum(sizes.values())

        with self._ranks.together():
            if missing and not self._options.partial:
                message = f"the source lacks {_list_names(missing)}"
                if not self._fills_meta:
                    message += "; partial=True allows a subset"
                raise ValueError(message)

    def _check_no_misnamed_scales(self, path: str, update: StagedUpdate) -> None:
        """Unclaimed scales are ignored, unless a layer that needs such scales has got none."""
        if not update.kept_scales:
            return
        if update.kept_scales not in self._stray_scales:
            self._stray_scales[update.kept_scales] = [
                name for name in self._unclaimed_names if name.endswith(update.kept_scales)
            ]
        stray = self._stray_scales[update.kept_scales]
        if stray:
            raise ValueError(
                f"the model has no place for {_list_names(stray)}, and {path} gets no scales"
            )

    # Writing

    def write(self, *, backup: bool, after_each: Callable[[], None]) -> None:
        """Commit one target at a time. With `backup`, `restore` can undo that."""
        for path, names in self._names_by_path.items():
            self._write_target(path, names, backup=backup)
            after_each()
        self.report.graphs_valid = not any(self._ranks.gather(self.report.replaced))

    def _write_target(self, path: str, names: Sequence[str], *, backup: bool) -> None:
        has_new_values = bool(self._destinations.get(path))
        is_written = path in self._destinations and (has_new_values or self._fills_meta)
        update = self._staged.pop(path, None)
        if not self._source.in_memory:
            tensors = self._read(names)
            with self._ranks.together():
                update = self._stage(path, tensors) if is_written else None
            self._share_peaks(path, update)
        with self._ranks.together():
            if self._ranks.size > 1:
                # Even if this rank fails before it writes, another may write in this block.
                self.has_written = True
            if update is None or not is_written:
                return
            if update.missing and not self._options.partial:
                raise ValueError(f"the source no longer has {_list_names(update.missing)}")
            if backup:
                self._back_up(path)
            self.has_written = True
            self._stager.commit(path, update)
            add_to_report(self.report, path, update)

    def _back_up(self, path: str) -> None:
        target = self._index.targets[path]
        if isinstance(target, Tensor):
            self._restore_functions.append(back_up_tensors([target]))
        else:
            self._restore_functions.append(target.back_up_weights())

    def restore(self) -> None:
        """Undo the writes that were backed up, the latest first."""
        while self._restore_functions:
            restore_target = self._restore_functions.pop()
            restore_target()

    # Staging one target

    @property
    def _fills_meta(self) -> bool:
        """Whether this is `WeightManager.load`, which gives storage to a meta model."""
        return self._options.device is not None

    def _read(self, names: Sequence[str], *, for_validation: bool = False) -> dict[str, Tensor]:
        if not names:
            return {}
        return self._source.read(names, for_validation=for_validation)

    def _stage(self, path: str, tensors: Mapping[str, Tensor]) -> StagedUpdate:
        return self._stager.stage(path, self._destinations[path], tensors, self._quantization)

    def _share_peaks(self, path: str, update: StagedUpdate | None) -> None:
        """Give an update the largest magnitudes over all ranks' shares, if it waits for those."""
        if not self._options.shares_peaks:
            return
        own = None if update is None else update.own_peaks
        gathered = self._ranks.gather_bytes(b"" if own is None else own.tobytes())
        if not any(gathered):
            return
        with self._ranks.together():
            if update is None or len(set(map(len, gathered))) > 1:
                raise ValueError(f"the ranks' layers differ at {path}, which they are to split")
            peaks = np.max([np.frombuffer(each, np.float64) for each in gathered], axis=0)
            self._stager.give_peaks(path, update, peaks)


def _rename_all(names: Sequence[str], rename: Rename) -> dict[str, str]:
    """Return what the model calls each of the source's names that is not to be skipped."""
    model_names = {}
    for name in names:
        model_name = rename(name)
        if model_name is not None:
            model_names[name] = model_name
    return model_names


def unknown_names_error(
    index: NameIndex, names: Sequence[str], first_model_name: str
) -> UnknownNamesError:
    """Return the error for a source's `names`. The model would call the first as given."""
    message = f"the model has no place for {_list_names(names)}"
    if ".lora_" in first_model_name:
        message += "; to have adapters merged, give the PEFT model itself as the source"
    elif similar := get_close_matches(first_model_name[:_MAX_NAME_LENGTH], index.targets, n=1):
        message += f"; it has {similar[0]!r}"
    return UnknownNamesError(message)


def _list_names(names: Sequence[str]) -> str:
    text = ", ".join(repr(name)[:_MAX_NAME_LENGTH] for name in names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        text += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    return text
