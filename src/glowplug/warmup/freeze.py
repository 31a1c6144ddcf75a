"""`freeze`, and a profile of the calls that warmup had not prepared for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from glowplug._util.checks import check_choice
from glowplug._util.files import check_output
from glowplug.jit import guard
from glowplug.models.profiles import read_profile, write_profile
from glowplug.models.specs import to_specs
from glowplug.ops.limits import widest


@dataclass(eq=False)
class Freeze(guard.Freeze):
    """What `freeze` yields. `misses` describes each late compile that it has seen."""

    def save_profile(self, path: str | os.PathLike[str]) -> int:
        """Add the layers that missed, and their sizes, to a profile. Return how many it has.

        If there are none, no file is made. Other libraries' kernels have no place in a profile.
        """
        file, calls = check_output(os.fspath(path)), dict(self._calls)
        if file.suffix.lower() != ".toml":
            raise ValueError(f"a profile's name must end in .toml, got {file.name}")
        specs, limits = list(calls), list(calls.values())
        if file.exists():
            shapes = read_profile(file)
            if not all(shape.settings for _, block in shapes.blocks for shape in block):
                raise ValueError(f"{file} is a model's profile; save the misses to another file")
            earlier = [group.spec for group in to_specs(shapes, shapes.settings).layers]
            specs, limits = list(dict.fromkeys(earlier + specs)), [shapes.limits, *limits]
        if calls:
            write_profile(file, specs, widest(limits))
        return len(specs)


@contextmanager
def freeze(on_miss: str = "raise") -> Iterator[Freeze]:
    """Make any Triton or b12x compile of this process, in any thread, raise `LateCompileError`.

    With `on_miss="warn"` the compile goes ahead after a warning. Reading a binary from the disk
    cache counts too, since it stalls the call.

    A thread or asyncio task follows the innermost `freeze` that it holds itself. One that holds
    none raises if any of the others would.
    """
    with guard.enforcing(state := Freeze(check_choice("on_miss", on_miss, ("raise", "warn")))):
        yield state
