"""What stands in for a module's `forward`, whichever tools are applied and in whatever order."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from glowplug.blocks.slicing import Slicer

if TYPE_CHECKING:
    from glowplug.blocks.compiler import Compiler
    from glowplug.blocks.streaming import Streamer

_ATTRIBUTE = "_glowplug_forward"
CHUNKED = "_glowplug_chunked"


class Chunked(NamedTuple):
    """What `chunk_mbs_forward` notes on its `wrapper`. Other decorators copy such notes."""

    wrapper: Callable[..., Any]
    function: Callable[..., Any]
    slicer: Slicer


def _own_function(module: nn.Module) -> tuple[Callable[..., Any], Slicer | None]:
    """Take a class's `forward` apart, so that the loop over chunks can stay out of the graph."""
    function = type(module).forward
    note = getattr(function, CHUNKED, None)
    if note is not None and note.wrapper is function and note.slicer.is_method:
        return note.function, note.slicer
    return function, None


def _instance_slicer(module: nn.Module) -> Slicer | None:
    """Recognise `module.forward = chunk_mbs_forward(...)(module.forward)`."""
    method = vars(module).get("forward")
    note = getattr(method, CHUNKED, None)
    if note is None or not inspect.ismethod(method) or method.__self__ is not module:
        return None
    plain = note.wrapper is method.__func__ and note.function is type(module).forward
    return note.slicer if plain else None


def _holders(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the places where the class's `forward` is kept, bound to `module`.

    accelerate and its like replace `forward` with a hook, and keep the original on the module.
    diffusers keeps it in a registry.
    """
    if "forward" not in vars(module):
        return
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    for table in map(vars, (module, *references)):
        for name, value in table.items():
            if (
                inspect.ismethod(value)
                and value.__self__ is module
                and value.__func__ is type(module).forward
            ):
                yield table, name


@cache
def _entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method for `Forward` with the signature of a module's, which libraries read."""

    def method(self: "Forward", /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    vars(method)["__signature__"] = inspect.signature(function)
    return method


class Forward:
    """Fetches the weights once, then slices the batch, and runs each slice through the graph.

    It lies beneath all hooks of the module. Each of the three steps is optional.
    """

    def __init__(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("a TorchScript module cannot be compiled, offloaded or chunked")
        # Weak, so that a deleted model frees its memory at once.
        self._owner = weakref.ref(module)
        # What the user has put in the place of the class's `forward`, if that is not a hook.
        slicer = _instance_slicer(module)
        self.replaced = None if slicer or any(_holders(module)) else vars(module).get("forward")
        self.slicer = (slicer or _own_function(module)[1]) if self.replaced is None else None
        self.compiler: Compiler | None = None
        self.streamer: Streamer | None = None
        self.compiled: Callable[..., Any] | None = None
        self.compiles = 0

    @staticmethod
    def installed(module: nn.Module) -> "Forward | None":
        return vars(module).get(_ATTRIBUTE)

    @classmethod
    def of(cls, module: nn.Module) -> "Forward":
        """Return the module's own, or a new one, which has no effect until it is installed."""
        return cls.installed(module) or cls(module)

    def install(self) -> None:
        module = self.module
        holders = list(_holders(module))
        if self.installed(module) is self:
            if "forward" in vars(module) and not holders:
                return
            # The class's `forward` has been put back since.
            self.replaced = self.compiled = None
        for table, name in holders or [(vars(module), "forward")]:
            table[name] = self.method
        vars(module)[_ATTRIBUTE] = self

    def remove_if_idle(self) -> None:
        """One that lies beneath another library's hook stays, and only passes calls on."""
        table, own = vars(self.module), _own_function(self.module)[1]
        if table.get("forward") == self.method and self.slicer in (None, own) and not self.compiler:
            del table["forward"], table[_ATTRIBUTE]
            if self.replaced is not None:
                table["forward"] = self.replaced

    @property
    def module(self) -> nn.Module:
        module = self._owner()
        if module is None:
            raise ReferenceError("the module has been deleted")
        return module

    @property
    def method(self) -> Callable[..., Any]:
        """What the module holds. Dynamo guards an object by identity, but a method by its code."""
        return MethodType(_entry(type(self.module).forward), self)

    @property
    def function(self) -> Callable[..., Any]:
        """What is compiled. The class's function serves all instances, and so does its graph."""
        return _own_function(self.module)[0] if self.replaced is None else self.replaced

    @property
    def __signature__(self) -> inspect.Signature:
        if self.replaced is not None:
            return inspect.signature(self.replaced)
        return inspect.signature(self.function.__get__(self.module))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": self.module, "compiled": None, "compiles": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owner=weakref.ref(state["_owner"]))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.streamer is not None:
            return self.streamer.run(self.module, partial(self._sliced, args, kwargs))
        return self._sliced(args, kwargs)

    def _sliced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.slicer is not None:
            return self.slicer(self._run, args, kwargs)
        return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is None:
            args = (self.module, *args)
        # Within another compiled region, the block becomes part of that region's graph.
        if self.compiler is None or torch.compiler.is_dynamo_compiling():
            return self.function(*args, **kwargs)
        return self.compiler.run(self, args, kwargs)
