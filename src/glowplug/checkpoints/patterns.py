"""Match module names against a config's regexes, in time that no regex can blow up.

`re` backtracks, and cannot be interrupted. Here all names lie in one text, a set of positions in it
is one integer, and each part of a regex maps the set where it may end to the set where it may
start. A step therefore costs the same whatever the regex, and the steps are counted. A regex
whose plain text rules out most names is run on the rest alone.
"""

import re
import warnings
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MAX_REGEX_LENGTH = 4096
# Steps times bits: a few seconds. On a short text, Python's overhead is the cost of a step.
_MAX_WORK = 2**36
_MIN_STEP = 2**16
# What Python spends on a name, in the same unit.
_PER_NAME = 2**11
# A text of their own pays off for no more than one name in this many.
_FEW = 32
_SEPARATOR = "\n"
_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_CLASSES |= {f"NOT_{name}": text.upper() for name, text in _CLASSES.items()}

# A kind, then its arguments. A tree is a sequence of these.
Node = tuple[Any, ...]


def from_wildcard(pattern: str) -> str:
    """Return the regex for a shell wildcard."""

    def translate(part: str) -> str:
        if len(part) > 1:
            return "[^" + part[2:] if part[1] == "!" else part
        return {"*": ".*", "?": "."}.get(part, re.escape(part))

    return "".join(map(translate, re.findall(r"\[[^\[\]]+\]|.", pattern, re.DOTALL)))


@lru_cache(maxsize=4096)
def parse(regex: str) -> tuple[Node, ...]:
    """Raises `ValueError` for a regex that is invalid, or that only backtracking can match."""
    try:
        if len(regex) > MAX_REGEX_LENGTH:
            raise ValueError(f"it is longer than {MAX_REGEX_LENGTH} characters")
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(regex)
        return _convert(tree, tree.state.flags)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot use the pattern {regex!r:.60}: {error}") from error


def _convert(tree: Any, flags: int) -> tuple[Node, ...]:
    nodes: list[Node] = []
    for op, value in tree:
        if op.name in _ONE_CHARACTER:
            nodes.append(("character", _table(_spell(op.name, value), flags & re.IGNORECASE)))
        elif op.name == "SUBPATTERN":
            nodes += _convert(value[3], (flags | value[1]) & ~value[2])
        elif op.name == "BRANCH":
            nodes.append(("either", [_convert(branch, flags) for branch in value[1]]))
        elif op.name in ("MAX_REPEAT", "MIN_REPEAT"):
            nodes.append(("repeat", _convert(value[2], flags), value[0], value[1]))
        elif op.name in ("ASSERT", "ASSERT_NOT"):
            shortest, longest = value[1].getwidth() if value[0] < 0 else (0, 0)
            if not shortest == longest <= MAX_REGEX_LENGTH:
                raise ValueError("a look-behind needs a short, fixed width")
            nodes.append(("look", _convert(value[1], flags), longest, op.name == "ASSERT"))
        elif op.name == "AT":
            nodes.append(("at", value.name))
        elif op.name == "FAILURE":
            nodes.append(("either", []))
        else:
            raise ValueError("back references and atomic groups are not supported")
    return tuple(nodes)


def _spell(kind: str, value: Any) -> str:
    """Return a regex for a node that takes one character."""
    if kind == "IN":
        return "[" + "".join(_spell(op.name, item) for op, item in value) + "]"
    if kind == "RANGE":
        return "-".join(re.escape(chr(end)) for end in value)
    if kind == "CATEGORY":
        return _CLASSES[value.name.removeprefix("CATEGORY_")]
    if kind in ("ANY", "NEGATE"):
        return "." if kind == "ANY" else "^"
    return ("{}" if kind == "LITERAL" else "[^{}]").format(re.escape(chr(value)))


@lru_cache(maxsize=1024)
def _table(regex: str, flags: int) -> bytes:
    """For `bytes.translate`: "1" for each character that the regex takes, else "0"."""
    takes = re.compile(regex, flags).match
    return bytes(b"01"[chr(c) != _SEPARATOR and bool(takes(chr(c)))] for c in range(256))


@lru_cache(maxsize=4096)
def _literals(regex: str) -> tuple[bytes, ...]:
    """Return runs of text that every match holds. The first, which may be empty, starts it."""
    runs = [bytearray()]
    for kind, value, *_ in parse(regex):
        if kind == "character" and value.count(b"1") == 1:
            runs[-1].append(value.index(b"1"))
        elif kind not in ("at", "look"):
            runs.append(bytearray())
    return tuple(map(bytes, runs))


