"""`glowplug cache`."""

import math
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from glowplug._util.files import check_output, replacing
from glowplug._util.text import printable
from glowplug.cache import pruning
from glowplug.cache.bundle import open_bundle, write_bundle
from glowplug.cache.entries import cache_folder, remove
from glowplug.cache.items import Cache, Item, count_binaries, describe, differences
from glowplug.cli import options
from glowplug.cli.output import print_json, print_table, say
from glowplug.target import Target

VERSION = 1
app = Typer(help="Look after the cache of binaries, and move it.", rich_markup_mode=None)
BundleFile = Annotated[str, Argument(metavar="BUNDLE", help="The bundle's file.")]


def _answer(json: bool, cache: Cache, line: str, **facts: Any) -> None:
    if json:
        print_json({"version": VERSION, "folder": str(cache.folder), **facts})
    else:
        print(printable(line))


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"


def _groups(cache: Cache, items: list[Item]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.backend, item.target, str(item.about["toolchain"])].append(item)
    return [
        {
            "backend": backend,
            "target": target,
            "binaries": count_binaries(some),
            "bytes": cache.size(name for item in some for name in (item.record, *item.files)),
            "toolchain": some[0].about["toolchain"],
            "differences": differences(some[:1]),
        }
        for (backend, target, _), some in sorted(groups.items())
    ]


def _damaged(cache: Cache) -> dict[str, str]:
    return {record: name for record in cache.records() if (name := cache.damage(record))}


@app.command()
def info(cache_dir: options.CacheDir = None, json: options.Json = False) -> int:
    """Show what the cache holds, by back end, target and toolchain."""
    cache = Cache.at(cache_folder(cache_dir))
    groups = _groups(cache, items := cache.items())
    if groups and not json:
        rows = (
            [
                g["backend"],
                g["target"],
                g["binaries"],
                _size(g["bytes"]),
                [*map(describe, g["differences"])] or "this one",
            ]
            for g in groups
        )
        print_table(("back end", "target", "binaries", "size", "toolchain"), rows)
    count, size = count_binaries(items), sum(group["bytes"] for group in groups)
    line = f"{cache.folder}: {count} binaries, {_size(size)}"
    _answer(json, cache, line, binaries=count, bytes=size, groups=groups)
    return 0


@app.command()
def verify(cache_dir: options.CacheDir = None, json: options.Json = False) -> int:
    """Check every file against its checksum. Exits 1 if one fails."""
    cache = Cache.at(cache_folder(cache_dir))
    if not cache.folder.is_dir():
        raise ValueError(f"{cache.folder}: no such folder")
    checked, damaged = len(list(cache.records())), _damaged(cache)
    for name in dict.fromkeys(damaged.values()):
        say(f"damaged: {cache.path(name)}")
    advice = "; the next warmup that needs them repairs them" * bool(damaged)
    line = f"{checked} entries, {len(damaged)} damaged{advice}"
    _answer(json, cache, line, entries=checked, damaged=list(damaged.values()))
    return int(bool(damaged))


@app.command()
def export(
    bundle: BundleFile,
    target: Annotated[
        list[str] | None, Option(help="Only this architecture or card; repeatable.")
    ] = None,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> int:
    """Write the cache's sound binaries to one file."""
    cache, path = Cache.at(cache_folder(cache_dir)), check_output(bundle)
    wanted, damaged = [Target.parse(name) for name in target or ()], _damaged(cache)
    items = [item for item in cache.items() if item.record not in damaged]

    def suits(item: Item, card: Target) -> bool:
        any_card = card.name == f"sm{card.arch}"
        return item.about["arch"] == card.arch and (
            any_card or item.about.get("sms") in (None, card.sm_count)
        )

    for card in wanted:
        if not any(suits(item, card) for item in items):
            raise ValueError(f"{cache.folder} has no binaries for {card.name}")
    if not (items := [i for i in items if not wanted or any(suits(i, card) for card in wanted)]):
        raise ValueError(f"{cache.folder} has no binaries; `glowplug warmup` builds them")
    if damaged:
        say(f"warning: {len(damaged)} damaged entries are left out")
    listed = {cache.path(name) for item in cache.items() for name in item.files}
    if loose := set(cache.library.glob("*/*.o")) - listed:
        say(f"warning: {len(loose)} of b12x's binaries are left out: no warmup built them ahead")
    with replacing(path) as draft:
        write_bundle(draft, cache, items)
    count, size, targets = (
        count_binaries(items),
        path.stat().st_size,
        sorted({item.target for item in items}),
    )
    line = f"{path}: {count} binaries for {', '.join(targets)}, {_size(size)}"
    _answer(json, cache, line, binaries=count, bytes=size, targets=targets, damaged=len(damaged))
    return 0


@app.command("import")
def import_bundle(
    bundle: BundleFile,
    strict: Annotated[
        bool, Option("--strict", help="Refuse a bundle from another toolchain.")
    ] = False,
    cache_dir: options.CacheDir = None,
    json: options.Json = False,
) -> int:
    """Check a bundle and add its binaries. It is executable code: take only one that you trust."""
    cache, path = Cache.at(cache_folder(cache_dir)), Path(os.path.expanduser(bundle))
    if not os.path.isfile(path):
        raise ValueError(f"{bundle}: no such file")
    with open_bundle(path, bundle) as opened:
        found = differences(opened.items)
        if found and strict:
            raise ValueError(
                f"{bundle} is from another toolchain: {'; '.join(map(describe, found))}"
            )
        added = opened.install(cache, opened.items)
    for difference in found:
        say(f"warning: {difference['backend']} may compile again, since {describe(difference)}")
    count, new, targets = (
        count_binaries(opened.items),
        count_binaries(added),
        sorted({item.target for item in opened.items}),
    )
    line = f"{cache.folder}: {new} of {count} binaries added, for {', '.join(targets)}"
    _answer(json, cache, line, binaries=count, added=new, targets=targets, differences=found)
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
    cache, most = (
        Cache.at(cache_folder(cache_dir)),
        math.inf if max_mib is None else max_mib * 2**20,
    )
    chosen = dict(pruning.choose(cache, days * 86400, stale, most))
    files = (file for path in chosen for file in (path.glob("*") if path.is_dir() else [path]))
    size = sum(file.lstat().st_size for file in files)
    for path in () if dry_run else chosen:
        remove(path)
    reasons = Counter(chosen.values())
    why = ", ".join(f"{count} {reason}" for reason, count in reasons.items()) or "nothing"
    line = f"{'Would delete' if dry_run else 'Deleted'} {why}: {_size(size)}"
    _answer(json, cache, line, removed=len(chosen), bytes=size, reasons=reasons, dry_run=dry_run)
    return 0
