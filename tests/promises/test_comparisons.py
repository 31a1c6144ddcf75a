"""The comparisons themselves: each must catch a planted break, and allow compatible growth."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from tests.promises import fields, flags, names, readers


def breaks_between(old, new):
    return "\n".join(names.find_breaks("it", names.describe(old), names.describe(new)))


def released(a, b=1, *, c=2, d=3, **rest): ...


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda a, *, c=2, d=3, **rest: None, "the parameter b is gone"),
        (lambda x, b=1, *, c=2, d=3, **rest: None, "the parameter a is gone"),
        (lambda a, c=2, b=1, *, d=3, **rest: None, "b is no longer at position 1"),
        (lambda a, new=0, b=1, *, c=2, d=3, **rest: None, "b is no longer at position 1"),
        (lambda a, *, b=1, c=2, d=3, **rest: None, "b is no longer at position 1"),
        (lambda a, /, b=1, *, c=2, d=3, **rest: None, "a can no longer be passed by name"),
        (lambda a, b=1, *, c=5, d=3, **rest: None, "the default of c was 2 and is 5"),
        (lambda a, b, *, c=2, d=3, **rest: None, "the default of b was 1 and is missing"),
        (lambda a, b=1, *, c=2, d=3, e, **rest: None, "the new parameter e is required"),
        (lambda a, b=1, *, c=2, d=3: None, "the variadic parameter rest is gone"),
        (7, "can no longer be called"),
    ],
)
def test_a_broken_signature_is_found(changed, message):
    assert message in breaks_between(released, changed)


@pytest.mark.parametrize(
    "grown",
    [
        released,
        lambda a, b=1, new=0, *, c=2, newer=0, d=3, **rest: None,
        lambda a=0, b=1, *, d=3, c=2, **renamed: None,
        lambda a, b=1, c=2, *more, d=3, **rest: None,
    ],
)
def test_a_signature_may_grow(grown):
    assert breaks_between(released, grown) == ""


@dataclass(frozen=True)
class Released(ValueError):
    size: int

    @property
    def ready(self): ...

    def wait(self, timeout=None): ...

    def __len__(self): ...


def test_a_broken_class_is_found():
    @dataclass
    class Changed(Exception):
        length: int

        def ready(self): ...

        def wait(self, timeout=10): ...

    assert breaks_between(Released, Changed).splitlines() == [
        "it: the parameter size is gone",
        "it: the new parameter length is required",
        "it is no longer a ValueError",
        "it is no longer hashable",
        "it.__len__ is gone",
        "it.ready has become a function",
        "it.wait: the default of timeout was None and is 10",
        "it.size is gone",
    ]


def test_a_class_may_grow_and_move_its_members_to_a_base():
    @dataclass(frozen=True)
    class Grown(Released):
        name: str = ""

        def cancel(self): ...

    assert breaks_between(Released, Grown) == ""


def test_a_removed_name_or_attribute_is_found():
    assert names.find_breaks("it", names.describe(released), None) == ["it is gone"]
    old, new = (names.describe_attributes(each, ["real.imag"]) for each in (1, "text"))
    assert names.find_breaks("it", old, new) == ["it.real.imag is gone"]


def flag_breaks_between(old, new):
    described = []
    for command in old, new:
        application = typer.Typer(add_completion=False)
        application.command()(command)
        described.append(flags.describe_application("run", application)["run"])
    return flags.find_breaks("run", *described)


def released_command(
    model: str,
    jobs: int = 1,
    days: float = 2,
    only: list[str] | None = None,
    fuse: bool = False,
    out: str = "a",
): ...


def test_a_broken_command_is_found():
    def changed(
        model: str,
        folder: str,
        jobs: int = 2,
        days: int = 2,
        only: str | None = None,
        fuse: Annotated[bool, typer.Option("--fuse")] = False,
        output: str = "a",
    ): ...

    assert flag_breaks_between(released_command, changed) == [
        "run: the default of --jobs was 1 and is 2",
        "run: the type of --days was number and is integer",
        "run: --only can no longer be repeated",
        "run: --no-fuse is gone",
        "run: --out is gone",
        "run: argument 1 has become required",
    ]
    assert flags.find_breaks("run", {}, None) == ["run is gone"]


def test_a_command_may_grow():
    def grown(
        model: Annotated[str, typer.Argument()] = "default",
        new: int = 0,
        jobs: float = 1,
        days: float = 2,
        only: list[str] | None = None,
        fuse: bool = False,
        output: Annotated[str, typer.Option("--output", "--out")] = "a",
    ): ...

    assert flag_breaks_between(released_command, grown) == []


RELEASED_JSON = {"count": 1, "error": None, "layers": [{"n": 2}], "versions": {"torch": "2"}}


def field_breaks(changes):
    old, new = map(fields.describe_fields, (RELEASED_JSON, RELEASED_JSON | changes))
    return fields.find_breaks(old, new)


def test_a_lost_or_retyped_field_is_found():
    assert field_breaks({"layers": [{"rows": 2}]}) == ["layers[].n is gone"]
    assert field_breaks({"count": "1"}) == ["count was number and is text"]
    assert field_breaks({"count": None}) == ["count was number and is null"]


def test_json_may_gain_fields():
    grown = {"new": 1, "error": "text", "layers": [{"n": 0.5, "k": 3}], "versions": {"other": "1"}}
    assert field_breaks(grown) == []


def test_stored_contents_may_gain_keys_and_nothing_else():
    def differences(changes):
        return readers.find_differences("it", RELEASED_JSON, RELEASED_JSON | changes)

    assert differences({"new": 1, "layers": [{"n": 2, "k": 3}]}) == []
    assert differences({"layers": [{"n": 3}]}) == ["it.layers[0].n was 2 and is 3"]
    assert differences({"layers": []}) == ["it.layers was [{'n': 2}] and is []"]
    assert differences({"versions": {}}) == ["it.versions.torch is gone"]
