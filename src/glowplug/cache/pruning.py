"""Choose what to delete from a cache. Only names that Glowplug or b12x gave are ever chosen."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from glowplug.cache.entries import LAYOUT, LOCKS
from glowplug.cache.items import Cache

# A younger draft or lock may belong to a process that is still running.
_LEFTOVER_SECONDS = 3600
_DRAFT = re.compile(r"\.[0-9a-f]{32}")
_KEY = re.compile(r"[0-9a-f]{64}(\.(o|json|lock))?")


def _age(path: Path) -> float:
    with suppress(OSError):
        return max(0.0, time.time() - path.lstat().st_mtime)
    return 0.0


def choose(
    cache: Cache, seconds: float, stale: bool, max_bytes: float
) -> Iterator[tuple[Path, str]]:
    """Yield paths with the reason for each: damaged, stale, unused, over the size, or leftover."""
    items = {record: cache.item(record) for record in cache.records()}
    ages = {record: _age(cache.place_of(record)) for record in items}
    kept: set[str] = set()
    dropped: dict[Path, str] = {}
    size = 0
    for record in sorted(items, key=ages.__getitem__):
        item = items[record]
        more = cache.size({record, *item.files} - kept) if item else 0
        if item is None or cache.damage(record):
            reason = "damaged"
        elif stale and (fields := [f for f, *_ in item.differences() if f != "kernel sources"]):
            reason = f"from another {fields[0]}"
        elif ages[record] >= seconds:
            reason = "unused"
        elif (size := size + more) > max_bytes:
            reason = "over the size"
        else:
            kept |= {record, *item.files}
            continue
        yield cache.place_of(record), reason
        dropped |= dict.fromkeys(map(cache.path, item.files if item else ()), reason)
    needed = {cache.path(name).with_suffix("") for name in kept}
    for path in cache.library.glob("[0-9a-f][0-9a-f]/*"):
        # What b12x compiled on a GPU, outside any worker, has no receipt.
        # In a folder that the user chose, it may be another program's.
        unused = cache.library == cache.folder / "b12x" and _age(path) >= seconds
        reason = dropped.get(path.with_suffix(".o"), "unused" * unused)
        if reason and _KEY.fullmatch(path.name) and path.with_suffix("") not in needed:
            yield path, reason
    drafts = (*cache.folder.glob(f"{LAYOUT}/.*"), *cache.library.glob("*/.*"))
    for path in (*drafts, *cache.folder.glob(f"{LAYOUT}/{LOCKS}/*")):
        ours = (_KEY if path.parent.name == LOCKS else _DRAFT).fullmatch(path.name)
        if ours and _age(path) >= _LEFTOVER_SECONDS:
            yield path, "leftover"
