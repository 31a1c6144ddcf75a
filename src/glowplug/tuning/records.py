"""Keep tuning's results in the cache, and find those that apply to a GPU.

`record_format.py` has the JSON form, and `record_store.py` the files.
"""

from pathlib import Path

from glowplug._util.messages import give_warning
from glowplug.backends.choices import ChoicesBySubject, Subject
from glowplug.cache.contents import compare_toolchains
from glowplug.cache.records import mark_used
from glowplug.target import Target, stands_for
from glowplug.tuning.record_format import Finding, Tuned, TunedBySubject, decode, encode
from glowplug.tuning.record_store import ChoiceStore, Origin, Record

__all__ = [
    "Finding",
    "Tuned",
    "choices_of",
    "decode",
    "encode",
    "read_records",
    "write_records",
]

_MAX_CAUSES_SHOWN = 3
# A start may read the records several times, and gives each warning only once.
_warned: set[str] = set()


def read_records(folder: Path, target: Target) -> dict[Subject, Tuned]:
    """Return what was measured on `target` with the installed libraries, from the cache `folder`.

    A named target, such as "rtx5090", finds what was measured on a card that it stands for. If the
    cache has records and none can be used, one warning says why.
    """
    store = ChoiceStore(folder)
    names = list(store.record_names())
    if not names:
        return {}
    here = Origin.of(target)
    if here.record_name in names:
        names = [here.record_name]

    records, causes = [], []
    for name in names:
        try:
            records.append(store.read(name))
        except ValueError as fault:
            causes.append(str(fault))
    of_this_gpu = [record for record in records if _is_from(target, record.origin)]
    usable = [record for record in of_this_gpu if record.origin.toolchain == here.toolchain]
    if usable:
        chosen = _choose_card(usable, target)
        mark_used(store.path(chosen.origin.record_name))
        return chosen.tuned

    # If this GPU has records, those of other GPUs are not the cause.
    causes += [_why_foreign(record.origin, here, target) for record in of_this_gpu or records]
    shown = list(dict.fromkeys(causes))[:_MAX_CAUSES_SHOWN]
    _warn(f"the measured choices in {folder} are ignored: {'; '.join(shown)}")
    return {}


def _is_from(target: Target, origin: Origin) -> bool:
    same_size = (origin.arch, origin.sms) == (target.arch, target.sm_count)
    return same_size and stands_for(target, origin.name)


def _choose_card(records: list[Record], target: Target) -> Record:
    """A named target may stand for several cards. Every start takes the same one."""
    first = min(records, key=lambda record: record.origin.name)
    if len(records) > 1:
        _warn(
            f"{len(records)} cards with measured choices fit the target {target}; "
            f"those of {first.origin.name:.80} are used"
        )
    return first


def _why_foreign(origin: Origin, here: Origin, target: Target) -> str:
    if not _is_from(target, origin):
        return f"they are from {_card_of(origin)}, and this is {_card_of(here)}"
    found = compare_toolchains(ChoiceStore.backend, origin.toolchain, here.toolchain)
    return ", ".join(map(str, found[:_MAX_CAUSES_SHOWN]))


def _card_of(origin: Origin) -> str:
    return f"{origin.name:.80} (sm{origin.arch!s:.10} with {origin.sms!s:.10} SMs)"


def write_records(folder: Path, target: Target, tuned: TunedBySubject) -> None:
    """Merge `tuned` into the record of `target`. A cache that cannot be written gives a warning.

    A subject's new findings replace its stored ones for the same calls, and the others stay.

    Raises:
        ValueError: if `tuned` is not sound, as with ranges that overlap. Nothing is written.
    """
    if not tuned:
        return
    try:
        ChoiceStore(folder).update(Origin.of(target), tuned)
    except OSError as error:
        _warn(
            f"cannot keep the measured choices in {folder} ({error.strerror or error}); "
            "the next start will not have them"
        )


def choices_of(tuned: TunedBySubject) -> ChoicesBySubject:
    return {subject: each.choices for subject, each in tuned.items()}


def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        give_warning(message, RuntimeWarning, stacklevel=3)
