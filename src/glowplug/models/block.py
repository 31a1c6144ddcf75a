"""One block of a decoder while its layers are read from a config."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from glowplug._util.checks import MAX_COUNT, check_count, check_flag, check_positive
from glowplug.models.shapes import MAX_LAYERS, MAX_SIZE, Shape

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_."
# Pieces of the names of what lies beside the decoder: other media, and multi-token prediction.
_BESIDE = re.compile(
    "vision|visual|image|img|video|vit[._]|audio|speech|sound|talker|wav|tower|encoder|projector"
    "|connector|adapter|resampler|perceiver|merger|mtp|nextn|draft"
)
_DECODER = re.compile("language|text|llm")


class Config:
    """Typed access to a config. A key that is absent takes its default; one that is null, none."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def size(self, *keys: str, default: int | None = None, minimum: int = 1) -> int:
        """Return the first of `keys` that is set."""
        for key in keys:
            if self.values.get(key) is not None:
                return check_count(key, self.values[key], minimum, MAX_SIZE)
        if default is None:
            raise ValueError(f"the config lacks {' or '.join(keys)}")
        return default

    def count(self, key: str) -> int:
        """Return a size that may be 0 or left out."""
        return self.size(key, default=0, minimum=0)

    def window(self) -> int | None:
        value = self.values.get("sliding_window")
        return None if value is None else check_count("sliding_window", value, 0, MAX_COUNT) or None

    def number(self, key: str) -> float | None:
        value = self.values.get(key)
        try:
            return None if value is None else check_positive(key, value)
        except OverflowError:
            raise ValueError(f"{key} is too large") from None

    def flag(self, key: str) -> bool:
        return self.values.get(key) is not None and check_flag(key, self.values[key])

    def word(self, *keys: str) -> str:
        """Return the first of `keys` that is set, in lower case, or else nothing."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                if not isinstance(value, str):
                    raise ValueError(f"{key} must be a string, got {type(value).__name__}")
                return value.strip().lower()[:60]
        return ""

    def listed(self, key: str) -> list[Any]:
        value = self.values.get(key)
        if not isinstance(value, list | None):
            raise ValueError(f"{key} must be a list, got {type(value).__name__}")
        if value and len(value) > 2 * MAX_LAYERS:
            raise ValueError(f"{key} has more than the limit of {2 * MAX_LAYERS} entries")
        return value or []

    def of_layer(self, key: str, index: int) -> str | None:
        """Return a layer's entry, in lower case, if the config has such a list."""
        if not (entries := self.listed(key)):
            return None
        if index >= len(entries):
            raise ValueError(f"{key} has {len(entries)} entries, fewer than there are layers")
        return str(entries[index]).lower()[:60]


class Spelling:
    """Exports of one model name its modules differently. The quantization config shows how."""

    def __init__(self, written: Sequence[str]) -> None:
        text = "\n".join(name.removeprefix("re:") for name in written)
        names = text.replace("\\b", "").replace("\\", "").split("\n")
        # A group may name the decoder beside a tower, or rule the tower out.
        self._names = [n for n in names if "|" in n or not _BESIDE.search(n.rpartition(")")[2])]
        self._text = "\n".join(self._names)
        self._known: dict[str, bool] = {}

    def __contains__(self, part: str) -> bool:
        """`part` must start a word, unless it starts with an underscore."""
        if part not in self._known:
            start = "" if part.startswith("_") else r"(?<!\w)"
            found = part in self._text and re.search(start + re.escape(part), self._text)
            self._known[part] = bool(found)
        return self._known[part]

    def full_name(self, last: str, default: str) -> str:
        """Return the full name of the decoder's module `last`, as most of the names give it."""
        befores = Counter(name.partition(last)[0] for name in self._names if last in name)
        whole: Counter[str] = Counter()
        ends: Counter[str] = Counter()
        for before, count in befores.items():
            pattern = before.rstrip(_NAME_CHARACTERS)
            parent = before[len(pattern) :]
            if not re.fullmatch(r"\.?([A-Za-z]\w*\.)*", parent) or _BESIDE.search(parent):
                continue
            if pattern.endswith(("*", "+", "?")) or parent.startswith("."):
                ends[parent.lstrip(".") + last] += count
            elif parent or not pattern:
                whole[parent + last] += count
        # Beside longer names, a bare one is only the end of a name.
        if len(whole) > 1 or f".{last}" in self._text or "model." in self:
            del whole[last]
        if whole:
            return max(whole, key=lambda name: (bool(_DECODER.search(name)), whole[name]))
        unmet = (f"model.{end}" for end, _ in ends.most_common() if not default.endswith(end))
        return next(unmet, default)


@dataclass(frozen=True)
class Layer:
    """A shape that has no format yet, and the checkpoint's names for the modules that hold it.

    if_named: exporters leave it unquantized and may not say so, so only its own name counts.
    split: its gate and up are quantized apart.
    """

    shape: Shape
    modules: Sequence[str] = ()
    if_named: bool = False
    split: bool = False


@dataclass
class Block:
    config: Config
    index: int
    prefix: str
    spelling: Spelling
    layers: list[Layer] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def linear(self, path: str, n: int, k: int, name: str | None = None, **hints: Any) -> None:
        """`path` is the module's name within the block."""
        name = name or path.removeprefix("self_attn.").removeprefix("mlp.").removeprefix("mixer.")
        shape = Shape(name, "gemm", {"n": n, "k": k}, **hints)
        self.layers.append(Layer(shape, [f"{self.prefix}.{path}"]))

    def gate(self, path: str, n: int, name: str = "router") -> None:
        """A small product whose result steers others, such as a router."""
        shape = Shape(name, "gemm", {"n": n, "k": self.hidden}, keep=True)
        self.layers.append(Layer(shape, [f"{self.prefix}.{path}"], if_named=True))
