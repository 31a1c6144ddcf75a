"""Keep a model's blocks in host memory, and undo that."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_count, check_device, check_flag, resolve_device
from glowplug._util.messages import with_printable_errors
from glowplug.blocks.discovery import find_blocks
from glowplug.blocks.forward import BlockForward
from glowplug.blocks.host_weights import move_to_host, weights_of
from glowplug.blocks.modules import join_path, unwrap
from glowplug.blocks.names import Names
from glowplug.blocks.streaming import ResidentPaths, WeightStreamer
from glowplug.conversion.offload import accelerate_hooks
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer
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

    Returns:
        `model`.

    Raises:
        TypeError: The model uses FSDP, or a block holds TorchScript or a tensor subclass.
        ValueError: The model has no blocks with weights, is already offloaded, is on the meta
            device, is compiled with CUDA graphs or frozen weights, or has another library's hooks
            that move or cast its weights.
        NoBackendError: A layer's pinned back end cannot run on `device`.
    """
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
    first_tensor = next(_offloaded_tensors(resident_paths), None)
    if first_tensor is None:
        raise ValueError("the blocks have no weights of their own to offload")
    vars(root)[_ORIGIN_ATTRIBUTE] = first_tensor.device
    # Let its memory go when it is moved.
    del first_tensor

    try:
        if pin:
            torch.cuda.init()
        streamer = WeightStreamer(resident_paths, device, num_slots=num_slots, pin=pin)
        with torch.inference_mode(False), torch.no_grad():
            for block, paths in resident_paths.items():
                _offload_layers(block, paths, device, pin=pin)
                forward = BlockForward.for_module(block)
                forward.streamer = streamer
                forward.install()
            streamer.prepare()
            _move_all_but(root, _offloaded_tensors(resident_paths), device)
    except BaseException:
        restore_blocks(root)
        raise
    _forbid_moves(root, blocks.modules)
    name = type(root).__name__
    logger.info("Offloaded %d blocks of %s, which runs on %s", len(blocks.modules), name, device)
    return model


def restore_blocks(model: M, device: torch.device | str | int | None = None) -> M:
    """Undo `offload_blocks`: free the slots, and put the whole model on one device.

    Args:
        model: A model whose blocks are offloaded. It is changed in place.
        device: Where the model is to be. By default that is where its blocks were before.

    Returns:
        `model`.

    Raises:
        ValueError: The model is not offloaded, or was offloaded to the meta device.
    """
    root = unwrap(model)
    check_awake(root)
    if _ORIGIN_ATTRIBUTE not in vars(root):
        raise ValueError(f"offload_blocks has not been applied to this {type(root).__name__}")
    destination = vars(root)[_ORIGIN_ATTRIBUTE] if device is None else _resolve_device(device)
    tensors = (*root.parameters(), *root.buffers())
    if destination.type != "meta" and any(tensor.is_meta for tensor in tensors):
        raise ValueError("the weights outside the blocks went to the meta device, and are lost")

    del vars(root)[_ORIGIN_ATTRIBUTE]
    blocks = []
    for module in root.modules():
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
    logger.info("Restored the blocks of %s to %s", type(root).__name__, destination)
    return model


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
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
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


def _move_all_but(root: nn.Module, staying: Iterable[Tensor], device: torch.device) -> None:
    staying_ids = set()
    for tensor in staying:
        staying_ids.add(id(tensor))
        if tensor.grad is not None:
            staying_ids.add(id(tensor.grad))
    root._apply(lambda tensor: tensor if id(tensor) in staying_ids else tensor.to(device))


def _forbid_moves(root: nn.Module, blocks: list[nn.Module]) -> None:
    """Make moves and casts raise for the blocks, and for the modules within and around them."""
    offloaded: set[nn.Module] = set()
    for block in blocks:
        offloaded.update(block.modules())
    for module in root.modules():
        if not offloaded.isdisjoint(module.modules()):
            if "_apply" in vars(module):
                vars(module)[_OWN_APPLY_ATTRIBUTE] = vars(module)["_apply"]
            # Every move and cast goes through `_apply`, from the outside in.
            vars(module)["_apply"] = _refuse_move


def _is_move_forbidden(module: nn.Module) -> bool:
    return vars(module).get("_apply") is _refuse_move


def _refuse_move(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("offloaded blocks cannot be moved or cast; call restore_blocks first")
