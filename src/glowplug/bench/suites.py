"""Benchmark suites: `bench/*.toml`, a user's own file, or the layers of a MODEL."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from glowplug._util.checks import check_choice
from glowplug._util.files import check_version, data_folder, read_mapping
from glowplug._util.schema import convert
from glowplug.bench.cases import Case, Generation, Workload, sample_cases
from glowplug.bench.goals import Goal
from glowplug.bench.suite_schema import (
    MAX_CASES,
    GenerateEntry,
    LayersEntry,
    Sizes,
    SuiteFile,
    Table,
    WarmupEntry,
)
from glowplug.checkpoints.schemes import Quantization
from glowplug.formats import FORMATS
from glowplug.models import Settings, UnknownModelError, read_model
from glowplug.models.config import read_config
from glowplug.ops import OPS
from glowplug.ops.samples import CallSize
from glowplug.ops.spec import WeightedSpec

T = TypeVar("T")

VERSION = 1
MEASURES = ("device", "generate", "launch", "reload", "warmup")
# The token counts at which each layer of a MODEL is timed.
_MODEL_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
# With these in a config, transformers would fetch and run code, or not be the stock bf16 model.
_REFUSED_KEYS = re.compile(r'"\w*(auto_map|implementation|quantization_config)\w*":')


@dataclass(frozen=True)
class WarmupCase:
    """A case of the warmup suite: `glowplug warmup MODEL`, `repeats` times from an empty cache.

    Attributes:
        settings: The fields of `models.Settings` that differ from the model's own.
        jobs: How many compiles run at once.
        copies: Warm real layers on the meta device, this many for each of the model's.
        capture_sizes: How many CUDA graph capture sizes to warm for.
    """

    model: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    repeats: int = 1
    jobs: int | None = None
    copies: int | None = None
    capture_sizes: int | None = None

    @property
    def variations(self) -> dict[str, int]:
        """The ways in which this differs from a plain warmup of the model."""
        options = {"jobs": self.jobs, "copies": self.copies, "capture_sizes": self.capture_sizes}
        return {name: value for name, value in options.items() if value is not None}

    @property
    def label(self) -> str:
        """The case's name in a report."""
        details = {**self.settings, **self.variations}
        return " ".join([self.model, *(f"{name}={value}" for name, value in details.items())])


@dataclass(frozen=True)
class Suite:
    """A list of things to measure, and the goals for them.

    A "warmup" suite has `starts`, a "generate" suite has `generations`, and the others `cases`.
    """

    name: str
    measure: str
    cases: tuple[Case, ...] = ()
    warmups: tuple[WarmupCase, ...] = ()
    goals: tuple[Goal, ...] = ()
    generations: tuple[Generation, ...] = ()


def built_in_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(data_folder("bench").glob("*.toml"))}


def find_suite(name: str, **settings: Any) -> Suite:
    """Return the built-in suite or the file that `name` names, or else that MODEL's layers."""
    path = _suite_path(name)
    if path is None:
        return _suite_of_model(name, settings)
    suite = read_suite(path)
    is_split = suite.measure == "generate" and settings.get("tp") is not None
    for key, value in settings.items():
        if value is not None and not (is_split and key in ("tp", "expert_parallel")):
            raise ValueError(f"{key} applies to a MODEL, and {name} is a suite")
    return suite


def _suite_path(name: str) -> Path | None:
    built_in = built_in_suites()
    if name.lower() in built_in:
        return built_in[name.lower()]
    path = Path(os.path.expanduser(name))
    is_toml = os.path.isfile(path) and path.suffix.lower() == ".toml"
    # A TOML file with "blocks" is a warmup profile, which counts as a MODEL.
    if is_toml and "blocks" not in read_mapping(path):
        return path
    return None


def _suite_of_model(name: str, settings: Mapping[str, Any]) -> Suite:
    try:
        model = read_model(name, **settings)
    except UnknownModelError as error:
        raise ValueError(f"{error}; the suites are {', '.join(built_in_suites())}") from error
    if not model.layers:
        reasons = "; ".join(dict.fromkeys(model.unsupported.values()))
        raise ValueError(f"{model.name} has nothing to time: {reasons}")
    cases: list[Case] = []
    for group in model.layers:
        # The torch ops of a batch-invariant model have no sizes to time.
        if group.spec.op in OPS:
            cases += sample_cases(group.spec, _MODEL_TOKENS, model.name)
    return Suite(model.name, "device", cases=tuple(cases))


