"""Process-wide totals, for a server to export."""

import threading

_NAMES = (
    "binaries_compiled",
    "binaries_from_cache",
    "binaries_from_ranks",
    "cache_entries_repaired",
    "compile_seconds",
    "late_compiles",
)
_totals: dict[str, float] = dict.fromkeys(_NAMES, 0)
_lock = threading.Lock()


def count(name: str, amount: float = 1) -> None:
    with _lock:
        _totals[name] += amount


def counters() -> dict[str, float]:
    """Return this process's totals, for a server to export as metrics. They only ever rise.

    Returns:
        The numbers `binaries_compiled`, `binaries_from_cache`, `binaries_from_ranks`,
        `cache_entries_repaired`, `compile_seconds` and `late_compiles`, by name.
    """
    with _lock:
        return dict(_totals)
