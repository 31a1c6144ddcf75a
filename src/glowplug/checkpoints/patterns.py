"""Match module names against the regexes of a config, in bounded time and memory.

Configs are downloaded, and a regex can take exponential time. `re` cannot be interrupted, so the
`regex` package does the matching, with a timeout. The syntax is still that of `re`, whose parser
checks each pattern first.

A large model has 100,000 module names, and a config may have thousands of patterns. So a pattern
is tried only on the names that contain its literal text.
"""

import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from re import _parser  # type: ignore[attr-defined]
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import regex

MAX_REGEX_LENGTH = 4096
# CPU seconds for one pattern on one name, and for all the patterns of a list on all names.
MAX_SECONDS_PER_MATCH = 1.0
MAX_SECONDS_PER_LIST = 10.0
# The timeout does not cover compiling, and `regex` compiles `x{n}` to n copies of `x`. These limit
# the nodes of one compiled pattern and of a whole list. A node takes about 300 bytes.
MAX_NODES_PER_PATTERN = 2**16
MAX_NODES_PER_LIST = 2**19
# A longer number in a name is searched like any other text.
_MAX_DIGITS = 9

# What `re`'s parser returns: a sequence of (operator, arguments).
_ParseTree = Any
_LEAF_OPERATORS = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "FAILURE")

_WILDCARD_TOKEN = re.compile(r"\[[^\[\]]+\]|.", re.DOTALL)
_REGEX_TOKEN = re.compile(
    r"""
      (?P<escape> \\N\{[^}]*\} | \\. )
    | (?P<comment> \(\?\#[^)]*\) )
    | (?P<set> \[ \^? \]? (?: \\. | [^\]\\] )* \] )
    | (?P<literal_brace> \{ (?! [0-9]+\} | [0-9]*,[0-9]*\} ) )
    """,
    re.VERBOSE | re.DOTALL,
)


def from_wildcard(wildcard: str) -> str:
    """Return the regex for a shell wildcard."""
    parts = []
    for token in _WILDCARD_TOKEN.findall(wildcard):
        if token == "*":
            parts.append(".*")
        elif token == "?":
            parts.append(".")
        elif len(token) == 1:
            parts.append(re.escape(token))
        elif token.startswith("[!"):
            parts.append("[^" + token.removeprefix("[!"))
        else:
            parts.append(token)
    return "".join(parts)


@dataclass(frozen=True)
class Pattern:
    """A valid regex, and what its syntax tells before it is compiled.

    Attributes:
        literals: Pieces of text that every match contains.
        min_length: The length of the shortest match.
        compiled_nodes: About how large it is once compiled.
    """

    text: str
    literals: tuple[str, ...]
    min_length: int
    compiled_nodes: int


def parse(text: str) -> Pattern:
    """Check a regex, and return the facts that let a matcher skip it or bound its cost.

    A regex that is invalid or unsupported raises `ValueError`.
    """
    try:
        if len(text) > MAX_REGEX_LENGTH:
            raise ValueError(f"it is longer than {MAX_REGEX_LENGTH} characters")
        # The parser warns of sets whose meaning a later Python may change.
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(text)
        # This also refuses unsupported syntax.
        compiled_nodes = _count_nodes(tree)
        min_length, _ = tree.getwidth()
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise _unusable(text, error) from error
    return Pattern(text, _required_literals(tree), min_length, compiled_nodes)


def _unusable(text: str, cause: object) -> ValueError:
    return ValueError(f"cannot use the pattern {text!r:.60}: {cause}")


def _count_nodes(tree: _ParseTree) -> int:
    """Return the size of a regex with its repeats written out, and refuse unsupported syntax."""
    nodes = 1
    for operator, arguments in tree:
        if operator.name in _LEAF_OPERATORS:
            nodes += 1
        elif operator.name == "SUBPATTERN":
            nodes += _count_nodes(arguments[-1])
        elif operator.name == "BRANCH":
            _, branches = arguments
            nodes += sum(_count_nodes(branch) for branch in branches)
        elif operator.name in ("MAX_REPEAT", "MIN_REPEAT"):
            min_count, _, body = arguments
            # A copy for each required repeat, and one for the optional ones.
            nodes += (min_count + 1) * _count_nodes(body)
        elif operator.name in ("ASSERT", "ASSERT_NOT"):
            direction, body = arguments
            shortest, longest = body.getwidth()
            if direction < 0 and not shortest == longest <= MAX_REGEX_LENGTH:
                raise ValueError("a look-behind needs a short, fixed width")
            nodes += _count_nodes(body)
        else:
            raise ValueError("back references and atomic groups are not supported")
    return nodes


def _required_literals(tree: _ParseTree) -> tuple[str, ...]:
    """Return the runs of plain characters that lie outside of any group, set or repeat."""
    if tree.state.flags & re.IGNORECASE:
        return ()
    runs = [""]
    for operator, arguments in tree:
        if operator.name == "LITERAL":
            runs[-1] += chr(arguments)
        else:
            runs.append("")
    return tuple(run for run in runs if run)


