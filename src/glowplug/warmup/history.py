"""What earlier warmups of this process have warmed, and within which limits.

Measured choices hold for all equal layers of a process. So a warmup that changes them must also
load the new kernels of the models that were warmed before it.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch

from glowplug.backends.providers import PROVIDER_ATTRIBUTE
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.decoder.planning import select_block
from glowplug.jit.runtime import Runtime
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits, widest
from glowplug.selection import select_on
from glowplug.warmup.roster import Member, Roster

_members: dict[Member, Limits] = {}
_fusing_modules: WeakKeyDictionary[torch.nn.Module, tuple[Runtime, Limits]] = WeakKeyDictionary()


def remember(roster: Roster, limits: Limits) -> None:
    """Note that a warmup has warmed `roster` within `limits`."""
    for member in roster.members:
        _members[member] = _covering(limits, _members.get(member, limits))
    for module, runtime in roster.fusing_modules.items():
        _, earlier_limits = _fusing_modules.get(module, (runtime, limits))
        _fusing_modules[module] = runtime, _covering(limits, earlier_limits)


def _covering(one: Limits, other: Limits) -> Limits:
    return one if one == other else widest([one, other])


def has_warmed_any_of(roster: Roster) -> bool:
    return any(member in _members for member in roster.members)


def kernel_units(runtimes: Collection[Runtime]) -> list[WarmupUnit]:
    """Return the units that load the kernels of all that was warmed there, as it is planned now."""
    units = filter(None, _units(runtimes))
    return [unit for unit in units if isinstance(unit.compile, LoadBinaries)]


def _units(runtimes: Collection[Runtime]) -> Iterator[WarmupUnit | None]:
    # What can no longer be selected or recognized says so when it is called.
    for (spec, runtime, choice), limits in list(_members.items()):
        if runtime in runtimes:
            with suppress(TypeError, ValueError):
                if isinstance(spec, BlockSpec):
                    yield select_block(spec, runtime, choice).warmup_unit(limits)
                else:
                    yield select_on(spec, runtime, choice).warmup_unit(limits)
    for module, (runtime, limits) in list(_fusing_modules.items()):
        provider = getattr(module, PROVIDER_ATTRIBUTE, None)
        if provider is not None and runtime in runtimes:
            with suppress(TypeError, ValueError):
                yield provider.get_unit_within(module, limits, runtime)
