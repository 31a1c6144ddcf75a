"""What all b12x plans share: buckets of call sizes, and the unit that warms and checks them."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from glowplug.backends.b12x.pool import BucketJob, Gpu
from glowplug.backends.base import Plan
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.errors import LateCompileError, TrialError
from glowplug.jit.binary import POINTER_ALIGNMENT, Binary
from glowplug.jit.guard import report_miss
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits

if TYPE_CHECKING:
    from glowplug.backends.b12x.trials import Trial

S = TypeVar("S", bound=Spec)

# The `kernel` of a `Choice` that runs on b12x.
B12X = "b12x"


class Bucket(NamedTuple):
    """The largest call that one of b12x's plans takes. `seqs` and `pages` are attention's."""

    tokens: int
    seqs: int = 0
    pages: int = 0

    def __str__(self) -> str:
        return ", ".join(f"{name}<={size}" for name, size in self._asdict().items() if size)


def ladder(first: int, factor: int, size: int) -> list[int]:
    """Return `first` and its multiples by powers of `factor`, until one reaches `size`."""
    rungs = [first]
    while rungs[-1] < size:
        rungs.append(rungs[-1] * factor)
    return rungs


def compact(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy, that is contiguous, aligned and outside autograd."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_contiguous() and tensor.data_ptr() % POINTER_ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class B12xPlan(Plan, Generic[S]):
    """b12x compiles for call sizes, so a plan rounds each call up to one of a few buckets.

    Under `offline`, a plan tracks its buckets as it would on a GPU, but never calls b12x.
    """

    spec: S
    runtime: Runtime

    # b12x sums some products with 16-bit atomics.
    tolerance = 3e-2

    def __init__(self, spec: S, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.offline = runtime.device.type == "meta"
        self._prepared: dict[Bucket, Any] = {}
        # The buckets that a warmup has passed, from small to large.
        self._warm: list[Bucket] = []

    @abstractmethod
    def buckets(self, limits: Limits) -> list[Bucket]:
        """Return every bucket that a call within `limits` may use."""

    @abstractmethod
    def trial(self, checks: bool) -> "Trial":
        """Return what runs each bucket on made-up inputs, and with `checks` compares the result."""

    @abstractmethod
    def scratch_bytes(self, bucket: Bucket) -> int:
        """Return a bound on a call's temporary memory. Offline, it leaves out b12x's own."""

    def helpers(self, limits: Limits) -> list[Binary]:
        """Return the Triton binaries that a call within `limits` may launch."""
        return []

    def other_scratch_bytes(self, limits: Limits) -> int:
        """Return a bound on the temporary memory of a call that it hands to another back end."""
        return 0

    def _prepare(self, bucket: Bucket) -> Any:
        """Return b12x's plan for a bucket, if b12x does not keep it itself."""

    def prepared(self, bucket: Bucket, tokens: int) -> Any:
        """Return b12x's plan for the bucket. Its first use is a late compile under `freeze`."""
        if bucket not in self._prepared:
            report_miss(f"b12x {self.spec} [{bucket}]", f"tokens={tokens}")
            # b12x writes to a plan's tensors at each call, which inference tensors forbid outside.
            with torch.inference_mode(False):
                self._prepared[bucket] = None if self.offline else self._prepare(bucket)
        return self._prepared[bucket]

    def on_device(self) -> AbstractContextManager[Any]:
        """b12x launches on the current GPU, wherever the tensors are."""
        return nullcontext() if self.offline else torch.cuda.device(self.runtime.device)

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        buckets = tuple(self.buckets(limits))
        binaries = tuple(dict.fromkeys((*self.helpers(limits), *self.weight_quantizer.binaries)))
        gpu = Gpu.of(self.runtime, self.spec)
        scratch_sizes = [self.other_scratch_bytes(limits), *map(self.scratch_bytes, buckets)]
        for_one_token = self.helpers(Limits(max_tokens=1))
        load = LoadBinaries(
            self.runtime,
            binaries,
            scratch_bytes=max(scratch_sizes),
            decode=tuple(binary for binary in binaries if binary in for_one_token),
            jobs=tuple(BucketJob(gpu, self.spec, bucket) for bucket in buckets),
            try_out=partial(self._warm_up, buckets),
        )
        key = self.spec, self.runtime, binaries, buckets
        return WarmupUnit(f"b12x {self.spec}", key, load)

    def _warm_up(self, buckets: tuple[Bucket, ...]) -> None:
        """Run each new bucket once. Raise `TrialError` if b12x fails or gives wrong values."""
        cold = [bucket for bucket in buckets if bucket not in self._warm]
        try:
            if self.offline:
                for bucket in cold:
                    self.prepared(bucket, bucket.tokens)
            elif cold:
                with torch.inference_mode(False), self.on_device(), _expecting_first_uses():
                    trial = self.trial(checks=self.runtime.executes)
                    for bucket in cold:
                        trial.run(bucket)
        except (LateCompileError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, TrialError) else f"{error!r:.300}"
            raise TrialError(f"b12x failed its check: {cause}", in_use=bool(self._warm)) from error
        # In place, since pinned and tuned copies of the plan share the list.
        self._warm[:] = sorted({*self._warm, *cold})


@contextmanager
def _expecting_first_uses() -> Iterator[None]:
    """b12x logs a warning at the first use of each bucket, which is what a warmup is."""

    def keep(record: logging.LogRecord) -> bool:
        return "before its first use" not in str(record.msg)

    logger = logging.getLogger("b12x.preparation")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