def _escape_extensions(text: str) -> str:
    """Escape what is plain text to `re` but syntax to `regex`, as in `a{e}` and `[[:alpha:]]`."""

    def escape(token: re.Match[str]) -> str:
        if token.lastgroup == "literal_brace":
            return r"\{"
        if token.lastgroup == "set":
            return token[0][0] + token[0][1:].replace("[:", r"[\:")
        return token[0]

    return _REGEX_TOKEN.sub(escape, text)


class _NameIndex:
    """Finds the names that a pattern might match, without a scan of all names.

    Names such as `model.layers.7.mlp.experts.3.up_proj` are many, but the parts between their dots
    are few, so it is the parts that are searched. Only the numbers among them grow with the model,
    and those are looked up by their digits.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._names_with_part: defaultdict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            for part in name.split("."):
                self._names_with_part[part].append(index)

        self._other_parts: list[str] = []
        self._numbers_with_digits: defaultdict[str, set[str]] = defaultdict(set)
        for part in self._names_with_part:
            if part.isdigit() and len(part) <= _MAX_DIGITS:
                for start, stop in combinations(range(len(part) + 1), 2):
                    self._numbers_with_digits[part[start:stop]].add(part)
            else:
                self._other_parts.append(part)
        self._known_words: dict[str, list[list[int]]] = {}

    def candidates(self, pattern: Pattern) -> list[int]:
        """Return the indices of the names that are long enough and have the pattern's literals."""
        names = self._names
        indices = self._with_rarest_word(pattern.literals)
        for literal in pattern.literals:
            indices = [index for index in indices if literal in names[index]]
        return [index for index in indices if len(names[index]) >= pattern.min_length]

    def _with_rarest_word(self, literals: Sequence[str]) -> Iterable[int]:
        """Split the literals at their dots, and return the names that have the rarest piece."""
        choices: list[list[list[int]]] = []
        for literal in literals:
            words = literal.split(".")
            # A word with a dot on both sides is a whole part.
            choices += [[self._names_with_part.get(word, [])] for word in words[1:-1]]
            choices += [self._groups_containing(word) for word in {words[0], words[-1]} if word]
        if not choices:
            return range(len(self._names))
        return set().union(*min(choices, key=_total_length))

    def _groups_containing(self, word: str) -> list[list[int]]:
        """Return, for each part that contains `word`, the names that have it."""
        if word not in self._known_words:
            parts = [part for part in self._other_parts if word in part]
            parts += self._numbers_with_digits.get(word, ())
            self._known_words[word] = [self._names_with_part[part] for part in parts]
        return self._known_words[word]


def _total_length(groups: list[list[int]]) -> int:
    return sum(len(group) for group in groups)


class PatternList:
    """Regexes in order of priority. Each is parsed and compiled once, when it is first needed."""

    def __init__(self, regexes: Iterable[str]) -> None:
        self._regexes = list(regexes)
        self._parsed: dict[str, Pattern] = {}
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._compiled_nodes = 0

    def first_matches(self, names: Sequence[str]) -> dict[int, int]:
        """Map each name's index to that of the first regex that matches from the name's start.

        A name that no regex matches is left out. A regex that is invalid, or that exceeds a limit,
        raises a `ValueError` that quotes it.
        """
        matches: dict[int, int] = {}
        if not self._regexes:
            return matches
        deadline = time.thread_time() + MAX_SECONDS_PER_LIST
        # `re` and `regex` agree on character classes and letter case only within ASCII.
        names = [name.encode("ascii", "replace").decode() for name in names]
        name_index = _NameIndex(names)
        for number, text in enumerate(self._regexes):
            _check_deadline(deadline, text)
            if text not in self._parsed:
                self._parsed[text] = parse(text)
            pattern = self._parsed[text]
            for index in name_index.candidates(pattern):
                if index in matches:
                    continue
                _check_deadline(deadline, text)
                if self._matches(pattern, names[index]):
                    matches[index] = number
        return matches

    def _matches(self, pattern: Pattern, name: str) -> bool:
        if pattern.text not in self._compiled:
            self._compiled[pattern.text] = self._compile(pattern)
        compiled = self._compiled[pattern.text]
        try:
            # The timeout counts the CPU time of all threads, so do not hand them the GIL meanwhile.
            match = compiled.match(name, concurrent=False, timeout=MAX_SECONDS_PER_MATCH)
        except (TimeoutError, MemoryError) as error:
            raise _unusable(pattern.text, f"it takes too long to match {name!r:.80}") from error
        return match is not None

    def _compile(self, pattern: Pattern) -> "regex.Pattern[str]":
        import regex

        if pattern.compiled_nodes > MAX_NODES_PER_PATTERN:
            raise _unusable(pattern.text, "its repeat counts make it too long to match")
        if self._compiled_nodes + pattern.compiled_nodes > MAX_NODES_PER_LIST:
            raise ValueError(f"the patterns are too large in all; stopped at {pattern.text!r:.60}")
        try:
            text = _escape_extensions(pattern.text)
            compiled = regex.compile(text, regex.VERSION0, cache_pattern=False)
        except (regex.error, ValueError, RecursionError) as error:
            raise _unusable(pattern.text, error) from error
        self._compiled_nodes += pattern.compiled_nodes
        return compiled


def _check_deadline(deadline: float, text: str) -> None:
    if time.thread_time() > deadline:
        raise ValueError(f"the patterns take too long to match; stopped at {text!r:.60}")
