"""`glowplug cache`."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from glowplug._util.drafts import replacing
from glowplug._util.files import check_output
from glowplug._util.text import printable
from glowplug.backends import open_cache
from glowplug.cache import pruning
from glowplug.cache.bundle import open_bundle, write_bundle
from glowplug.cache.contents import Cache, Item, count_binaries, differences
from glowplug.cache.entries import RECORD
from glowplug.cache.folders import cache_folder, remove
from glowplug.cli import options
from glowplug.cli.output import print_json, print_table, say
from glowplug.target import Target, stands_for
from glowplug.tuning.record_store import ChoiceStore, count_choices

VERSION = 1
_MIB = 2**20
_DAY_SECONDS = 24 * 3600

app = Typer(
    help="Look after the cache of binaries and measured choices, and move it.",
    rich_markup_mode=None,
)
BundleFile = Annotated[str, Argument(metavar="BUNDLE", help="The bundle's file.")]


def _open(cache_dir: str | None) -> Cache:
    """Return the cache with the back ends' stores, and with that of measured choices."""
    folder = cache_folder(cache_dir)
    return Cache(folder, [*open_cache(folder).stores, ChoiceStore(folder)])


@app.command()
def info(cache_dir: options.CacheDir = None, json: options.Json = False) -> int:
    """Show what the cache holds, by back end, target and toolchain."""
    cache = _open(cache_dir)
    items = cache.items()
    groups, rows = [], []
    for alike in _group_by_origin(items):
        first = alike[0]
        num_binaries = count_binaries(alike)
        num_bytes = cache.size(name for item in alike for name in (item.record, *item.files))
        found = first.differences()
        groups.append(
            {
                "backend": first.store.backend,
                "target": first.target,
                "card": _card_of(first),
                "binaries": num_binaries,
                "choices": count_choices(alike),
                "bytes": num_bytes,
                "toolchain": first.about["toolchain"],
                "differences": [difference._asdict() for difference in found],
            }
        )
        toolchain = [str(difference) for difference in found] or "this one"
        target, held = first.target, str(num_binaries)
        if first.store.holds_measurements:
            target, held = f"{_card_of(first)}, {target}", f"{count_choices(alike)} choices"
        rows.append([first.store.backend, target, held, _mib(num_bytes), toolchain])
    if rows and not json:
        print_table(("back end", "target", "binaries", "size", "toolchain"), rows)
    total_binaries = count_binaries(items)
    total_bytes = sum(group["bytes"] for group in groups)
    line = f"{cache.folder}: {_contents_of(items)}, {_mib(total_bytes)}"
    _print_result(
        cache,
        line,
        json,
        binaries=total_binaries,
        choices=count_choices(items),
        bytes=total_bytes,
        groups=groups,
    )
    return 0


