"""Measured choices in the cache: which record applies, and what becomes of a bad one."""

import errno
import json
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import glowplug as gp
from glowplug.backends import library_versions
from glowplug.backends.b12x import cache as b12x_cache
from glowplug.backends.triton.tables import built_in_table
from glowplug.tuning import record_store
from glowplug.tuning.records import read_records, write_records
from tests.support import python
from tests.tuning.stored import (
    GEMM,
    H100,
    H200,
    MOE,
    RTX5090,
    edit,
    kernels_of,
    record_path,
    tuned,
    write_with_versions,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FOUND = {GEMM: tuned((1, 8), (9, 16))}


def only_warning(folder, target):
    """Read twice, as a start may. Nothing must be found, and one warning must say why."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert read_records(folder, target) == read_records(folder, target) == {}
    (warning,) = caught
    assert warning.category is RuntimeWarning
    return str(warning.message)


def test_a_cache_without_records_asks_for_no_version_and_stays_untouched(tmp_path, monkeypatch):
    monkeypatch.setattr(record_store, "library_versions", lambda arch: 1 / 0)
    write_records(tmp_path, RTX5090, {})
    assert read_records(tmp_path, RTX5090) == read_records(tmp_path / "missing", RTX5090) == {}
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_a_start_without_records_imports_nothing(tmp_path):
    program = """
import pathlib, sys, glowplug as gp
from glowplug.tuning.records import read_records
assert read_records(pathlib.Path(sys.argv[1]), gp.Target.parse("sm120")) == {}
print({"triton", "msgspec", "tomlkit"} & sys.modules.keys())
"""
    assert python("-c", program, tmp_path).stdout.strip() == "set()"


def test_each_card_has_its_own_record_and_its_name_finds_it(tmp_path):
    spark = gp.Target("NVIDIA GB10", 121, 48, 101376)
    cards = {"rtx5090": RTX5090, "h100": H100, "h200": H200, "dgx-spark": spark}
    for name, card in cards.items():
        write_records(tmp_path, card, {GEMM: tuned((1, 8), kernel=name)})
    for name, card in cards.items():
        for target in card, gp.Target.parse(name):
            assert kernels_of(read_records(tmp_path, target)[GEMM]) == [(1, 8, name)]
    assert read_records(tmp_path, gp.Target.parse("sm120")) == read_records(tmp_path, RTX5090)
    with pytest.warns(RuntimeWarning, match="2 cards .* those of NVIDIA H100 80GB HBM3 are used"):
        assert read_records(tmp_path, gp.Target.parse("sm90")) == read_records(tmp_path, H100)


@pytest.mark.parametrize(
    ("measured_on", "target"),
    [
        (H200, H100),
        (H200, gp.Target.parse("h100")),
        (RTX5090, gp.Target.parse("rtx5080")),
        (RTX5090, replace(RTX5090, sm_count=85)),
        (RTX5090, replace(RTX5090, name="NVIDIA GeForce RTX 5090 D")),
    ],
)
def test_another_cards_record_is_ignored(tmp_path, measured_on, target):
    write_records(tmp_path, measured_on, FOUND)
    message = only_warning(tmp_path, target)
    assert f"they are from {measured_on.name} (sm{measured_on.arch} with" in message
    assert f"this is {target.name} (sm{target.arch} with {target.sm_count} SMs)" in message


@pytest.mark.parametrize(
    "library", ["glowplug", "torch", "CUDA", "triton", "ptxas", "kernel sources", "variant tables"]
)
def test_a_record_of_other_versions_is_ignored_until_there_is_one_of_these(tmp_path, library):
    write_records(tmp_path, H100, FOUND)
    write_with_versions(tmp_path, RTX5090, FOUND, {library: "old\x1b[2J"})
    here = library_versions(120)[library]
    assert only_warning(tmp_path, RTX5090).endswith(f"{library} was old\\x1b[2J and is {here} here")
    write_records(tmp_path, RTX5090, {MOE: tuned()})
    for target in RTX5090, gp.Target.parse("rtx5090"):
        assert read_records(tmp_path, target) == {MOE: tuned()}


def test_the_versions_follow_torch_and_the_content_of_the_tables(tmp_path, monkeypatch):
    built_in, table = library_versions(120), built_in_table(120)
    assert (built_in["torch"], built_in["CUDA"]) == (torch.__version__, torch.version.cuda)
    section = table.sections["gemm.nvfp4"]
    changed = replace(section, quantize_above=section.quantize_above + 1)
    (tmp_path / "same.toml").write_text(table.to_toml())
    (tmp_path / "other.toml").write_text(table.with_section("gemm.nvfp4", changed).to_toml())
    monkeypatch.setenv("GLOWPLUG_TABLES", str(tmp_path / "same.toml"))
    assert library_versions(120) == built_in
    monkeypatch.setenv("GLOWPLUG_TABLES", str(tmp_path / "other.toml"))
    assert dict(library_versions(120).items() - built_in.items()).keys() == {"variant tables"}


def test_b12x_counts_only_where_it_can_run(monkeypatch):
    def of_b12x(arch):
        return {name for name in library_versions(arch) if name.startswith("b12x: ")}

    facts = {"python": "3.11", "CC": "gcc", "torch": "2", "cuda-bindings": "13"}
    monkeypatch.setattr(b12x_cache, "toolchain", lambda: facts)
    assert of_b12x(120) == set()
    facts |= {"b12x": "1.5.1", "b12x sources": "ab"}
    assert of_b12x(120) == {"b12x: b12x", "b12x: b12x sources", "b12x: cuda-bindings"}
    assert of_b12x(90) == set()


def editing(change):
    return lambda path: edit(path, change)


def editing_choice(**fields):
    return editing(lambda it: it["subjects"][0]["tuned"]["findings"][0]["choice"].update(fields))


def make_huge(path):
    with path.open("ab") as file:
        file.truncate(2**30)


def make_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "not valid JSON"),
        (lambda path: path.write_text(path.read_text().replace("9.5", "1.5")), "its checksum"),
        (lambda path: path.write_text("[]"), "expected a JSON object"),
        (lambda path: path.write_text('{"a":' * 10**5), "nested too deeply"),
        (make_huge, "larger than the limit of 16 MiB"),
        (make_folder, "no such file"),
        (editing(lambda it: it.update(version=2)), "has version 2; this release reads 1"),
        (editing(lambda it: it.update(about=3)), "about: Expected `object`, got `int`"),
        (editing(lambda it: it["about"].update(sms=84)), "a record for another GPU"),
        (editing(lambda it: it["subjects"].extend(it["subjects"])), "listed twice"),
        (editing_choice(first="1"), "Expected `int`, got `str`"),
        (editing_choice(first=9), "9-8 is no range"),
        (editing_choice(last=12), "the ranges 1-12 and 9-16 overlap"),
        (editing_choice(settings=[["warps", 4], ["warps", 8]]), "has a setting twice"),
    ],
)
def test_a_damaged_record_is_ignored_and_the_next_write_replaces_it(tmp_path, damage, cause):
    write_records(tmp_path, RTX5090, FOUND)
    damage(path := record_path(tmp_path, RTX5090))
    for target in RTX5090, gp.Target.parse("rtx5090"):
        # A process gives a warning only once for a folder.
        (moved := tmp_path / target.name).mkdir()
        shutil.move(path.parent, moved)
        message = only_warning(moved, target)
        assert cause in message
        assert path.name in message
        shutil.move(moved / path.parent.name, path.parent)
    write_records(tmp_path, RTX5090, {MOE: tuned()})
    assert read_records(tmp_path, RTX5090) == {MOE: tuned()}


def test_another_cards_record_under_our_name_is_ignored(tmp_path):
    write_records(tmp_path, H200, FOUND)
    record_path(tmp_path, H200).rename(record_path(tmp_path, H100))
    assert "a record for another GPU" in only_warning(tmp_path, H100)


def test_new_findings_replace_those_for_the_same_calls(tmp_path):
    write_records(tmp_path, H100, {GEMM: tuned((1, 8), (9, 16), (17, 32)), MOE: tuned((1, 1))})
    write_records(tmp_path, H100, {GEMM: tuned((5, 9), kernel="vendor", budget=1.0)})
    found = read_records(tmp_path, H100)
    assert kernels_of(found[GEMM]) == [(5, 9, "vendor"), (17, 32, "triton")]
    assert (found[GEMM].budget, found[MOE]) == (1.0, tuned((1, 1)))


def test_unsound_findings_are_not_written(tmp_path):
    write_records(tmp_path, H100, FOUND)
    with pytest.raises(ValueError, match="overlap"):
        write_records(tmp_path, H100, {MOE: tuned((1, 4), (4, 8))})
    assert read_records(tmp_path, H100) == FOUND


def test_a_read_only_cache_warns_and_keeps_its_record(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    write_records(tmp_path, H100, FOUND)
    # File modes would not stop root.
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(RuntimeWarning, match=r"cannot keep .* \(Read-only file system\)"):
        write_records(tmp_path, H100, {MOE: tuned()})
    assert read_records(tmp_path, H100) == FOUND


def test_a_folder_that_cannot_be_made_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="the next start will not have them"):
        write_records(tmp_path / "file" / "cache", H100, FOUND)
    assert read_records(tmp_path / "file" / "cache", H100) == {}


def test_threads_that_write_at_once_lose_nothing(tmp_path):
    together = threading.Barrier(4)

    def write(first):
        together.wait()
        for tokens in range(first, 21, 4):
            write_records(tmp_path, H100, {GEMM: tuned((tokens, tokens))})
            assert (tokens, tokens, "triton") in kernels_of(read_records(tmp_path, H100)[GEMM])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(1, 5)))
    assert read_records(tmp_path, H100) == {GEMM: tuned(*((n, n) for n in range(1, 21)))}


WRITE_IN_PROCESSES = """
import multiprocessing, pathlib, sys
from glowplug.tuning.records import write_records
from tests.tuning.stored import GEMM, H100, tuned

def write(first):
    for tokens in range(first, 121, 4):
        write_records(pathlib.Path(sys.argv[1]), H100, {GEMM: tuned((tokens, tokens))})

with multiprocessing.get_context("fork").Pool(4) as pool:
    pool.map(write, range(1, 5), chunksize=1)
"""


@pytest.mark.full
def test_processes_that_write_at_once_lose_nothing(tmp_path):
    python("-c", WRITE_IN_PROCESSES, tmp_path)
    assert read_records(tmp_path, H100) == {GEMM: tuned(*((n, n) for n in range(1, 121)))}
    assert json.loads(record_path(tmp_path, H100).read_text())["about"]["name"] == H100.name


def test_choices_made_without_the_vendor_route_do_not_replace_it(tmp_path, monkeypatch):
    found = {GEMM: tuned((257, 512))}
    monkeypatch.setenv("GLOWPLUG_VENDOR", "0")
    write_records(tmp_path, RTX5090, found)
    assert read_records(tmp_path, RTX5090) == found
    monkeypatch.delenv("GLOWPLUG_VENDOR")
    with pytest.warns(RuntimeWarning, match="ignored: .*vendor route"):
        assert read_records(tmp_path, RTX5090) == {}