class Names:
    """Module names, each ended by a separator. The text's first character is the highest bit."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._text = "".join(name + _SEPARATOR for name in names).encode("ascii", "replace")
        self._masks: dict[bytes, int] = {}
        self._holders: dict[bytes, list[int]] = {}
        self._work = 0
        self._all = (1 << len(self._text)) - 1

    def first_match(self, regexes: Iterable[str]) -> dict[int, int]:
        """Map each name's index to that of the first regex to match from the name's start."""
        found: dict[int, int] = {}
        if not (regexes := list(regexes)):
            return found
        offsets = accumulate((len(name) + 1 for name in self.names), initial=0)
        index_at = {offset: index for index, offset in enumerate(offsets)}
        unmatched = self._anchor("AT_BEGINNING")
        for number, regex in enumerate(regexes):
            self._spend(regex, len(regex) * _MIN_STEP)
            if (few := self._candidates(regex)) is not None:
                for index in self._among(few, regex):
                    found.setdefault(index, number)
            elif hits := self._before(parse(regex), self._all, regex) & unmatched:
                unmatched ^= hits
                self._spend(regex, 32 * len(self._text))
                for hit in re.finditer("1", f"{hits:0{len(self._text)}b}"):
                    found.setdefault(index_at.get(hit.start(), 0), number)
        return found

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((name.encode("ascii", "replace"), i) for i, name in enumerate(self.names))

    def _candidates(self, regex: str) -> list[int] | None:
        """Return the indices of the names that can match, if they are few among many."""
        if len(self._text) <= _MIN_STEP:
            return None
        runs, few = _literals(regex), len(self.names) // _FEW
        start, stop = (bisect_left(self._sorted, (runs[0] + end,)) for end in (b"", b"\xff"))
        if stop - start <= few:
            return [index for _, index in self._sorted[start:stop]]
        # Words, unlike whole runs, recur from one block's patterns to the next. Numbers do not.
        for word in (word for run in reversed(runs) for word in re.findall(rb"[A-Za-z_]+", run)):
            if word not in self._holders:
                self._spend(regex, len(self.names) * _PER_NAME)
                self._holders[word] = [index for name, index in self._sorted if word in name]
            if len(self._holders[word]) <= few:
                return self._holders[word]
        return None

    def _among(self, indices: list[int], regex: str) -> list[int]:
        if not indices:
            return []
        some = Names([self.names[index] for index in indices])
        some._work = self._work + 4 * len(indices) * _PER_NAME
        hits = some.first_match([regex])
        self._work = some._work
        return [indices[hit] for hit in hits]

    def _spend(self, regex: str, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise ValueError(f"the patterns take too long to match; stopped at {regex!r:.60}")

    def _mask(self, table: bytes) -> int:
        if table not in self._masks:
            self._work += 64 * len(self._text)
            self._masks[table] = int(b"0" + self._text.translate(table), 2)
        return self._masks[table]

    def _anchor(self, kind: str) -> int:
        if "BOUNDARY" in kind:
            word = self._mask(_table(r"\w", 0))
            return word ^ word >> 1 ^ (self._all if "NON" in kind else 0)
        inside = self._mask(_table(".", 0))
        return self._all ^ (inside if "END" in kind else inside >> 1)

    def _before(self, tree: Sequence[Node], ends: int, regex: str) -> int:
        """Return the positions from which `tree` can match up to one of `ends`."""
        step = max(len(self._text), _MIN_STEP)
        self._spend(regex, step)
        for kind, value, *more in reversed(tree):
            if not ends:
                break
            self._spend(regex, step)
            if kind == "character":
                ends = ends << 1 & self._mask(value)
            elif kind == "at":
                ends &= self._anchor(value)
            elif kind == "look":
                holds = self._before(value, self._all, regex) >> more[0]
                ends &= holds if more[1] else self._all ^ holds
            elif kind == "either":
                starts = 0
                for branch in value:
                    starts |= self._before(branch, ends, regex)
                ends = starts
            else:
                ends = self._repeat(value, more[0], more[1], ends, regex)
        return ends

    def _repeat(self, tree: Sequence[Node], least: int, most: int, ends: int, regex: str) -> int:
        for _ in range(least):
            previous, ends = ends, self._before(tree, ends, regex)
            if ends == previous:
                break
        if most == _parser.MAXREPEAT and len(tree) == 1 and tree[0][0] == "character":
            # `run` marks where `length` such characters follow, so the reach doubles at each step.
            run, length = self._mask(tree[0][1]), 1
            while run:
                self._spend(regex, 2 * max(len(self._text), _MIN_STEP))
                ends |= ends << length & run
                run, length = run & run << length, 2 * length
            return ends
        fresh = ends
        for _ in range(most - least):
            fresh = (self._before(tree, fresh, regex) | ends) ^ ends
            if not fresh:
                break
            ends |= fresh
        return ends
