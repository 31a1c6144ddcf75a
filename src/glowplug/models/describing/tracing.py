"""Run a model on the meta device, and give each tensor a fingerprint of how it was computed.

Two runs whose results have equal fingerprints apply the same operators to the same weights and
inputs. So they would give equal values, whatever the weights are.

Token ids, positions and masks do have values. They are CPU tensors that pose as meta ones, and a
fingerprint takes in their values, however those came about.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig

META = torch.device("meta")
# The name under which the stand-ins for attention, masks and experts are registered.
TRACING = "glowplug_tracing"

# A model of a hundred blocks makes some tens of thousands of calls. This bounds a hostile loop.
_MAX_CALLS = 2**18
# A larger range stays on the meta device.
_MAX_POSING_SIZE = 2**12
_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__")
# Not `in`: transformers uses that for a warning, which it skips during a capture.
_COMPARISONS = ("equal", "allclose", "is_nonzero")
# The host needs values to know the sizes of their results.
_SELECTIONS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
_HOST_READS = ("item", "tolist", "numpy", "cpu", *_CONVERSIONS, *_COMPARISONS, *_SELECTIONS)
_PLAIN_VALUES = (bool, int, float, str, torch.dtype, NoneType, EllipsisType)


class NotShown(Exception):
    """A module could not be shown to compute what a Glowplug layer does. The message says why."""


class Trace(TorchFunctionMode):
    """One run.

    Attributes:
        waits_for_host: The run would copy values between the host and a GPU, which no CUDA graph
            can do.
    """

    def __init__(self) -> None:
        super().__init__()
        self.waits_for_host = False
        self._num_calls = 0
        # By `id`. They hold the tensors, so that no id is used twice.
        self._fingerprints: dict[int, tuple[Tensor, int]] = {}
        self._posing: dict[int, Tensor] = {}
        # Covers all writes in place, since one to a view changes other tensors too.
        self._writes = 0

    def pose(self, tensor: Tensor) -> Tensor:
        """Have a CPU tensor claim to be on the meta device."""
        self._posing[id(tensor)] = tensor
        return tensor

    def derive(self, shape: Sequence[int], dtype: torch.dtype, *origins: Any) -> Tensor:
        """Return a meta tensor that stands for some function of `origins`."""
        tensor = torch.empty(tuple(shape), dtype=dtype, device=META)
        self._fingerprints[id(tensor)] = tensor, self.fingerprint(*origins)
        return tensor

    def fingerprint(self, *values: Any) -> int:
        with torch._C.DisableTorchFunction():
            return hash(repr((self._writes, self._describe(values))))

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_meta:
                return value.dtype, tuple(value.shape), value.tolist()
            # One that this run has not made is a weight.
            return "tensor", self._fingerprints.get(id(value), (value, id(value)))[1]
        if isinstance(value, Mapping):
            return self._describe(sorted(value.items()))
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, slice):
            return "slice", self._describe((value.start, value.stop, value.step))
        return value if isinstance(value, _PLAIN_VALUES) else type(value).__name__

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self._num_calls += 1
        if self._num_calls > _MAX_CALLS:
            raise NotShown(f"a step makes more than {_MAX_CALLS} calls of torch")
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            # It is a property of a tensor, such as `shape` or `T`.
            name = func.__self__.__name__  # type: ignore[attr-defined]
            if name == "device" and id(args[0]) in self._posing:
                return META
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name in ("to", "type_as") and not args[0].is_meta:
            return self._move(func, args, kwargs)
        if any(tensor.is_meta for tensor in tensors):
            return self._run_on_meta(func, name, args, kwargs, tensors)

        result = func(*args, **kwargs)
        is_posing = any(id(tensor) in self._posing for tensor in tensors)
        if is_posing and _reads_on_host(name, args, tensors):
            self.waits_for_host = True
        if not isinstance(result, Tensor) or not result.is_meta:
            for each in tree_leaves(result):
                if is_posing and isinstance(each, Tensor):
                    self.pose(each)
            return result
        if name == "arange" and result.numel() <= _MAX_POSING_SIZE:
            return self.pose(func(*args, **{**kwargs, "device": "cpu"}))
        if name in ("tensor", "as_tensor", "new_tensor"):
            self.waits_for_host = True
        self._fingerprints[id(result)] = result, self.fingerprint(name, args, kwargs)
        return result

    def _move(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor:
        """A tensor with values keeps them when it is sent to the meta device."""
        source, moved = args[0], func(*args, **kwargs)
        was_posing = id(source) in self._posing
        if moved.is_meta and not was_posing:
            self.waits_for_host = True
        if moved.is_meta or was_posing:
            return self.pose(source.to(moved.dtype, copy=True))
        return moved  # type: ignore[no-any-return]

    def _sends_from_host(self, name: str, args: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        """Whether an operator on the device is given a host's tensor, or a list as an index."""
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                return True
        return any(t.ndim > 0 and not t.is_meta and id(t) not in self._posing for t in tensors)

    def _run_on_meta(
        self,
        func: Callable[..., Any],
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        first, meta_args, meta_kwargs = tensors[0], args, kwargs
        if self._sends_from_host(name, args, tensors):
            self.waits_for_host = True
        if not all(tensor.is_meta for tensor in tensors):
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda t: t.to(META), (args, kwargs))
        target = tree_leaves((meta_args, meta_kwargs))[0] if not first.is_meta else first
        version = getattr(target, "_version", None)
        result = func(*meta_args, **meta_kwargs)

        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        has_written = getattr(target, "_version", None) != version
        if has_written and not first.is_meta:
            raise NotShown("it writes activations into its positions or masks")
        if outputs or has_written:
            fingerprint = self.fingerprint(name, args, kwargs)
            if has_written:
                self._writes = fingerprint
            for index, output in enumerate(outputs):
                if not any(output is tensor for tensor in tensors):
                    self._fingerprints[id(output)] = output, hash((fingerprint, index))
        return result


def _reads_on_host(name: str, args: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in tensors[1:])
    # With only a condition, `where` is `nonzero`.
    return name in _HOST_READS or (name == "where" and len(args) == len(tensors) == 1)


@contextmanager
def running(trace: Trace, what: str) -> Iterator[None]:
    """Run the block under `trace`. Any failure of the model's code becomes `NotShown`."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), trace:
            yield
    except NotShown:
        raise
    # The model's code may raise anything, most often because it needs a tensor's values.
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise NotShown(f"{what} does not run without weights ({first_line:.120})") from error


def set_in_configs(model: nn.Module, attribute: str, value: str) -> None:
    """Set `attribute`, such as `_attn_implementation`, in all the model's configs."""
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            setattr(config, attribute, value)
