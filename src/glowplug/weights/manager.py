"""`WeightManager`: reloading a model's weights under captured CUDA graphs."""

import functools
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_count, check_device, check_flag
from glowplug._util.files import check_table
from glowplug._util.garbage import postponing_full_collections
from glowplug._util.messages import with_printable_errors
from glowplug._util.modules import is_dtensor, own_tensors
from glowplug.checkpoints.sources import OverlapTest, Source, open_source
from glowplug.errors import ReloadError
from glowplug.layers.storage import LoadOptions
from glowplug.parallel.ranks import RankGroup, devices_of
from glowplug.parallel.shards import Shard
from glowplug.weights.broadcast import BroadcastSource
from glowplug.weights.failure import check_awake, get_reload_error, set_reload_error, staying_awake
from glowplug.weights.job import ReloadJob, Rename
from glowplug.weights.names import DEFAULT_FUSED_NAMES, NameIndex
from glowplug.weights.observing import notify_observer
from glowplug.weights.report import ReloadReport, summary_of
from glowplug.weights.versions import count_reload, weights_version

logger = logging.getLogger(__name__)


# All managers of one model share its lock.
_locks: "WeakKeyDictionary[nn.Module, threading.Lock]" = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class _Request:
    """The arguments of `reload` or `load`, other than the source. They are not checked yet."""

    src: int
    partial: bool = False
    replace: bool = False
    backup: bool = False
    device: torch.device | None = None


