"""Follow a load while it runs, so that a model can be passed on without ever being whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

Observer = Callable[[nn.Module], None]

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing_writes(observer: Observer) -> Iterator[None]:
    """Within the block, a `WeightManager` calls `observer` after each layer or tensor it writes.

    The observer gets the model. The whole source has been validated before the first call.
    """
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def notify_observer(model: nn.Module) -> None:
    observer = _observer.get()
    if observer is not None:
        observer(model)
