"""Which modules of a model were converted, and why the others were not."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field

from glowplug.errors import UnsupportedWarning


@dataclass
class ConversionReport:
    """The `glowplug_report` of a model that `load` or `convert` has returned.

    Attributes:
        converted: The paths of the modules that run on Glowplug.
        kept: For the path of each module that was left as it is, the reason.
        unsupported: The entries of `kept` that Glowplug would run if it could. The other modules,
            such as an unquantized head, are kept on purpose.
        fused: The paths of the decoder blocks that run as fused kernels.
        unfused: For the path of each other decoder block, the reason.
        dependent_launch: Whether decode steps use programmatic dependent launch, and why. It is
            None until warmup has decided.
    """

    converted: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)
    dependent_launch: str | None = None

    def add_unsupported(self, path: str, reason: str) -> None:
        self.kept[path] = reason
        self.unsupported[path] = reason

    def summary(self) -> str:
        return (
            f"{len(self.converted)} modules on Glowplug, {len(self.kept)} left as they are, "
            f"of which {len(self.unsupported)} are not supported"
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
