"""What a reload did."""

from dataclasses import dataclass, field

from glowplug._util.text import printable

_BYTES_PER_MIB = 2**20


@dataclass
class ReloadReport:
    """What `WeightManager.reload`, `updating` or `load` did.

    Attributes:
        reused: How many layers and other tensors kept their storage.
        replaced: How many got new storage.
        bytes: The size of the tensors that were taken from the source. For a rank that reads its
            own share of files, that of the share. Validation may read some of it once more.
        seconds: How long it took.
        version: `WeightManager.version` afterwards.
        reasons: For each replaced layer or tensor, by path, why it was replaced.
        ignored: The source's names that the model has no use for.
        graphs_valid: No rank has replaced anything. If one has, warm up and capture CUDA graphs
            again.
    """

    reused: int = 0
    replaced: int = 0
    bytes: int = 0
    seconds: float = 0.0
    version: int = 0
    reasons: dict[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    graphs_valid: bool = True

    def __str__(self) -> str:
        if self.graphs_valid:
            return summary_of(self)
        lines = [f"{summary_of(self)}. Warm up and capture CUDA graphs again."]
        for path, reason in self.reasons.items():
            lines.append(printable(f"  {path}: {reason}"))
        return "\n".join(lines)


def summary_of(report: ReloadReport) -> str:
    """Return the report's figures in one line."""
    return (
        f"version {report.version}: {report.reused} reused, {report.replaced} replaced, "
        f"{report.bytes / _BYTES_PER_MIB:.1f} MiB in {report.seconds:.2f} s"
    )
