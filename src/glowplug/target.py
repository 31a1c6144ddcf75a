"""Facts about a GPU, detected or named."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from glowplug._util.checks import check_choice

# Opt-in shared memory per block in bytes, from NVIDIA's compute capability tables.
_SHARED_BYTES = {
    80: 166_912,
    86: 101_376,
    87: 166_912,
    89: 101_376,
    90: 232_448,
    100: 232_448,
    103: 232_448,
    110: 232_448,
    120: 101_376,
    121: 101_376,
}

# Name -> (architecture, SM count). An architecture's name stands for its commonest card.
_NAMED = {
    "sm89": (89, 128),
    "sm90": (90, 132),
    "sm100": (100, 148),
    "sm103": (103, 148),
    "sm110": (110, 20),
    "sm120": (120, 170),
    "sm121": (121, 48),
    "sm80": (80, 108),
    "sm86": (86, 82),
    "sm87": (87, 16),
    "a100": (80, 108),
    "rtx3090": (86, 82),
    "rtx4090": (89, 128),
    "l40s": (89, 142),
    "h100": (90, 132),
    "h200": (90, 132),
    "b200": (100, 148),
    "rtx5080": (120, 84),
    "rtx5090": (120, 170),
    "rtx-pro-6000": (120, 188),
    "dgx-spark": (121, 48),
}


def _squeeze(name: str) -> str:
    return "".join(char for char in name.lower() if char not in " -_")


@dataclass(frozen=True)
class Target:
    """A GPU. `arch` is the compute capability times ten: 120 for SM120."""

    name: str
    arch: int
    sm_count: int
    shared_bytes: int

    @classmethod
    def parse(cls, target: "str | Target") -> "Target":
        """Look up an architecture or a card, ignoring letter case, spaces and dashes."""
        if isinstance(target, Target):
            return target
        if not isinstance(target, str):
            raise TypeError(f"target must be a name or a Target, got {type(target).__name__}")
        spellings = {_squeeze(name): name for name in _NAMED}
        name = check_choice("target", spellings.get(_squeeze(target), target), _NAMED)
        arch, sm_count = _NAMED[name]
        return cls(name, arch, sm_count, _SHARED_BYTES[arch])

    @classmethod
    def detect(cls, device: torch.device | str | None = None) -> "Target | None":
        """Describe a CUDA device, by default the current one. None if it is no NVIDIA GPU."""
        device = torch.device("cuda" if device is None else device)
        if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
            return None
        return _detect(torch.cuda.current_device() if device.index is None else device.index)

    def __str__(self) -> str:
        return self.name


@cache
def _detect(index: int) -> Target:
    card: Any = torch.cuda.get_device_properties(index)
    arch = card.major * 10 + card.minor
    return Target(card.name, arch, card.multi_processor_count, card.shared_memory_per_block_optin)
