"""The table that `glowplug tune` writes: what it starts from, and how it is saved."""

import os
from pathlib import Path

from glowplug._util.drafts import replacing
from glowplug.backends.triton import tables
from glowplug.backends.triton.tables import Section, Table


class OutputTable:
    """The variant table at `path`. It holds only the user's own sections, never built-in ones."""

    def __init__(self, path: Path, arch: int) -> None:
        """Start from the user's tables that are in force, and then from the file, if it exists."""
        if path.suffix.lower() != ".toml":
            raise ValueError(f"a table's name must end in .toml, got {path}")
        built_in = tables.built_in_table(arch)
        in_force = tables.load_table(arch)
        sections = {
            name: section
            for name, section in in_force.sections.items()
            if section != built_in.sections[name]
        }
        if os.path.exists(path):
            existing = tables.read_table(path)
            if existing.arch != arch:
                raise ValueError(f"{path} is a table for SM{existing.arch}, not for SM{arch}")
            sections.update(existing.sections)
        elif in_force is not built_in:
            _refuse_second_table_in_folder(path, arch)
        self.path = path
        self._table = Table(arch, sections)

    def with_built_in_defaults(self) -> Table:
        """Return this table, with the built-in sections for those that it lacks."""
        return tables.with_built_in_defaults(self._table, str(self.path))

    def save_section(self, name: str, section: Section) -> None:
        self._table = self._table.with_section(name, section)
        with replacing(self.path) as draft:
            draft.write_text(self._table.to_toml(), encoding="utf-8")


def _refuse_second_table_in_folder(path: Path, arch: int) -> None:
    """A folder of tables can no longer be loaded once it has two for one architecture."""
    folder = Path(os.path.expanduser(tables.chosen_tables())).resolve()
    if folder == path.resolve().parent:
        raise ValueError(f"{folder} already has a table for SM{arch}; name that as --output")
