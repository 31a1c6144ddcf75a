"""Which modules of a model were converted and which blocks are fused, and why others are not."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakMethod

from glowplug.errors import UnsupportedWarning


class BlockStates:
    """For the path of each decoder block, why it runs unfused, or None if it is fused."""

    def __init__(self) -> None:
        self.reasons: dict[str, str | None] = {}
        self._source: WeakMethod[Callable[[], Sequence[str | None]]] | None = None

    def follow(self, method: Callable[[], Sequence[str | None]]) -> None:
        """Ask `method` for the reasons from now on. A report does not keep its model alive."""
        self._source = WeakMethod(method)

    def current(self) -> dict[str, str | None]:
        """Return the present reasons, or the last that were seen if the model is gone."""
        method = None if self._source is None else self._source()
        if method is not None:
            self.reasons = dict(zip(self.reasons, method(), strict=True))
        return self.reasons

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model attaches itself to its copy of the report.
        return {"reasons": self.current(), "_source": None}


@dataclass
class ConversionReport:
    """The `glowplug_report` of a model that `load` or `convert` has returned.

    Attributes:
        converted: The paths of the modules that run on Glowplug.
        kept: For the path of each module that was left as it is, the reason.
        unsupported: The entries of `kept` that Glowplug would run if it could. The other modules,
            such as an unquantized head, are kept on purpose.
        dependent_launch: Whether decode steps use programmatic dependent launch, and why. It is
            None until warmup has decided.
    """

    converted: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    dependent_launch: str | None = None

    def __post_init__(self) -> None:
        self.block_states = BlockStates()

    @property
    def fused(self) -> list[str]:
        """The paths of the decoder blocks that now run as fused kernels."""
        return [path for path, reason in self.block_states.current().items() if reason is None]

    @property
    def unfused(self) -> dict[str, str]:
        """For the path of each other decoder block, the reason. It follows hooks and moves."""
        return {path: reason for path, reason in self.block_states.current().items() if reason}

    def add_unsupported(self, path: str, reason: str) -> None:
        self.kept[path] = reason
        self.unsupported[path] = reason

    def summary(self) -> str:
        return (
            f"{len(self.converted)} modules on Glowplug, {len(self.kept)} left as they are, "
            f"of which {len(self.unsupported)} are not supported; {len(self.fused)} blocks fused"
        )


def warn_of_unsupported(report: ConversionReport) -> None:
    """Warn once for each reason. Call this from a public function, whose caller it points at."""
    paths_by_reason = defaultdict(list)
    for path, reason in report.unsupported.items():
        paths_by_reason[reason].append(path)
    for reason, paths in paths_by_reason.items():
        modules = paths[0]
        if len(paths) > 1:
            modules += f" and {len(paths) - 1} more"
        warnings.warn(f"not on Glowplug: {modules} ({reason})", UnsupportedWarning, stacklevel=3)
