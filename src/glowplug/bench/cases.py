"""The things that a benchmark measures: a call of a layer, or the decoding of a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from glowplug._util.checks import check_count
from glowplug.ops import OPS, Spec
from glowplug.ops.samples import MAX_SAMPLE_TOKENS, CallSize

# By the default thresholds, these use an all-reduce, sequence parallelism and async TP.
FIRST_TOKEN_PROMPTS = (256, 1024, 4096)


@dataclass(frozen=True)
class Case:
    """A layer and the size of one call. `CallSize` explains `tokens`, `seqs` and `context`.

    `model` names the model that the layer comes from, for reports and goals.
    """

    spec: Spec
    tokens: int
    seqs: int = 1
    context: int = 0
    model: str = ""

    def __post_init__(self) -> None:
        check_count("tokens", self.tokens, maximum=MAX_SAMPLE_TOKENS)
        check_count("seqs", self.seqs, maximum=MAX_SAMPLE_TOKENS)
        OPS[self.spec.op].check_size(self.call_size)

    @classmethod
    def of(cls, spec: Spec, size: CallSize, model: str = "") -> "Case":
        return cls(spec, tokens=size.tokens, seqs=size.seqs, context=size.context, model=model)

    @property
    def call_size(self) -> CallSize:
        return CallSize(tokens=self.tokens, seqs=self.seqs, context=self.context)

    @property
    def layer(self) -> str:
        """The layer's name in a report."""
        return self.spec.full_name

    @property
    def size(self) -> str:
        """The call's name in a report."""
        return str(self.call_size)

    @property
    def facts(self) -> dict[str, Any]:
        """The values that a goal's `where` is matched against."""
        return vars(self) | self.spec.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Return the case as JSON values, which `from_dict` takes back."""
        return {"op": self.spec.op, **vars(self), "spec": self.spec.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Case":
        return cls(
            spec=OPS[values["op"]].spec_type(**values["spec"]),
            tokens=values["tokens"],
            seqs=values["seqs"],
            context=values["context"],
            model=values["model"],
        )


def sample_cases(spec: Spec, token_counts: Iterable[int], model: str = "") -> list[Case]:
    """Return, for each token count, the call that a server is likely to make."""
    op = OPS[spec.op]
    return [Case.of(spec, op.typical_size(tokens), model) for tokens in token_counts]


@dataclass(frozen=True, eq=False)
class Workload:
    """`batch` prompts for a model with this transformers `config`. `new_tokens` steps are timed."""

    model: str
    config: Mapping[str, Any]
    batch: int = 1
    prompt_tokens: int = 128
    new_tokens: int = 64

    def __post_init__(self) -> None:
        check_count("batch", self.batch, maximum=MAX_SAMPLE_TOKENS)
        check_count("prompt_tokens", self.prompt_tokens, maximum=MAX_SAMPLE_TOKENS)
        check_count("new_tokens", self.new_tokens, maximum=MAX_SAMPLE_TOKENS)

    @property
    def size(self) -> str:
        """The workload's sizes, as a report names them."""
        return f"batch {self.batch}, {self.prompt_tokens}+{self.new_tokens}"


@dataclass(frozen=True)
class Generation:
    """A case of the generate suite. The cases of one workload share their peers' times.

    first_token_prompts: with `--tp`, the lengths of prompt whose first token is timed.
    """

    workload: Workload
    format: str
    first_token_prompts: tuple[int, ...] = FIRST_TOKEN_PROMPTS

    @property
    def layer(self) -> str:
        """What a report shows in place of a layer's name."""
        return f"{self.workload.model} {self.format}"

    @property
    def facts(self) -> dict[str, Any]:
        """The values that a goal's `where` is matched against."""
        return {**vars(self.workload), "format": self.format}
