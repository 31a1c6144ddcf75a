"""Ranks that act and fail together. They exchange JSON and bytes, never pickles."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize, ref

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug._util.forks import allowing_forks
from glowplug._util.launch_mode import end_chain_at_collective
from glowplug.errors import LateCompileError, RankError
from glowplug.parallel.health import BEAT_SECONDS, HealthMonitor
from glowplug.parallel.status_board import own_connection

# One rank's error of these types has the same type on the others. Any other is a `RankError`.
_SHARED_ERROR_TYPES: dict[str, type[Exception]] = {
    "TypeError": TypeError,
    "ValueError": ValueError,
    "LateCompileError": LateCompileError,
}
# How many background groups each process group has had. All ranks make them in the same order, so
# the count gives each one its own keys in the group's store.
_background_group_counts: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()
_monitors: "WeakKeyDictionary[Any, HealthMonitor]" = WeakKeyDictionary()
# What `Work.wait` says when its own time limit has passed.
_STILL_RUNNING = "Operation timed out!"


class Pending(NamedTuple):
    """A collective that has begun. One on the host can be waited for a little at a time."""

    work: Any
    is_on_host: bool


class RankGroup:
    """The ranks of a process group. Without one, it is this process alone.

    Every rank must make the same calls of `gather`, `gather_bytes` and `together`, in one order.

    Args:
        group: A `torch.distributed` process group, or None.
        devices: Where this rank's work is. That tells its GPU, if the group needs one.
    """

    def __init__(self, group: Any, devices: Iterable[torch.device] = ()) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a process group that this rank is in, got {group!r:.60}"
            )
        self.group: Any = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self._devices = devices

    @cached_property
    def device(self) -> torch.device:
        """Where the tensors that ranks exchange must be.

        It is chosen once, since NCCL would wait for a new communicator if one rank changed GPU.
        """
        # `get_backend` says "undefined" if none was named. This gives, say, "cpu:gloo,cuda:nccl".
        pairs = dist.get_backend_config(self.group).split(",")
        backends = dict(pair.split(":") for pair in pairs)
        if backends.get("cuda") == "nccl":
            return self._own_gpu()
        if "cpu" in backends:
            return torch.device("cpu")
        if "cuda" in backends:
            return self._own_gpu()
        return torch.device(next(iter(backends)))

    def _own_gpu(self) -> torch.device:
        """Return the GPU that the group is bound to, else the one in use, else the current one."""
        if self.group.bound_device_id is not None:
            return self.group.bound_device_id
        current = torch.device("cuda", torch.cuda.current_device())
        gpus = [device for device in self._devices if device.type == "cuda"]
        if not gpus or current in gpus:
            return current
        return gpus[0]

    @cached_property
    def health(self) -> HealthMonitor:
        """Watches the other ranks. All users of a process group share it."""
        if self.group not in _monitors:
            _monitors[self.group] = self._new_monitor("glowplug/health", _aborter(self.group))
        return _monitors[self.group]

    def _new_monitor(self, name: str, abort: Callable[[], None]) -> HealthMonitor:
        monitor = HealthMonitor(
            self.group.get_group_store(),
            name,
            rank=self.rank,
            size=self.size,
            timeout_seconds=partial(_timeout_seconds_of, ref(self.group)),
            abort=abort,
        )
        # At the exit, or earlier: its thread would keep the store of a destroyed group in use.
        finalize(self.group, _stop_monitor, ref(monitor))
        return monitor

    def start(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Pending:
        """Begin a collective of `torch.distributed` on the group. Give the result to `wait`."""
        self.health.begin_exchange()
        try:
            work = collective(*args, **kwargs, group=self.group, async_op=True)
        except Exception as error:
            # Any other, such as a lack of memory, is this rank's own.
            if isinstance(error, dist.DistError):
                self.health.raise_cause(error)
            self.health.cancel_exchange()
            raise
        return Pending(work, is_on_host=any(getattr(each, "is_cpu", False) for each in args))

    def wait(self, pending: Pending | None) -> None:
        """Wait for what `start` began, if anything. With NCCL, only the current stream waits.

        Raises:
            RankError: Another rank has failed or died. The group cannot be used again.
        """
        end_chain_at_collective()
        if pending is None:
            return
        try:
            if not pending.is_on_host:
                pending.work.wait()
            elif not _ends_soon(pending.work):
                with self.health.in_call():
                    while not _ends_soon(pending.work):
                        self.health.check()
        except RankError:
            raise
        except RuntimeError as error:
            self.health.raise_cause(error)
            raise

    def check_same(self, settings: Mapping[str, Any]) -> None:
        """Raise `ValueError` on all ranks unless all give equal settings. They travel as JSON."""
        first, *others = self.gather(dict(settings))
        for rank, other in enumerate(others, start=1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"all ranks must have the same {name}: rank 0 has "
                        f"{first.get(name)!r:.200}, and rank {rank} has {other.get(name)!r:.200}"
                    )

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in the order of the ranks. Values travel as JSON."""
        if self.size == 1:
            return [value]
        # None is sent as no bytes. If all ranks give it, that saves one of two collectives.
        texts = self.gather_bytes(b"" if value is None else json.dumps(value).encode())
        return [json.loads(text) if text else None for text in texts]

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Return every rank's bytes, which may differ in length."""
        own_size = torch.tensor([len(data)], device="cpu")
        sizes = [int(size) for size in self._all_gather(own_size)]
        if max(sizes) == 0:
            return [b""] * self.size
        # `all_gather` needs tensors of one size.
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        gathered = self._all_gather(padded)
        return [each[:size].numpy().tobytes() for each, size in zip(gathered, sizes, strict=True)]

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensor = tensor.to(self.device)
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        self.wait(self.start(dist.all_gather, gathered, tensor))
        gathered = [each.cpu() for each in gathered]
        # If the collective was aborted on the device, they hold garbage.
        self.health.check()
        return gathered

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block, which must not communicate, raises on any.

        The group can still be used afterwards.
        """
        if self.size == 1:
            yield
            return
        with self.health.in_call():
            try:
                yield
            except BaseException as error:
                self.gather(_describe_error(error))
                raise
            failures = self.gather(None)
        for rank, failure in enumerate(failures):
            if failure is not None:
                type_name, message = failure
                if type_name in _SHARED_ERROR_TYPES:
                    raise _SHARED_ERROR_TYPES[type_name](f"rank {rank}: {message}")
                raise RankError(f"rank {rank}: {message}", [rank])

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Like `together`, for a block that communicates. It costs no collective.

        If only some ranks raise, the others get `RankError` at their next exchange, and the group
        cannot be used again.
        """
        if self.size == 1:
            yield
            return
        with self.health.in_call():
            try:
                yield
            except BaseException as error:
                self.health.report(error)
                raise
        # Collectives that were aborted on the device have left garbage.
        self.health.check()


