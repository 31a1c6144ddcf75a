"""What a reload did."""

from dataclasses import dataclass, field

from glowplug._util.text import printable


@dataclass
class ReloadReport:
    """reused, replaced: how many layers and other tensors kept their storage, or got new one.

    bytes: the size of the tensors that were taken from the source.
    reasons: by layer, why it was replaced.
    ignored: the source's names that the model has no use for.
    graphs_valid: no rank has replaced anything. If one has, warm up and capture graphs again.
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
        text = (
            f"version {self.version}: {self.reused} reused, {self.replaced} replaced, "
            f"{self.bytes / 2**20:.1f} MiB in {self.seconds:.2f} s"
        )
        if self.graphs_valid:
            return text
        reasons = (printable(f"  {name}: {reason}") for name, reason in self.reasons.items())
        return "\n".join([f"{text}. Warm up and capture CUDA graphs again.", *reasons])
