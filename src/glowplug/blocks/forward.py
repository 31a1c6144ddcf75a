"""The one replacement for a module's `forward` that offloading, chunking and compiling share.

Sharing it makes the three tools work together in whatever order they are applied.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from glowplug.blocks.slicing import BatchSlicer

if TYPE_CHECKING:
    from glowplug.blocks.compiler import BlockCompiler
    from glowplug.blocks.streaming import WeightStreamer

# Of a module: its `BlockForward`.
_FORWARD_ATTRIBUTE = "_glowplug_forward"
# Of a function that `chunk_mbs_forward` has returned: its `ChunkedFunction`.
CHUNKED_ATTRIBUTE = "_glowplug_chunked"


class ChunkedFunction(NamedTuple):
    """Records that `wrapper` runs `function` through `slicer`.

    `functools.wraps` copies this record to the wrappers of other decorators, so check that
    `wrapper` is the function that it was found on.
    """

    wrapper: Callable[..., Any]
    function: Callable[..., Any]
    slicer: BatchSlicer


class BlockForward:
    """Fetches the weights once, then slices the batch, and runs each slice through the graph.

    Each of the three steps is optional. All of the module's hooks run outside them.

    Attributes:
        streamer: Fetches the weights, if the module is offloaded.
        slicer: Slices the batch, if the module is chunked.
        compiler: Compiles `function`, if the module is compiled.
        compiled_function: What `compiler` has made of `function`.
        num_recompiles: How often Dynamo has compiled this block again.
        instance_forward: What the user had assigned to `module.forward`, unless that was a hook
            around the class's `forward`. It is called in place of the class's.
    """

    def __init__(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("a TorchScript module cannot be compiled, offloaded or chunked")
        # Weak, so that a deleted model frees its memory at once.
        self._module_ref = weakref.ref(module)
        self.streamer: WeightStreamer | None = None
        self.compiler: BlockCompiler | None = None
        self.compiled_function: Callable[..., Any] | None = None
        self.num_recompiles = 0

        # Take over any chunking by `chunk_mbs_forward`, so that its loop stays out of the graph.
        self.instance_forward: Callable[..., Any] | None = None
        self.slicer = _instance_slicer(module)
        if self.slicer is not None:
            return
        if "forward" in vars(module) and not _saved_class_forwards(module):
            self.instance_forward = vars(module)["forward"]
        if self.instance_forward is None:
            _, self.slicer = _split_class_forward(module)

    @staticmethod
    def installed_on(module: nn.Module) -> "BlockForward | None":
        return vars(module).get(_FORWARD_ATTRIBUTE)

    @classmethod
    def for_module(cls, module: nn.Module) -> "BlockForward":
        """Return the module's own, or a new one, which has no effect until it is installed."""
        return cls.installed_on(module) or cls(module)

    def install(self) -> None:
        """Put this in the place of the class's `forward`, inside any other library's hook."""
        module = self.module
        saved_forwards = _saved_class_forwards(module)
        if self.installed_on(module) is self:
            if "forward" in vars(module) and not saved_forwards:
                return
            # Someone has put the class's `forward` back since.
            self.instance_forward = None
            self.compiled_function = None
        if saved_forwards:
            for attributes, name in saved_forwards:
                attributes[name] = self.method
        else:
            vars(module)["forward"] = self.method
        vars(module)[_FORWARD_ATTRIBUTE] = self

    def uninstall_if_unused(self) -> None:
        """Give the module its former `forward` back, unless it is still chunked or compiled."""
        attributes = vars(self.module)
        if attributes.get("forward") != self.method:
            # Another library's hook calls this one, which stays and only passes calls on.
            return
        _, class_slicer = _split_class_forward(self.module)
        has_own_slicer = self.slicer is not None and self.slicer is not class_slicer
        if has_own_slicer or self.compiler is not None:
            return
        del attributes["forward"]
        del attributes[_FORWARD_ATTRIBUTE]
        if self.instance_forward is not None:
            attributes["forward"] = self.instance_forward

    @property
    def module(self) -> nn.Module:
        module = self._module_ref()
        if module is None:
            raise ReferenceError("the module has been deleted")
        return module

    @property
    def method(self) -> Callable[..., Any]:
        """What is assigned to `module.forward`.

        Dynamo guards a callable object by its identity, which would give each block its own graph.
        It guards a method by its code.
        """
        return MethodType(_method_with_signature_of(type(self.module).forward), self)

    @property
    def function(self) -> Callable[..., Any]:
        """What is compiled. The class's function serves all instances, and so does its graph."""
        if self.instance_forward is not None:
            return self.instance_forward
        function, _ = _split_class_forward(self.module)
        return function

    @property
    def __signature__(self) -> inspect.Signature:
        if self.instance_forward is not None:
            return inspect.signature(self.instance_forward)
        return inspect.signature(self.function.__get__(self.module))

    def __getstate__(self) -> dict[str, Any]:
        # A weak reference cannot be pickled, and a deep copy of one would point to the original.
        return vars(self) | {
            "_module_ref": self.module,
            "compiled_function": None,
            "num_recompiles": 0,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._module_ref = weakref.ref(state["_module_ref"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.streamer is not None:
            return self.streamer.run(self.module, partial(self._run_chunks, args, kwargs))
        return self._run_chunks(args, kwargs)

    def _run_chunks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.slicer is not None:
            return self.slicer(self._run_chunk, args, kwargs)
        return self._run_chunk(*args, **kwargs)

    def _run_chunk(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.instance_forward is None:
            args = (self.module, *args)
        # Within another compiled region, the block becomes part of that region's graph.
        if self.compiler is None or torch.compiler.is_dynamo_compiling():
            return self.function(*args, **kwargs)
        return self.compiler.run(self, args, kwargs)


def _split_class_forward(module: nn.Module) -> tuple[Callable[..., Any], BatchSlicer | None]:
    """Return the class's `forward` without a `chunk_mbs_forward` around it, and that slicer."""
    function = type(module).forward
    chunked = getattr(function, CHUNKED_ATTRIBUTE, None)
    if chunked is not None and chunked.wrapper is function and chunked.slicer.takes_self:
        return chunked.function, chunked.slicer
    return function, None


def _instance_slicer(module: nn.Module) -> BatchSlicer | None:
    """Return the slicer of `module.forward = chunk_mbs_forward(...)(module.forward)`, if any."""
    method = vars(module).get("forward")
    if not inspect.ismethod(method) or method.__self__ is not module:
        return None
    chunked = getattr(method, CHUNKED_ATTRIBUTE, None)
    if chunked is None or chunked.wrapper is not method.__func__:
        return None
    return chunked.slicer if chunked.function is type(module).forward else None


def _saved_class_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Find where a hook that replaced `forward` keeps the original: an object's dict, and a key.

    accelerate and its like keep it in an attribute of the module, and diffusers in a registry.
    """
    if "forward" not in vars(module):
        return []
    diffusers_registry = vars(module).get("_diffusers_hook")
    holders = [module, *getattr(diffusers_registry, "_fn_refs", ())]
    found = []
    for holder in holders:
        for name, value in vars(holder).items():
            is_own_method = inspect.ismethod(value) and value.__self__ is module
            if is_own_method and value.__func__ is type(module).forward:
                found.append((vars(holder), name))
    return found


@cache
def _method_with_signature_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls a `BlockForward`, for libraries that inspect `forward`."""

    def method(self: BlockForward, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    vars(method)["__signature__"] = inspect.signature(function)
    return method
