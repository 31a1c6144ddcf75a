"""Which modules of a model were converted and which blocks are fused, and why others are not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakMethod

from glowplug.conversion.report import ModuleReport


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
class ConversionReport(ModuleReport):
    """The `glowplug_report` of a model that has been loaded on Glowplug, or converted.

    Attributes:
        converted: The paths of the modules that run on Glowplug.
        kept: For the path of each module that was left as it is, the reason.
        unsupported: The entries of `kept` that Glowplug would run if it could. The other modules,
            such as an unquantized head, are kept on purpose.
        dependent_launch: Whether decode steps use programmatic dependent launch, and why. It is
            None until warmup has decided.
        unused: The checkpoint's tensors that the model has no place for. They were skipped.
        initialized: The tensors of a new task head, which has random values and needs training.
        whole: For a model that is split over ranks: for the path of each linear layer, embedding
            and set of experts that every rank holds whole, the reason.
    """

    dependent_launch: str | None = None
    unused: list[str] = field(default_factory=list)
    initialized: list[str] = field(default_factory=list)
    whole: dict[str, str] = field(default_factory=dict)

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

    def summary(self) -> str:
        return f"{super().summary()}; {len(self.fused)} blocks fused"
