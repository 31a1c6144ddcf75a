"""Check that the kernels write every element of a result.

Scratch may stay partly unwritten: split-K partials do, and so do the rows of routes that name no
expert. So the check is on what the plans and the launchers return, and on nothing else. It
follows the tensors that they allocate with `new_empty`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from glowplug.backends.triton.attention import TritonAttention
from glowplug.backends.triton.block.activation import GatedActivation
from glowplug.backends.triton.block.attention import BlockAttention
from glowplug.backends.triton.block.gated import GatedProduct
from glowplug.backends.triton.block.joined import JoinedProduct, SingleProduct
from glowplug.backends.triton.block.norms import AddNorm
from glowplug.backends.triton.block.router import TokenRouter
from glowplug.backends.triton.fused import RmsNormQuantizer, SiluMulQuantizer
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.triton.moe import TritonMoe
from glowplug.backends.triton.rope import NormRope
from tests.simulator.errors import UnwrittenOutput
from tests.simulator.global_memory import span_bytes
from tests.simulator.shared_memory import POISON


class _Allocations(TorchFunctionMode):
    """Notes the tensors that one call allocates, and which of their bytes kernels have written."""

    def __init__(self, caller: str) -> None:
        super().__init__()
        self._caller = caller
        # By the address of the storage. Holding the tensor keeps that address from being reused.
        self._written: dict[int, tuple[torch.Tensor, np.ndarray]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        if function is torch.Tensor.clone:
            # A plan cuts the padding off a result with a copy, whose bytes would all look written.
            self.check(args[0])
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.new_empty and result.device.type == "cpu":
            result.view(-1).view(torch.uint8).fill_(POISON)
            self._written[result.data_ptr()] = result, np.zeros(result.nbytes, bool)
        return result

    def written(self, tensor: torch.Tensor) -> np.ndarray | None:
        """Return a flag for each byte of `tensor`'s span, if this call allocated its storage."""
        entry = self._written.get(tensor.untyped_storage().data_ptr())
        if entry is None:
            return None
        start = tensor.storage_offset() * tensor.itemsize
        return entry[1][start : start + span_bytes(tensor)]

    def check(self, tensor: torch.Tensor) -> None:
        flags = self.written(tensor)
        if flags is None or flags.all():
            return
        whole_elements = torch.from_numpy(flags.reshape(-1, tensor.itemsize).all(axis=1))
        missing = (~whole_elements.as_strided(tensor.shape, tensor.stride())).nonzero()
        if len(missing):
            raise UnwrittenOutput(
                f"no kernel wrote {len(missing)} of the {tensor.numel()} elements of a result of "
                f"{self._caller}; the first is at {missing[0].tolist()} in {list(tensor.shape)}"
            )


_current: ContextVar[_Allocations | None] = ContextVar("allocations", default=None)
_allows_unwritten: ContextVar[bool] = ContextVar("allows_unwritten", default=False)


@contextmanager
def allowing_unwritten_outputs() -> Iterator[None]:
    """Turn this check off, and no other, for calls whose inputs define no result."""
    token = _allows_unwritten.set(True)
    try:
        yield
    finally:
        _allows_unwritten.reset(token)


def written_flags(tensor: torch.Tensor) -> np.ndarray | None:
    """Return the flags in which a launch must note its stores to `tensor`, if there are any."""
    allocations = _current.get()
    return None if allocations is None else allocations.written(tensor)


def _the_result(result: torch.Tensor) -> list[torch.Tensor]:
    return [result]


def _values_and_sum(result: tuple) -> list[torch.Tensor]:
    """Of a fused quantizer's results, the scales are left out: their padding is never written."""
    operands, total = result
    values = [operand[0] for operand in operands]
    return values if total is None else [*values, total]


def _every_tensor(results: Sequence) -> list[torch.Tensor]:
    return [result for result in results if result is not None]


def _values(operand: tuple) -> list[torch.Tensor]:
    return [operand[0]]


def _stream_values_and_rows(result: tuple) -> list[torch.Tensor]:
    stream, operands, rows = result
    return _every_tensor([stream, *(operand[0] for operand in operands), rows])


def _stream_parts_and_squares(result: tuple) -> list[torch.Tensor]:
    stream, parts, late_norm = result
    return [stream, *parts, late_norm.squares]


# The methods that are checked, and how to find the outputs in what each returns.
_OUTPUTS = {
    (TritonGemm, "run"): _the_result,
    (TritonMoe, "run"): _the_result,
    (TritonMoe, "run_as_parts"): _the_result,
    (TritonAttention, "run"): _the_result,
    (RmsNormQuantizer, "run"): _values_and_sum,
    (SiluMulQuantizer, "run"): _values_and_sum,
    (AddNorm, "run"): _stream_values_and_rows,
    (SingleProduct, "run"): _every_tensor,
    (JoinedProduct, "run"): _every_tensor,
    (JoinedProduct, "run_with_norm"): _stream_parts_and_squares,
    (GatedProduct, "run"): _the_result,
    (GatedActivation, "run"): _values,
    (NormRope, "run"): _every_tensor,
    (NormRope, "run_on_parts"): _every_tensor,
    (BlockAttention, "run"): _values,
    (TokenRouter, "run"): _every_tensor,
    (TokenRouter, "run_with_norm"): _every_tensor,
}


@contextmanager
def _following_allocations(caller: str) -> Iterator[_Allocations]:
    """A checked call inside another shares its notes, since the outer one may return its result."""
    allocations = _current.get()
    if allocations is not None:
        yield allocations
        return
    allocations = _Allocations(caller)
    token = _current.set(allocations)
    try:
        with allocations:
            yield allocations
    finally:
        _current.reset(token)


def _checked(run: Callable, outputs_of: Callable, runtime: Any) -> Callable:
    @wraps(run)
    def checked_run(launcher: Any, *args: Any, **kwargs: Any) -> Any:
        if launcher.runtime is not runtime or _allows_unwritten.get():
            return run(launcher, *args, **kwargs)
        with _following_allocations(run.__qualname__) as allocations:
            result = run(launcher, *args, **kwargs)
        for output in outputs_of(result):
            allocations.check(output)
        return result

    return checked_run


@contextmanager
def checking_outputs(runtime: Any) -> Iterator[None]:
    """Raise `UnwrittenOutput` from any call on `runtime` that returns an unwritten element."""
    with ExitStack() as stack:
        for (owner, name), outputs_of in _OUTPUTS.items():
            checked = _checked(getattr(owner, name), outputs_of, runtime)
            stack.enter_context(patch.object(owner, name, checked))
        yield
