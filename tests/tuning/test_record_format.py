"""The JSON form of tuning's findings: round trips, merging, and garbage."""

import json
import random
from dataclasses import replace

import pytest

from glowplug.backends.choices import Choice, Subject
from glowplug.tuning.record_format import merge
from glowplug.tuning.records import Finding, Tuned, decode, encode
from tests.tuning.stored import GEMM, tuned

GARBAGE = (None, True, -1, 0, 7, 2**70, 0.5, float("nan"), float("inf"), "", "\x1b", [], [[]], {})


def random_tuned(generator):
    findings = []
    for phase in "", "decode":
        ends = sorted(generator.sample(range(1, 40), 2 * generator.randint(0, 4)))
        for first, last in zip(ends[::2], ends[1::2], strict=True):
            names = generator.sample(["warps", "swap", "down.stages"], generator.randint(0, 3))
            settings = tuple((name, generator.choice([False, True, 8])) for name in names)
            choice = Choice(first, last - generator.randint(0, 1), "vendör", settings, phase)
            findings.append(Finding(choice, generator.random(), generator.randint(1, 99)))
    generator.shuffle(findings)
    return Tuned(tuple(findings), generator.random(), generator.randint(1, 99), complete=True)


def random_subjects(generator):
    subjects = [Subject('Spec("\n")', name, pinned) for name in "ab" for pinned in (False, True)]
    chosen = generator.sample(subjects, generator.randint(1, 3))
    return {subject: random_tuned(generator) for subject in chosen}


def by_call(found):
    """Return the finding of each call, one token count at a time. No call may have two."""
    calls = {}
    for finding in found.findings:
        for tokens in range(finding.choice.first, finding.choice.last + 1):
            assert calls.setdefault((finding.choice.phase, tokens), finding) is finding
    return calls


def places_in(value):
    """Yield each container and key, at any depth."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def test_what_is_encoded_decodes_to_the_same():
    generator = random.Random(0)
    for _ in range(100):
        found = random_subjects(generator)
        assert decode(encode(found)) == found
    assert decode(encode({})) == {}


def test_version_1_of_the_format():
    text = b"""{"version": 1, "subjects": [
        {"spec": "a gemm", "backend": "triton", "pinned": false, "tuned": {
            "budget": 30, "max_tokens": 8192, "complete": true, "findings": [
                {"time_us": 9.5, "default_us": 12, "choice": {
                    "first": 1, "last": 8, "kernel": "triton", "phase": "",
                    "settings": [["warps", 4]]}}]}}]}"""
    assert decode(text) == {GEMM: tuned((1, 8))}


def test_any_changed_field_is_refused_or_leaves_sound_findings():
    generator, refused = random.Random(1), 0
    for _ in range(400):
        document = json.loads(encode(random_subjects(generator)))
        container, key = generator.choice(list(places_in(document)))
        if generator.random() < 0.2:
            del container[key]
        else:
            container[key] = generator.choice(GARBAGE)
        try:
            found = decode(json.dumps(document).encode())
        except ValueError:
            refused += 1
            continue
        # Selection hashes these.
        hash((*found, *found.values()))
        for each in found.values():
            for finding in by_call(each).values():
                assert type(finding.choice.first) is type(finding.choice.last) is int
                assert all(type(value) is int for _, value in finding.choice.settings)
                assert 0 <= finding.time_us + finding.default_us < float("inf")
    assert 250 < refused < 400


def test_cut_bytes_are_refused_and_changed_ones_raise_nothing_else():
    generator, refused = random.Random(2), 0
    data = encode(random_subjects(generator))
    for _ in range(200):
        at = generator.randrange(len(data))
        with pytest.raises(ValueError, match="the measured choices"):
            decode(data[:at])
        try:
            decode(data[:at] + generator.randbytes(1) + data[at + 1 :])
        except ValueError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode({GEMM: tuned((1, 8), (20, 30), (8, 9))}), "the ranges 1-8 and 8-9 overlap"),
        (encode({GEMM: tuned((9, 8))}), "9-8 is no range"),
        (encode({GEMM: tuned((0, 8))}), "0-8 is no range"),
        (encode({GEMM: tuned(budget=-1)}), "budget must be finite and not negative"),
        (encode({GEMM: replace(tuned(), max_tokens=0)}), "max_tokens is out of range"),
        (encode({GEMM: tuned(*((n, n) for n in range(1, 1026)))}), "limit of 1024 findings"),
        (b"[" * 10**5, "nested too deeply"),
        (b"[]", "must be a table of keys"),
        (b'{"version": 2}', "has version 2; this release reads 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(data, cause):
    with pytest.raises(ValueError, match=cause):
        decode(data)


def test_a_merge_keeps_all_that_is_preferred_and_all_else_that_fits():
    generator = random.Random(3)
    for _ in range(200):
        preferred, other = random_tuned(generator), random_tuned(generator)
        merged = merge(preferred, other)
        taken = by_call(preferred).keys()
        displaced = {finding for call, finding in by_call(other).items() if call in taken}
        assert set(merged.findings) == {*preferred.findings, *(set(other.findings) - displaced)}
        assert merged.budget == preferred.budget
        assert decode(encode({GEMM: merged})) == {GEMM: merge(merged, other)}
