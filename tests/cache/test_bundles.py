"""`glowplug cache`, on entries of both back ends. Their bytes need not be real for this."""

import hashlib
import json
import os
import random
import time
import tracemalloc
import zipfile

import pytest

from glowplug.backends.b12x.cache import read_receipt, write_receipt
from glowplug.cache import archives
from glowplug.cache.records import seal
from glowplug.jit.store import TritonStore
from glowplug.jit.toolchain import described_toolchain
from tests.cache.starts import contents
from tests.support import ROOT

JOB = {"bucket": [1]}


def add_triton(folder, name, arch, **toolchain):
    entry = TritonStore(folder).entry(hashlib.sha256(f"{name}{arch}".encode()).hexdigest())
    about = {"name": name, "arch": arch, "toolchain": described_toolchain(arch) | toolchain}
    entry.write({f"{name}.cubin": random.randbytes(2**17), f"{name}.json": b"{}"}, about)
    return entry


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    for name, arch in ("gemm", 120), ("attention", 120), ("gemm", 90):
        add_triton(tmp_path / "cache", name, arch)
    path = tmp_path / "cache" / "b12x" / "ab" / ("ab" * 32 + ".o")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"object")
    path.with_suffix(".json").write_text("{}")
    answer = {"binaries": {str(path): "Gemm"}, "scratch_bytes": 7}
    write_receipt(path.parents[1], JOB, answer, {"name": "gemm [1]", "arch": 120, "sms": 170})
    return tmp_path / "cache"


@pytest.fixture
def cache(glowplug):
    def run(folder, *arguments):
        status, out, err = glowplug("cache", *arguments, "--cache-dir", folder, "--json")
        return status, json.loads(out) if out else None, err

    return run


def relative(folder):
    return {path.relative_to(folder): data for path, data in contents(folder).items()}


def test_a_bundle_carries_every_target_and_back_end(cache, folder, tmp_path, glowplug):
    bundle, other = tmp_path / "all.zip", tmp_path / "other"
    assert cache(folder, "export", bundle)[1]["targets"] == ["sm120", "sm120 with 170 SMs", "sm90"]
    assert [cache(other, "import", bundle)[1]["added"] for _ in range(2)] == [4, 0]
    assert relative(other) == relative(folder)
    assert read_receipt(other / "b12x", JOB)["scratch_bytes"] == 7
    next(other.rglob("*.o")).write_bytes(b"")
    assert (cache(other, "verify")[0], cache(other, "import", bundle)[1]["added"]) == (1, 1)
    groups = cache(other, "info")[1]["groups"]
    assert [(g["backend"], g["binaries"], g["differences"]) for g in groups] == [
        ("b12x", 1, []),
        ("triton", 2, []),
        ("triton", 1, []),
    ]
    assert "this one" in glowplug("cache", "info", "--cache-dir", other)[1]
    for targets, count in (["h100"], 1), (["RTX5090"], 3), (["rtx5080", "sm90"], 3):
        assert (
            cache(folder, "export", bundle, *(f"--target={t}" for t in targets))[1]["binaries"]
            == count
        )
    assert cache(folder, "export", bundle, "--target", "sm89")[0] == 2
    assert cache(tmp_path / "none", "export", bundle)[0] == 2


def test_version_1_of_the_bundle(cache, tmp_path, monkeypatch):
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    status, result, err = cache(tmp_path, "import", ROOT / "tests" / "data" / "bundle-v1.zip")
    assert (status, result["added"], cache(tmp_path, "verify")[0]) == (0, 2, 0)
    assert "triton was 3.0.0 and is" in err


def test_another_toolchain_is_reported_by_its_field(cache, folder, tmp_path):
    add_triton(folder, "old", 90, ptxas="12.1\x1b[2J")
    cache(folder, "export", tmp_path / "b.zip")
    status, _, err = cache(tmp_path / "other", "import", tmp_path / "b.zip", "--strict")
    assert (status, (tmp_path / "other").exists(), "ptxas was 12.1\\x1b" in err) == (2, False, True)
    status, result, err = cache(tmp_path / "other", "import", tmp_path / "b.zip")
    assert (status, [d["field"] for d in result["differences"]], "ptxas was" in err) == (
        0,
        ["ptxas"],
        True,
    )


def first(members, suffix):
    return next(name for name in members if name.endswith(suffix))


def moved_record(members, manifest):
    manifest["records"]["v1/../../entry.json"] = manifest["records"].popitem()[1]


