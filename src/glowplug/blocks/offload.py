"""Keep a model's blocks in host memory, and undo that."""

import gc
import logging
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import Any, NoReturn, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn

from glowplug._util.checks import check_count, check_device, check_flag, resolve_device
from glowplug._util.messages import give_warning, with_printable_errors
from glowplug.blocks.discovery import find_blocks
from glowplug.blocks.forward import BlockForward
from glowplug.blocks.gathering import GatheringStreamer, OffloadRanks
from glowplug.blocks.host_weights import is_plain, move_to_host, sliced_weights_of, weights_of
from glowplug.blocks.modules import join_path, unwrap
from glowplug.blocks.names import Names
from glowplug.blocks.rank_slices import BlockSlice
from glowplug.blocks.same_model import describe_model
from glowplug.blocks.slice_guards import add_guards, remove_guards
from glowplug.blocks.streaming import ResidentPaths, WeightStreamer
from glowplug.conversion.offload import accelerate_hooks
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.ranks import RankGroup
from glowplug.selection import select_on
from glowplug.weights.failure import check_awake

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

# Of an offloaded model: the device that its blocks came from.
_ORIGIN_ATTRIBUTE = "_glowplug_offloaded_from"
# Of a module that cannot be moved: its own `_apply` from before, as a converted model has.
_OWN_APPLY_ATTRIBUTE = "_glowplug_own_apply"
# Of an offloaded block: True. `Layer` has a property of this name, and `glowplug.hf` reads both.
_ON_HOST_ATTRIBUTE = "weights_on_host"


@with_printable_errors
def offload_blocks(
    model: M,
    device: torch.device | str | int,
    *,
    block_attrs: Names | None = None,
    slots: int = 2,
    pin_memory: bool = True,
    group: Any = None,
) -> M:
    """Keep the blocks' weights in host memory, and move the rest of the model to `device`.

    Each block runs from a slot of device memory, while the next ones are copied to the other slots.
    The model may start on the CPU, and so never has to fit on the device. Until `restore_blocks`,
    it cannot be moved or cast, captured in a CUDA graph, or run backward.

    Args:
        model: The model, which is changed in place.
        device: Where the model is to run.
        block_attrs: Dotted paths of the blocks, in the order that they run, in place of what the
            model declares.
        slots: How many blocks are on the device at a time.
        pin_memory: Whether the host's copy is pinned. Without it, copies do not overlap with
            compute.
        group: A `torch.distributed` process group whose ranks all have the same whole model, and
            all call this. Each keeps only a slice of every block, and they gather each block on
            their devices. They must then run the same blocks in the same order. Until
            `restore_blocks`, the blocks' weights cannot be read, written or saved.

    Returns:
        `model`.

    Raises:
        TypeError: The model uses FSDP, or a block holds TorchScript or a tensor subclass.
        ValueError: The model has no blocks with weights, is already offloaded, is on the meta
            device, is compiled with CUDA graphs or frozen weights, or has another library's hooks
            that move or cast its weights. With `group`: the ranks' models, weights or arguments
            differ, or the model is split by tensor parallelism.
        NoBackendError: A layer's pinned back end cannot run on `device`.
    """
    offload_ranks = OffloadRanks(group)
    ranks = offload_ranks.hosts
    with ranks.together():
        root = unwrap(model)
        check_awake(root)
        device = _resolve_device(device)
        num_slots = check_count("slots", slots)
        pin = check_flag("pin_memory", pin_memory) and device.type == "cuda"
        blocks = find_blocks(root, block_attrs)
        blocks.check_not_empty()
        _check_model(model, device)
        for block in blocks.modules:
            _check_block(block)
        resident_paths = _find_shared_weights(root, blocks.modules)
        origin = _device_of_blocks(resident_paths)
        if ranks.size > 1:
            _check_group(root, group, device)
            arguments = {
                "kind of device": device.type,
                "slots": num_slots,
                "pin_memory": pin_memory,
            }
            description = arguments | describe_model(root, resident_paths, device)
    if ranks.size > 1:
        ranks.check_same(description)

    vars(root)[_ORIGIN_ATTRIBUTE] = origin
    try:
        with torch.inference_mode(False), torch.no_grad():
            if ranks.size > 1:
                _offload_slices(root, resident_paths, device, num_slots, pin, offload_ranks)
            else:
                _offload_whole(root, resident_paths, device, num_slots, pin)
    except BaseException:
        streamer = _gathering_streamer_of(root)
        if streamer is not None:
            streamer.make_whole()
        _restore(root, origin)
        raise
    _forbid_moves(root, blocks.modules)
    name = type(root).__name__
    logger.info("Offloaded %d blocks of %s, which runs on %s", len(blocks.modules), name, device)
    return model