def _group_by_origin(items: Iterable[Item]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        gpu = item.target, _card_of(item) or ""
        groups[item.store.backend, gpu, str(item.about["toolchain"])].append(item)
    return [groups[origin] for origin in sorted(groups)]


def _card_of(item: Item) -> str | None:
    """Return the name of the card that an item was measured on. A binary has none."""
    return item.about["name"][:80] if item.store.holds_measurements else None


def _contents_of(items: Sequence[Item]) -> str:
    binaries, num_choices = f"{count_binaries(items)} binaries", count_choices(items)
    return f"{binaries} and {num_choices} measured choices" if num_choices else binaries


@app.command()
def verify(cache_dir: options.CacheDir = None, json: options.Json = False) -> int:
    """Check every file against its checksum. Exits 1 if one fails."""
    cache = _open(cache_dir)
    if not cache.folder.is_dir():
        raise ValueError(f"{cache.folder}: no such folder")
    num_entries = len(list(cache.records()))
    damaged = _damaged_files(cache)
    for name in dict.fromkeys(damaged.values()):
        say(f"damaged: {cache.path(name)}")
    line = f"{num_entries} entries, {len(damaged)} damaged"
    if damaged:
        line += "; the next warmup that needs them repairs them"
    if any(cache.store_of(record).holds_measurements for record in damaged):
        line += ", but measured choices need tuning again"
    _print_result(cache, line, json, entries=num_entries, damaged=list(damaged.values()))
    return 1 if damaged else 0


def _damaged_files(cache: Cache) -> dict[str, str]:
    """Return, for each record that is not sound, the name of a damaged file."""
    files = {record: cache.damaged_file(record) for record in cache.records()}
    return {record: name for record, name in files.items() if name is not None}


@app.command()
def export(
    bundle: BundleFile,
    target: Annotated[
        list[str] | None, Option(help="Only this architecture or card; repeatable.")
    ] = None,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> int:
    """Write the cache's sound binaries and measured choices to one file."""
    cache = _open(cache_dir)
    path = check_output(bundle)
    wanted = [Target.parse(name) for name in target or ()]
    damaged = _damaged_files(cache)
    items = [item for item in cache.items() if item.record not in damaged]
    if wanted:
        items = _items_for(wanted, items, cache.folder)
    if not items:
        raise ValueError(f"{cache.folder} has no binaries; `glowplug warmup` builds them")
    if damaged:
        say(f"warning: {len(damaged)} damaged entries are left out")
    _warn_of_unlisted_binaries(cache)

    with replacing(path) as draft:
        write_bundle(draft, cache, items)
    count, size, targets = count_binaries(items), path.stat().st_size, _targets_of(items)
    line = f"{path}: {_contents_of(items)} for {', '.join(targets)}, {_mib(size)}"
    _print_result(
        cache,
        line,
        json,
        binaries=count,
        choices=count_choices(items),
        bytes=size,
        targets=targets,
        damaged=len(damaged),
    )
    return 0


def _items_for(targets: Sequence[Target], items: Sequence[Item], folder: Path) -> list[Item]:
    for target in targets:
        if not any(_suits(item, target) for item in items):
            raise ValueError(f"{folder} has no binaries for {target.name}")
    return [item for item in items if any(_suits(item, target) for target in targets)]


def _suits(item: Item, target: Target) -> bool:
    if item.about["arch"] != target.arch:
        return False
    if not target.names_a_card:
        return True
    card = _card_of(item)
    if card is not None and not stands_for(target, card):
        return False
    return item.about.get("sms") in (None, target.sm_count)


def _warn_of_unlisted_binaries(cache: Cache) -> None:
    listed = {cache.path(name) for item in cache.items() for name in item.files}
    for store in cache.stores:
        unlisted = store.unlisted_binaries(listed)
        if unlisted:
            say(
                f"warning: {len(unlisted)} of {store.backend}'s binaries are left out: "
                "no warmup built them ahead"
            )
    folders = {record.parents[1].name for record in cache.folder.glob(f"*/*/{RECORD}")}
    for name in sorted(folders - {store.prefix for store in cache.stores}):
        say(f"warning: the folder {name} is left out: its back end is not installed as a plugin")


@app.command("import")
def import_bundle(
    bundle: BundleFile,
    strict: Annotated[
        bool, Option("--strict", help="Refuse a bundle from another toolchain.")
    ] = False,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> int:
    """Check a bundle and add its content. It is executable code: take only one that you trust."""
    cache = _open(cache_dir)
    path = Path(os.path.expanduser(bundle))
    if not os.path.isfile(path):
        raise ValueError(f"{bundle}: no such file")
    with open_bundle(path, bundle, cache) as opened:
        items = opened.items
        found = differences(items)
        if found and strict:
            raise ValueError(f"{bundle} is from another toolchain: {'; '.join(map(str, found))}")
        added = opened.install(items)
    for difference in found:
        if difference.backend == ChoiceStore.backend:
            say(f"warning: measured choices will be ignored, since {difference}")
        else:
            say(f"warning: {difference.backend} may compile again, since {difference}")
    count, num_added, targets = count_binaries(items), count_binaries(added), _targets_of(items)
    line = f"{cache.folder}: {num_added} of {count} binaries added, for {', '.join(targets)}"
    num_merged = count_choices(added)
    if num_merged:
        line += f"; {num_merged} measured choices merged"
    _print_result(
        cache,
        line,
        json,
        binaries=count,
        choices=count_choices(items),
        choices_merged=num_merged,
        added=num_added,
        targets=targets,
        differences=[difference._asdict() for difference in found],
    )
    return 0


@app.command()
def prune(
    days: Annotated[float, Option(help="Delete what has not been used for this long.")] = 30,
    max_mib: Annotated[float | None, Option(help="Keep the most recently used that fit.")] = None,
    stale: Annotated[bool, Option("--stale", help="Delete what another toolchain built.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Delete nothing.")] = False,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> int:
    """Delete what is damaged, left over or long unused."""
    for name, value in ("--days", days), ("--max-mib", max_mib):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must not be negative, got {value}")
    cache = _open(cache_dir)
    policy = pruning.Policy(
        max_age_seconds=days * _DAY_SECONDS,
        max_bytes=math.inf if max_mib is None else max_mib * _MIB,
        drop_stale=stale,
    )
    chosen = pruning.choose(cache, policy)
    size = sum(_bytes_at(path) for path in chosen)
    if not dry_run:
        for path in chosen:
            remove(path)
    reasons = Counter(chosen.values())
    summary = ", ".join(f"{count} {reason}" for reason, count in reasons.items()) or "nothing"
    line = f"{'Would delete' if dry_run else 'Deleted'} {summary}: {_mib(size)}"
    _print_result(
        cache, line, json, removed=len(chosen), bytes=size, reasons=reasons, dry_run=dry_run
    )
    return 0


def _bytes_at(path: Path) -> int:
    files = path.glob("*") if path.is_dir() else [path]
    return sum(file.lstat().st_size for file in files)


def _targets_of(items: Iterable[Item]) -> list[str]:
    return sorted({item.target for item in items})


def _mib(num_bytes: int) -> str:
    return f"{num_bytes / _MIB:.1f} MiB"


def _print_result(cache: Cache, line: str, as_json: bool, **fields: Any) -> None:
    """Print `fields` as JSON, or else `line`."""
    if as_json:
        print_json({"version": VERSION, "folder": str(cache.folder), **fields})
    else:
        print(printable(line))
