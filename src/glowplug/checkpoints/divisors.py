"""Keep the last bit of a scale that a checkpoint stores as its reciprocal.

compressed-tensors stores NVFP4's global scales as float32 divisors, and about one float32 in six is
the reciprocal of no other. For those, a file's metadata gives the divisor in float64 too. Other
programs ignore that, and get the neighbouring float32 as the scale.
"""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from glowplug.checkpoints.suffixes import DIVISORS

# Its value is a JSON object of tensor names and numbers. Another form would need another key.
METADATA_KEY = "glowplug_divisors_v1"


def narrow_divisors(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors with float64 divisors as float32, and the metadata to store with them."""
    narrowed = dict(tensors)
    precise = {}
    has_divisors = False
    for name, divisor in tensors.items():
        if name.endswith(DIVISORS) and divisor.dtype == torch.float64:
            has_divisors = True
            narrowed[name] = divisor.float()
            if not narrowed[name].reciprocal().equal(divisor.reciprocal().float()):
                precise[name] = divisor.item()
    return narrowed, {METADATA_KEY: json.dumps(precise)} if has_divisors else {}


def read_precise_divisors(metadata: Mapping[str, str] | None) -> dict[str, float] | None:
    """Return the divisors in a file's metadata, or None if another program has written it."""
    if metadata is None or METADATA_KEY not in metadata:
        return None
    try:
        precise = json.loads(metadata[METADATA_KEY])
    except (ValueError, RecursionError):
        precise = None
    if not isinstance(precise, dict) or not all(type(each) is float for each in precise.values()):
        raise ValueError(f"{METADATA_KEY} in its metadata must be a JSON object of numbers")
    return precise


def widen_divisor(name: str, tensor: Tensor, precise: Mapping[str, float]) -> Tensor:
    """Return a divisor as float64, and any other tensor as it is.

    Divisors that `precise` lacks are widened too, so that those of all experts can be stacked.
    """
    if not name.endswith(DIVISORS) or tensor.dtype != torch.float32:
        return tensor
    if name in precise:
        widened = torch.full_like(tensor, precise[name], dtype=torch.float64)
        # A program may have changed the tensor and kept the metadata.
        if widened.float().equal(tensor):
            return widened
    return tensor.double()
