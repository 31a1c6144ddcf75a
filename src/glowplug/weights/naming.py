"""Turn the names of a source into the model's, by the caller's rules or the model's own."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from glowplug.checkpoints.sources import FileSource, Source
from glowplug.weights.names import NameIndex, Target

# Turns a source's name into the model's, or into None to skip it.
Rename = Callable[[str], str | None]


class SourceNaming:
    """The rules of one reload.

    Args:
        index: The model's names.
        rename: A `Rename`. That of a transformers model also has `convert_source`,
            `depends_on_other_names` and `check_config`: see `hf/names.py`.
        ignore: Wildcards for the names to skip.
        sees_wrappers: `rename` gets the source's names as they are, and not without wrappers.
    """

    def __init__(
        self, index: NameIndex, rename: Any, ignore: Sequence[str], *, sees_wrappers: bool
    ) -> None:
        self._index = index
        self._rename = rename
        self._ignore = ignore
        self._sees_wrappers = sees_wrappers

    def model_name(self, name: str) -> str | None:
        """Return what the model calls a tensor of the source, or None to skip it."""
        for pattern in self._ignore:
            if fnmatchcase(name, pattern):
                return None
        if self._sees_wrappers:
            renamed: str | None = self._rename(name)
            return renamed
        return self._index.rename_unwrapped(self._rename, name)

    def likely_target(self, name: str) -> Target | None:
        """Return what a tensor of the source is written to. See `find_likely_destination`."""
        destination = self._index.find_likely_destination(self.model_name(name) or "")
        return None if destination is None else self._index.targets[destination.path]

    def check_config(self, source: Source) -> None:
        """Raise `ValueError` if the source's files are of a model that computes differently."""
        if isinstance(source, FileSource) and hasattr(self._rename, "check_config"):
            self._rename.check_config(source.folder)

    def convert(self, source: Source) -> Source:
        """Return `source`, with the tensors that need more than a new name converted."""
        if not hasattr(self._rename, "convert_source"):
            return source
        converted: Source = self._rename.convert_source(source)
        return converted

    def depends_on_other_names(self, name: str) -> bool:
        """Whether only `convert` can tell what becomes of a tensor."""
        test = getattr(self._rename, "depends_on_other_names", None)
        return test is not None and test(name)
