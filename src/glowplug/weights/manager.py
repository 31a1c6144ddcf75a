"""`WeightManager`: reloading a model's weights under captured CUDA graphs."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_count, check_device, check_flag
from glowplug._util.files import check_table
from glowplug.checkpoints.sources import Source, open_source
from glowplug.errors import ReloadError
from glowplug.layers.base import Layer
from glowplug.parallel.ranks import RankGroup, devices_of
from glowplug.weights.job import Job
from glowplug.weights.names import FUSED, Directory
from glowplug.weights.ranks import Broadcast
from glowplug.weights.report import ReloadReport
from glowplug.weights.shards import Shard
from glowplug.weights.updates import Terms


@dataclass
class _History:
    version: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


# The managers of a model, and of its parts, count each other's reloads.
_histories: "WeakKeyDictionary[nn.Module, _History]" = WeakKeyDictionary()


@dataclass(frozen=True)
class _Refusal:
    """The forward hook of a model whose weights are mixed."""

    message: str

    def __call__(self, *_: Any) -> None:
        raise ReloadError(self.message)


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise TypeError(f"{name} must be a list of strings, got {value!r:.60}")
    return tuple(strings)


class WeightManager:
    """Writes new weights into the storage that a model already has.

    fused: more names of fused `Linear` layers, each with the checkpoint's names for its parts.
    rename: turns a source's name into the model's, or into None to skip it. By default that is the
        model's own `glowplug_rename`, if it has one.
    ignore: wildcards for names of the source to skip.
    group: a process group whose ranks reload together.
    shard: this rank's index and the number of ranks that a tensor is split among. By default
        those of `group`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        fused: Mapping[str, Sequence[str]] | None = None,
        rename: Callable[[str], str | None] | None = None,
        ignore: Sequence[str] | str = (),
        group: Any = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch module, got {type(model).__name__}")
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function, got {type(rename).__name__}")
        self.model = model = getattr(model, "_orig_mod", model)
        more = check_table("fused", fused or {}).items()
        self._fused = {**FUSED, **{name: _strings(f"fused[{name!r}]", p) for name, p in more}}
        self._rename = rename or getattr(model, "glowplug_rename", str)
        self._ignore = _strings("ignore", ignore)
        self._group, team = group, RankGroup(group)
        if shard is not None and (not isinstance(shard, Sequence) or len(shard) != 2):
            raise TypeError(f"shard must be (index, count), got {shard!r:.60}")
        index, count = shard or (team.rank, team.size)
        count = check_count("the count of shards", count)
        self._shard = Shard(check_count("the shard's index", index, 0, count - 1), count)
        self._history = _histories.setdefault(model, _History())

    @property
    def version(self) -> int:
        """Rises by one with each reload. What was cached under another version is stale."""
        return self._history.version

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

        source: a mapping of checkpoint names to tensors, a safetensors file or a folder of them.
        partial: allow a subset of the model's weights.
        replace: give new storage to a layer whose old one cannot hold the weights.
        backup: keep the old values in host memory, to restore them if the source fails midway.
        src: the rank within `group` that has the source. The others' is not looked at.

        Raises `ValueError` or `TypeError` with the model unchanged, or `ReloadError`.
        """
        return self._run(source, Terms(self._shard, partial, None), replace, backup, src)

    def load(self, source: Any, device: torch.device | str | int, *, src: int = 0) -> ReloadReport:
        """Fill a model that was built on the meta device, and give it storage on `device`.

        A layer takes the format of quantized tensors, and quantizes others to its own.
        """
        place = torch.empty(0, device=check_device(device)).device
        return self._run(source, Terms(self._shard, False, place), False, False, src)

    def _run(
        self, source: Any, terms: Terms, replace: bool, backup: bool, src: int
    ) -> ReloadReport:
        start, opened = time.perf_counter(), None
        devices = devices_of(self.model) if terms.device is None else [terms.device]
        team = RankGroup(self._group, devices)
        with self._history.lock, torch.inference_mode(False), torch.no_grad():
            with team.together():
                for name, flag in (
                    ("partial", terms.partial),
                    ("replace", replace),
                    ("backup", backup),
                ):
                    check_flag(name, flag)
                check_count("src", src, 0, team.size - 1)
                fault = self._fault()
                if fault and terms.partial:
                    raise ReloadError(fault)
                directory = Directory(self.model, self._fused, terms.device is not None)
                self._synchronize()
                if team.rank == src:
                    opened = open_source(source, self._overlap_test(directory))
            if len({tuple(each) for each in team.gather([src, backup])}) > 1:
                raise ValueError("all ranks must give the same src and backup")
            shared: Source | None = Broadcast(team, src, opened) if team.size > 1 else opened
            assert shared is not None
            job = Job(directory, shared, team, terms, replace)
            job.match(self._rename, self._ignore)
            job.validate()
            self._write(job, team, backup)
            self._set_fault(None)
            inside = set(self.model.modules())
            for model, history in list(_histories.items()):
                history.version += model is self.model or not inside.isdisjoint(model.modules())
            job.report.version, job.report.seconds = self.version, time.perf_counter() - start
        return job.report

    def _write(self, job: Job, team: RankGroup, backup: bool) -> None:
        # A later reload may leave these out, so they must not stay mixed.
        named = self.model.named_buffers()
        scales = [
            (t, t.clone()) for n, t in named if n.endswith(("input_scale", "k_scale", "v_scale"))
        ]
        try:
            self._synchronize()
            job.write(backup)
            with team.together():
                self._synchronize()
        except BaseException as error:
            if not job.started:
                raise
            earlier, cause = self._fault(), f"{type(error).__name__}: {error}"
            message = (
                f"a reload failed midway ({cause}), so the model holds a mix of old and new "
                "weights and refuses to run until a full reload succeeds. Captured CUDA graphs "
                "cannot refuse: they would replay the mixed weights"
            )
            try:
                job.restore()
                with torch.inference_mode():
                    for scale, old in (pair for pair in scales if not pair[1].is_meta):
                        scale.copy_(old)
                self._synchronize()
            except BaseException:
                backup = False
            self._set_fault(earlier if backup else message)
            if not isinstance(error, Exception):
                raise
            if backup and not earlier:
                message = f"a reload failed midway ({cause}); the old weights were restored"
            raise ReloadError(message) from error

    def _tensors(self) -> list[Tensor]:
        held = (
            each
            for module in self.model.modules()
            for each in (module._parameters, module._buffers)
        )
        return [tensor for each in held for tensor in each.values() if tensor is not None]

    def _synchronize(self) -> None:
        """Wait for all streams, since any may have work queued that reads the weights."""
        if not torch.cuda.is_initialized():
            return
        for device in {tensor.device for tensor in self._tensors() if tensor.is_cuda}:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("weights cannot be reloaded while a CUDA graph is captured")
            torch.cuda.synchronize(device)

    def _overlap_test(self, directory: Directory) -> Callable[[str, Tensor], bool]:
        """Return a test for a source's tensors that the reload itself would overwrite."""
        plain = (t for t in self._tensors() if not t.is_meta and not hasattr(t, "full_tensor"))
        storages = {tensor.untyped_storage().data_ptr() for tensor in plain}

        def is_overwritten(name: str, tensor: Tensor) -> bool:
            if tensor.is_meta or tensor.untyped_storage().data_ptr() not in storages:
                return False
            own = directory.targets.get(self._rename(name) or "")
            return not (
                isinstance(own, Tensor) and own.device == tensor.device and own.is_set_to(tensor)
            )

        return is_overwritten

    def _fault(self) -> str | None:
        hooks = self.model._forward_pre_hooks.values()
        faults = [hook.message for hook in hooks if isinstance(hook, _Refusal)]
        faults += [
            m.reload_error for m in self.model.modules() if isinstance(m, Layer) and m.reload_error
        ]
        return faults[0] if faults else None

    def _set_fault(self, message: str | None) -> None:
        for module in self.model.modules():
            hooks = module._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Refusal)]:
                del hooks[key]
            if isinstance(module, Layer) and module.reload_error != message:
                module.reload_error = message
        if message is not None:
            self.model.register_forward_pre_hook(_Refusal(message))
