"""Check that ranks have the same model, before each gives up all but a slice of it."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.checks import dtype_name
from glowplug.blocks.host_weights import is_plain, weights_of
from glowplug.blocks.modules import join_path
from glowplug.blocks.streaming import ResidentPaths
from glowplug.jit.runtime import runtime_for
from glowplug.layers.weighted import WeightedLayer
from glowplug.parallel.messages import as_bytes
from glowplug.selection import select_on

# A prime, so that it does not line up with the rows of a weight.
_CHECKSUM_ROW_WORDS = 4099


def describe_model(root: nn.Module, blocks: ResidentPaths, device: torch.device) -> dict[str, Any]:
    """Return, for `RankGroup.check_same`, all that decides the bytes of the blocks on `device`."""
    names = {module: name for name, module in root.named_modules()}
    description: dict[str, Any] = {"blocks": [names[block] for block in blocks]}
    for path, tensor in _layout_free_weights(root):
        description[f"weight {path}"] = _describe_tensor(tensor)
    for module, name in names.items():
        if isinstance(module, WeightedLayer):
            # Ranks may have other GPUs, or other back ends installed.
            plan = select_on(module.spec, runtime_for(device), module.requested_backend).plan
            layout = f"{type(plan.layout).__name__} {vars(plan.layout)}"
            description[f"layer {name}"] = repr(module.spec)
            description[f"packed layout of {name}"] = layout
    for block, resident_paths in blocks.items():
        description[f"order and ties of weights in {names[block]}"] = _order(block, resident_paths)
    return description


def _layout_free_weights(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from root.named_parameters()
    for prefix, module in root.named_modules():
        if isinstance(module, WeightedLayer):
            for name, tensor in module.export_weights().items():
                yield join_path(prefix, name), tensor


def _order(block: nn.Module, resident_paths: frozenset[str]) -> list[str]:
    """Return the offloaded parameters and layers. A tied parameter goes by its first path."""
    first_paths: dict[int, str] = {}
    order = []
    for weight in weights_of(block, resident_paths):
        is_parameter = isinstance(weight.tensor, nn.Parameter)
        # A layer's buffers change when it is packed for the device.
        path = weight.path if is_parameter else weight.path.rpartition(".")[0]
        first_path = first_paths.setdefault(id(weight.tensor), path)
        if is_parameter or first_path not in order:
            order.append(first_path)
    return order


def _describe_tensor(tensor: Tensor) -> str:
    description = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
    if not is_plain(tensor):
        # It lies outside the blocks, which have been checked.
        return description
    if isinstance(tensor, nn.Parameter):
        description += f" with strides {list(torch.empty_like(tensor, device='meta').stride())}"
    return f"{description}, checksum {_checksum(tensor):08x}"


def _checksum(tensor: Tensor) -> int:
    """Return a CRC of the sums of the rows and columns of a matrix of the tensor's bytes.

    That is as fast as memory. Unlike one sum, it also changes if values change places.
    """
    if tensor.numel() == 0:
        return 0
    data = as_bytes(tensor)
    if data.storage_offset() % torch.int64.itemsize != 0:
        data = data.clone()
    row_bytes = _CHECKSUM_ROW_WORDS * torch.int64.itemsize
    num_rows = len(data) // row_bytes
    rows, rest = data.split([num_rows * row_bytes, len(data) % row_bytes])
    matrix = rows.view(torch.int64).view(num_rows, _CHECKSUM_ROW_WORDS)
    checksum = 0
    for part in matrix.sum(0), matrix.sum(1), rest:
        checksum = zlib.crc32(part.cpu().numpy().tobytes(), checksum)
    return checksum
