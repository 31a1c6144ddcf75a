"""Which modules of a model were converted, and why others were not."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from glowplug._util.messages import give_warning
from glowplug._util.text import printable
from glowplug.errors import UnsupportedWarning

# Their frames, with those of their decorators, lie between a warning and the code that caused it.
_LIBRARIES = ("glowplug", "transformers", "diffusers", "peft", "huggingface_hub", "contextlib")


@dataclass
class ModuleReport:
    """The `glowplug_report` of a model that `glowplug.convert` or diffusers has returned.

    Attributes:
        converted: The paths of the modules that run on Glowplug.
        kept: For the path of each module that was left as it is, the reason.
        unsupported: The entries of `kept` that Glowplug would run if it could. The other modules
            are kept on purpose.
    """

    converted: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)

    def add_unsupported(self, path: str, reason: str) -> None:
        self.kept[path] = reason
        self.unsupported[path] = reason

    def describe_unsupported(self) -> list[str]:
        """Return a line for each reason, with the modules that it applies to."""
        return describe_by_reason(self.unsupported)

    def summary(self) -> str:
        """Return the three counts, in one line."""
        return (
            f"{len(self.converted)} modules on Glowplug, {len(self.kept)} left as they are, "
            f"of which {len(self.unsupported)} are not supported"
        )


def describe_by_reason(reasons: Mapping[str, str]) -> list[str]:
    """Return a line for each reason, with the first module that it holds for."""
    paths_by_reason = defaultdict(list)
    for path, reason in reasons.items():
        paths_by_reason[reason].append(path or "the model")
    lines = []
    for reason, paths in paths_by_reason.items():
        modules = paths[0]
        if len(paths) > 1:
            modules += f" and {len(paths) - 1} more"
        lines.append(printable(f"{modules} ({reason})"))
    return lines


def warn_of_unsupported(report: ModuleReport) -> None:
    """Warn once for each reason, at the line that called Glowplug, or the library that did."""
    level = first_level_outside_libraries()
    for line in report.describe_unsupported():
        give_warning(f"not on Glowplug: {line}", UnsupportedWarning, stacklevel=level)


def first_level_outside_libraries() -> int:
    """Return the `stacklevel` of the user's code, for a warning from this function's caller."""
    level = 0
    frame = inspect.currentframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES:
            break
        frame = frame.f_back
        level += 1
    return level
