"""Look up the tensors of one module in a checkpoint."""

from collections.abc import Mapping

import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug.formats import Format


class ModuleTensors:
    """One module's tensors by suffix, and the warnings that came up while they were read."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.prefix = prefix
        self.warnings: list[str] = []
        self._tensors = tensors
        self._loaded: dict[str, Tensor] = {}

    def name(self, suffix: str) -> str:
        """Return a tensor's full name. Without a prefix, it has no leading separator."""
        return self.prefix + suffix if self.prefix else suffix[1:]

    def is_itself_a_tensor(self) -> bool:
        return self.prefix in self._tensors

    def find(self, *candidates: str) -> str | None:
        """Return the first of these suffixes that the module has."""
        for suffix in candidates:
            if self.name(suffix) in self._tensors:
                return suffix
        return None

    def require(self, *candidates: str) -> str:
        """Like `find`, but the module must have one."""
        suffix = self.find(*candidates)
        if suffix is None:
            raise ValueError(f"the checkpoint lacks {' or '.join(map(self.name, candidates))}")
        return suffix

    def get(self, suffix: str) -> Tensor:
        """Return a tensor. The mapping may read from disk, so it is asked only once for each."""
        if suffix not in self._loaded:
            tensor = self._tensors[self.name(suffix)]
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{self.name(suffix)} is {type(tensor).__name__}, not a tensor")
            self._loaded[suffix] = tensor.detach()
        return self._loaded[suffix]

    def get_typed(self, suffix: str, dtypes: tuple[torch.dtype, ...], codec: Format) -> Tensor:
        """Return a tensor that `codec` needs in one of `dtypes`."""
        tensor = self.get(suffix)
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            found = dtype_name(tensor.dtype)
            raise self.error(suffix, f"{codec.name} needs {allowed}, got {found}")
        return tensor

    def error(self, suffix: str, cause: str) -> ValueError:
        return ValueError(f"{self.name(suffix)}: {cause}")
