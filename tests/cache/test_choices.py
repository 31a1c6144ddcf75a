"""`glowplug cache`, on the choices that tuning has measured."""

import json
import os
import time
import zipfile

import pytest

from glowplug.cache.records import seal
from glowplug.tuning.records import read_records, write_records
from tests.cache.test_bundles import add_triton
from tests.tuning.stored import (
    GEMM,
    H100,
    H200,
    MOE,
    edit,
    kernels_of,
    record_path,
    tuned,
    write_with_versions,
)

FOUND = {GEMM: tuned((1, 8), (9, 16)), MOE: tuned((1, 4))}


@pytest.fixture
def cache(glowplug, monkeypatch):
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")

    def run(folder, *arguments):
        status, out, err = glowplug("cache", *arguments, "--cache-dir", folder, "--json")
        return status, json.loads(out) if out else None, err

    return run


@pytest.fixture
def folder(tmp_path):
    add_triton(tmp_path / "cache", "gemm", 90)
    write_records(tmp_path / "cache", H100, FOUND)
    return tmp_path / "cache"


def test_info_lists_the_choices_of_each_card(cache, folder, glowplug):
    write_records(folder, H200, {GEMM: tuned((1, 8))})
    result = cache(folder, "info")[1]
    assert (result["binaries"], result["choices"]) == (1, 4)
    assert [(each["backend"], each["card"], each["choices"]) for each in result["groups"]] == [
        ("triton", None, 0),
        ("tuning", H100.name, 3),
        ("tuning", H200.name, 1),
    ]
    out = glowplug("cache", "info", "--cache-dir", folder)[1]
    assert "NVIDIA H200, sm90 with 132 SMs" in out
    assert "1 binaries and 4 measured choices" in out


def test_a_bundle_carries_the_choices_of_its_targets(cache, folder, tmp_path):
    write_records(folder, H200, {GEMM: tuned((1, 8))})
    bundle, other = tmp_path / "b.zip", tmp_path / "other"
    assert cache(folder, "export", bundle, "--target", "sm90")[1]["choices"] == 4
    assert cache(folder, "export", bundle, "--target", "h100")[1]["choices"] == 3
    results = [cache(other, "import", bundle, "--strict")[1] for _ in range(2)]
    assert [(each["added"], each["choices_merged"]) for each in results] == [(1, 3), (0, 0)]
    assert read_records(other, H100) == FOUND
    assert not record_path(other, H200).exists()


@pytest.mark.parametrize(
    ("local", "winner"),
    [
        ({"budget": 60.0}, "local"),
        ({"budget": 30.0}, "triton"),
        ({"budget": 5.0}, "triton"),
        ({"budget": 60.0, "complete": False}, "triton"),
    ],
)
def test_importing_merges_and_the_more_thorough_search_wins(cache, folder, tmp_path, local, winner):
    other = tmp_path / "other"
    write_records(other, H100, {GEMM: tuned((1, 8), (17, 32), kernel="local", **local)})
    cache(folder, "export", tmp_path / "b.zip")
    assert cache(other, "import", tmp_path / "b.zip")[0] == 0
    found = read_records(other, H100)
    assert kernels_of(found[GEMM]) == [(1, 8, winner), (9, 16, "triton"), (17, 32, "local")]
    assert found[MOE] == FOUND[MOE]
    assert cache(other, "import", tmp_path / "b.zip")[1]["choices_merged"] == 0


def test_importing_choices_of_other_versions_warns_or_is_refused(cache, folder, tmp_path):
    write_with_versions(folder, H200, FOUND, {"torch": "2.0"})
    cache(folder, "export", bundle := tmp_path / "b.zip")
    assert cache(tmp_path / "other", "import", bundle, "--strict")[0] == 2
    status, _, err = cache(tmp_path / "other", "import", bundle)
    assert (status, "measured choices will be ignored, since torch was 2.0" in err) == (0, True)


def reverse_a_range(record):
    record["subjects"][0]["tuned"]["findings"][0]["choice"]["first"] = 9


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (reverse_a_range, "9-8 is no range"),
        (lambda record: record["about"].update(name="NVIDIA H200"), "a record for another GPU"),
        (lambda record: record.update(files={"extra.json": ""}), "no place in a cache"),
    ],
)
def test_a_bundle_with_unsound_choices_changes_nothing(cache, tmp_path, change, cause):
    write_records(tmp_path, H100, FOUND)
    cache(tmp_path, "export", bundle := tmp_path / "b.zip")
    with zipfile.ZipFile(bundle) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    ((name, record),) = manifest["records"].items()
    change(record)
    with zipfile.ZipFile(bundle, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | {"records": {name: seal(record)}}))
    status, _, err = cache(tmp_path / "other", "import", bundle)
    assert (status, cause in err, (tmp_path / "other").exists()) == (2, True, False), err


def test_verify_finds_unsound_choices_and_importing_repairs_them(cache, folder, tmp_path):
    cache(folder, "export", tmp_path / "b.zip")
    edit(path := record_path(folder, H100), reverse_a_range)
    status, result, _ = cache(folder, "verify")
    assert (status, result["damaged"]) == (1, [str(path.relative_to(folder))])
    cache(folder, "import", tmp_path / "b.zip")
    assert (cache(folder, "verify")[0], read_records(folder, H100)) == (0, FOUND)


def test_prune_keeps_the_choices_that_apply(cache, folder):
    def reasons(*arguments):
        return cache(folder, "prune", *arguments)[1]["reasons"]

    unused = write_with_versions(folder, H100, FOUND, {"torch": "2.0"})
    write_with_versions(folder, H100, FOUND, {"kernel sources": "earlier"})
    later = write_with_versions(folder, H100, FOUND, {"glowplug": "99"})
    edit(later, lambda record: record.update(version=2, subjects="of another form"))
    write_with_versions(folder, H200, FOUND, {}).write_text("{")
    (draft := unused.with_name("." + "0" * 32)).touch()
    for path in unused, draft, record_path(folder, H100):
        os.utime(path, (time.time() - 400 * 86400,) * 2)

    assert reasons() == {"unused": 1, "damaged": 1, "leftover": 1}
    assert cache(folder, "info")[1]["choices"] == 6
    assert reasons("--max-mib", 0) == {"over the size": 1}
    assert reasons("--stale") == {"from another kernel sources": 1, "from another glowplug": 1}
    assert reasons("--days", 0, "--stale") == {}
    assert read_records(folder, H100) == FOUND
