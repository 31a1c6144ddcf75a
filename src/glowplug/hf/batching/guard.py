"""Keep a continuous-batching manager from outliving its model's weights or their memory."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from glowplug._util.memory_holders import MemoryHolder, add_holder
from glowplug._util.messages import give_warning
from glowplug.hf.batching import internals
from glowplug.hf.structure import text_decoder
from glowplug.weights.failure import RefusalWatch
from glowplug.weights.versions import weights_version


class ManagerGuard(MemoryHolder):
    """Checks before each step of a manager, whether the attention is Glowplug's or transformers'.

    It has to come before the step, since a replay of a CUDA graph calls no module.
    """

    def __init__(self, manager: Any, model: Any) -> None:
        # Weak, since the manager holds this object.
        self._manager_ref: Callable[[], Any] = weakref.ref(manager)
        self._model = model
        self._refusals = RefusalWatch()
        # The version of the weights at the last step, and the requests that were running then.
        self._version: int | None = None
        self._running_ids: tuple[str, ...] = ()
        add_holder(model, self)
        add_holder(text_decoder(model), self)

    @classmethod
    def install(cls, manager: Any, model: Any) -> None:
        """Guard `manager`, unless it is a persistent one that has its guard already."""
        if not hasattr(manager, "glowplug_guard"):
            manager.glowplug_guard = cls(manager, model)
            internals.call_before_each_step(manager, manager.glowplug_guard.check_step)

    def was_reloaded(self) -> bool:
        """Whether the weights are others than at the manager's last step."""
        return self._version not in (None, weights_version(self._model))

    def check_step(self) -> None:
        """Raise if the model refuses to run, or if the step may use the keys of old weights."""
        self._refusals.check(self._model)
        version = weights_version(self._model)
        if self._version not in (None, version):
            self._report_old_keys()
        self._version = version
        self._running_ids = internals.running_request_ids(self._manager_ref())

    def _report_old_keys(self) -> None:
        manager = self._manager_ref()
        if manager.continuous_batching_config.allow_block_sharing:
            raise RuntimeError(
                "the weights were reloaded during continuous batching, so new requests would share "
                "the old weights' keys; make a new manager, or set allow_block_sharing=False"
            )
        still_running = set(self._running_ids) & set(internals.running_request_ids(manager))
        mixed_ids = sorted(still_running | set(internals.offloaded_request_ids(manager)))
        if mixed_ids:
            give_warning(
                f"the weights were reloaded while {len(mixed_ids)} requests were in flight, such "
                f"as {mixed_ids[0]}. They go on with the new weights and the old weights' keys",
                RuntimeWarning,
                stacklevel=1,
            )

    def check_can_sleep(self) -> None:
        manager = self._manager_ref()
        if manager is not None and manager.is_running():
            raise RuntimeError(
                "the model cannot sleep during continuous batching; stop the manager first"
            )

    def release_memory(self) -> None:
        """The manager's graphs point to the old tensors, so it can never be used again."""
        manager = self._manager_ref()
        if manager is None:
            return
        manager.start = manager.warmup = manager.add_request = _refuse_after_sleep
        internals.release_memory(manager, self._model)


def _refuse_after_sleep(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("the model has slept since this manager was made; make a new one")
