"""`WeightUpdate`: takes a stream's buckets, and hands their tensors on one at a time."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.messages import printable_errors
from glowplug._util.modules import is_dtensor
from glowplug.checkpoints.gathering import Gatherer
from glowplug.checkpoints.sources import (
    Source,
    check_pair,
    check_source_tensor,
    is_path_source,
    outline_of_tensor,
)
from glowplug.parallel.collectives import broadcast_tensors
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.rank_sources import all_ranks_have, check_same_outline
from glowplug.weights.report import ReloadReport
from glowplug.weights.stream import StreamWriter

Pair = tuple[str, Tensor]


class WeightUpdate:
    """One reload that arrives in buckets. `WeightManager.updating` makes it.

    Attributes:
        report: What was written. It is None until the update has finished.
    """

    def __init__(self, receiver: "BucketReceiver") -> None:
        self.report: ReloadReport | None = None
        self._receiver = receiver

    def add(self, pairs: Any) -> None:
        """Take one bucket. Each tensor is written or copied before the next is asked for.

        With a `group`, every rank must call this for each bucket of the rank `src`. The ranks of a
        split model all give the same bucket, or all but `src` give None.

        Args:
            pairs: An iterable of `(name, tensor)` pairs, a mapping, or a trainer's model. DTensors
                are gathered, so all their ranks must add the same names in the same order.

        Raises:
            TypeError, ValueError: A tensor does not fit the model. The update has then failed.
            RuntimeError: The update has ended or failed already.
        """
        self._receiver.add(pairs)


class BucketReceiver:
    """Reads buckets on the rank that has them, and gives each tensor to every rank's writer.

    Args:
        writer: This rank's writer.
        ranks: The ranks that update together.
        src: The one that has the buckets.
        uses_own_group: They are those of a split model. The others may then have the buckets too,
            and each reads its own.
        gatherer: Gathers DTensors.
        open_trainer: Turns a trainer's model into a source.

    Attributes:
        has_written: A write may have happened, on this rank or another.
    """

    def __init__(
        self,
        writer: StreamWriter,
        *,
        ranks: RankGroup,
        src: int,
        uses_own_group: bool,
        gatherer: Gatherer,
        open_trainer: Callable[[nn.Module], Source],
    ) -> None:
        self.has_written = False
        self._writer: StreamWriter | None = writer
        self._ranks = ranks
        self._src = src
        self._uses_own_group = uses_own_group
        self._gatherer = gatherer
        self._open_trainer = open_trainer
        self._names: set[str] = set()
        self._failure: BaseException | None = None

    def add(self, bucket: Any) -> None:
        with self._step() as writer:
            self._begin_step("add")
            ranks = self._ranks
            all_read = ranks.size == 1 or (
                self._uses_own_group and all_ranks_have(bucket, ranks, self._src)
            )
            self._gatherer.expect_all_ranks(all_read)
            pairs = self._read(bucket) if all_read or ranks.rank == self._src else iter(())
            next_pair = self._next_own_pair if all_read else self._next_sent_pair
            while pair := next_pair(pairs):
                self._write(writer, *pair)
                # Free a gathered tensor before the next is made.
                del pair

    def finish(self) -> ReloadReport:
        """Write what is still waiting. An error that the caller has caught is raised again."""
        if self._failure is not None:
            raise self._failure
        with self._step() as writer:
            self._begin_step("finish")
            with self._writing(writer):
                writer.finish()
            return writer.report

    def abort(self, error: BaseException) -> None:
        """Pass an error of the caller's on to the other ranks, which wait for this one."""
        if self._failure is None:
            with suppress(type(error)), self._ranks.together():
                raise error

    def close(self) -> None:
        """Free whatever is waiting."""
        self._writer = self._failure = None

    @contextmanager
    def _step(self) -> Iterator[StreamWriter]:
        if self._writer is None:
            raise RuntimeError("this update has ended; start another with updating()")
        if self._failure is not None:
            raise RuntimeError("this update has failed, and takes no more") from self._failure
        try:
            with printable_errors():
                yield self._writer
        except BaseException as error:
            self._failure = error
            raise

    @contextmanager
    def _writing(self, writer: StreamWriter) -> Iterator[None]:
        try:
            with self._ranks.together(), _ordinary_tensors():
                yield
        finally:
            if not self.has_written:
                # Another rank may have written. Those of a split model are asked, if they answer.
                self.has_written = writer.has_written or self._ranks.size > 1
                if self._uses_own_group:
                    self.has_written = any(self._ranks.gather(writer.has_written))

    def _begin_step(self, step: str) -> None:
        with self._ranks.together():
            # This raises if another rank has failed between two buckets, and is in `abort`.
            pass
        if len(set(self._ranks.gather(step))) > 1:
            raise ValueError("all ranks must call add equally often")

    def _next_own_pair(self, pairs: Iterator[Pair]) -> Pair | None:
        """Return the next tensor of a bucket that every rank has, or None at its end."""
        with self._ranks.together():
            pair = next(pairs, None)
        if self._ranks.size > 1:
            outline = {} if pair is None else {pair[0]: outline_of_tensor(pair[1])}
            check_same_outline(self._ranks, outline)
        if pair is None or not is_dtensor(pair[1]):
            return pair
        with self._ranks.together(), _ordinary_tensors():
            return pair[0], self._gatherer.read(*pair)

    def _next_sent_pair(self, pairs: Iterator[Pair]) -> Pair | None:
        """Return the next tensor of the bucket of the rank `src`, or None at its end."""
        name, tensors = None, []
        with self._ranks.together():
            if pair := next(pairs, None):
                name, tensor = pair
                # The gatherer says why it cannot read a DTensor here.
                tensors = [self._gatherer.read(name, tensor) if is_dtensor(tensor) else tensor]
                if tensor.is_meta:
                    raise ValueError(f"{name} is on the meta device, so it has no values to send")
        name = self._ranks.gather(name)[self._src]
        if name is None:
            return None
        with _ordinary_tensors():
            (received,) = broadcast_tensors(self._ranks, tensors, self._src)
        for tensor in tensors:
            _wait_until_read(tensor)
        return name, received

    def _write(self, writer: StreamWriter, name: str, tensor: Tensor) -> None:
        with self._writing(writer):
            has_place = writer.add(name, tensor.detach())
            _wait_until_read(tensor)
        if not any(self._ranks.gather(has_place)):
            raise writer.unknown_name_error(name)

    def _read(self, bucket: Any) -> Iterator[Pair]:
        for pair in self._pairs_of(bucket):
            name, tensor = check_pair(pair)
            del pair
            if name in self._names:
                raise ValueError(f"the source gives {name} twice")
            self._names.add(name)
            yield name, check_source_tensor(name, tensor)
            # Free this tensor before the next is made.
            del tensor

    def _pairs_of(self, bucket: Any) -> Iterable[Any]:
        if isinstance(bucket, nn.Module):
            with _ordinary_tensors():
                source = self._open_trainer(bucket)
            return (_read_one(source, name) for name in source.names)
        if type(bucket) in (dict, OrderedDict):
            with _ordinary_tensors():
                self._gatherer.find_ties(bucket)
        if hasattr(bucket, "keys") and hasattr(bucket, "__getitem__"):
            return ((name, bucket[name]) for name in bucket.keys())  # noqa: SIM118
        if is_path_source(bucket) or not isinstance(bucket, Iterable):
            raise TypeError(
                "a bucket must be (name, tensor) pairs, a mapping or a model, got "
                f"{type(bucket).__name__}; files go to reload()"
            )
        return bucket


def _wait_until_read(tensor: Tensor) -> None:
    """The sender may refill its buffer from another stream, or another process."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _read_one(source: Source, name: str) -> Pair:
    with _ordinary_tensors():
        return name, source.read([name])[name]


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Leave inference mode and autograd, for our own work only.

    The sender's iterator runs in the caller's modes: its buffer may be an inference tensor.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield
