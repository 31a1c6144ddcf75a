"""`WeightManager`: reloading a model's weights under captured CUDA graphs."""

import functools
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_count, check_device, check_flag
from glowplug._util.files import check_table
from glowplug._util.garbage import postponing_full_collections
from glowplug._util.messages import with_printable_errors
from glowplug._util.modules import is_dtensor
from glowplug.checkpoints.gathering import Gatherer
from glowplug.checkpoints.share_source import ShareSource
from glowplug.checkpoints.sources import (
    FileSource,
    OverlapTest,
    Source,
    never_overwritten,
    open_source,
)
from glowplug.errors import ReloadError
from glowplug.layers.storage import LoadOptions
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.ranks import RankGroup, devices_of
from glowplug.parallel.shards import Shard
from glowplug.weights.broadcast import BroadcastSource
from glowplug.weights.failure import check_awake, get_reload_error, staying_awake
from glowplug.weights.guard import WriteGuard, all_tensors, synchronize
from glowplug.weights.job import ReloadJob
from glowplug.weights.names import DEFAULT_FUSED_NAMES, NameIndex
from glowplug.weights.naming import Rename, SourceNaming
from glowplug.weights.observing import notify_observer
from glowplug.weights.rank_sources import RankSource, all_ranks_have
from glowplug.weights.report import ReloadReport, summary_of
from glowplug.weights.stream import StreamWriter
from glowplug.weights.targets import TargetStager, is_same_tensor
from glowplug.weights.trainers import open_trainer
from glowplug.weights.update import BucketReceiver, WeightUpdate
from glowplug.weights.versions import weights_version

logger = logging.getLogger(__name__)

# The model's attribute for `LoadOptions.presumed`.
_PRESUMED = "glowplug_presumed_int4"


