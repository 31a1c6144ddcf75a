"""`offload_blocks`, and its undoing."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from glowplug._util.checks import check_count, check_device, check_flag
from glowplug.blocks import host
from glowplug.blocks.discovery import Names, get_blocks_from_dit, unwrap
from glowplug.blocks.forward import Forward
from glowplug.blocks.streaming import Streamer
from glowplug.jit.runtime import runtime_for
from glowplug.layers.base import Layer
from glowplug.layers.weighted import WeightedLayer
from glowplug.selection import select_on

M = TypeVar("M", bound=nn.Module)

# Of an offloaded model: the device that its blocks came from.
_ORIGIN = "_glowplug_offloaded_from"
# `Layer` and `glowplug.hf` read this.
_ON_HOST = "_weights_on_host"


def _refuse_move(*arguments: Any, **named: Any) -> NoReturn:
    raise ValueError("offloaded blocks cannot be moved or cast; call restore_blocks first")


def _find_device(device: Any) -> torch.device:
    place = check_device(f"cuda:{device}" if type(device) is int else device)
    if place.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"device must be a CUDA device, the CPU or meta, got {place}")
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {place}: torch finds {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=place).device


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _outside(child, blocks)


def _resident(model: nn.Module, blocks: list[nn.Module]) -> list[frozenset[str]]:
    """Return for each block the weights that it shares with another, or with the rest."""
    users: Counter[int] = Counter()
    for group in (_outside(model, set(blocks)), *(block.modules() for block in blocks)):
        tables = (table for m in group for table in (m._parameters, m._buffers))
        users.update({id(tensor) for table in tables for tensor in table.values()})
    return [
        frozenset(each.path for each in host.weights_of(block) if users[id(each.tensor)] > 1)
        for block in blocks
    ]


def _check_model(model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
    modules = dict(model.named_modules())
    for name, module in modules.items():
        forward = Forward.installed(module)
        if vars(module).get("_apply") is _refuse_move:
            raise ValueError("the model is offloaded already; call restore_blocks first")
        if "_fsdp_wrapped_module" in module._modules:
            raise TypeError(f"FSDP manages the weights of {name or 'the model'}")
        if forward and forward.compiler and (reason := forward.compiler.why_no_offload):
            raise ValueError(f"blocks cannot be offloaded, since {name} is compiled with {reason}")
        if isinstance(module, Layer):
            select_on(module.spec, runtime_for(device), module._requested)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and tensor.numel():
            raise ValueError(f"{name} is on the meta device; load the model on the CPU first")
    for block in blocks:
        if any(isinstance(module, torch.jit.ScriptModule) for module in block.modules()):
            raise TypeError("a block that is or holds a TorchScript module cannot be offloaded")
        for path, _, _, tensor in host.weights_of(block):
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                raise TypeError(
                    f"only plain, dense tensors can be offloaded, and {path} of "
                    f"{type(block).__name__} is a {type(tensor).__name__} in {tensor.layout}"
                )


def _send_to_host(
    block: nn.Module, resident: frozenset[str], device: torch.device, pin: bool
) -> None:
    """Layers select their back end for `device`, and pack for it, without going there."""
    for prefix, module in block.named_modules():
        if not isinstance(module, WeightedLayer):
            continue
        if f"{prefix}.{module._packed_names[0]}".lstrip(".") not in resident:
            host.settle([w for w in host.weights_of(module) if w.table is module._buffers], pin)
            module._weights_on_host, module._device = True, device
            module._rebind()
    if not isinstance(block, Layer):
        vars(block)[_ON_HOST] = True


def offload_blocks(
    model: M,
    device: torch.device | str | int,
    *,
    block_attrs: Names | None = None,
    slots: int = 2,
    pin_memory: bool = True,
) -> M:
    """Keep the blocks' weights in host memory, and move the rest of the model to `device`.

    block_attrs: dotted paths of the blocks in the order that they run, in place of what the model
        declares.
    slots: how many blocks are on the device at a time. One of them runs while the others arrive.
    pin_memory: without it, copies do not overlap with compute.

    Works in place and returns the model. `restore_blocks` undoes it.
    """
    root, place = unwrap(model), _find_device(device)
    count = check_count("slots", slots)
    pin = check_flag("pin_memory", pin_memory) and place.type == "cuda"
    blocks = get_blocks_from_dit(root, block_attrs)[1]
    _check_model(model, blocks, place)
    pairs = list(zip(blocks, _resident(root, blocks), strict=True))
    origin = next((w.tensor.device for pair in pairs for w in host.weights_of(*pair)), None)
    if origin is None:
        raise ValueError("the blocks have no weights of their own to offload")
    if pin:
        torch.cuda.init()
    streamer = Streamer(pairs, place, count, pin)
    vars(root)[_ORIGIN] = origin
    try:
        with torch.inference_mode(False), torch.no_grad():
            for block, resident in pairs:
                _send_to_host(block, resident, place, pin)
                forward = Forward.of(block)
                forward.streamer = streamer
                forward.install()
            streamer.prepare()
            weights = [w.tensor for pair in pairs for w in host.weights_of(*pair)]
            staying = {id(tensor) for weight in weights for tensor in (weight, weight.grad)}
            root._apply(lambda tensor: tensor if id(tensor) in staying else tensor.to(place))
    except BaseException:
        restore_blocks(root)
        raise
    inner = {module for block in blocks for module in block.modules()}
    for module in root.modules():
        if not inner.isdisjoint(module.modules()):
            # Every move and cast goes through `_apply`, from the outside in.
            vars(module)["_apply"] = _refuse_move
    return model


def restore_blocks(model: M, device: torch.device | str | int | None = None) -> M:
    """Undo `offload_blocks`, free the slots, and return the model with all of it on `device`.

    By default that is where its blocks were before.
    """
    root = unwrap(model)
    if _ORIGIN not in vars(root):
        raise ValueError(f"offload_blocks has not been applied to this {type(root).__name__}")
    place = vars(root)[_ORIGIN] if device is None else _find_device(device)
    tensors = (*root.parameters(), *root.buffers())
    if place.type != "meta" and any(tensor.is_meta for tensor in tensors):
        raise ValueError("the weights outside the blocks went to the meta device, and are lost")
    del vars(root)[_ORIGIN]
    blocks = []
    for module in root.modules():
        if vars(module).get("_apply") is _refuse_move:
            del vars(module)["_apply"]
        if vars(module).pop(_ON_HOST, False) and isinstance(module, Layer):
            module._device = torch.device("cpu")
        if (forward := Forward.installed(module)) and forward.streamer:
            forward.streamer = None
            forward.remove_if_idle()
            blocks.append(module)
    with torch.inference_mode(False):
        nn.Module.to(root, place)
    for block in blocks if place.type == "cpu" else ():
        host.settle([w for w in host.weights_of(block) if w.tensor.is_pinned()], pin=False)
    return model
