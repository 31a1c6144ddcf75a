"""Which format a checkpoint gives each module. `producers.py` reads that from its config."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from glowplug.checkpoints.patterns import Names


@dataclass(frozen=True)
class Scheme:
    """How one module is stored.

    calibrated: it has a static input scale.
    weight_only: its activations are not to be rounded to the format.
    assumed: the config leaves the format open, and this is the producer's default.
    refusal: why Glowplug cannot read it.
    rotated: the refusal holds even if the tensors are not quantized.
    """

    format: str = "bf16"
    calibrated: bool = False
    weight_only: bool = False
    assumed: bool = False
    refusal: str | None = None
    rotated: bool = False


UNQUANTIZED = Scheme()


def _parents(module: str) -> Iterator[str]:
    while module := module.rpartition(".")[0]:
        yield module


def _endings(module: str) -> Iterator[str]:
    while module := module.partition(".")[2]:
        yield module


def _experts(module: str) -> str:
    """All the experts of a layer go by the name of their container."""
    head, found, _ = module.partition(".experts.")
    return head + ".experts" if found else module


@dataclass
class Quantization:
    """A module takes the first that applies of: ignored, `named`, `rules` and `default`.

    ignored: module names. With `loose`, a parent's full name and the last parts of a module's
        name count too, but not the last parts of a parent's.
    ignored_regexes, rules: these match from the start of a name.
    fp8_cache: the checkpoint was calibrated for an FP8 KV cache.
    cache_refusal: it asks for another kind of cache.
    written: the names and patterns as the config has them.
    """

    default: Scheme = UNQUANTIZED
    named: dict[str, Scheme] = field(default_factory=dict)
    rules: dict[str, Scheme] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    ignored_regexes: list[str] = field(default_factory=list)
    loose: bool = True
    fp8_cache: bool = False
    cache_refusal: str | None = None
    written: list[str] = field(default_factory=list)

    def used(self) -> set[Scheme]:
        """Return every scheme but the unquantized one that some module may have."""
        return {self.default, *self.named.values(), *self.rules.values()} - {UNQUANTIZED}

    def schemes(self, modules: Sequence[str]) -> list[Scheme]:
        given = chain([self.default], self.named.values(), self.rules.values())
        if all(scheme == UNQUANTIZED for scheme in given):
            return [UNQUANTIZED] * len(modules)
        names = Names(modules)
        ignored = names.first_match(self.ignored_regexes)
        matched, rules = names.first_match(self.rules), list(self.rules.values())
        schemes = []
        for index, module in enumerate(modules):
            if index in ignored or self._ignores(module):
                schemes.append(UNQUANTIZED)
            elif named := self.named.get(module) or self.named.get(_experts(module)):
                schemes.append(named)
            else:
                schemes.append(rules[matched[index]] if index in matched else self.default)
        return schemes

    def _ignores(self, module: str) -> bool:
        if module in self.ignored:
            return True
        if not self.loose:
            return _experts(module) in self.ignored
        return not (
            self.ignored.isdisjoint(_parents(module)) and self.ignored.isdisjoint(_endings(module))
        )