def moved_file(members, manifest):
    record = first(manifest["records"], "entry.json")
    manifest["records"][record] = seal(
        manifest["records"][record] | {"files": {"../../x.cubin": ""}}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update({first(m, ".o"): b"OBJECT"}), "fails its checksum"),
        (lambda m, _: m.update({first(m, ".o"): b""}), "not of the size"),
        (lambda m, _: m.pop(first(m, ".cubin")), "in only one of"),
        (lambda m, _: m.update({"../outside": b""}), "in only one of"),
        (lambda m, _: m.update({first(m, ".o"): bytes(2**26 + 1)}), "limit of 64 MiB"),
        (lambda m, _: m.update({"manifest.json": b"[" * 10**5}), "recursion"),
        (lambda _, manifest: manifest.update(version=2), "has version 2; this release reads 1"),
        (lambda _, manifest: manifest.update(records=[]), "`array` - at `$.records`"),
        (moved_record, "no place in a cache"),
        (moved_file, "no place in a cache"),
    ],
)
def test_a_bad_bundle_changes_nothing(cache, folder, tmp_path, change, message):
    cache(folder, "export", bundle := tmp_path / "b.zip")
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members, manifest := json.loads(members.pop("manifest.json")))
    with zipfile.ZipFile(bundle, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in ({"manifest.json": json.dumps(manifest)} | members).items():
            archive.writestr(name, data)
    before = contents(tmp_path)
    status, _, err = cache(tmp_path / "other", "import", bundle)
    assert (status, message in err, (tmp_path / "other").exists()) == (2, True, False), err
    assert contents(tmp_path) == before


def test_a_bundle_with_any_byte_changed_or_cut_is_refused_or_as_good(cache, folder, tmp_path):
    cache(folder, "export", bundle := tmp_path / "b.zip")
    data, generator = bundle.read_bytes(), random.Random(0)
    for number in range(60):
        at = generator.randrange(len(data) - 3000 if number % 2 else 0, len(data))
        rest = (
            bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :] if number % 5 else b""
        )
        bundle.write_bytes(data[:at] + rest)
        status = cache(other := tmp_path / str(number), "import", bundle)[0]
        assert (status, relative(other)) in [(2, {}), (0, relative(folder))]


def zipped_again(bundle, method, rename, extra=()):
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(bundle, "w", method) as archive:
        for name in sorted({name.rpartition("/")[0] + "/" for name in members if "/" in name}):
            archive.writestr(rename(name), b"")
        for name, data in members.items():
            archive.writestr(rename(name), data)
        for name in extra:
            archive.writestr(name, b"from a desktop")


@pytest.mark.parametrize(
    ("method", "rename", "extra"),
    [
        (zipfile.ZIP_STORED, "./{}".format, ()),
        (zipfile.ZIP_BZIP2, lambda name: name.replace("/", "\\"), ["v1\\Thumbs.db"]),
        (zipfile.ZIP_LZMA, "home/me/kernels/{}".format, ["home/", "home/me/"]),
        (
            zipfile.ZIP_DEFLATED,
            "k/{}".format,
            ["__MACOSX/k/._manifest.json", ".DS_Store", "k/v1/.DS_Store", "k/._v1"],
        ),
    ],
)
def test_a_bundle_that_was_zipped_again_imports(cache, folder, tmp_path, method, rename, extra):
    cache(folder, "export", bundle := tmp_path / "b.zip")
    zipped_again(bundle, method, rename, extra)
    assert cache(other := tmp_path / "other", "import", bundle)[0] == 0
    assert relative(other) == relative(folder)


def test_a_file_beside_a_bundle_s_folder_is_refused(cache, folder, tmp_path):
    cache(folder, "export", bundle := tmp_path / "b.zip")
    zipped_again(bundle, zipfile.ZIP_STORED, "k/{}".format, ["notes.txt"])
    status, _, err = cache(tmp_path / "other", "import", bundle)
    assert (status, "'notes.txt' lies outside" in err) == (2, True)


@pytest.mark.parametrize("method", archives.METHODS)
def test_a_file_that_understates_its_size_is_not_unpacked(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "b.zip", "w", method) as archive:
        archive.writestr("large", bytes(2**23))
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        member = archive.getinfo("large")
        member.file_size = 10
        tracemalloc.start()
        with pytest.raises(archives.ERRORS, match="CRC"):
            archives.read_file(archive, member)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    # LZMA's dictionary alone takes 8 MiB.
    assert peak_bytes < 2**22 + (2**23 if method == zipfile.ZIP_LZMA else 0)


def test_prune(cache, folder):
    def age(path, days):
        os.utime(path, (time.time() - days * 86400,) * 2)

    def reasons(*arguments):
        return cache(folder, "prune", *arguments)[1]["reasons"]

    strangers = [folder / "notes.txt", folder / "v1" / "notes", folder / "b12x" / "ab" / "notes"]
    drafts = [folder / "v1" / f".{digit * 32}" for digit in "01"]
    for path in *strangers, *drafts:
        path.touch()
        age(path, 99 * (path != drafts[1]))
    age(add_triton(folder, "unused", 90).path, 31)
    age(add_triton(folder, "older", 90).path, 2)
    (add_triton(folder, "damaged", 90).path / "damaged.json").unlink()
    add_triton(folder, "stale", 90, triton="3.0.0")
    assert reasons("--dry-run") == reasons() == {"damaged": 1, "unused": 1, "leftover": 1}
    assert reasons("--stale") == {"from another triton": 1}
    assert reasons("--max-mib", 0.45) == {"over the size": 1}
    assert not list(folder.rglob("older.cubin"))
    assert (cache(folder, "verify")[0], cache(folder, "prune", "--days", -1)[0]) == (0, 2)
    reasons("--days", 0)
    assert set(contents(folder)) == {*strangers, drafts[1]}
