"""`freeze`, and a profile of the calls that warmup had not prepared for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glowplug._util.checks import check_choice
from glowplug._util.files import check_output
from glowplug.backends import registry as backends
from glowplug.jit import guard
from glowplug.models.profiles import read_profile, write_profile
from glowplug.models.specs import to_specs
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits, widest


class Freeze(guard.Freeze):
    """What `freeze` yields.

    Attributes:
        misses: a description of each late compile so far.
    """

    def save_profile(self, path: str | os.PathLike[str]) -> int:
        """Add the layers and fused blocks that compiled late, and their sizes, to a profile.

        The next warmup can then build them. If there are none, no file is made. Kernels outside
        Glowplug's layers and blocks have no place in it.

        Args:
            path: a `.toml` file, either new or written by an earlier call.

        Returns:
            The number of distinct layers in the profile, those of its blocks included.
        """
        file = check_output(os.fspath(path))
        if file.suffix.lower() != ".toml":
            raise ValueError(f"a profile's name must end in .toml, got {file.name}")
        # A copy, since other threads may still be adding to it.
        calls = dict(self._calls)
        specs, limits = list(calls), list(calls.values())
        if file.exists():
            earlier_specs, earlier_limits = _read_saved_misses(file)
            specs = list(dict.fromkeys([*earlier_specs, *specs]))
            limits = [earlier_limits, *limits]
        if calls:
            write_profile(file, specs, widest(limits))
        layers = [spec.layers if isinstance(spec, BlockSpec) else (spec,) for spec in specs]
        return len(set().union(*layers))


def _read_saved_misses(file: Path) -> tuple[list[Spec | BlockSpec], Limits]:
    profile = read_profile(file)
    # Saved misses spell out each layer's settings. Rewriting any other profile would lose its own.
    if not all(layer.settings for _, block in profile.blocks for layer in block):
        raise ValueError(f"{file} is a model's profile; save the misses to another file")
    saved = to_specs(profile, profile.settings)
    layers = [group.spec for group in saved.layers]
    return [*layers, *(group.spec for group in saved.blocks)], profile.limits


@contextmanager
def freeze(on_miss: str = "raise") -> Iterator[Freeze]:
    """Make any compile in this process, in any thread, raise `LateCompileError`.

    That covers every back end, and other libraries' Triton kernels. Reading a binary from the disk
    cache counts too, since it stalls the call.

    A thread or asyncio task follows the innermost `freeze` that it holds itself. One that holds
    none raises if any of the others would.

    Args:
        on_miss: "raise", or "warn" to let the compile go ahead after a `LateCompileWarning`.

    Yields:
        An object that lists the `misses`, and can save them as a profile.
    """
    state = Freeze(check_choice("on_miss", on_miss, ("raise", "warn")))
    hooks = [hook for backend in backends.registered().values() for hook in backend.compile_hooks()]
    with guard.enforcing(state, hooks):
        yield state
