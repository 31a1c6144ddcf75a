"""Read the nodes of a Dynamo graph, which spells one operation in many ways."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

_TORCH_NAMES = ("add", "div", "flatten", "mean", "mul", "pow", "reshape", "rms_norm", "rsqrt")
_FUNCTIONS: dict[Any, str] = {
    **{getattr(torch, name): name for name in (*_TORCH_NAMES, "sigmoid", "sqrt", "square")},
    **{getattr(F, name): name for name in ("dropout", "rms_norm", "sigmoid", "silu")},
    **{getattr(operator, name): name for name in ("add", "mul", "pow")},
    operator.truediv: "div",
}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_IN_PLACE_OPERATORS = {
    "setitem", "delitem", "iadd", "iand", "iconcat", "ifloordiv", "ilshift", "imatmul", "imod",
    "imul", "ior", "ipow", "irshift", "isub", "itruediv", "ixor",
}  # fmt: skip
_PLAIN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")


def example(node: Any) -> Any:
    """The fake value that Dynamo traced a node with."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def name_of(node: Any) -> str | None:
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    return _FUNCTIONS.get(node.target) if node.op == "call_function" else None


def call(node: Any, name: str, *required: str, **defaults: Any) -> list[Any] | None:
    """Return the arguments in order, if `node` calls `name` with these parameters and no other."""
    names = [*required, *defaults]
    if name_of(node) != name or len(node.args) > len(names):
        return None
    given = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return [given[name] for name in names] if set(given) == set(names) else None


def either_order(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if arguments := call(node, name, "input", "other"):
        yield arguments[0], arguments[1]
        yield arguments[1], arguments[0]


def is_number(value: Any, wanted: float) -> bool:
    return isinstance(value, int | float) and value == wanted


def constant(value: Any) -> float | None:
    """Return a Python number. With `dynamic=True` that is symbolic, and this adds a guard on it."""
    if isinstance(symbol := example(value), torch.SymFloat) and symbol.node.has_hint():
        return float(symbol)
    return float(value) if isinstance(value, int | float) else None


def same_shape(first: Any, second: Any) -> bool:
    """Whether two shapes are equal at every call of the graph."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def cast_input(node: Any) -> Node | None:
    """Return the input of a node that changes at most the dtype and the strides."""
    if name_of(node) in _CASTS and is_tensor(node) and is_tensor(source := node.args[0]):
        return source if example(source).device == example(node).device else None
    return None


def rows_input(node: Any) -> Node | None:
    """Return the input of a node that keeps its dtype, its rows and their order."""
    source = cast_input(node)
    if name_of(node) in ("reshape", "view", "flatten") and node.args:
        source = node.args[0]
    elif arguments := call(node, "dropout", "input", p=0.5, training=True, inplace=False):
        idle = arguments[2] is False or is_number(arguments[1], 0)
        source = arguments[0] if idle else None
    if not is_tensor(source) or example(source).dtype != example(node).dtype:
        return None
    return source if same_shape(example(source).shape[-1:], example(node).shape[-1:]) else None


def reads_only_metadata(user: Node, node: Node) -> bool:
    if user.target is getattr:
        return user.args[1] in ("shape", "dtype", "device", "ndim")
    if name_of(user) in ("to", "type_as"):
        return user.args[0] is not node
    return name_of(user) in ("size", "dim", "numel") or user.target is torch.ops.aten.sym_size.int


def is_pure(node: Node) -> bool:
    """Whether a node is known to change no tensor and no mode, so that work may move across it."""
    if node.op in ("placeholder", "get_attr") or node.target is getattr:
        return True
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload):
        return not target._schema.is_mutable and bool(target._schema.returns)
    name = target if node.op == "call_method" else getattr(target, "__name__", "_")
    if node.op != "call_method" and getattr(target, "__module__", None) not in _PLAIN_MODULES:
        return False
    if name.startswith("_") or name.endswith("_") or name in _IN_PLACE_OPERATORS:
        return False
    given = node.kwargs
    if inspect.isfunction(target):
        given = dict(zip(inspect.signature(target).parameters, node.args, strict=False)) | given
    return not given.get("inplace") and given.get("out") is None and example(node) is not None