def _ends_soon(work: Any) -> bool:
    """Wait a moment for a collective on the host, and return whether it has ended."""
    try:
        work.wait(timedelta(seconds=BEAT_SECONDS))
    except RuntimeError as error:
        # torch raises the same type if the collective itself has failed.
        if _STILL_RUNNING not in str(error):
            raise
        return False
    return True


def _aborter(group: Any) -> Callable[[], None]:
    """Return a function that ends the group's NCCL kernels, which would else wait for good."""
    group_ref, uses_nccl = ref(group), "nccl" in dist.get_backend_config(group)

    def abort() -> None:
        group = group_ref()
        if group is not None and uses_nccl:
            group.abort()

    return abort


def _stop_monitor(monitor_ref: "ref[HealthMonitor]") -> None:
    monitor = monitor_ref()
    if monitor is not None:
        monitor.stop()


def _describe_error(error: BaseException) -> tuple[str, str]:
    """Return the name of the type that other ranks are to raise, and the message."""
    for type_name, error_type in _SHARED_ERROR_TYPES.items():
        if isinstance(error, error_type):
            return type_name, str(error)
    return "RankError", repr(error)


class BackgroundRankGroup(RankGroup):
    """The same ranks on a gloo group of their own, so that another thread may use `group`."""

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        if group is not None:
            self._number = _background_group_counts.get(group, 0) + 1
            _background_group_counts[group] = self._number

    @cached_property
    def health(self) -> HealthMonitor:
        return self._new_monitor(f"glowplug/{self._number}/health", abort=lambda: None)

    @cached_property
    def _gloo(self) -> Any:
        """The gloo group. Making it waits for all ranks, so the background thread does that."""
        connection = own_connection(self.group.get_group_store())
        store = dist.PrefixStore(f"glowplug/{self._number}", connection)
        return dist.ProcessGroupGloo(store, self.rank, self.size, _timeout_of(self.group))

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        with allowing_forks():
            self.health.begin_exchange()
            try:
                work = self._gloo.allgather([gathered], [tensor])
            except RuntimeError as error:
                self.health.raise_cause(error)
                raise
            self.wait(Pending(work, is_on_host=True))
        return gathered


def _timeout_of(group: Any) -> timedelta:
    """Return the timeout that `group` was made with. torch has no public way to read it."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            return options._timeout
    return dist.default_pg_timeout


def _timeout_seconds_of(group_ref: "ref[Any]") -> float:
    group = group_ref()
    return (dist.default_pg_timeout if group is None else _timeout_of(group)).total_seconds()


def devices_of(module: torch.nn.Module) -> Iterator[torch.device]:
    """Yield the device of each parameter and buffer."""
    for tensor in chain(module.parameters(), module.buffers()):
        yield tensor.device
