import fnmatch
import random
import re
import time

import pytest

from glowplug.checkpoints import patterns
from glowplug.checkpoints.patterns import PatternList, from_wildcard

ATOMS = (
    "a",
    "b",
    "B",
    "1",
    ".",
    r"\.",
    r"\d",
    r"\W",
    "[ab]",
    "[^a]",
    r"[^\d.]",
    "[0-9a]",
    "(?i:b)",
)
ANCHORS = ("^", "$", r"\b", r"\B", r"\Z", "(?<=a)", r"(?<!\.b)", "(?!)")
REPEATS = ("", "", "", "*", "+", "?", "*?", "{2}", "{1,3}", "{2,}")


def random_regex(generator, depth=0):
    parts = []
    for _ in range(generator.randint(1, 3)):
        pick = generator.random()
        if pick < 0.12:
            parts.append(generator.choice(ANCHORS))
        elif pick < 0.35 and depth < 2:
            inner = "|".join(
                random_regex(generator, depth + 1) for _ in range(generator.randint(1, 2))
            )
            forms = f"({inner}){generator.choice(REPEATS)}", f"(?={inner})", f"(?!{inner})"
            parts.append(generator.choice(forms))
        else:
            parts.append(generator.choice(ATOMS) + generator.choice(REPEATS))
    return "".join(parts)


def random_names(generator):
    return ["".join(generator.choices("abB1.", k=generator.randint(1, 7))) for _ in range(30)]


def test_regexes_match_as_pythons_do():
    generator, matches = random.Random(0), 0
    for _ in range(600):
        names, regexes = random_names(generator), [random_regex(generator) for _ in range(2)]
        expected = {
            index: number
            for number in (1, 0)
            for index, name in enumerate(names)
            if re.match(regexes[number], name)
        }
        assert PatternList(regexes).first_matches(names) == expected, regexes
        matches += len(expected)
    assert 3000 < matches < 15000


@pytest.mark.full
def test_many_names_match_as_a_few_do():
    generator = random.Random(1)
    names = ["".join(generator.choices("abB1._cdefgé", k=8)) for _ in range(8000)]
    starts = ("", "ab", r"^a\.", "(?!ab1)ab", ".*cde", r".b\.cde", "(?i:b)1", "(ab|c)def", "a?bcd")
    matches = 0
    for _ in range(60):
        regexes = [generator.choice(starts) + random_regex(generator, 1) for _ in range(3)]
        expected = {
            index: number
            for number in (2, 1, 0)
            for index, name in enumerate(names)
            if re.match(regexes[number], name, re.ASCII)
        }
        assert PatternList(regexes).first_matches(names) == expected, regexes
        matches += len(expected)
    assert matches > 3000


def test_wildcards_match_as_the_shells_do():
    generator = random.Random(0)
    for _ in range(300):
        parts = ["a", "b", ".", "*", "?", "[ab]", "[!a]", "[0-9]", "+"]
        names, pattern = random_names(generator), "".join(generator.choices(parts, k=3))
        expected = {i: 0 for i, name in enumerate(names) if fnmatch.fnmatchcase(name, pattern)}
        assert PatternList([from_wildcard(pattern) + "$"]).first_matches(names) == expected, pattern


@pytest.mark.parametrize(
    "regex", ["(a*)*b", "(a|a)*b", ".*" * 40 + "b", "a?" * 60 + "a" * 60 + "b", "(a{9999}){9999}"]
)
def test_what_makes_backtracking_explode_is_quick(regex):
    start = time.process_time()
    assert PatternList([regex]).first_matches(["a" * 60] * 100) == {}
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        (r"(a)\1", "back references"),
        ("a(", "cannot use the pattern"),
        ("(?<=a*)", "fixed width"),
        ("(" * 2000 + ")" * 2000, "cannot use the pattern"),
        ("a" * 5000, "longer than"),
        ("((?=" * 30 + "." + ").){9}" * 30 + "$", "too long to match"),
    ],
    ids=lambda value: value[:12],
)
def test_unusable_regexes_are_refused(regex, message):
    with pytest.raises(ValueError, match=message):
        PatternList([regex]).first_matches(["a" * 60])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "regex",
    [
        "a{e}",
        "(?:ab){e<=1}",
        "a{1,2}{i}",
        "a{}",
        "a{,2}b",
        "[[:alpha:]]",
        r"[\[:alpha:]]",
        "[]{]e",
        "[a--b]",
        "[a||b]",
        "(?#[)a{e}]?",
        r"\N{LATIN SMALL LETTER A}b",
        "(?x) a {1, 2}",
        "(?i)AB",
        "(?u)a",
    ],
)
def test_syntax_that_the_regex_package_adds_keeps_pythons_meaning(regex):
    names = ["a", "b", "ab", "aab", "a{e}", "ab{e<=1}", "a{}", "a]", ":]", "{e", "|", "a{1,2}"]
    names += ["ax", "a{i}", "bbbbbbbbbb"]
    try:
        expected = {index: 0 for index, name in enumerate(names) if re.match(regex, name)}
    except re.error:
        with pytest.raises(ValueError, match="cannot use the pattern"):
            PatternList([regex]).first_matches(names)
    else:
        assert PatternList([regex]).first_matches(names) == expected


@pytest.mark.parametrize(
    "regex", ["(.|.)*(.*)+[!?]", "((a{9999}){9999})?", "(" * 40 + "a" + ")+" * 40]
)
def test_a_regex_that_would_blow_up_is_refused_by_name(regex, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS_PER_MATCH", 0.05)
    start = time.process_time()
    with pytest.raises(ValueError, match=f"{re.escape(regex[:20])}.*too long to match"):
        PatternList(["b", regex]).first_matches(["a" * 60] * 100)
    assert time.process_time() - start < 1


def test_the_time_for_a_whole_list_is_bounded(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS_PER_LIST", 0.1)
    regexes = [f"(.|.)*[!?]{{{count}}}" for count in range(1, 9)] * 100
    start = time.process_time()
    with pytest.raises(ValueError, match=r"too long to match; stopped at '\(\.\|"):
        PatternList(regexes).first_matches(["a" * 10] * 10_000)
    assert time.process_time() - start < 1


def test_the_memory_for_a_whole_list_is_bounded(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_NODES_PER_LIST", 10_000)
    regexes = [f"(b{{{count}}})?[!?]" for count in range(1000, 2000)]
    with pytest.raises(ValueError, match=r"too large in all; stopped at '\(b"):
        PatternList(regexes).first_matches(["a"])