def _offload_whole(
    root: nn.Module, blocks: ResidentPaths, device: torch.device, num_slots: int, pin: bool
) -> None:
    if pin:
        torch.cuda.init()
    streamer = WeightStreamer(blocks, device, num_slots=num_slots, pin=pin)
    for block, paths in blocks.items():
        _offload_layers(block, paths, device, pin=pin)
        _install(streamer, block)
    streamer.prepare()
    _move_all_but(root, _offloaded_tensors(blocks), device)


def _offload_slices(
    root: nn.Module,
    blocks: ResidentPaths,
    device: torch.device,
    num_slots: int,
    pin: bool,
    ranks: OffloadRanks,
) -> None:
    """Slice one block at a time, so that host memory never has to hold a second model."""
    with ranks.hosts.together():
        if pin:
            torch.cuda.init()
        old_storages = WeakSet(t.untyped_storage() for t in _offloaded_tensors(blocks))
        slices = {m: BlockSlice(name) for name, m in root.named_modules() if m in blocks}
        streamer = GatheringStreamer(
            blocks, device, num_slots=num_slots, pin=pin, ranks=ranks, slices=slices
        )
        for block in blocks:
            _install(streamer, block)
    for block, paths in blocks.items():
        with ranks.hosts.together():
            _offload_layers(block, paths, device, pin=False)
        streamer.keep_only_slice(block)
    with ranks.hosts.together():
        add_guards(_modules_in_and_around(root, blocks))
        streamer.prepare()
        stand_ins = [weight.tensor for block in blocks for weight in sliced_weights_of(block)]
        _move_all_but(root, stand_ins, device, storages_to_leave=old_storages)
        _warn_if_held(old_storages)


def _install(streamer: WeightStreamer, block: nn.Module) -> None:
    forward = BlockForward.for_module(block)
    forward.streamer = streamer
    forward.install()


def _warn_if_held(old_storages: "WeakSet[UntypedStorage]") -> None:
    if old_storages:
        gc.collect()
    held_bytes = sum(storage.nbytes() for storage in old_storages)
    if held_bytes > 0:
        give_warning(
            f"{held_bytes:,} bytes of the blocks' former weights are not freed, since something "
            "else holds them, such as a state dict or an optimizer. The model no longer uses them",
            RuntimeWarning,
            stacklevel=4,
        )


def restore_blocks(model: M, device: torch.device | str | int | None = None) -> M:
    """Undo `offload_blocks`: free the slots, and put the whole model on one device.

    If the model was offloaded with a group, all its ranks must call this.

    Args:
        model: A model whose blocks are offloaded. It is changed in place.
        device: Where the model is to be. By default that is where its blocks were before.

    Returns:
        `model`.

    Raises:
        ValueError: The model is not offloaded, or was offloaded to the meta device.
    """
    root = unwrap(model)
    streamer = _gathering_streamer_of(root)
    ranks = RankGroup(None) if streamer is None else streamer.ranks.hosts
    with ranks.together():
        check_awake(root)
        if _ORIGIN_ATTRIBUTE not in vars(root):
            raise ValueError(f"offload_blocks has not been applied to this {type(root).__name__}")
        destination = vars(root)[_ORIGIN_ATTRIBUTE] if device is None else _resolve_device(device)
        tensors = chain(root.parameters(), root.buffers())
        if destination.type != "meta" and any(tensor.is_meta for tensor in tensors):
            raise ValueError("the weights outside the blocks went to the meta device, and are lost")
    if streamer is not None:
        streamer.ranks.agree("restores the blocks")
        streamer.make_whole()
    with ranks.together():
        _restore(root, destination)
    logger.info("Restored the blocks of %s to %s", type(root).__name__, destination)
    return model


