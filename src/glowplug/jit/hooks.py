"""Listen in on the function that a compiler library calls when it compiles."""

from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import getattr_static
from types import FunctionType, MethodType
from typing import Any


@dataclass(frozen=True, eq=False)
class CompileHook:
    """Tells `freeze` how to see a library's compiles: by wrapping `owner.attribute`.

    Attributes:
        owner: a module or an object of the library.
        attribute: the name of a callback or function on it that is called for each compile. Its
            value may be None.
        listener: is called after that with its result, followed by its arguments. It should call
            `report_miss`.
        package: the library's top-level package. A late compile is never blamed on a line in it.
    """

    owner: Any
    attribute: str
    listener: Callable[..., None]
    package: str = field(kw_only=True)

    # Hooks on one attribute are equal, so that nested freezes wrap it only once.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CompileHook):
            return NotImplemented
        return self.owner is other.owner and self.attribute == other.attribute

    def __hash__(self) -> int:
        return hash((id(self.owner), self.attribute))


class InstalledHook:
    """Takes the place of the hooked attribute, and first calls what was there."""

    def __init__(self, hook: CompileHook) -> None:
        self._hook = hook
        self._previous = getattr(hook.owner, hook.attribute)
        as_defined = getattr_static(hook.owner, hook.attribute, None)
        self._was_method = isinstance(as_defined, FunctionType)
        self._listening = True
        setattr(hook.owner, hook.attribute, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = None if self._previous is None else self._previous(*arguments, **keywords)
        if self._listening:
            self._hook.listener(result, *arguments, **keywords)
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """In the place of a method, receive the instance as the method did."""
        if instance is None or not self._was_method:
            return self
        return MethodType(self, instance)

    def remove(self) -> None:
        # If someone has since wrapped this hook in theirs, it must stay and pass calls on.
        self._listening = False
        if getattr(self._hook.owner, self._hook.attribute) is self:
            setattr(self._hook.owner, self._hook.attribute, self._previous)
