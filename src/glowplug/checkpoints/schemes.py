"""Which format a checkpoint gives each module. `producers/` reads that from its config."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain
from math import gcd
from typing import Any

from glowplug.checkpoints.patterns import PatternList
from glowplug.formats.int4 import DEFAULT_GROUP_SIZE, WHOLE_ROWS


class Packing(StrEnum):
    """How an exporter stores 4-bit integers. `int4_tensors.py` has the details."""

    AWQ = "AWQ"
    GPTQ_V1 = "GPTQ v1"
    GPTQ_V2 = "GPTQ v2"
    # Version 1, from an exporter that may have lost some zero points.
    EARLY_GPTQ = "GPTQ"
    COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True)
class Scheme:
    """How one module is stored.

    Attributes:
        format: The format of its weight.
        calibrated: It has a static input scale.
        weight_only: Its activations are not to be rounded to the format.
        method: How its scales were chosen, as for `quantize`.
        assumed: The config leaves the format open, and this is the producer's default.
        refusal: Why Glowplug cannot read it, if it cannot.
        rotated: The model's weights are rotated, so the refusal holds even if this module's
            tensors are not quantized.
        packing: For int4, the layout of its tensors.
        group_size: For int4, the columns that share a stored scale, or -1 for whole rows.
        zero_points: For int4, it is not symmetric.
        act_order: For int4, the columns of a group are scattered.
    """

    format: str = "bf16"
    calibrated: bool = False
    weight_only: bool = False
    method: str = "max"
    assumed: bool = False
    refusal: str | None = None
    rotated: bool = False
    packing: Packing | None = None
    group_size: int | None = None
    zero_points: bool = False
    act_order: bool = False

    @property
    def group_fields(self) -> dict[str, Any]:
        """The fields of a layer's spec that describe int4's groups. Other formats have none."""
        size = self.group_size
        if size is None:
            return {}
        return {
            "group_size": size if size == WHOLE_ROWS else gcd(size, DEFAULT_GROUP_SIZE),
            "zero_points": self.zero_points,
            "act_order": self.act_order,
        }


UNQUANTIZED = Scheme()


@dataclass
class Quantization:
    """A quantization config, in a form that is the same for all producers.

    A module takes the first that applies of: being ignored, `named`, `rules` and `default`. The
    fields must not change once `schemes` has been called, since its results are remembered.

    Attributes:
        default: The scheme of a module that nothing else applies to.
        named: Schemes by a module's full name. `<parent>.experts` stands for all experts in it.
        rules: Schemes by a regex, which matches from the start of a name. The first match wins.
        ignored: The names of modules that are not quantized.
        ignored_regexes: Regexes for more of those, which match from the start of a name.
        loose: An entry of `ignored` may also be a parent's full name, or the last parts of a
            module's name. It is never the last parts of a parent's name.
        fp8_cache: The checkpoint was calibrated for an FP8 KV cache.
        cache_refusal: Why the KV cache that it asks for is not supported, if it is not.
        written: All names and patterns, as the config has them.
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
        return set(self._all_schemes()) - {UNQUANTIZED}

    @cached_property
    def final_schemes(self) -> frozenset[Scheme]:
        """The result of `used`, worked out once. It too is only for a config that is complete."""
        return frozenset(self.used())

    @property
    def presumed_int4(self) -> Scheme | None:
        """What to presume of later int4 tensors that come with no config, if this one has int4."""
        first = next((each for each in self._all_schemes() if each.packing is not None), None)
        if first is None:
            return None
        return Scheme(
            first.format, assumed=True, packing=first.packing, group_size=first.group_size
        )

    def schemes(self, modules: Sequence[str]) -> list[Scheme]:
        """Return the scheme of each module, given by its full name.

        A call goes through all of the config's regexes, unless it knows every name already. So
        ask for all modules of a checkpoint at once, before asking for them one by one.
        """
        if not self.final_schemes:
            return [UNQUANTIZED] * len(modules)
        if not self.rules and not self.ignored_regexes:
            return self._find_schemes(modules)
        known = self._known_schemes
        new_modules = [module for module in modules if module not in known]
        if new_modules:
            known.update(zip(new_modules, self._find_schemes(new_modules), strict=True))
        return [known[module] for module in modules]

    @cached_property
    def _known_schemes(self) -> dict[str, Scheme]:
        return {}

    def _find_schemes(self, modules: Sequence[str]) -> list[Scheme]:
        ignored_by_regex = self._ignored_patterns.first_matches(modules)
        rule_of_module = self._rule_patterns.first_matches(modules)
        rule_schemes = list(self.rules.values())
        schemes = []
        for index, module in enumerate(modules):
            named = self.named.get(module) or self.named.get(_experts_container(module))
            if index in ignored_by_regex or self._ignores_by_name(module):
                schemes.append(UNQUANTIZED)
            elif named is not None:
                schemes.append(named)
            elif index in rule_of_module:
                schemes.append(rule_schemes[rule_of_module[index]])
            else:
                schemes.append(self.default)
        return schemes

    def _all_schemes(self) -> Iterator[Scheme]:
        return chain([self.default], self.named.values(), self.rules.values())

    @cached_property
    def _ignored_patterns(self) -> PatternList:
        return PatternList(self.ignored_regexes)

    @cached_property
    def _rule_patterns(self) -> PatternList:
        return PatternList(self.rules)

    def _ignores_by_name(self, module: str) -> bool:
        if module in self.ignored:
            return True
        if self.loose:
            return not self.ignored.isdisjoint(chain(_parents(module), _endings(module)))
        return _experts_container(module) in self.ignored


def _parents(module: str) -> Iterator[str]:
    """For `a.b.c`, yield `a.b` and `a`."""
    while module := module.rpartition(".")[0]:
        yield module


def _endings(module: str) -> Iterator[str]:
    """For `a.b.c`, yield `b.c` and `c`."""
    while module := module.partition(".")[2]:
        yield module


def _experts_container(module: str) -> str:
    """For `mlp.experts.3.up_proj`, return `mlp.experts`. Other names are returned as they are."""
    parent, separator, _ = module.partition(".experts.")
    return f"{parent}.experts" if separator else module