def _gathering_streamer_of(root: nn.Module) -> GatheringStreamer | None:
    for module in root.modules():
        forward = BlockForward.installed_on(module)
        if forward is not None and isinstance(forward.streamer, GatheringStreamer):
            return forward.streamer
    return None


def _restore(root: nn.Module, destination: torch.device) -> None:
    """Undo all that was done to a model whose weights are whole."""
    del vars(root)[_ORIGIN_ATTRIBUTE]
    blocks = []
    for module in root.modules():
        remove_guards(module)
        if _is_move_forbidden(module):
            del vars(module)["_apply"]
            if _OWN_APPLY_ATTRIBUTE in vars(module):
                vars(module)["_apply"] = vars(module).pop(_OWN_APPLY_ATTRIBUTE)
        if isinstance(module, Layer):
            module.stop_offloading()
        else:
            vars(module).pop(_ON_HOST_ATTRIBUTE, None)
        forward = BlockForward.installed_on(module)
        if forward is not None and forward.streamer is not None:
            forward.streamer = None
            forward.uninstall_if_unused()
            blocks.append(module)

    with torch.inference_mode(False):
        nn.Module.to(root, destination)
    if destination.type == "cpu":
        # That moved nothing in the blocks, so their weights are still pinned.
        for block in blocks:
            pinned = [weight for weight in weights_of(block) if weight.tensor.is_pinned()]
            move_to_host(pinned, pin=False)


def _resolve_device(device: Any) -> torch.device:
    is_gpu_index = type(device) is int
    if not is_gpu_index and check_device(device).type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"device must be a CUDA device, the CPU or meta, got {device}")
    return resolve_device(device)


def _check_model(model: nn.Module, device: torch.device) -> None:
    for path, module in model.named_modules():
        if _is_move_forbidden(module):
            raise ValueError("the model is offloaded already; call restore_blocks first")
        if "_fsdp_wrapped_module" in module._modules:
            raise TypeError(f"FSDP manages the weights of {path or 'the model'}")
        _check_no_hook_moves_weights(path or "the model", module)
        forward = BlockForward.installed_on(module)
        if forward is not None and forward.compiler is not None:
            conflict = forward.compiler.offload_conflict
            if conflict is not None:
                raise ValueError(
                    f"blocks cannot be offloaded, since {path} is compiled with {conflict}"
                )
        if isinstance(module, Layer):
            # This raises if the layer's back end refuses the device.
            select_on(module.spec, runtime_for(device), module.requested_backend)
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and tensor.numel() > 0:
            raise ValueError(f"{path} is on the meta device; load the model on the CPU first")


def _check_group(root: nn.Module, group: Any, device: torch.device) -> None:
    if exchange_of(root) is not None:
        raise ValueError(
            "the model is split by tensor parallelism, so each rank has other weights already; "
            "offload it without group="
        )
    if device.type == "meta":
        return
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device.type not in backends:
        raise ValueError(f"the group has no back end for {device.type} tensors, only {backends}")
    if device.type == "cuda" and group.bound_device_id not in (None, device):
        raise ValueError(f"the group is bound to {group.bound_device_id}, and device is {device}")
    if device.type == "cuda" and backends["cuda"] == "gloo":
        give_warning(
            "gloo gathers each block through host memory, which is slower than offloading without "
            "a group; use NCCL",
            RuntimeWarning,
            stacklevel=3,
        )


def _check_no_hook_moves_weights(name: str, module: nn.Module) -> None:
    """Other libraries' hooks would move or cast weights that lie in a slot, at each call."""
    diffusers_hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    if "layerwise_casting" in diffusers_hooks:
        raise ValueError(
            f"diffusers' layerwise casting casts the weights of {name} at each call, and offloaded "
            'weights cannot be cast. To keep them in FP8, use convert(model, "fp8_channel") instead'
        )
    if "group_offloading" in diffusers_hooks:
        raise ValueError(f"diffusers' group offload moves the weights of {name} already")
    for hook in accelerate_hooks(module):
        if getattr(hook, "offload", False) or getattr(hook, "execution_device", None) is not None:
            raise ValueError(f"accelerate decides where {name} runs; remove its hooks first")


