"""Benchmark suites: `bench/*.toml`, a user's own, or the layers of a MODEL."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from glowplug._util.checks import check_choice, check_count
from glowplug._util.files import check_table, check_version, data_folder, read_mapping
from glowplug.bench.cases import Case, Generation, Workload, sample_cases
from glowplug.bench.goals import Goal
from glowplug.checkpoints.schemes import Quantization
from glowplug.formats import FORMATS
from glowplug.models import Settings, UnknownModelError, read_model
from glowplug.models.config import read_config
from glowplug.ops import SPECS, Spec

VERSION = 1
MAX_CASES = 10_000
MEASURES = ("device", "generate", "launch", "reload", "warmup")
_MODEL_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
# With these in a config, transformers would fetch and run code, or not be the stock bf16 model.
_REFUSED_KEYS = re.compile(r'"\w*(auto_map|implementation|quantization_config)\w*":')


@dataclass(frozen=True)
class Start:
    """A case of the warmup suite: `glowplug warmup MODEL`, `repeats` times from an empty cache.

    copies: warm real layers on the meta device, this many for each of the model's.
    capture_sizes: how many to give.
    """

    model: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    repeats: int = 1
    jobs: int | None = None
    copies: int | None = None
    capture_sizes: int | None = None

    @property
    def variations(self) -> dict[str, int]:
        names = ("jobs", "copies", "capture_sizes")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def label(self) -> str:
        details = {**self.settings, **self.variations}
        return " ".join([self.model, *(f"{k}={v}" for k, v in details.items())])


@dataclass(frozen=True)
class Suite:
    name: str
    measure: str
    cases: tuple[Case, ...] = ()
    starts: tuple[Start, ...] = ()
    goals: tuple[Goal, ...] = ()
    generations: tuple[Generation, ...] = ()


def built_in_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(data_folder("bench").glob("*.toml"))}


def find_suite(name: str, **settings: Any) -> Suite:
    """Return the suite that `name` is or names, or else one of the layers of that MODEL."""
    path, suites = Path(os.path.expanduser(name)), built_in_suites()
    is_toml = os.path.isfile(path) and path.suffix.lower() == ".toml"
    if name.lower() in suites or (is_toml and "blocks" not in read_mapping(path)):
        if given := [key for key, value in settings.items() if value is not None]:
            raise ValueError(f"{given[0]} applies to a MODEL, and {name} is a suite")
        return read_suite(suites.get(name.lower(), path))
    try:
        model = read_model(name, **settings)
    except UnknownModelError as error:
        raise ValueError(f"{error}; the suites are {', '.join(suites)}") from error
    if not model.layers:
        reasons = "; ".join(dict.fromkeys(model.unsupported.values()))
        raise ValueError(f"{model.name} has nothing to time: {reasons}")
    cases = (sample_cases(group.spec, _MODEL_TOKENS, model.name) for group in model.layers)
    return Suite(model.name, "device", tuple(case for some in cases for case in some))


def read_suite(path: Path) -> Suite:
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    try:
        check_table("the suite", data, ("version", "measure", "defaults", "cases", "goals"))
        measure = check_choice("measure", data.get("measure", "device"), MEASURES)
        defaults = check_table("defaults", data.get("defaults", {}))
        entries = [{**defaults, **check_table("a case", e)} for e in _list("cases", data)]
        if measure == "warmup":
            return Suite(path.stem, measure, starts=tuple(map(_start, entries)))
        if measure == "generate":
            runs = tuple(case for entry in entries for case in _generations(entry))
            if len({(run.layer, run.workload.size) for run in runs}) < len(runs):
                raise ValueError("two cases have the same model, format and sizes")
            return Suite(path.stem, measure, goals=_goals(data, runs), generations=runs)
        cases: dict[tuple[str, str], Case] = {}
        for count, case in enumerate(case for entry in entries for case in _cases(entry, measure)):
            if count == MAX_CASES:
                raise ValueError(f"more than the limit of {MAX_CASES} cases")
            cases.setdefault((case.layer, case.size), case)
        goals = _goals(data, cases.values())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    return Suite(path.stem, measure, tuple(cases.values()), goals=goals)


def _list(key: str, table: Mapping[str, Any], required: bool = True) -> list[Any]:
    value = table.get(key, [])
    if not isinstance(value, list) or not required <= len(value) <= MAX_CASES:
        raise ValueError(f"{key} must be a list of {required:d} to {MAX_CASES} items")
    return value


def _make(kind: Any, name: str, values: Any) -> Any:
    return kind(**check_table(name, values, [each.name for each in fields(kind)]))


def _goals(data: Mapping[str, Any], cases: Collection[Case | Generation]) -> tuple[Goal, ...]:
    goals = tuple(_make(Goal, "a goal", goal) for goal in _list("goals", data, required=False))
    for goal in goals:
        if not any(map(goal.covers, cases)):
            raise ValueError(f"the goal {goal.name!r:.60} matches no case")
    return goals


def _generations(entry: Mapping[str, Any]) -> list[Generation]:
    check_table("a case", entry, [*(each.name for each in fields(Workload)), "formats"])
    workload = Workload(**{key: value for key, value in entry.items() if key != "formats"})
    config = check_table("config", workload.config)
    if not isinstance(config.get("model_type"), str):
        raise ValueError("config lacks model_type")
    if refused := _REFUSED_KEYS.search(json.dumps(config)):
        raise ValueError(f"config may not set {refused[1]}")
    read_config(workload.model, config, Quantization())
    formats = (check_choice("format", name, FORMATS) for name in _list("formats", entry))
    return [Generation(workload, name) for name in formats]


def _start(entry: Mapping[str, Any]) -> Start:
    start = _make(Start, "a case", entry)
    _make(Settings, "settings", start.settings)
    check_count("repeats", start.repeats, maximum=100)
    for name, value in start.variations.items():
        check_count(name, value, maximum=1024)
    read_model(start.model, **start.settings)
    return start


def _cases(entry: Mapping[str, Any], measure: str) -> Iterator[Case]:
    op = check_choice("op", entry.get("op"), ("gemm", "moe") if measure == "reload" else SPECS)
    sizes = "counts" if measure == "reload" else "batches" if op == "attention" else "tokens"
    check_table("a case", entry, ("op", "model", "layers", "options", sizes))
    model = str(entry.get("model", ""))
    for layer in _list("layers", entry):
        for options in _list("options", entry, required=False) or [{}]:
            values = {**check_table("options", options), **check_table("a layer", layer)}
            spec: Spec = _make(SPECS[op], "a layer", values)
            for size in _list(sizes, entry):
                if op != "attention":
                    yield Case(spec, size, model=model)
                elif isinstance(size, list) and len(size) == 3:
                    yield Case(spec, size[1], size[0], size[2], model)
                else:
                    raise ValueError("a batch must be [sequences, new tokens, context]")
