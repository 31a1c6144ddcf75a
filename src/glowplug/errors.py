"""Exceptions and warnings that callers may want to catch by type."""


class LateCompileError(RuntimeError):
    """A call inside `freeze` needed a binary that warmup had not loaded."""


class LateCompileWarning(RuntimeWarning):
    """What `freeze(on_miss="warn")` gives in place of `LateCompileError`."""


class FallbackWarning(RuntimeWarning):
    """A back end failed its check, or an op runs on a GPU through the slow `torch` back end."""


class NoBackendError(ValueError):
    """No allowed back end can run a spec. `rejected` maps each back end to its reason."""

    def __init__(self, message: str, rejected: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.rejected = rejected or {}


class UnsupportedWarning(RuntimeWarning):
    """Part of a model was left out of warmup."""


class TrialError(RuntimeError):
    """A library's kernels failed, or gave wrong values, when warmup tried them.

    in_use: an earlier warmup passed them at other sizes, so graphs may have captured them.
    """

    def __init__(self, message: str, in_use: bool = False) -> None:
        super().__init__(message)
        self.in_use = in_use


class ReloadError(RuntimeError):
    """A reload failed after its first write, or a model was used that such a failure left mixed."""


class UnknownNamesError(ValueError):
    """A source of weights has names that the model lacks."""
