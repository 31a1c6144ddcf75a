"""Choose what to delete from a cache. Only files that a store recognises are ever chosen."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from glowplug.cache.contents import Cache, Item

# A younger draft or lock may belong to a process that is still running.
_LEFTOVER_SECONDS = 3600


@dataclass(frozen=True)
class Policy:
    """What to delete, besides what is damaged or left over.

    Measurements that were made with the installed libraries always stay.

    Attributes:
        max_age_seconds: delete what has not been used for this long.
        max_bytes: keep only the most recently used items that fit.
        drop_stale: delete what another toolchain built.
    """

    max_age_seconds: float
    max_bytes: float = math.inf
    drop_stale: bool = False

    def is_unused(self, path: Path) -> bool:
        return _age(path) >= self.max_age_seconds


def choose(cache: Cache, policy: Policy) -> dict[Path, str]:
    """Return the files and folders to delete, each with its reason."""
    chosen: dict[Path, str] = {}
    kept_names: set[str] = set()
    dropped_files: dict[Path, str] = {}
    total_bytes = 0
    for record in sorted(cache.records(), key=lambda record: _age(cache.place_of(record))):
        item = cache.item(record)
        if item is None:
            chosen[cache.place_of(record)] = "damaged"
            continue
        names = {record, *item.files}
        reason = _why_delete(cache, item, policy)
        if reason is None and item.store.holds_measurements:
            # They are small, and only time on a GPU could bring them back.
            continue
        if reason is None:
            # The total keeps growing, so that nothing older than a dropped item is kept.
            total_bytes += cache.size(names - kept_names)
            if total_bytes <= policy.max_bytes:
                kept_names |= names
                continue
            reason = "over the size"
        chosen[cache.place_of(record)] = reason
        dropped_files.update(dict.fromkeys(map(cache.path, item.files), reason))

    kept_files = {cache.path(name) for name in kept_names}
    for store in cache.stores:
        chosen.update(store.shared_files_to_prune(kept_files, dropped_files, policy.is_unused))
        for path in store.leftovers():
            if _age(path) >= _LEFTOVER_SECONDS:
                chosen[path] = "leftover"
    return chosen


def _why_delete(cache: Cache, item: Item, policy: Policy) -> str | None:
    if not cache.holds(item.record):
        return "damaged"
    is_measured = item.store.holds_measurements
    if is_measured and not item.differences():
        return None
    if policy.drop_stale:
        for difference in item.differences():
            # Most changes to the kernels' sources leave most binaries valid, but no measurement.
            if is_measured or difference.field != "kernel sources":
                return f"from another {difference.field}"
    if policy.is_unused(cache.place_of(item.record)):
        return "unused"
    return None


def _age(path: Path) -> float:
    try:
        return max(0.0, time.time() - path.lstat().st_mtime)
    except OSError:
        return 0.0
