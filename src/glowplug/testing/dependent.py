"""Make Triton's interpreter run the assembly of dependent launch, and check the order it demands.

Launches here never overlap, so the wait has nothing to wait for. But each program of a binary with
a true `PDL` must still reach it before it loads, stores or ends.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from glowplug.jit.binary import Binary
from glowplug.jit.dependent import waits_for_inputs
from glowplug.testing import bounds


@dataclass
class _Progress:
    """Of the launch in progress. Both are false during other people's launches."""

    programs_must_wait: bool = False
    wait_is_due: bool = False


_progress = _Progress()


@contextmanager
def checking_waits(binary: Binary) -> Iterator[None]:
    """Raise `RuntimeError` if the launch of `binary` in the block does not wait first."""
    _progress.programs_must_wait = waits_for_inputs(binary)
    try:
        yield
        _check_has_waited("ends")
    finally:
        _progress.programs_must_wait = _progress.wait_is_due = False


def install() -> None:
    """Patch the interpreter, after `numerics.install`."""
    builder = InterpreterBuilder
    builder.create_masked_load = _only_after_wait(builder.create_masked_load, "loads")
    builder.create_masked_store = _only_after_wait(builder.create_masked_store, "stores")
    set_program, run_assembly = builder.set_grid_idx, builder.create_inline_asm

    def start_program(builder: InterpreterBuilder, *index: int) -> None:
        _check_has_waited("ends")
        _progress.wait_is_due = _progress.programs_must_wait
        set_program(builder, *index)

    def inline_asm(
        builder: InterpreterBuilder,
        text: str,
        constraints: str,
        inputs: Sequence[TensorHandle],
        *others: Any,
    ) -> SimpleNamespace:
        if "griddepcontrol.wait" in text:
            _progress.wait_is_due = False
        elif "cp.async.bulk.prefetch" in text:
            address, length = (handle.data.item() for handle in inputs)
            bounds.check_range(address, length)
        elif "prefetch.global" in text:
            check_lines(inputs[0].data)
        else:
            return run_assembly(builder, text, constraints, inputs, *others)
        unused_result = TensorHandle(np.zeros(1, np.int32), tl.int32)
        return SimpleNamespace(get_result=lambda index: unused_result)

    builder.set_grid_idx, builder.create_inline_asm = start_program, inline_asm


def check_lines(addresses: np.ndarray) -> None:
    """Raise `IndexError` unless the addresses of prefetched cache lines are all in one tensor."""
    lowest, highest = int(addresses.min()), int(addresses.max())
    bounds.check_range(lowest, highest - lowest + 1)


def _only_after_wait(access: Callable[..., Any], verb: str) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        _check_has_waited(verb)
        return access(*arguments)

    return checked


def _check_has_waited(verb: str) -> None:
    if _progress.wait_is_due:
        raise RuntimeError(f"the kernel's PDL is true, but a program {verb} before wait_for_inputs")
