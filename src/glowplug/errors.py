"""Exceptions and warnings that callers may want to catch by type."""

from collections.abc import Sequence


class LateCompileError(RuntimeError):
    """A call inside `freeze` needed a binary that warmup had not loaded."""


class LateCompileWarning(RuntimeWarning):
    """What `freeze(on_miss="warn")` gives in place of `LateCompileError`."""


class FallbackWarning(RuntimeWarning):
    """A layer runs on a slower back end than it could have.

    Either the preferred one failed its check during warmup, or the layer is on a GPU and only the
    `torch` back end accepts it.
    """


class NoBackendError(ValueError):
    """None of the requested back ends can run a spec.

    Attributes:
        rejected: each back end's reason, by its name.
    """

    def __init__(self, message: str, rejected: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.rejected = rejected or {}


class UnsupportedWarning(RuntimeWarning):
    """Glowplug does not cover a part of a model, and has left it out of warmup or conversion."""


class TrialError(RuntimeError):
    """A back end's kernels failed, or gave wrong values, when warmup tried them.

    Attributes:
        in_use: an earlier warmup passed them at other sizes, so graphs may have captured them. No
            other back end can then take over.
        keeps_backend: only an optional route failed, which the back end's next plan leaves out.
    """

    def __init__(self, message: str, in_use: bool = False, *, keeps_backend: bool = False) -> None:
        super().__init__(message)
        self.in_use = in_use
        self.keeps_backend = keeps_backend


class DeviceFaultError(RuntimeError):
    """A candidate of tuning has left the GPU unusable for the rest of this process."""


class ReloadError(RuntimeError):
    """A reload failed after its first write, and left the model with old and new weights.

    The model's layers raise it too, until a full reload has succeeded. So do those of a model that
    has woken without its weights.
    """


class AsleepError(RuntimeError):
    """A model, or one of its tensors, was used between `sleep` and `wake`."""

    def __init__(self, message: str = "the model is asleep; call glowplug.wake(model)") -> None:
        super().__init__(message)


class UnknownNamesError(ValueError):
    """A source of weights has names that the model lacks."""


class RankError(RuntimeError):
    """Another rank of a process group has failed or died.

    Attributes:
        ranks: the ranks that are the cause, as the group numbers them.
    """

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
