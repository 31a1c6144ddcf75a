"""The contract for compiled code: a `BuildJob` makes files, and a `Store` keeps them.

The scheduler, the sharing among ranks, bundles and pruning know only these two classes. Triton's
binaries are one implementation (`jit/jobs.py`). A back end with its own compiler adds another.

Files have *names* within a cache, such as `v1/<key>/gemm.cubin`. The first part of a name tells
which store has the file. A *record* is a JSON file that lists one job's files and their checksums.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from glowplug._util.resources import default_jobs
from glowplug._util.threads import in_parallel

# What names a job's files: a SHA-256 of all that decides their content.
KEY_PATTERN = "[0-9a-f]{64}"


class Store(ABC):
    """One kind of built files in a cache folder. Most stores can subclass `EntryStore`.

    Attributes:
        backend: what `glowplug cache info` calls these files.
        prefix: the first part of all of the store's names.
        record_pattern: a regular expression for the names of its records.
        file_pattern: a regular expression for the files that a record may list. It keeps a bundle
            from writing anywhere else.
        holds_measurements: its records took time on a GPU, so pruning keeps them while they apply.
    """

    backend: ClassVar[str]
    prefix: ClassVar[str]
    record_pattern: ClassVar[str]
    file_pattern: ClassVar[str]
    holds_measurements: ClassVar[bool] = False

    def __init__(self, cache_folder: Path) -> None:
        self.cache_folder = cache_folder

    @abstractmethod
    def toolchain(self, arch: int) -> Mapping[str, str]:
        """Return the versions of the tools that would build for `arch` here, by tool."""

    @abstractmethod
    def record_names(self) -> Iterator[str]:
        """Yield the name of every record that is there, or that is missing from a damaged entry."""

    @abstractmethod
    def name_of_file(self, record: str, listed_as: str) -> str:
        """Return the name within the cache of a file that `record` lists."""

    @abstractmethod
    def place_of(self, record: str) -> Path:
        """Return the file or folder that belongs to `record` alone. Pruning deletes it."""

    @abstractmethod
    def add(self, record: str, content: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Write a record and its files, given by name, so that no reader sees a part of them."""

    def path(self, name: str) -> Path:
        """Return where the file with this name is."""
        return self.cache_folder / name

    def is_complete(self, content: Mapping[str, Any]) -> bool:
        """Whether a record has the fields that this store adds to the usual ones."""
        return True

    def check(self, record: str, content: Mapping[str, Any]) -> None:
        """Raise `ValueError` with the cause, if a record with a good checksum is not sound."""
        return None

    def would_add_to(self, record: str, content: Mapping[str, Any]) -> bool:
        """Whether a bundle's `content` has something that the sound `record` here lacks."""
        return False

    def versions(self, arch: int) -> Mapping[str, str]:
        """Return the part of `toolchain` that its kernels' speed depends on. The default is all.

        Choices that tuning has measured are used only while this stays the same.
        """
        return self.toolchain(arch)

    def opened(self, for_sharing: bool) -> AbstractContextManager[Self]:
        """Return a context in which jobs can build. It yields the store that they build into.

        With `for_sharing`, ranks exchange files through that store, so it must be writable.
        """
        return nullcontext(self)

    def leftovers(self) -> Iterator[Path]:
        """Yield the drafts and locks that a killed process may have left behind."""
        return iter(())

    def unlisted_binaries(self, listed: Set[Path]) -> set[Path]:
        """Return the binaries that no record lists, and that a bundle therefore leaves out."""
        return set()

    def shared_files_to_prune(
        self, kept: Set[Path], dropped: Mapping[Path, str], is_unused: Callable[[Path], bool]
    ) -> Iterator[tuple[Path, str]]:
        """Yield each file outside any record's own place that pruning may delete, with the reason.

        Args:
            kept: the files of the records that stay.
            dropped: the files of the records that go, with the reason.
            is_unused: tells whether a file is old enough to delete.
        """
        return iter(())


@dataclass(frozen=True)
class BuildResult:
    """What one job made or found.

    Attributes:
        binaries: the name of each binary, under any key that identifies it. Jobs may share some.
        compiled: the keys of those that had to be compiled.
        scratch_bytes: the temporary memory that the binaries need, if only building reveals it.
        deferred: why the job could not be done ahead, so that it is left to the GPU.
    """

    binaries: Mapping[Hashable, str] = field(default_factory=dict)
    compiled: Set[Hashable] = frozenset()
    seconds: float = 0.0
    scratch_bytes: int = 0
    deferred: str | None = None


@dataclass(frozen=True)
class BuildContext:
    """What the scheduler gives to jobs.

    Attributes:
        store: where the files go.
        workers: how many jobs may run at once; None for as many as the machine has room for.
        cancelled: once this is set, no further job begins.
        counted: the keys of the binaries that earlier jobs of this warmup have reported.
    """

    store: Any
    workers: int | None
    cancelled: threading.Event
    counted: Set[Hashable] = frozenset()


class BuildJob(ABC):
    """A keyed piece of compiling that needs no GPU. Jobs are hashable, and equal ones run once.

    Attributes:
        store_type: the store that keeps the job's files.
        plural: what a dry run calls several such jobs.
    """

    store_type: ClassVar[type[Store]]
    plural: ClassVar[str] = "build jobs"

    @property
    @abstractmethod
    def name(self) -> str:
        """What the job's record is described as."""

    @property
    @abstractmethod
    def arch(self) -> int:
        """The architecture that it builds for, such as 120."""

    @property
    def cost(self) -> int:
        """A guess at the compile time, in milliseconds or so. Slow jobs are started first."""
        return 2**16

    @abstractmethod
    def record_name(self) -> str:
        """Return the name of the job's record. It must change with all that changes the files."""

    def is_in_memory(self) -> bool:
        """Whether this process holds the result, and could write it without compiling."""
        return False

    @abstractmethod
    def build(self, store: Any, wait: bool) -> BuildResult:
        """Find the job's files in `store`, or compile them and put them there.

        Unless `wait` is set, this may raise `Busy` if another process is doing the same job. It
        is then called again, with `wait`, after the other jobs.
        """

    def load(self, store: Any) -> None:
        """Make the job's files ready to use in this process. Its unit calls this, in its thread.

        An override loads the files after calling this. They have usually been built by then, but
        not under `freeze` or in another library's scheduler, so this builds what is missing.
        """
        self.build(store, wait=True)

    @classmethod
    def build_all(
        cls, jobs: Sequence[Self], context: BuildContext
    ) -> Iterator[tuple[Self, BuildResult | Exception]]:
        """Start `jobs` in order, and yield each with its result or its error as it ends.

        They run in threads. A compiler that holds the GIL overrides this to use processes.
        """

        def build(job: Self, wait: bool) -> BuildResult:
            return job.build(context.store, wait)

        workers = context.workers or default_jobs()
        with closing(in_parallel(build, jobs, workers, context.cancelled)) as results:
            yield from results