class WeightManager:
    """Writes new weights into the storage that a model already has.

    Addresses stay the same and nothing compiles, so captured CUDA graphs stay valid. The source
    may be a quantized checkpoint, a state dict, or a trainer's dense weights, which are quantized
    to each layer's format on the way.

    Args:
        model: Any torch module. It may mix Glowplug's layers with ordinary parameters and buffers.
            A layer that PEFT has wrapped keeps its old name, and a source may leave adapters out.
        fused: More names of fused `Linear` layers, each with the checkpoint's names for its parts.
            `qkv_proj` and `gate_up_proj` are known already.
        rename: Turns a source's name into the model's, or into None to skip it. By default that is
            the model's own `glowplug_rename`, if it has one.
        ignore: Wildcards for names of the source to skip.
        group: A `torch.distributed` process group whose ranks reload together.
        shard: This rank's index, and the number of ranks that a tensor is split among. By default
            those of `group`.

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
        self._group = group
        self._shard = _check_shard(shard, RankGroup(group))
        self._lock = _locks.setdefault(self.model, threading.Lock())
        # The count starts here.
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
    ) -> ReloadReport:
        """Validate all of `source`, and then write it a layer at a time.

        It waits for all work that is queued on the model's devices. No other thread may call the
        model meanwhile. With a `group`, every rank must call this, and all raise if one does.

        Args:
            source: A mapping of checkpoint names to tensors, an iterable of such pairs, a
                safetensors file or index, a folder of them, or a list of safetensors files.
            partial: Allow a subset of the model's weights.
            replace: Give new storage to a layer whose old one cannot hold the weights. The report
                then says that CUDA graphs must be captured again.
            backup: Keep the old values in host memory, to restore them if the source fails midway.
            src: The rank within `group` that has the source. The others' is not looked at.

        Returns:
            What was written, and whether captured CUDA graphs are still valid.

        Raises:
            TypeError, ValueError: The source does not fit the model, which is unchanged.
            ReloadError: The reload failed after the first write. Unless a backup was restored,
                the model raises this too until a full reload succeeds.
        """
        request = _Request(src=src, partial=partial, replace=replace, backup=backup)
        report = self._run(source, request)
        logger.info("Reloaded the weights of %s, %s", type(self.model).__name__, summary_of(report))
        return report

    def load(self, source: Any, device: torch.device | str | int, *, src: int = 0) -> ReloadReport:
        """Fill a model that was built on the meta device, and give it storage on `device`.

        A layer takes the format of quantized tensors, and quantizes others to its own.

        Args:
            source: As for `reload`. It must have all of the model's weights.
            device: Where whatever is on the meta device gets its storage.
            src: The rank within `group` that has the source.

        Returns:
            What was written.

        Raises:
            TypeError, ValueError: The source does not fit the model, which is unchanged.
            ReloadError: Loading failed after the first write.
        """
        # A tensor's device has the index that "cuda" lacks.
        device = torch.empty(0, device=check_device(device)).device
        report = self._run(source, _Request(src=src, device=device))
        logger.info("Loaded the weights of %s, %s", type(self.model).__name__, summary_of(report))
        return report

    @with_printable_errors
    @postponing_full_collections()
    def _run(self, source: Any, request: _Request) -> ReloadReport:
        start_time = time.perf_counter()
        devices = devices_of(self.model) if request.device is None else [request.device]
        ranks = RankGroup(self._group, devices)
        options = LoadOptions(
            shard=self._shard, partial=request.partial, device=request.device, fused=self._fused
        )
        # New storage must be ordinary tensors, even if the caller is in inference mode.
        with self._lock, staying_awake(self.model), torch.inference_mode(False), torch.no_grad():
            with ranks.together():
                check_awake(self.model)
                self._check_request(request, ranks)
                index = NameIndex(self.model, self._fused, fills_meta=request.device is not None)
                self._synchronize()
                own_source = None
                if ranks.rank == request.src:
                    own_source = open_source(source, self._make_overlap_test(index))
                    # A transformers model may store some weights split, joined or transposed.
                    if hasattr(self._rename, "convert_source"):
                        own_source = self._rename.convert_source(own_source)
            job = ReloadJob(
                index=index,
                source=_share_source(own_source, request, ranks),
                ranks=ranks,
                options=options,
                may_replace=request.replace,
            )
            job.match(self._make_rename(index), self._ignore)
            job.validate()
            self._write(job, index, ranks, backup=request.backup)
            set_reload_error(self.model, None)
            count_reload(self.model)
            job.report.version = self.version
            job.report.seconds = time.perf_counter() - start_time
        return job.report

    def _make_rename(self, index: NameIndex) -> Rename:
        """A caller's function gets the source's names as they are."""
        if self._has_given_rename:
            return self._rename
        return functools.partial(index.rename_unwrapped, self._rename)

    def _check_request(self, request: _Request, ranks: RankGroup) -> None:
        check_flag("partial", request.partial)
        check_flag("replace", request.replace)
        check_flag("backup", request.backup)
        check_count("src", request.src, minimum=0, maximum=ranks.size - 1)
        # Only a full reload can repair a model whose weights are mixed.
        if request.partial and (earlier_error := get_reload_error(self.model)):
            raise ReloadError(earlier_error)

    def _write(self, job: ReloadJob, index: NameIndex, ranks: RankGroup, *, backup: bool) -> None:
        """Write the validated job. If that fails midway, restore the model or disable it."""
        # The reload that repairs a failure may leave these out, so they must never stay mixed.
        optional_buffers = [(t, t.clone()) for t in index.optional_buffers if not t.is_meta]
        try:
            self._synchronize()
            job.write(backup=backup, after_each=lambda: notify_observer(self.model))
            with ranks.together():
                self._synchronize()
        except BaseException as error:
            if not job.has_written:
                raise
            message = self._recover(job, optional_buffers, error, backup=backup)
            if not isinstance(error, Exception):
                # KeyboardInterrupt and the like stay what they are.
                raise
            raise ReloadError(message) from error

    def _recover(
        self,
        job: ReloadJob,
        optional_buffers: Sequence[tuple[Tensor, Tensor]],
        error: BaseException,
        *,
        backup: bool,
    ) -> str:
        """Put back what was saved, disable the model unless that is all, and return a message."""
        earlier_error = get_reload_error(self.model)
        is_restored = backup
        try:
            job.restore()
            with torch.inference_mode():
                for buffer, old_values in optional_buffers:
                    buffer.copy_(old_values)
            self._synchronize()
        except BaseException:
            is_restored = False

        failure = f"a reload failed midway ({type(error).__name__}: {error})"
        mixed_weights = (
            f"{failure}, so the model holds a mix of old and new weights and refuses to run until "
            "a full reload succeeds. Captured CUDA graphs cannot refuse: they would replay the "
            "mixed weights"
        )
        set_reload_error(self.model, earlier_error if is_restored else mixed_weights)
        if is_restored and earlier_error is None:
            return f"{failure}; the old weights were restored"
        return mixed_weights

    def _all_tensors(self) -> Iterator[Tensor]:
        for module in self.model.modules():
            for _, tensor in own_tensors(module):
                yield tensor

    def _synchronize(self) -> None:
        """Wait for all streams, since any may have work queued that reads the weights."""
        if not torch.cuda.is_initialized():
            return
        for device in {tensor.device for tensor in self._all_tensors() if tensor.is_cuda}:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("weights cannot be reloaded while a CUDA graph is captured")
            torch.cuda.synchronize(device)

    def _make_overlap_test(self, index: NameIndex) -> OverlapTest:
        """Return a test for a source's tensors that the reload itself would overwrite."""
        model_storages = {
            tensor.untyped_storage().data_ptr()
            for tensor in self._all_tensors()
            if not tensor.is_meta and not is_dtensor(tensor)
        }

        def is_overwritten(name: str, tensor: Tensor) -> bool:
            if tensor.is_meta or tensor.untyped_storage().data_ptr() not in model_storages:
                return False
            # A tensor that is copied onto itself comes to no harm.
            target = index.targets.get(self._rename(name) or "")
            is_own_target = (
                isinstance(target, Tensor)
                and target.device == tensor.device
                and target.is_set_to(tensor)
            )
            return not is_own_target

        return is_overwritten


def _share_source(own_source: Source | None, request: _Request, ranks: RankGroup) -> Source:
    """Return the source of rank `request.src`, in a form that every rank can read."""
    if ranks.size == 1:
        assert own_source is not None
        return own_source
    own_arguments = [request.src, request.backup]
    if any(arguments != own_arguments for arguments in ranks.gather(own_arguments)):
        raise ValueError("all ranks must give the same src and backup")
    return BroadcastSource(ranks, request.src, own_source)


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
