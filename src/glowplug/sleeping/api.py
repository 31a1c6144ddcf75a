"""`sleep` and `wake`."""

import gc
import logging
import threading
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage, nn

from glowplug._util.checks import check_flag
from glowplug._util.memory_holders import holders_of
from glowplug._util.modules import child_table
from glowplug.blocks.modules import unwrap
from glowplug.sleeping.places import (
    Place,
    can_be_rebuilt,
    ids_of_reloaded_tensors,
    is_storage_reloaded,
    ordinary_modules,
    places_in,
)
from glowplug.sleeping.saved_storage import SavedStorage
from glowplug.sleeping.stand_in import SavedTensor, SleepingTensor
from glowplug.weights.failure import is_asleep, refuse_through_compile, set_asleep, set_reload_error
from glowplug.weights.wrappers import unwrapped_modules

logger = logging.getLogger(__name__)

_WEIGHTS_DROPPED = (
    "sleep(keep_weights=False) has dropped the model's weights, so it refuses to run until a full "
    "reload succeeds; call WeightManager(model).reload(...) after wake"
)
_MIB = 2**20
_lock = threading.RLock()


@dataclass(frozen=True)
class SleepReport:
    """What has become of a sleeping model's tensors. The KV cache and the graphs are not counted.

    Attributes:
        freed_bytes: The device memory that they have given up.
        host_bytes: The host memory that their copies take.
        held: The names of those that are still on the device, since something outside the model
            uses them too.
    """

    freed_bytes: int
    host_bytes: int
    held: tuple[str, ...]


def sleep(model: nn.Module, keep_weights: bool = True) -> SleepReport:
    """Give up a model's device memory: its KV cache, its CUDA graphs and its weights.

    Until `wake`, any use of the model raises `AsleepError`. A tensor that something else holds too,
    such as a trainer's embedding, stays on the device and stays shared. No other thread may call
    the model meanwhile. On a model that is asleep, this can only drop the weights that were kept.

    Args:
        model: Any torch module. It may be wrapped by PEFT or `torch.compile`.
        keep_weights: Keep the weights in host memory. If false, the model needs a full reload after
            `wake`. Whatever a reload would not bring back is kept either way.

    Returns:
        How much memory was freed, and which tensors could not be.

    Raises:
        TypeError: An argument has a wrong type.
        RuntimeError: A reload, continuous batching or the capture of a CUDA graph is under way.
    """
    _check_is_module(model)
    check_flag("keep_weights", keep_weights)
    with _lock, torch.inference_mode(False), torch.no_grad():
        _check_can_sleep(model)
        _swap_in_stand_ins(model, keep_weights=keep_weights)
        # A tensor that only a reference cycle holds would pass for one that is in use.
        gc.collect()
        saved_tensors = _saved_tensors(model)
        for saved in saved_tensors.values():
            saved.hold_if_alive()
            if saved.storage.is_reloadable and not keep_weights:
                saved.storage.drop()
        _return_cached_memory()
        report = _make_report(saved_tensors)
    logger.info(
        "%s sleeps: %.0f MiB of tensors freed, %.0f MiB kept on the host, %d tensors held",
        type(model).__name__,
        report.freed_bytes / _MIB,
        report.host_bytes / _MIB,
        len(report.held),
    )
    return report


def wake(model: nn.Module) -> None:
    """Bring a sleeping model back to its device, and capture its decode graphs again.

    Nothing compiles. The tensors get new addresses, so capture any CUDA graphs of your own again.
    If the weights were dropped, the model raises `ReloadError` until a full reload succeeds. On a
    model that is awake, this does nothing.

    Args:
        model: What `sleep` was given.

    Raises:
        TypeError: `model` is no torch module.
        torch.OutOfMemoryError: The device has too little memory. After this or any other error,
            the model is still asleep, and `wake` can be called again.
    """
    _check_is_module(model)
    with _lock, torch.inference_mode(False), torch.no_grad():
        modules = _modules_of(model)
        if not any(map(is_asleep, modules)):
            return
        places = [place for place in places_in(model) if isinstance(place.tensor, SleepingTensor)]
        storages = {saved.storage for saved in _saved_tensors(model).values()}
        _check_not_capturing()
        try:
            _restore(modules, places, {storage.device for storage in storages})
            # Only now, since a model that refuses to run cannot be captured.
            if any(storage.is_dropped for storage in storages):
                set_reload_error(_without_wrappers(model), _WEIGHTS_DROPPED)
                if "_orig_mod" in child_table(model):
                    refuse_through_compile(model)
        except BaseException as error:
            _fall_asleep(modules, [(place, place.tensor) for place in places])
            # The caller may try again while it handles the error, whose frames hold device memory.
            traceback.clear_frames(error.__traceback__)
            _return_cached_memory()
            raise
    logger.info("%s is awake", type(model).__name__)


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}")