@dataclass
class _ModelState:
    """What all managers of one model share."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    has_open_update: bool = False


_model_states: "WeakKeyDictionary[nn.Module, _ModelState]" = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class _Request:
    """The options of `reload`, `updating` or `load`. They are not checked yet."""

    method: str
    src: int
    partial: bool = False
    replace: bool = False
    backup: bool = False
    check_config: bool = False
    device: torch.device | None = None


class WeightManager:
    """Writes new weights into the storage that a model already has.

    Addresses stay the same and nothing compiles, so captured CUDA graphs stay valid. The source
    may be a quantized checkpoint, a state dict, or a trainer's dense weights, which are quantized
    to each layer's format on the way. `reload` takes it whole, and `updating` in buckets.

    Args:
        model: Any torch module. It may mix Glowplug's layers with ordinary parameters and buffers.
            A layer that PEFT has wrapped keeps its old name, and a source may leave adapters out.
        fused: More names of fused `Linear` layers, each with the checkpoint's names for its parts.
            `qkv_proj` and `gate_up_proj` are known already.
        rename: Turns a source's name into the model's, or into None to skip it. By default that is
            the model's own `glowplug_rename`, if it has one.
        ignore: Wildcards for names of the source to skip.
        group: A `torch.distributed` process group whose ranks reload together, from the source of
            one of them. A model that is split over ranks needs none: its ranks reload together,
            and each may read its own share.
        shard: This rank's index, and the number of ranks that a tensor is split among. By default
            those of `group`, or of a split model. With this and no `group`, a rank reloads alone.

    Raises:
        TypeError, ValueError: An argument has a wrong type or value.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        fused: Mapping[str, Sequence[str]] | None = None,
        rename: Rename | None = None,
        ignore: Sequence[str] | str = (),
        group: Any = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch module, got {type(model).__name__}")
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function, got {type(rename).__name__}")
        # Look through the wrapper that `torch.compile` returns.
        self.model: nn.Module = getattr(model, "_orig_mod", model)
        self._fused = dict(DEFAULT_FUSED_NAMES)
        for name, parts in check_table("fused", fused or {}).items():
            self._fused[name] = _check_strings(f"fused[{name!r}]", parts)
        self._rename: Rename = rename or getattr(self.model, "glowplug_rename", _keep_name)
        self._has_given_rename = rename is not None
        self._ignore = _check_strings("ignore", ignore)
        exchange = exchange_of(self.model)
        if exchange is not None and group is None and shard is None:
            # Every rank of the model's own group may have a source.
            self._uses_own_group, self._group = True, exchange.group
        else:
            self._uses_own_group, self._group = False, group
        self._needs_whole = exchange is not None and shard is None
        self._shard = _check_shard(shard, RankGroup(self._group))
        if exchange is not None and self._shard != Shard(exchange.rank, exchange.size):
            raise ValueError(
                f"the model holds the share of rank {exchange.rank} of {exchange.size}, not of "
                f"{self._shard.index} of {self._shard.count}; give no group or shard"
            )
        self._state = _model_states.setdefault(self.model, _ModelState())
        # The first look at the version makes it count from zero.
        weights_version(self.model)

    @property
    def version(self) -> int:
        """Rises by one with each reload. What was cached under another version is stale.

        Reloads by other managers count too, if they are of this model or of any part of it.
        """
        return weights_version(self.model)

    def reload(
        self,
        source: Any = None,
        *,
        partial: bool = False,
        replace: bool = False,
        backup: bool = False,
        src: int = 0,
        check_config: bool = True,
    ) -> ReloadReport:
        """Validate all of `source`, and then write it a layer at a time.

        It waits for all work that is queued on the model's devices, and the model refuses calls
        while it writes. With several ranks, each must call this, and all raise if one does.

        Args:
            source: A mapping of checkpoint names to tensors, an iterable of such pairs, a
                trainer's model, a safetensors file or index, a folder of them, or a list of
                safetensors files. A PEFT model's adapters are merged. DTensors are gathered, so
                all their ranks must call this.
            partial: Allow a subset of the model's weights.
            replace: Give new storage to a layer whose old one cannot hold the weights. The report
                then says that CUDA graphs must be captured again.
            backup: Keep the old values in host memory, to restore them if the source fails midway.
            src: The rank that has the source. With a `group`, the others' is not looked at. In a
                split model they give None, or the same source as this rank.
            check_config: Refuse files whose `config.json` differs from a transformers model's own
                in what the model computes.

        Returns:
            What was written, and whether captured CUDA graphs are still valid.

        Raises:
            TypeError, ValueError: The source does not fit the model, which is unchanged.
            RuntimeError: Another thread is running the model, which is unchanged.
            ReloadError: The reload failed after the first write. Unless a backup was restored,
                the model raises this too until a full reload succeeds.
        """
        request = _Request(
            method="reload",
            src=src,
            partial=partial,
            replace=replace,
            backup=backup,
            check_config=check_config,
        )
        report = self._run(source, request)
        logger.info("Reloaded the weights of %s, %s", type(self.model).__name__, summary_of(report))
        return report

    @contextmanager
    def updating(self, *, partial: bool = False, src: int = 0) -> Iterator[WeightUpdate]:
        """Make one reload of tensors that arrive in any order and in any buckets.

        Use it as `with manager.updating() as update:`, and call `update.add(bucket)` for each one.
        Each layer is written as soon as its tensors are there, so a failure cannot be undone. The
        model refuses calls during the block.

        Args:
            partial: Allow a subset of the model's weights.
            src: The rank that has the buckets, as for `reload`.

        Raises:
            TypeError, ValueError: The stream does not fit the model, and nothing has been written.
            RuntimeError: Another thread is running the model, which is unchanged.
            ReloadError: The block failed after the first write, or left out some weights. The
                model raises this too until a full update or reload succeeds.
        """
        start_time = time.perf_counter()
        request = _Request(method="updating", src=src, partial=partial)
        ranks = RankGroup(self._group, devices_of(self.model))
        with self._exclusively(is_update=True):
            with ranks.together():
                self._check_request(request, ranks)
                # A stream gives whole tensors, so no rank needs another's peaks.
                stager = self._make_stager(request, shares_peaks=False)
                guard = WriteGuard(self.model, stager.index)
            self._check_same_request(request, ranks)
            receiver = self._make_receiver(stager, ranks, src)
            update = WeightUpdate(receiver)
            with guard.writing(ranks, has_written=lambda: receiver.has_written):
                try:
                    yield update
                    report = receiver.finish()
                except BaseException as error:
                    receiver.abort(error)
                    raise
                finally:
                    receiver.close()
            update.report = self._complete(report, start_time)
        logger.info("Updated the weights of %s, %s", type(self.model).__name__, summary_of(report))

    def load(self, source: Any, device: torch.device | str | int, *, src: int = 0) -> ReloadReport:
        """Fill a model that was built on the meta device, and give it storage on `device`.

        A layer takes the format of quantized tensors, and quantizes others to its own.

        Args:
            source: As for `reload`. It must have all of the model's weights.
            device: Where whatever is on the meta device gets its storage.
            src: The rank that has the source, as for `reload`.

        Returns:
            What was written.

        Raises:
            TypeError, ValueError: The source does not fit the model, which is unchanged.
            ReloadError: Loading failed after the first write.
        """
        # A tensor's device has the index that "cuda" lacks.
        device = torch.empty(0, device=check_device(device)).device
        report = self._run(source, _Request(method="load", src=src, device=device))
        logger.info("Loaded the weights of %s, %s", type(self.model).__name__, summary_of(report))
        return report

    @with_printable_errors
    @postponing_full_collections()
    def _run(self, source: Any, request: _Request) -> ReloadReport:
        start_time = time.perf_counter()
        devices = devices_of(self.model) if request.device is None else [request.device]
        ranks = RankGroup(self._group, devices)
        gatherer = Gatherer()
        # New storage must be ordinary tensors, even if the caller is in inference mode.
        with self._exclusively(), torch.inference_mode(False), torch.no_grad():
            with ranks.together():
                self._check_request(request, ranks)
            self._check_same_request(request, ranks)
            all_read = ranks.size == 1 or (
                self._uses_own_group and all_ranks_have(source, ranks, request.src)
            )
            gatherer.expect_all_ranks(all_read)
            with ranks.together():
                stager = self._make_stager(request, shares_peaks=all_read and ranks.size > 1)
                naming = self._make_naming(stager.index)
            open_given = functools.partial(
                self._open, source, request, stager.index, naming, gatherer
            )
            shares = None
            if all_read:
                with ranks.together():
                    given = open_given()
                    shares = self._open_shares(given, request)
                    opened = naming.convert(shares or given)
                if ranks.size > 1:
                    opened = RankSource(ranks, given, opened)
            else:
                with ranks.together():
                    sent = naming.convert(open_given()) if ranks.rank == request.src else None
                opened = BroadcastSource(ranks, request.src, sent)
            job = ReloadJob(stager=stager, source=opened, ranks=ranks)
            job.match(naming.model_name)
            job.validate()
            gatherer.start_writing()
            bytes_validated = shares.bytes_read if shares else 0

            # A model that is being loaded cannot run anyway, and observers export its layers.
            guard = WriteGuard(self.model, stager.index, refuses_calls=request.device is None)
            restore = job.restore if request.backup else None
            with guard.writing(ranks, has_written=lambda: job.has_written, restore=restore):
                job.write(backup=request.backup, after_each=lambda: notify_observer(self.model))
            if (presumed := job.presumed_int4) is not None:
                vars(self.model)[_PRESUMED] = presumed
            if shares:
                job.report.bytes = shares.bytes_read - bytes_validated
            return self._complete(job.report, start_time)

    @contextmanager
    def _exclusively(self, *, is_update: bool = False) -> Iterator[None]:
        """Wait for other threads' reloads, but refuse an open update: it may be this thread's."""
        state = self._state
        if state.has_open_update:
            raise RuntimeError("an update of this model is still open")
        with state.lock, staying_awake(self.model):
            state.has_open_update = is_update
            try:
                yield
            finally:
                state.has_open_update = False

    def _complete(self, report: ReloadReport, start_time: float) -> ReloadReport:
        report.version = self.version
        report.seconds = time.perf_counter() - start_time
        return report

    def _make_stager(self, request: _Request, *, shares_peaks: bool) -> TargetStager:
        index = NameIndex(self.model, self._fused, fills_meta=request.device is not None)
        synchronize(self.model)
        options = LoadOptions(
            shard=self._shard,
            partial=request.partial,
            device=request.device,
            fused=self._fused,
            shares_peaks=shares_peaks,
            needs_whole=self._needs_whole,
            presumed=getattr(self.model, _PRESUMED, None),
        )
        return TargetStager(index, options, may_replace=request.replace)

    def _make_naming(self, index: NameIndex) -> SourceNaming:
        """A caller's function gets the source's names as they are."""
        return SourceNaming(index, self._rename, self._ignore, sees_wrappers=self._has_given_rename)

    def _make_receiver(self, stager: TargetStager, ranks: RankGroup, src: int) -> BucketReceiver:
        index = stager.index
        naming = self._make_naming(index)
        gatherer = Gatherer()
        # A stream reads each tensor only once.
        gatherer.start_writing()
        return BucketReceiver(
            StreamWriter(stager, naming, self._make_overlap_test(naming)),
            ranks=ranks,
            src=src,
            uses_own_group=self._uses_own_group,
            gatherer=gatherer,
            # The writer makes the test for overlap itself.
            open_trainer=lambda trainer: open_trainer(
                trainer, index, naming, never_overwritten, gatherer
            ),
        )

    def _open(
        self,
        source: Any,
        request: _Request,
        index: NameIndex,
        naming: SourceNaming,
        gatherer: Gatherer,
    ) -> Source:
        is_overwritten = self._make_overlap_test(naming)
        if isinstance(source, nn.Module):
            given = open_trainer(source, index, naming, is_overwritten, gatherer)
        else:
            given = open_source(source, is_overwritten, gatherer)
        if request.check_config:
            naming.check_config(given)
        return given

    def _open_shares(self, source: Source, request: _Request) -> ShareSource | None:
        """Return files in a form of which only this rank's share is read, unless that is all."""
        if self._shard.count == 1 or not isinstance(source, FileSource):
            return None
        # A split model that is being loaded has no weights to protect, so it reads them just once.
        is_first_load = self._uses_own_group and request.device is not None
        return ShareSource(source, validates_floats=not is_first_load)

    def _check_request(self, request: _Request, ranks: RankGroup) -> None:
        check_awake(self.model)
        check_flag("partial", request.partial)
        check_flag("replace", request.replace)
        check_flag("backup", request.backup)
        check_flag("check_config", request.check_config)
        check_count("src", request.src, minimum=0, maximum=ranks.size - 1)
        # Only a full reload can repair a model whose weights are mixed.
        if request.partial and (earlier_error := get_reload_error(self.model)):
            raise ReloadError(earlier_error)

    def _check_same_request(self, request: _Request, ranks: RankGroup) -> None:
        """The ranks of a caller's group may hold different layers, and so differ in more."""
        if self._uses_own_group:
            options = vars(request) | {"ignore": self._ignore, "fused": self._fused}
            # Each rank has a device of its own.
            del options["device"]
            ranks.check_same(options)
            return
        own = [request.src, request.backup]
        if any(other != own for other in ranks.gather(own)):
            raise ValueError("all ranks must give the same src and backup")

    def _make_overlap_test(self, naming: SourceNaming) -> OverlapTest:
        """Return a test for a source's tensors that the reload itself would overwrite."""
        model_storages = {
            tensor.untyped_storage().data_ptr()
            for tensor in all_tensors(self.model)
            if not tensor.is_meta and not is_dtensor(tensor)
        }

        def is_overwritten(name: str, tensor: Tensor) -> bool:
            if tensor.is_meta or tensor.untyped_storage().data_ptr() not in model_storages:
                return False
            # A tensor that is copied onto itself comes to no harm.
            return not is_same_tensor(naming.likely_target(name), tensor)

        return is_overwritten


def _keep_name(name: str) -> str:
    return name


def _check_strings(name: str, value: Any) -> tuple[str, ...]:
    """Return a list of strings, or a single one, as a tuple."""
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise TypeError(f"{name} must be a list of strings, got {value!r:.60}")
    return tuple(strings)


def _check_shard(shard: tuple[int, int] | None, ranks: RankGroup) -> Shard:
    if shard is None:
        return Shard(ranks.rank, ranks.size)
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise TypeError(f"shard must be (index, count), got {shard!r:.60}")
    index, count = shard
    count = check_count("the count of shards", count)
    index = check_count("the shard's index", index, minimum=0, maximum=count - 1)
    return Shard(index, count)