def read_suite(path: Path) -> Suite:
    """Read a suite's file. Any mistake raises `ValueError`, which names the file and the field."""
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    file = convert(path, data, SuiteFile)
    try:
        return _build_suite(path.stem, file)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def _build_suite(name: str, file: SuiteFile) -> Suite:
    measure = check_choice("measure", file.measure, MEASURES)
    # Each `[[cases]]` table, by the name that an error gives it.
    tables = {f"cases[{i}]": file.defaults | table for i, table in enumerate(file.cases)}
    if measure == "warmup":
        warmups = tuple(_read_warmup_case(where, table) for where, table in tables.items())
        return Suite(name, measure, warmups=warmups)
    if measure == "generate":
        generations = _read_generations(tables)
        return Suite(name, measure, generations=generations, goals=_read_goals(file, generations))
    cases = _read_cases(tables, measure)
    return Suite(name, measure, cases=cases, goals=_read_goals(file, cases))


def _read_goals(file: SuiteFile, cases: Collection[Case | Generation]) -> tuple[Goal, ...]:
    goals = convert("goals", file.goals, tuple[Goal, ...])
    for goal in goals:
        if not any(goal.covers(case) for case in cases):
            raise ValueError(f"the goal {goal.name!r:.60} matches no case")
    return goals


def _read_cases(tables: Mapping[str, Table], measure: str) -> tuple[Case, ...]:
    """Return the cases of all tables, without those that repeat an earlier one's name."""
    unique: dict[tuple[str, str], Case] = {}
    count = 0
    for where, table in tables.items():
        for case in _expand_layers(where, table, measure):
            count += 1
            if count > MAX_CASES:
                raise ValueError(f"more than the limit of {MAX_CASES} cases")
            unique.setdefault((case.layer, case.size), case)
    return tuple(unique.values())


def _expand_layers(where: str, table: Table, measure: str) -> Iterator[Case]:
    """Yield a case for every layer of a table, with every set of options, at every size."""
    op = OPS[check_choice("op", table.get("op"), _ops_for(measure))]
    # A reload has no call. Its size is the number of layers, which takes the place of the tokens.
    sizes_key = "counts" if measure == "reload" else op.sizes_key
    parse_size = CallSize if measure == "reload" else op.parse_size
    other_keys = {key: value for key, value in table.items() if key != sizes_key}
    entry = convert(where, other_keys, LayersEntry)
    sizes: list[Any] = convert(f"{where}.{sizes_key}", table.get(sizes_key, []), Sizes)  # type: ignore[arg-type]
    for layer, options in product(entry.layers, entry.options or [{}]):
        spec = _construct(op.spec_type, f"{where}.layers", options | layer)
        for size in sizes:
            yield Case.of(spec, parse_size(size), model=str(entry.model))


def _ops_for(measure: str) -> list[str]:
    if measure == "reload":
        return [name for name, op in OPS.items() if issubclass(op.spec_type, WeightedSpec)]
    return list(OPS)


def _construct(cls: type[T], where: str, values: Table) -> T:
    """Construct a dataclass that checks its own values, once every key is known to be a field."""
    known = [each.name for each in fields(cls)]  # type: ignore[arg-type]
    for key in values:
        if key not in known:
            raise ValueError(f"{where}: unknown key {key!r:.60}; known: {', '.join(known)}")
    return cls(**values)


def _read_generations(tables: Mapping[str, Table]) -> tuple[Generation, ...]:
    generations = []
    for where, table in tables.items():
        entry = convert(where, table, GenerateEntry)
        workload = Workload(
            model=entry.model,
            config=entry.config,
            batch=entry.batch,
            prompt_tokens=entry.prompt_tokens,
            new_tokens=entry.new_tokens,
        )
        _check_config(entry.model, entry.config)
        for name in entry.formats:
            format_name = check_choice("format", name, FORMATS)
            generations.append(Generation(workload, format_name, entry.first_token_prompts))
    names = {(case.layer, case.workload.size) for case in generations}
    if len(names) < len(generations):
        raise ValueError("two cases have the same model, format and sizes")
    return tuple(generations)


def _check_config(model: str, config: Table) -> None:
    if not isinstance(config.get("model_type"), str):
        raise ValueError("config lacks model_type")
    # Searching the JSON text finds such a key at any depth.
    if refused := _REFUSED_KEYS.search(json.dumps(config)):
        raise ValueError(f"config may not set {refused[1]}")
    read_config(model, config, Quantization())


def _read_warmup_case(where: str, table: Table) -> WarmupCase:
    entry = convert(where, table, WarmupEntry)
    # Both raise on a mistake, which should show now and not in the middle of a run.
    _construct(Settings, f"{where}.settings", entry.settings)
    read_model(entry.model, **entry.settings)
    return WarmupCase(**msgspec.structs.asdict(entry))