def _check_can_sleep(model: nn.Module) -> None:
    _check_not_capturing()
    for holder in holders_of(model.modules()):
        holder.check_can_sleep()


def _check_not_capturing() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a model cannot sleep or wake while a CUDA graph is captured")


def _modules_of(model: nn.Module) -> list[nn.Module]:
    return [module for _, module in ordinary_modules(model)]


def _without_wrappers(model: nn.Module) -> nn.Module:
    """Return the innermost model, which a reload reaches whichever wrapper it is given."""
    return unwrap(next(e.module for e in unwrapped_modules(unwrap(model)) if not e.is_adapter))


def _swap_in_stand_ins(model: nn.Module, *, keep_weights: bool) -> None:
    """Save the model's tensors, and let go of them. After an error, the model has them all."""
    places = _places_to_empty(model)
    devices = {place.tensor.device for place in places}
    # Any stream may have work queued that uses the tensors.
    _synchronize(devices)
    stand_ins = _save(model, [place.tensor for place in places], keep_weights=keep_weights)
    _synchronize(devices)

    modules = _modules_of(model)
    awake_modules = [module for module in modules if not is_asleep(module)]
    try:
        _fall_asleep(modules, [(place, stand_ins[id(place.tensor)]) for place in places])
    except BaseException:
        # The KV cache and the graphs are made again by the first step that needs them.
        for place in places:
            place.put(place.tensor)
        set_asleep(awake_modules, False)
        raise


def _places_to_empty(model: nn.Module) -> list[Place]:
    places = places_in(model)
    if not all(place.tensor.is_cpu for place in places):
        # What a model on a GPU keeps on the host, such as offloaded blocks, is in nobody's way.
        places = [place for place in places if not place.tensor.is_cpu]
    return [place for place in places if can_be_rebuilt(place.tensor)]


def _save(model: nn.Module, tensors: Iterable[Tensor], *, keep_weights: bool) -> dict[int, Tensor]:
    """Queue the copies to the host, and return a stand-in for the `id` of each tensor."""
    tensors_by_storage: dict[UntypedStorage, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        tensors_by_storage[tensor.untyped_storage()].append(tensor)
    reloaded_ids = ids_of_reloaded_tensors(unwrap(model))

    stand_ins: dict[int, Tensor] = {}
    for storage, views in tensors_by_storage.items():
        saved = SavedStorage(storage, is_reloadable=is_storage_reloaded(views, reloaded_ids))
        if saved.is_reloadable and not keep_weights:
            saved.drop()
        else:
            saved.copy_to_host(storage)
        for tensor in views:
            stand_ins[id(tensor)] = SleepingTensor(tensor, saved)
    return stand_ins


def _fall_asleep(modules: Collection[nn.Module], stand_ins: Iterable[tuple[Place, Tensor]]) -> None:
    set_asleep(modules, True)
    for place, stand_in in stand_ins:
        place.put(stand_in)
    for holder in holders_of(modules):
        holder.release_memory()


def _restore(
    modules: Collection[nn.Module], places: Iterable[Place], devices: Iterable[torch.device]
) -> None:
    for place in places:
        stand_in = place.tensor
        assert isinstance(stand_in, SleepingTensor)
        place.put(stand_in.saved.restore(requires_grad=stand_in.requires_grad))
    # The model may next run on another stream than that of the copies.
    _synchronize(devices)
    set_asleep(modules, False)
    for holder in holders_of(modules):
        holder.restore_memory()


def _saved_tensors(model: nn.Module) -> dict[str, SavedTensor]:
    return {
        place.path: place.tensor.saved
        for place in places_in(model)
        if isinstance(place.tensor, SleepingTensor)
    }


def _make_report(saved_tensors: dict[str, SavedTensor]) -> SleepReport:
    storages = {saved.storage for saved in saved_tensors.values()}
    return SleepReport(
        freed_bytes=sum(storage.nbytes for storage in storages if not storage.is_held),
        host_bytes=sum(storage.host_bytes for storage in storages),
        held=tuple(path for path, saved in saved_tensors.items() if saved.storage.is_held),
    )


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def _return_cached_memory() -> None:
    """Hand freed memory, scratch included, back to the driver. Other processes can then use it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
