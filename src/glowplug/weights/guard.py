"""What surrounds the writes of a reload, so that the model never runs with some of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from glowplug._util.modules import own_tensors
from glowplug._util.text import printable
from glowplug.errors import ReloadError
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.failure import get_reload_error, set_reload_error
from glowplug.weights.names import NameIndex
from glowplug.weights.threads import check_no_other_thread_runs
from glowplug.weights.versions import count_reload

_IN_PROGRESS = "the model's weights are being updated, so it refuses to run until that has finished"


class WriteGuard:
    """Guards one reload.

    Args:
        model: The model.
        index: Its targets.
        refuses_calls: The model raises `ReloadError` if it is called during the writes.
    """

    def __init__(self, model: nn.Module, index: NameIndex, *, refuses_calls: bool = True) -> None:
        self._model = model
        self._refuses_calls = refuses_calls
        self._earlier_error = get_reload_error(model)
        # The reload that repairs a failure may leave these out, so they must never stay mixed.
        self._optional_buffers = [(t, t.clone()) for t in index.optional_buffers if not t.is_meta]

    @contextmanager
    def writing(
        self,
        ranks: RankGroup,
        *,
        has_written: Callable[[], bool],
        restore: Callable[[], None] | None = None,
    ) -> Iterator[None]:
        """Surround the writes. If they fail midway, `restore` the model or else disable it."""
        try:
            with ranks.together():
                self._begin()
            yield
            with ranks.together():
                synchronize(self._model)
        except BaseException as error:
            if not has_written():
                set_reload_error(self._model, self._earlier_error)
                raise
            message = self._recover(error, restore)
            if not isinstance(error, Exception):
                # KeyboardInterrupt and the like stay what they are.
                raise
            raise ReloadError(printable(message)) from error
        count_reload(self._model)
        set_reload_error(self._model, None)

    def _begin(self) -> None:
        # The first look spares a running thread the refusal. The second finds one that got past it.
        check_no_other_thread_runs(self._model)
        if self._refuses_calls:
            set_reload_error(self._model, _IN_PROGRESS)
            check_no_other_thread_runs(self._model)
        synchronize(self._model)

    def _recover(self, error: BaseException, restore: Callable[[], None] | None) -> str:
        """Put back what was saved, disable the model unless that is all, and return a message."""
        is_restored = restore is not None
        try:
            if restore is not None:
                restore()
            with torch.inference_mode():
                for buffer, old_values in self._optional_buffers:
                    buffer.copy_(old_values)
            synchronize(self._model)
        except BaseException:
            is_restored = False

        failure = f"a reload failed midway ({type(error).__name__}: {error})"
        mixed_weights = (
            f"{failure}, so the model holds a mix of old and new weights and refuses to run until "
            "a full reload succeeds. Captured CUDA graphs cannot refuse: they would replay the "
            "mixed weights"
        )
        set_reload_error(self._model, self._earlier_error if is_restored else mixed_weights)
        if is_restored and self._earlier_error is None:
            return f"{failure}; the old weights were restored"
        return mixed_weights


def all_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Yield the model's parameters and buffers."""
    for module in model.modules():
        for _, tensor in own_tensors(module):
            yield tensor


def synchronize(model: nn.Module) -> None:
    """Wait for all streams, since any may have work queued that reads the weights."""
    if not torch.cuda.is_initialized():
        return
    for device in {tensor.device for tensor in all_tensors(model) if tensor.is_cuda}:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("weights cannot be reloaded while a CUDA graph is captured")
        torch.cuda.synchronize(device)
