"""Infer how a checkpoint names its modules, from the names in its quantization config.

Exports of one model differ: its blocks may be under `model.layers` or `language_model.layers`, and
its experts under `mlp` or `block_sparse_moe`. The weights are not at hand to tell which. But the
config's lists of quantized and ignored modules quote the names, in full or in patterns.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_."
# Pieces of names from outside the text decoder: other media, and multi-token prediction.
_OUTSIDE_DECODER = re.compile(
    "vision|visual|image|img|video|vit[._]|audio|speech|sound|talker|wav|tower|encoder|projector"
    "|connector|adapter|resampler|perceiver|merger|mtp|nextn|draft"
)
_DECODER = re.compile("language|text|llm")
# A path of modules that ends with a dot, such as `model.language_model.`, or nothing.
_PARENT_PATH = re.compile(r"\.?([A-Za-z]\w*\.)*")


class ExportNames:
    """The names and patterns of a quantization config that may be about the text decoder."""

    def __init__(self, written: Sequence[str]) -> None:
        names = [_without_regex_escapes(name) for name in written]
        self._names = [name for name in names if _may_be_in_decoder(name)]
        self._text = "\n".join(self._names)
        self._mentioned: dict[str, bool] = {}

    def mentions(self, piece: str) -> bool:
        """Whether a name has `piece` at the start of a word. `_piece` may be anywhere."""
        if piece not in self._mentioned:
            self._mentioned[piece] = self._search(piece)
        return self._mentioned[piece]

    def _search(self, piece: str) -> bool:
        if piece not in self._text:
            return False
        if piece.startswith("_"):
            return True
        return re.search(r"(?<!\w)" + re.escape(piece), self._text) is not None

    def full_name(self, module: str, default: str) -> str:
        """Return the full name of a module such as `layers` or `lm_head`, as most names give it."""
        full_names, endings = self._names_of(module)
        # If other names are longer, the bare one is only the end of a name.
        if len(full_names) > 1 or f".{module}" in self._text or self.mentions("model."):
            del full_names[module]
        if full_names:
            in_decoder = [name for name in full_names if _DECODER.search(name)]
            return max(in_decoder or full_names, key=lambda name: full_names[name])
        for ending, _ in endings.most_common():
            if not default.endswith(ending):
                return f"model.{ending}"
        return default

    def _names_of(self, module: str) -> tuple[Counter[str], Counter[str]]:
        """Count how the config names `module`: in full, and by the end of its name.

        For `layers`, the entry `model.layers.0` gives the full name `model.layers`. The entry
        `*.text_model.layers.0` gives only the ending `text_model.layers`.
        """
        full_names: Counter[str] = Counter()
        endings: Counter[str] = Counter()
        prefixes = Counter(name.partition(module)[0] for name in self._names if module in name)
        for prefix, count in prefixes.items():
            # Split the prefix into any pattern syntax, and the plain text that follows it.
            syntax = prefix.rstrip(_NAME_CHARACTERS)
            parent = prefix.removeprefix(syntax)
            if not _PARENT_PATH.fullmatch(parent) or _OUTSIDE_DECODER.search(parent):
                continue
            if syntax.endswith(("*", "+", "?")) or parent.startswith("."):
                endings[parent.lstrip(".") + module] += count
            elif parent or not syntax:
                full_names[parent + module] += count
        return full_names, endings


def _without_regex_escapes(name: str) -> str:
    return name.removeprefix("re:").replace("\\b", "").replace("\\", "")


def _may_be_in_decoder(name: str) -> bool:
    # An alternative may name the decoder beside a vision tower.
    if "|" in name:
        return True
    # A group may name a tower only to rule it out, as in `(?!.*vision)`.
    after_groups = name.rpartition(")")[2]
    return _OUTSIDE_DECODER.search(after_groups) is None