def _check_block(block: nn.Module) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in block.modules()):
        raise TypeError("a block that is or holds a TorchScript module cannot be offloaded")
    for weight in weights_of(block):
        tensor = weight.tensor
        if not is_plain(tensor):
            raise TypeError(
                f"only plain, dense tensors can be offloaded, and {weight.path} of "
                f"{type(block).__name__} is a {type(tensor).__name__} in {tensor.layout}"
            )


def _find_shared_weights(root: nn.Module, blocks: list[nn.Module]) -> ResidentPaths:
    """Return each block's weights that another block, or the rest of the model, uses too."""
    num_users = Counter(_tensor_ids(_modules_outside(root, set(blocks))))
    for block in blocks:
        num_users.update(_tensor_ids(block.modules()))
    shared_paths = {}
    for block in blocks:
        shared = [weight for weight in weights_of(block) if num_users[id(weight.tensor)] > 1]
        shared_paths[block] = frozenset(weight.path for weight in shared)
    return shared_paths


def _modules_outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _modules_outside(child, blocks)


def _tensor_ids(modules: Iterable[nn.Module]) -> set[int]:
    ids: set[int] = set()
    for module in modules:
        ids.update(map(id, module._parameters.values()))
        ids.update(map(id, module._buffers.values()))
    return ids


def _offloaded_tensors(resident_paths: ResidentPaths) -> Iterator[Tensor]:
    for block, paths in resident_paths.items():
        for weight in weights_of(block, paths):
            yield weight.tensor


def _device_of_blocks(resident_paths: ResidentPaths) -> torch.device:
    for tensor in _offloaded_tensors(resident_paths):
        return tensor.device
    raise ValueError("the blocks have no weights of their own to offload")


def _offload_layers(
    block: nn.Module, resident_paths: frozenset[str], device: torch.device, *, pin: bool
) -> None:
    """Have Glowplug's layers select a back end for `device` and pack for it, on the host."""
    for prefix, module in block.named_modules():
        if not isinstance(module, WeightedLayer):
            continue
        if join_path(prefix, module.packed_names[0]) in resident_paths:
            continue
        buffers = [weight for weight in weights_of(module) if weight.holder is module._buffers]
        move_to_host(buffers, pin=pin)
        module.start_offloading(device)
    if not isinstance(block, Layer):
        vars(block)[_ON_HOST_ATTRIBUTE] = True


def _move_all_but(
    root: nn.Module,
    staying: Iterable[Tensor],
    device: torch.device,
    storages_to_leave: Container[UntypedStorage] = (),
) -> None:
    """A tensor on one of `storages_to_leave` is copied even if it is on `device` already."""
    staying_ids = set()
    for tensor in staying:
        staying_ids.add(id(tensor))
        if tensor.grad is not None:
            staying_ids.add(id(tensor.grad))

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) in staying_ids:
            return tensor
        must_copy = is_plain(tensor) and tensor.untyped_storage() in storages_to_leave
        return tensor.to(device, copy=must_copy)

    root._apply(move)


def _modules_in_and_around(root: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    offloaded: set[nn.Module] = set()
    for block in blocks:
        offloaded.update(block.modules())
    return [module for module in root.modules() if not offloaded.isdisjoint(module.modules())]


def _forbid_moves(root: nn.Module, blocks: list[nn.Module]) -> None:
    """Make moves and casts raise for the blocks, and for the modules within and around them."""
    for module in _modules_in_and_around(root, blocks):
        if "_apply" in vars(module):
            vars(module)[_OWN_APPLY_ATTRIBUTE] = vars(module)["_apply"]
        # Every move and cast goes through `_apply`, from the outside in.
        vars(module)["_apply"] = _refuse_move


def _is_move_forbidden(module: nn.Module) -> bool:
    return vars(module).get("_apply") is _refuse_move


def _refuse_move(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("offloaded blocks cannot be moved or cast; call restore_blocks first")
