"""One thing to measure: a layer and the size of a call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from glowplug._util.checks import check_count
from glowplug.ops import SPECS, AttentionSpec, Spec

# What `str(spec)` does not show, and so is added to a name where it is not the default.
_DETAILS = (
    "dtype",
    "activations",
    "calibrated",
    "weight_only",
    "row_scales",
    "mixed_scales",
    "bias",
    "page_size",
    "scale",
)
MAX_TOKENS = 2**20


@dataclass(frozen=True)
class Case:
    """For attention, each of `seqs` sequences has `tokens` new ones and `context` keys in all."""

    spec: Spec
    tokens: int
    seqs: int = 1
    context: int = 0
    model: str = ""

    def __post_init__(self) -> None:
        check_count("tokens", self.tokens, maximum=MAX_TOKENS)
        check_count("seqs", self.seqs, maximum=MAX_TOKENS)
        if isinstance(self.spec, AttentionSpec):
            check_count("context", self.context, self.tokens, MAX_TOKENS)

    @property
    def layer(self) -> str:
        spec, shown = self.spec, self.spec.to_dict()
        changed = [f.name for f in fields(spec) if getattr(spec, f.name) != f.default]
        details = (n if shown[n] is True else f"{n}={shown[n]}" for n in changed if n in _DETAILS)
        return " ".join([str(spec), *details])

    @property
    def size(self) -> str:
        return f"{self.seqs}x{self.tokens}@{self.context}" if self.context else str(self.tokens)

    @property
    def facts(self) -> dict[str, Any]:
        return vars(self) | self.spec.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Return the case as JSON values, which `from_dict` takes back."""
        return {"op": self.spec.op, **vars(self), "spec": self.spec.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Case":
        spec = SPECS[values["op"]](**values["spec"])
        return cls(spec, values["tokens"], values["seqs"], values["context"], values["model"])


@dataclass(frozen=True, eq=False)
class Workload:
    """`batch` prompts for a model with this transformers `config`. `new_tokens` steps are timed."""

    model: str
    config: Mapping[str, Any]
    batch: int = 1
    prompt_tokens: int = 128
    new_tokens: int = 64

    def __post_init__(self) -> None:
        if not isinstance(self.model, str):
            raise TypeError("model must be text")
        for name in "batch", "prompt_tokens", "new_tokens":
            check_count(name, getattr(self, name), maximum=MAX_TOKENS)

    @property
    def size(self) -> str:
        return f"batch {self.batch}, {self.prompt_tokens}+{self.new_tokens}"


@dataclass(frozen=True)
class Generation:
    """A case of the generate suite. The cases of one workload share their peers' times."""

    workload: Workload
    format: str

    @property
    def layer(self) -> str:
        return f"{self.workload.model} {self.format}"

    @property
    def facts(self) -> dict[str, Any]:
        return {**vars(self.workload), "format": self.format}


def sample_cases(spec: Spec, token_counts: Iterable[int], model: str = "") -> list[Case]:
    """Return a case for each token count. For attention, up to 256 tokens are a decode batch."""
    if not isinstance(spec, AttentionSpec):
        return [Case(spec, tokens, model=model) for tokens in token_counts]
    return [
        Case(spec, 1, tokens, 4096, model)
        if tokens <= 256
        else Case(spec, tokens, 1, tokens, model)
        for tokens in token_counts
    ]
