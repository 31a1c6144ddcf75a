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

# The architecture and SM count for each name. An architecture stands for its most common card.
_NAMED_TARGETS = {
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


def _normalize(name: str) -> str:
    """Drop what spellings of a name may differ in: letter case, spaces, dashes and underscores."""
    return "".join(char for char in name.lower() if char not in " -_")


@dataclass(frozen=True)
class Target:
    """A GPU to select kernels and compile for. It need not be in this machine.

    Get one from `parse` or `detect`. Arguments that take a target also take its name.

    Attributes:
        name: The name of the architecture or the card.
        arch: The compute capability times ten: 120 for SM120.
        sm_count: The number of streaming multiprocessors.
        shared_bytes: The most shared memory that one thread block can have.
    """

    name: str
    arch: int
    sm_count: int
    shared_bytes: int

    @classmethod
    def parse(cls, target: "str | Target") -> "Target":
        """Look up an architecture or a card by name.

        Args:
            target: A name such as "sm120", "h100" or "RTX 5090". Letter case, spaces, dashes and
                underscores are ignored. A `Target` is returned as it is.

        Raises:
            TypeError: `target` is neither a string nor a `Target`.
            ValueError: The name is unknown. The message lists the known ones.
        """
        if isinstance(target, Target):
            return target
        if not isinstance(target, str):
            raise TypeError(f"target must be a name or a Target, got {type(target).__name__}")
        spellings = {_normalize(name): name for name in _NAMED_TARGETS}
        name = check_choice("target", spellings.get(_normalize(target), target), _NAMED_TARGETS)
        arch, sm_count = _NAMED_TARGETS[name]
        return cls(name=name, arch=arch, sm_count=sm_count, shared_bytes=_SHARED_BYTES[arch])

    @classmethod
    def detect(cls, device: torch.device | str | None = None) -> "Target | None":
        """Describe a GPU of this machine.

        Args:
            device: The device to describe. By default it is the current CUDA device.

        Returns:
            The target, or None if the device is not an NVIDIA GPU or CUDA is not available.
        """
        device = torch.device("cuda" if device is None else device)
        if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
            return None
        index = torch.cuda.current_device() if device.index is None else device.index
        return _detect(index)

    @property
    def names_a_card(self) -> bool:
        """True for a card such as "h100". False for "sm90", whose `sm_count` is only typical."""
        return self.name != f"sm{self.arch}"

    def __str__(self) -> str:
        return self.name


def stands_for(target: Target, card: str) -> bool:
    """Whether `target` means `card`, the name of a GPU with its architecture and SM count.

    A detected target means only cards of its own name. A named one leaves the model open, and a
    driver may spell it quite differently: a DGX Spark is an "NVIDIA GB10".
    """
    if target.name not in _NAMED_TARGETS:
        return target.name == card
    size = target.arch, target.sm_count
    names = {name for name in _NAMED_TARGETS if _NAMED_TARGETS[name] == size}
    other_cards = names - {target.name, f"sm{target.arch}"}
    if target.names_a_card and other_cards:
        return _normalize(target.name) in _normalize(card)
    return True


@cache
def _detect(index: int) -> Target:
    card: Any = torch.cuda.get_device_properties(index)
    return Target(
        name=card.name,
        arch=card.major * 10 + card.minor,
        sm_count=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
    )
